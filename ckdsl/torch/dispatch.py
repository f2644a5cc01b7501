"""Registers an operator with torch's dispatcher.

`torch.library.custom_op` would do, but at each call it takes time that grows as the square of the parameters' count.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils._pytree import tree_leaves, tree_map

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.torch.inductor_fix import guard_writes

NAMESPACE = "ckdsl"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")

Given = dict[str, Any]  # arguments by name, without those that are None
# From the arguments, the results, their gradients and the names that want one, to a gradient for each of those names.
Derivative = Callable[[Given, Sequence[Tensor], Sequence[Tensor | None], Collection[str]], Mapping[str, Tensor]]


def target(arch: str | None, tensors: Iterable[object]) -> str | None:
    """Tensors on the CPU are computed there, unless the caller or the environment names another place."""
    if arch is not None or any(isinstance(x, Tensor) and x.is_cuda for x in tensors):
        return arch
    return "cpu" if os.environ.get("CKDSL_DEVICE", "") in ("", "auto") else None


def free_name(stem: str) -> str:
    """Defining an operator again would change what its earlier users call."""
    names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
    return next(name for name in names if not hasattr(getattr(torch.ops, NAMESPACE), name))


def _rest(results: Any) -> Any:
    return None if isinstance(results, Tensor) else results[1]


class Operator:
    """Takes its tensors by position, as torch demands, and its options by keyword. `call` takes both by name."""

    def __init__(
        self,
        name: str,
        required: Sequence[str],
        optional: Sequence[str],
        options: Mapping[str, str],
        returns: str,
        *,
        run: Callable[[Given], Any],
        trace: Callable[[Given], Any],
        derivative: Derivative | None = None,
        written: Collection[str] = (),
        takes_out: bool = False,
    ) -> None:
        """`options` gives the type of each parameter that is not a tensor. `trace` gives results with no data.

        With `takes_out`, a second operator writes the first of up to two results into `out`.
        """
        self.name, self.derivative = name, derivative or self._refuse
        self._required, self._options, self.tensors = tuple(required), dict(options), (*required, *optional)
        self._positions = {tensor: position for position, tensor in enumerate(self.tensors)}
        types = {tensor: f"Tensor({tensor}_!)" if tensor in written else "Tensor" for tensor in self.tensors}
        parameters = [
            *(f"{types[tensor]} {tensor}" for tensor in required),
            *(f"{types[tensor]}? {tensor}=None" for tensor in optional),
            "*",
            *(f"{kind}? {option}=None" for option, kind in options.items()),
        ]
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> {returns}", tags=tags)
        self.overload = getattr(getattr(torch.ops, NAMESPACE), name).default
        self._run, self._written = run, tuple(written)
        kernel = torch.compiler.disable(self._launch)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(
            self.overload, lambda *tensors, **options: trace(self.by_name(tensors, options)), lib=_LIBRARY
        )
        self._is_pure = not written
        guard_writes(self.overload, [self._positions[tensor] for tensor in written])
        if self._is_pure:
            _LIBRARY.impl(name, torch.compiler.disable(self._record), "Autograd")
            torch.library.register_vmap(self.overload, self._map, lib=_LIBRARY)
        self.into: Operator | None = None
        if takes_out:
            # `run` and `trace` give `out` as their first result. An operator may not give back an argument.
            has_more = returns != "Tensor"
            self.into = Operator(
                *(f"{name}_out", (*required, "out"), optional, options, "Tensor" if has_more else "()"),
                run=lambda given: _rest(run(given)),
                trace=lambda given: _rest(trace(given)),
                written=("out",),
            )

    def call(self, given: Mapping[str, Any]) -> Any:
        if self.into is not None and "out" in given:
            if given["out"] is not None:
                rest = self.into.call(given)
                return given["out"] if rest is None else (given["out"], rest)
            given = {name: value for name, value in given.items() if name != "out"}
        tensors: list[Tensor | None] = [None] * len(self.tensors)
        options = {}
        for name, value in given.items():
            if name in self._options:
                if value is not None:
                    options[name] = value
            elif name not in self._positions:
                hint = did_you_mean(name, [*self.tensors, *self._options])
                raise ArgumentError(f"torch.ops.{NAMESPACE}.{self.name} has no option '{name}'{hint}")
            elif isinstance(value, Tensor):
                if self._written and value.requires_grad and torch.is_grad_enabled():
                    raise ArgumentError(
                        f"{self.name} has no derivative, so '{name}' must not need a gradient; use torch.no_grad()"
                    )
                tensors[self._positions[name]] = value
            elif value is not None or name in self._required:
                raise ArgumentError(f"'{name}' must be a tensor, not {type(value).__name__}")
        if self._is_pure and not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            return _TransformableOperator.apply(self, options, *tensors)
        return self.overload(*tensors, **options)

    def by_name(self, tensors: Sequence[Tensor | None], options: Mapping[str, Any]) -> Given:
        given = {name: tensor for name, tensor in zip(self.tensors, tensors, strict=False) if tensor is not None}
        for name, value in options.items():
            if value is not None:
                given[name] = tuple(value) if isinstance(value, list) else value
        return given

    def below_autograd(self, tensors: Sequence[Tensor | None], options: Mapping[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*tensors, **options)

    def _launch(self, *tensors: Tensor | None, **options: Any) -> Any:
        given = self.by_name(tensors, options)
        for name in self._written:
            if name in given:
                torch.autograd.graph.increment_version(given[name])  # so a backward that saved it notices
        return self._run(given)

    def _record(self, *tensors: Tensor | None, **options: Any) -> Any:
        is_recording = torch.is_grad_enabled()
        for x in tensors:
            # A tangent would be lost below autograd, where here it is refused.
            if x is not None and ((is_recording and x.requires_grad) or unpack_dual(x).tangent is not None):
                return CkdslOperator.apply(self, options, *tensors)
        return self.below_autograd(tensors, options)

    def _map(self, info: Any, axes: Sequence[int | None], *tensors: Any, **options: Any) -> tuple[Any, int]:
        """Under `vmap`, each sample is a call of its own."""
        pairs = list(zip(tensors, axes, strict=True))
        if not info.batch_size:  # a sample of zeros gives the results' shapes, and ties them to the inputs
            zeros = [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs]
            return tree_map(lambda result: result[None][:0], self.overload(*zeros, **options)), 0
        samples = [
            self.overload(*[x if axis is None else x.select(axis, index) for x, axis in pairs], **options)
            for index in range(info.batch_size)
        ]
        return tree_map(lambda *results: torch.stack(results), *samples), 0

    def _refuse(self, *_: object) -> NoReturn:
        raise ArgumentError(f"torch.ops.{NAMESPACE}.{self.name} has no derivative")


class CkdslOperator(torch.autograd.Function):  # type: ignore[misc]
    """An operator as a node of the autograd graph, which shows this name."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, options: Mapping[str, Any], *tensors: Tensor | None) -> Any:
        results = operator.below_autograd(tensors, options)
        _TransformableOperator.setup_context(ctx, (operator, options, *tensors), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, saved, count = ctx.operator, ctx.saved_tensors, len(gradients)
        needs = dict(zip(operator.tensors, ctx.needs_input_grad[2:], strict=False))
        wanted = [name for name in needs if needs[name]]
        found = operator.derivative(operator.by_name(saved[count:], ctx.options), saved[:count], gradients, wanted)
        return None, None, *(found[name] if needs[name] else None for name in needs)


class _TransformableOperator(CkdslOperator):
    """The form that `torch.func` needs. It costs more at each call, and cannot be used from within the dispatcher."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator, options: Mapping[str, Any], *tensors: Tensor | None) -> Any:  # type: ignore[override]
        return operator.overload(*tensors, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor | Sequence[Tensor]) -> None:
        ctx.operator, ctx.options, *tensors = inputs
        ctx.save_for_backward(*tree_leaves(output), *tensors)
        ctx.set_materialize_grads(False)
