"""Signatures: a kernel's constants and parameters, and the calls that inline helpers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np

from ckdsl.errors import ArgumentError, CompileError, Span, did_you_mean
from ckdsl.frontend import limits, syntax
from ckdsl.frontend.expressions import changed
from ckdsl.frontend.objects import Builtin, Closure, Nothing, Object, Scope, Unavailable, View, describe
from ckdsl.frontend.rules import fits, static
from ckdsl.frontend.statements import Executor
from ckdsl.ir.host import Expr, Number
from ckdsl.ir.nodes import Function, Value, users
from ckdsl.ir.opcodes import cast
from ckdsl.ir.ops import Atomic
from ckdsl.ir.rewrite import needed, prune
from ckdsl.ir.signature import Requirement, Scalar, Signature, Tensor
from ckdsl.ir.types import BOOL, DTYPES, E2M1, FROM_NUMPY, I32, TF32, U8, DType


class Elaborator(Executor):
    """Makes the IR of one kernel, or with no kernel evaluates a file's constants."""

    def __init__(self, scope: Scope, kernel: syntax.Kernel | None = None, present: Collection[str] = ()) -> None:
        self.function = Function(kernel.name if kernel else "", Signature(), span=kernel.span if kernel else None)
        super().__init__(self.function, Scope(scope, kernel))
        self._present = present
        self._calls = 0
        self._prefixes: dict[tuple[syntax.Definition, str | None], str] = {}

    @contextmanager
    def depth_checked(self, span: Span) -> Iterator[None]:
        """Nesting and calls are each limited, but together they can still exhaust Python's stack."""
        try:
            yield
        except RecursionError:
            raise CompileError("the expressions, blocks and calls here are nested too deeply", span) from None

    def constant(self, node: syntax.Node, what: str) -> Object:
        with self.depth_checked(node.span):
            thing = static(self.evaluate(node))
        if not _is_constant(thing):
            raise CompileError(f"{what} must be a constant, not {describe(thing)}", node.span)
        return thing

    def fix_constants(self, kernel: syntax.Kernel, given: Mapping[str, object]) -> None:
        """Binds each constant to what is given for it, or else to its default."""
        names = [constant.name for constant in kernel.constants]
        for name in given:
            if name not in names:
                raise ArgumentError(f"'{kernel.name}' has no constant '{name}'{did_you_mean(name, names)}", kernel.span)
        for constant in kernel.constants:
            thing: Object
            if constant.name in given:
                thing = _from_python(constant, given[constant.name])
            elif constant.default is None:
                thing = Unavailable(f"the constant '{constant.name}' has no default; give it a value", constant.span)
            else:
                thing = self.constant(constant.default, f"'{constant.name}'")
            self.scope.variables[constant.name] = thing

    def elaborate(self, kernel: syntax.Kernel) -> Function:
        with self.depth_checked(kernel.span):
            declared = [parameter for parameter in [*kernel.parameters, *kernel.outputs] if self._exists(parameter)]
            for parameter in [*kernel.parameters, *kernel.outputs]:
                self.scope.variables[parameter.name] = None
            self._declare(declared, "", kernel.outputs)
            self._explain_absent_sizes(kernel.parameters)
            self.run(kernel.body)
        _drop_unread_values(self.function)
        for key, value in dict.fromkeys(self.bindings):
            self.function.bindings.setdefault(key, []).append(value)
        return self.function

    # Declaring arguments.

    def _is_left_out(self, parameter: syntax.Parameter, prefix: str) -> bool:
        signature = self.function.signature
        is_the_kernels = parameter.name in signature.tensors or parameter.name in signature.scalars
        names = {prefix + parameter.name} if is_the_kernels else {parameter.name, prefix + parameter.name}
        return is_optional(parameter) and names.isdisjoint(self._present)

    def _exists(self, parameter: syntax.Parameter) -> bool:
        if parameter.condition is None:
            return not self._is_left_out(parameter, "")
        return bool(self._signature_constant(parameter.condition, f"the condition of '{parameter.name}'"))

    def _signature_constant(self, node: syntax.Node, what: str) -> Object:
        """Evaluates a constant that may ask which optional arguments were passed."""
        kernel = self.scope.owner
        assert kernel is not None
        arguments = {
            parameter.name: (None if self._is_left_out(parameter, "") else True)
            if is_optional(parameter)
            else Unavailable(f"{what} must be a constant, and '{parameter.name}' is an argument")
            for parameter in kernel.parameters
        }
        with changed(self.scope, variables=self.scope.variables | arguments):
            return self.constant(node, what)

    def _declare(
        self, parameters: Sequence[syntax.Parameter], prefix: str, outputs: Sequence[syntax.Parameter] = ()
    ) -> None:
        """Adds arguments to the kernel's signature. Scalars come first, as dimensions may name them."""
        signature = self.function.signature
        for parameter in sorted(parameters, key=lambda parameter: parameter.dimensions is not None):
            assert parameter.dtype is not None
            name = prefix + parameter.name
            with self.builder.located(parameter.dtype.span):
                dtype = self.rules.dtype(self.evaluate(parameter.dtype), f"the type of '{parameter.name}'")
                if dtype is TF32 or (dtype is E2M1 and not parameter.dimensions):
                    raise self.error(f"no argument like this can be {dtype}; pass an f32, and cast it with {dtype}(x)")
            default = self._default(parameter, dtype, parameter in outputs)
            if parameter.dimensions is None:
                signature.scalars[name] = Scalar(name, dtype, default, parameter.span)
                self.bind(parameter.name, self.builder.param(name))
                continue
            shape = tuple(self._dimension(node, prefix) for node in parameter.dimensions)
            role: Literal["in", "inout", "out"] = (
                "out" if parameter in outputs else "inout" if parameter.inout else "in"
            )
            tensor = Tensor(name, dtype, shape, role, default, parameter.span)
            tensor = self._as_bytes(tensor) if dtype is E2M1 else tensor
            if signature.tensors.setdefault(name, tensor) != tensor:
                raise CompileError(f"two calls give the hidden tensor '{name}' different types", parameter.span)
            with self.builder.located(parameter.span):
                self.bind(parameter.name, self.views.of(signature.tensors[name]))

    def _as_bytes(self, tensor: Tensor) -> Tensor:
        *others, count = tensor.shape
        message = f"'{tensor.name}' has two e2m1 in each byte, so its last axis must be even"
        if isinstance(count, int) and count % 2:
            raise CompileError(message, tensor.span)
        requirement, signature = (
            Requirement(("eq", ("mod", count, 2), 0), message, tensor.span),
            self.function.signature,
        )
        signature.requirements += (
            [] if isinstance(count, int) or requirement in signature.requirements else [requirement]
        )
        half = self.builder.on_host(self.builder.apply("floordiv", self.builder.host(count), 2), "a dimension")
        fill = None if tensor.fill is None else int(cast(np.array(float(tensor.fill)), E2M1).view(np.uint8)) * 0x11
        return replace(tensor, dtype=U8, shape=(*others, half), fill=fill, packed=count)

    def _default(self, parameter: syntax.Parameter, dtype: DType, is_output: bool) -> Number | None:
        if parameter.default is None or is_optional(parameter):
            return None
        if parameter.dimensions is not None and not is_output:
            raise CompileError("an input tensor's only default is None, which makes it optional", parameter.span)
        what = f"the {'fill' if is_output else 'default'} of '{parameter.name}'"
        number = self.constant(parameter.default, what)
        number = bool(number) if dtype.kind == "bool" and number in (0, 1) else number
        if not isinstance(number, int | float) or not fits(number, dtype):
            raise CompileError(f"{what} must fit in {dtype}, and {describe(number)} does not", parameter.default.span)
        return number

    def _dimension(self, node: syntax.Node, prefix: str) -> Expr:
        sizes = self.function.signature.sizes
        for name in self._unknown_names(node):
            if prefix + name not in sizes:
                sizes.append(prefix + name)
            self.bind(name, self.builder.param(prefix + name))
        with self.builder.located(node.span):
            value = self.rules.scalar_index(self.for_host(node), "a dimension")
            if (value.constant or 0) < 0:
                raise self.error(f"a dimension cannot be negative, and this one is {value.constant}")
            expr = self.builder.on_host(value, "a dimension")
            if foreign := _dtypes_in(value) - {I32, BOOL}:
                raise self.error(f"a dimension is computed in i32, and this one uses {min(map(str, foreign))}")
            return expr

    def _unknown_names(self, dimension: syntax.Node) -> list[str]:
        """The names that a dimension introduces. Of the scopes around its own, it sees only constants."""
        known = {name for name, thing in self.scope.visible().items() if _is_constant(thing)}
        return [name.name for name in dimension_names(dimension) if name.name not in {*known, *self.scope.variables}]

    def _explain_absent_sizes(self, parameters: Sequence[syntax.Parameter]) -> None:
        for parameter in parameters:
            for node in parameter.dimensions or []:
                for name in self._unknown_names(node):
                    reason = f"'{name}' is a size of '{parameter.name}', which was not passed"
                    self.scope.variables[name] = Unavailable(reason)

    # Calling helpers.

    def inline(self, callee: Closure, arguments: list[Object], keywords: dict[str, Object]) -> Object:
        definition, call = callee.definition, self.builder.span
        if self._calls >= limits.CALL_DEPTH:
            raise self.error(
                f"helpers are inlined, and these calls nest more than {limits.CALL_DEPTH} deep; "
                "recursion must end on a constant condition"
            )
        given = self._match(definition, arguments, keywords)
        try:
            with changed(self, scope=Scope(callee.scope, definition), _calls=self._calls + 1):
                self._enter(callee, given)
                returned = self.run(definition.body)
                return returned.thing if returned else self.nothing()
        except CompileError as error:
            note = f"in '{definition.name}', called at {call}"
            if note not in error.notes and error.span != call:
                error.notes.append(note)
            raise

    def _match(
        self, definition: syntax.Definition, arguments: list[Object], keywords: dict[str, Object]
    ) -> dict[str, Object]:
        names = [parameter.name for parameter in definition.parameters]
        positional = [parameter.name for parameter in definition.parameters if not parameter.keyword_only]
        usage = f"{definition.name}({', '.join(positional)})"
        if len(arguments) > len(positional):
            count = "1 argument" if len(positional) == 1 else f"{len(positional)} arguments"
            raise self.error(f"{usage} takes {count}, not {len(arguments)}")
        given = dict(zip(positional, arguments, strict=False))
        for name in keywords:
            if name not in names:
                raise self.error(f"{usage} has no parameter '{name}'{did_you_mean(name, names)}")
            if name in given:
                raise self.error(f"{usage} is given '{name}' twice")
        given |= keywords
        for parameter in definition.parameters:
            if parameter.name not in given and parameter.default is None and not is_hidden(parameter):
                raise self.error(f"{usage} is missing the argument '{parameter.name}'")
        return given

    def _enter(self, callee: Closure, given: dict[str, Object]) -> None:
        hidden, prefix = [], self._prefix(callee)
        for parameter in callee.definition.parameters:
            if parameter.name in given:
                self.bind(parameter.name, self._as_declared(parameter, given[parameter.name]))
            elif is_hidden(parameter) and not self._is_left_out(parameter, prefix):
                hidden.append(parameter)
            elif parameter.default is not None:
                self.bind(parameter.name, self.bound(parameter.default))
        self._declare(hidden, prefix)

    def _prefix(self, callee: Closure) -> str:
        """What sets the names of this helper's hidden arguments apart from all others."""
        key = callee.definition, callee.label
        if key not in self._prefixes:
            prefix = f"{callee.label or callee.definition.name}."
            is_taken = prefix in self._prefixes.values()
            self._prefixes[key] = f"{prefix}{len(self._prefixes)}." if is_taken else prefix
        return self._prefixes[key]

    def _as_declared(self, parameter: syntax.Parameter, thing: Object) -> Object:
        """Checks an argument against its parameter's type, if it has one, and binds the names in that type."""
        if parameter.dtype is None:
            return thing
        if isinstance(thing, Nothing | None) and is_optional(parameter):
            return None
        what = f"the argument '{parameter.name}'"
        dtype = self.rules.dtype(self.evaluate(parameter.dtype), f"the type of '{parameter.name}'")
        if parameter.dimensions is None:
            return self.rules.exactly(self.views.used(thing), dtype, what)
        shape = self.views.shape(thing) if isinstance(thing, View) else thing.shape if isinstance(thing, Value) else ()
        if not isinstance(thing, View | Value) or thing.dtype is not dtype or len(shape) != len(parameter.dimensions):
            dimensions = ", ".join(node.text for node in parameter.dimensions)
            raise self.error(f"{what} must be {dtype}[{dimensions}], not {describe(thing)}")
        for node, extent in zip(parameter.dimensions, shape, strict=True):
            if isinstance(node, syntax.Name) and self._unknown_names(node):
                self.bind(node.name, extent)
        return thing


