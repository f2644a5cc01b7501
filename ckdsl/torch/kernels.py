"""Makes a custom operator of any kernel. Its declaration gives the schema, and the shapes that tracing needs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import dimension_names
from ckdsl.frontend.objects import Closure
from ckdsl.ir.host import evaluate, names_in
from ckdsl.ir.signature import Signature
from ckdsl.runtime.autograd import needs_gradient
from ckdsl.runtime.calls import Call
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.inference import infer_constants
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.module import KernelTemplate
from ckdsl.runtime.shapes import Declared, Sizes
from ckdsl.torch.dispatch import NAMESPACE, free_name, target
from ckdsl.torch.inductor_fix import guard_writes

_OPTIONS = ("arch", "schedule", "device", "debug", "general")


def op(kernel: KernelTemplate | Kernel, name: str | None = None, /, **fixed: Any) -> Any:
    """A `torch.library` custom op that takes the kernel's parameters, writes its `inout` ones, and gives its outputs.

    `name` is "namespace::name". `fixed` holds constants, and options such as `schedule` and `arch`.
    """
    if not isinstance(kernel, KernelTemplate | Kernel):
        raise ArgumentError(f"op takes a kernel, as ckdsl.load(path)[name] gives, not {type(kernel).__name__}")
    refuse_bound_gradients(fixed.values())
    operator = _KernelOperator(kernel, fixed)
    custom = torch.library.custom_op(
        name or f"{NAMESPACE}::" + free_name(f"{kernel.name}_{operator.digest()}"),
        operator.run,
        mutates_args=operator.written,
        schema=operator.schema(),
    )
    custom.register_fake(operator.trace)
    guard_writes(custom, [operator.names.index(tensor) for tensor in operator.written])
    return custom


def refuse_bound_gradients(constants: Iterable[object]) -> None:
    """An operator hides from autograd what is bound to its functions."""
    for function in constants:
        for name, value in function.arguments.items() if isinstance(function, Helper) else ():
            if needs_gradient(value):
                raise ArgumentError(f"'{name}' is bound to a fn, so it would get no gradient; detach it")


class _KernelOperator:
    def __init__(self, kernel: KernelTemplate | Kernel, fixed: Mapping[str, Any]) -> None:
        self.kernel, self.fixed = kernel, fixed
        definition, self.closure = kernel.module.kernel(kernel.name)
        self.definition, self.declaration = definition, kernel.declaration
        self._check_fixed()
        self.parameters = {parameter.name: parameter for parameter in definition.parameters}
        for function in [Helper.of(self.closure), *fixed.values()]:
            for name, parameter in function.unbound().items() if isinstance(function, Helper) else ():
                self.parameters.setdefault(name, parameter)
        self.names = [*self.parameters, *self._free_sizes()]
        self.written = [parameter.name for parameter in definition.parameters if parameter.inout]
        self.outputs = [output.name for output in definition.outputs]
        if any(output.condition for output in definition.outputs):
            self.outputs = _outputs(self._signature({}, [], "cpu"))

    def _check_fixed(self) -> None:
        if self.fixed and isinstance(self.kernel, Kernel):
            raise ArgumentError(f"'{min(self.fixed)}' was fixed when the kernel was compiled; pass it to compile()")
        known = {*self.declaration.constants, *_OPTIONS} - self.declaration.parameters.keys()
        if unknown := self.fixed.keys() - known:
            name = min(unknown)
            hint = "; pass it to the operator" if name in self.declaration.parameters else did_you_mean(name, known)
            raise ArgumentError(f"{self.kernel.name} has no constant '{name}'{hint}", self.definition.span)

    def _free_sizes(self) -> list[str]:
        """The sizes that only outputs have."""

        def sizes(parameters: Sequence[syntax.Parameter]) -> list[str]:
            dimensions = [node for each in parameters for node in each.dimensions or []]
            return [name.name for node in dimensions for name in dimension_names(node)]

        definition = self.definition
        known = {*sizes(definition.parameters), *self.parameters, *self.declaration.constants}
        known.update(self.closure.scope.visible())
        return [name for name in dict.fromkeys(sizes(definition.outputs)) if name not in known]

    def schema(self) -> str:
        """A parameter that is left out takes the kernel's own default, or else is reported as missing."""
        entries, is_optional = [], False
        for name in self.names:
            parameter = self.parameters.get(name)
            if parameter is None:
                kind, is_optional = "SymInt", True
            else:
                tensor = f"Tensor({name}_!)" if parameter.inout else "Tensor"
                kind = "Scalar" if parameter.dimensions is None else tensor
                is_optional |= bool(parameter.default or parameter.condition or parameter.keyword_only)
            entries.append(f"{kind}? {name}=None" if is_optional else f"{kind} {name}")
        returns = "Tensor" if len(self.outputs) == 1 else f"({', '.join('Tensor' for _ in self.outputs)})"
        return f"({', '.join(entries)}) -> {returns}"

    def digest(self) -> str:
        """torch keeps compiled graphs on disk by their operators' names, so the name must follow the shapes."""
        lines = [node.span.text for node in syntax.walk([self.definition, *self.kernel.module.items])]
        constants = self.kernel.constants if isinstance(self.kernel, Kernel) else self.fixed
        plain = {name: value for name, value in constants.items() if not isinstance(value, Closure)}
        return hashlib.sha256(repr((lines, plain)).encode()).hexdigest()[:8]

    def run(self, *arguments: Any) -> Any:
        given = self._by_name(arguments)
        results = self.kernel(**given, **self._choices(target(None, arguments)))
        self._check_outputs(0 if results is None else len(results) if isinstance(results, tuple) else 1)
        return results

    def trace(self, *arguments: Any) -> Any:
        """The outputs with no data. Shapes may be symbolic; those that settle a constant become guards."""
        given = self._by_name(arguments)
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        stand_ins: dict[str, Any] = {
            name: SimpleNamespace(shape=tuple(x.shape), dtype=np.dtype(str(x.dtype).removeprefix("torch.")))
            for name, x in tensors.items()
        }
        inferred = infer_constants(self.definition, stand_ins, self.fixed)
        constants = {name: int(x) if isinstance(x, torch.SymInt) else x for name, x in inferred.items()}
        present = list(Call(self.declaration, given, {}, {}).present)
        signature = self._signature(constants, present, target(None, arguments))
        sizes = _solve_sizes(signature, given, tensors)
        self._check_outputs(len(_outputs(signature)))
        example = next((x for x in tensors.values() if x.is_cuda), next(iter(tensors.values())))
        results = tuple(
            example.new_empty([evaluate(extent, sizes) for extent in x.shape], dtype=getattr(torch, x.dtype.numpy.name))
            for x in map(signature.tensors.__getitem__, self.outputs)
        )
        return results if len(results) > 1 else results[0] if results else None

    def _by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        given = {name: value for name, value in zip(self.names, arguments, strict=False) if value is not None}
        if not any(isinstance(value, Tensor) for value in given.values()):
            raise ArgumentError("an operator needs a tensor, to say where it runs", self.definition.span)
        return given

    def _choices(self, arch: str | None) -> Mapping[str, Any]:
        is_settled = "device" in self.fixed or "arch" in self.declaration.parameters or isinstance(self.kernel, Kernel)
        return self.fixed if is_settled else {"arch": arch, **self.fixed}

    def _signature(self, constants: Mapping[str, object], present: Sequence[str], arch: str | None) -> Signature:
        if isinstance(self.kernel, Kernel):
            return self.kernel.function.signature
        return self.kernel.specialize(**{**constants, **self._choices(arch)}, present=present).function.signature

    def _check_outputs(self, count: int) -> None:
        if count != len(self.outputs):
            raise ArgumentError(
                f"the operator has {len(self.outputs)} outputs, and for these arguments the kernel has {count}; "
                "give op() the constants that decide which exist",
                self.definition.span,
            )


def _outputs(signature: Signature) -> list[str]:
    return [name for name, tensor in signature.tensors.items() if tensor.role == "out"]


def _solve_sizes(signature: Signature, given: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The scalars and every size. The launch checks the rest of what the arguments must agree on."""
    declared = signature.tensors
    sizes = Sizes({name: scalar.default for name, scalar in signature.scalars.items() if scalar.default is not None})
    sizes.update({name: value for name, value in given.items() if name not in tensors})
    sizes.learn(Declared.of(x, tensors[name].shape) for name, x in declared.items() if name in tensors)
    for output in map(declared.__getitem__, _outputs(signature)):
        if missing := set().union(*map(names_in, output.shape)) - sizes.keys():
            raise ArgumentError(f"no argument determines {min(missing)}, in the shape of '{output.name}'", output.span)
    return sizes
