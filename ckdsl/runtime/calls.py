"""Sorts the arguments of a Python call by the kernel's declaration, and infers constants from its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import is_optional
from ckdsl.ir.host import Expr, names_in
from ckdsl.ir.types import FROM_NUMPY
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.sizes import solve

OPTIONS = frozenset({"arch", "schedule", "device", "debug", "present", "stream", "general"})
_NUMBERS = (int, float, np.generic)
_OPERATORS = {"+": "add", "-": "sub", "*": "mul"}


@dataclass(slots=True)
class Call:
    values: dict[str, Any]  # the arguments by name; those bound to a function constant as 'CONSTANT.name'
    constants: dict[str, object]
    options: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    example: Any = None  # the array whose kind the outputs take
    gpu: int | None = None
    stream: int = 0


class Declaration:
    """A kernel's signature as it is written, before any constant is known."""

    def __init__(self, kernel: syntax.Kernel) -> None:
        self.kernel = kernel
        self.parameters = {parameter.name: parameter for parameter in [*kernel.parameters, *kernel.outputs]}
        self.constants = {constant.name for constant in kernel.constants}
        self.optional = {parameter.name for parameter in kernel.parameters if is_optional(parameter)}
        self.conditional = [name for name, parameter in self.parameters.items() if parameter.condition]
        self._positional = [parameter.name for parameter in kernel.parameters if not parameter.keyword_only]
        self._tensors = {name for name, parameter in self.parameters.items() if parameter.dimensions is not None}

    def sort(self, arguments: Sequence[object], keywords: Mapping[str, object], bound: Mapping[str, object]) -> Call:
        """`bound` holds the arguments of functions that were given earlier, to `compile`."""
        if len(arguments) > len(self._positional):
            raise ArgumentError(
                f"{self.kernel.name}({', '.join(self._positional)}) takes {len(self._positional)} arguments by "
                f"position, not {len(arguments)}; outputs and constants are passed by keyword",
                self.kernel.span,
            )
        call = Call(dict(zip(self._positional, arguments, strict=False)), {}, {})
        for name, value in keywords.items():
            if name in call.values:
                raise ArgumentError(f"'{name}' is given twice", self.parameters[name].span)
            if name in self.constants and isinstance(value, Helper):
                call.constants[name] = value.closure
                call.values.update({f"{name}.{key}": argument for key, argument in value.arguments.items()})
            elif name in self.constants:
                call.constants[name] = value
            elif name in OPTIONS and name not in self.parameters:
                call.options[name] = value
            else:
                call.values[name] = value
        call.values = {name: value for name, value in {**bound, **call.values}.items() if value is not None}
        self._describe(call)
        return call

    def _describe(self, call: Call) -> None:
        objects = {
            name: value
            for name, value in call.values.items()
            if not isinstance(value, _NUMBERS)
            and (name in self._tensors or (name not in self.parameters and is_array(value)))
        }
        stream = call.options.get("stream")
        if stream is not None and (not isinstance(stream, int) or not 0 <= stream < 2**64):
            raise ArgumentError(f"'stream' is a stream's handle, as an integer, not {stream!r:.60}")
        call.stream = stream_of(objects.values()) if stream is None else stream
        for name, value in objects.items():
            try:
                array = call.arrays[name] = describe(value, call.stream)
            except ArgumentError as error:
                span = self.parameters[name].span if name in self.parameters else None
                raise ArgumentError(f"'{name}': {error.message}", span) from None
            if call.example is None or (call.gpu is None and array.gpu is not None):
                call.example, call.gpu = value, array.gpu
            elif array.gpu is not None and array.gpu != call.gpu:
                raise ArgumentError(f"'{name}' is on GPU {array.gpu}, but an earlier argument is on GPU {call.gpu}")

    def present(self, call: Call) -> frozenset[str]:
        """The names that are passed and need not be: optional parameters, and those hidden in helpers."""
        return frozenset([name for name in call.values if name in self.optional or name not in self.parameters])

    def tensors_named(self, names: object) -> frozenset[str]:
        """Reads the option `general`."""
        if not isinstance(names, tuple | list) or not all(isinstance(x, str) and x in self._tensors for x in names):
            raise ArgumentError(f"'general' lists some of {', '.join(sorted(self._tensors))}, not {names!r:.60}")
        return frozenset(names)

    def infer(self, arrays: Mapping[str, Array], given: Mapping[str, object]) -> dict[str, object]:
        """The given constants, and those that the arrays' types and shapes determine."""
        found: dict[str, tuple[object, str]] = {}

        def record(constant: str, value: object, parameter: syntax.Parameter) -> None:
            first, origin = found.setdefault(constant, (value, parameter.name))
            if first != value:
                raise ArgumentError(
                    f"{constant} is {first} in '{origin}', but {value} in '{parameter.name}'", parameter.span
                )

        unknown = self.constants - set(given)
        for name, parameter in self.parameters.items():
            if (array := arrays.get(name)) is None or parameter.dimensions is None:
                continue
            if len(array.shape) != len(parameter.dimensions):
                axes = ", ".join(node.text for node in parameter.dimensions)
                raise ArgumentError(
                    f"'{name}' must have the axes [{axes}], but its shape is {array.shape}", parameter.span
                )
            if isinstance(parameter.dtype, syntax.Name) and parameter.dtype.name in unknown:
                if array.dtype not in FROM_NUMPY:
                    types = ", ".join(map(str, FROM_NUMPY))
                    raise ArgumentError(f"'{name}' is {array.dtype}; a kernel takes {types}", parameter.span)
                record(parameter.dtype.name, FROM_NUMPY[array.dtype], parameter)
            for node, extent in zip(parameter.dimensions, array.shape, strict=True):
                expr = _simple_expression(node)
                if expr is not None and names_in(expr) <= unknown and (solution := solve(expr, extent, {})):
                    record(*solution, parameter)
        return {**{constant: value for constant, (value, _) in found.items()}, **given}


def _simple_expression(node: syntax.Node) -> Expr | None:
    if isinstance(node, syntax.Name):
        return node.name
    if isinstance(node, syntax.Literal) and isinstance(node.value, int):
        return node.value
    if isinstance(node, syntax.Binary) and node.operator in _OPERATORS:
        left, right = _simple_expression(node.left), _simple_expression(node.right)
        return None if left is None or right is None else (_OPERATORS[node.operator], left, right)
    return None