def _drop_unread_values(function: Function) -> None:
    """An atomic whose value nothing reads need not fetch it, nor order other accesses."""
    if atomics := function.body.find(Atomic):
        live = needed(function.body, [op for op in function.body.walk() if op.effect == "writes"])
        unread, used_by = [op for op in atomics if op.result not in live], users(function.body)
        if any(used_by[op.result] for op in unread):
            prune(function.body, live)
        for op in unread:
            op.results = []


def is_optional(parameter: syntax.Parameter) -> bool:
    return isinstance(parameter.default, syntax.Literal) and parameter.default.value is None


def is_hidden(parameter: syntax.Parameter) -> bool:
    """Whether a helper's parameter becomes an argument of the kernel when a call leaves it out."""
    return parameter.keyword_only and parameter.dtype is not None


def dimension_names(dimension: syntax.Node) -> list[syntax.Name]:
    nodes = list(syntax.walk([dimension]))
    callees = [node.callee for node in nodes if isinstance(node, syntax.Call)]
    return [node for node in nodes if isinstance(node, syntax.Name) and node not in callees and node.name not in DTYPES]


def _dtypes_in(value: Value) -> set[DType]:
    return {value.dtype}.union(*map(_dtypes_in, value.op.operands))


def _is_constant(thing: Object) -> bool:
    if isinstance(thing, tuple):
        return all(map(_is_constant, thing))
    return thing is None or isinstance(thing, int | float | str | DType | Closure | Builtin)


def _from_python(constant: syntax.Constant, given: object) -> Object:
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(given, Closure):
        return replace(given, label=constant.name)
    if isinstance(given, tuple | list):
        return tuple(_from_python(constant, item) for item in given)
    if isinstance(given, int) and given.bit_length() > limits.CONSTANT_BITS:
        raise ArgumentError(f"the constant '{constant.name}' needs more than {limits.CONSTANT_BITS} bits")
    if given is None or isinstance(given, int | float | DType):
        return given
    if (dtype := as_dtype(given)) is not None:
        return dtype
    is_text = isinstance(constant.default, syntax.Literal) and isinstance(constant.default.value, str)
    if is_text and isinstance(given, str):
        return given
    hint = did_you_mean(given, DTYPES) if isinstance(given, str) else ""
    raise ArgumentError(
        f"the constant '{constant.name}' must be a number, a bool, a type, None or a ckdsl function, "
        f"not {given!r:.60}{hint}",
        constant.span,
    )


def as_dtype(given: object) -> DType | None:
    """A type by ckdsl's name for it, or as numpy or torch spells it."""
    if isinstance(given, type) and issubclass(given, np.generic) and given in {t.type for t in FROM_NUMPY}:
        return FROM_NUMPY[np.dtype(given)]
    if not isinstance(given, str | np.dtype) and type(given).__name__ != "dtype":
        return None
    names = {**{numpy.name: dtype for numpy, dtype in FROM_NUMPY.items()}, **DTYPES}
    return names.get(str(given).removeprefix("torch."))
