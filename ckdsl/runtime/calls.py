"""Separates a Python call's arguments, constants and options, by the kernel's declaration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError, Span
from ckdsl.frontend import syntax
from ckdsl.frontend.elaborator import is_optional
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.symbols import concrete

OPTIONS = frozenset({"arch", "schedule", "device", "debug", "present", "stream", "general"})


@dataclass(slots=True)
class Call:
    declaration: Declaration
    values: dict[str, Any]  # the arguments by name; those bound to a function constant as 'CONSTANT.name'
    constants: dict[str, object]
    options: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    example: str = ""  # the array whose kind the outputs take
    gpu: int | None = None
    stream: int = 0

    @property
    def present(self) -> frozenset[str]:
        """The names that are passed and need not be: optional parameters, and those hidden in helpers."""
        declaration = self.declaration
        return frozenset(
            name for name in self.values if name in declaration.optional or name not in declaration.parameters
        )


@dataclass(frozen=True)
class Declaration:
    """The names in a kernel's signature as it is written, before any constant is known."""

    name: str
    span: Span
    parameters: Mapping[str, Span]  # and outputs
    positional: tuple[str, ...]
    tensors: tuple[str, ...]
    outputs: tuple[str, ...]
    optional: tuple[str, ...]
    constants: tuple[str, ...]
    tunable: tuple[str, ...]

    @staticmethod
    def of(kernel: syntax.Kernel) -> Declaration:
        everything = [*kernel.parameters, *kernel.outputs]
        return Declaration(
            kernel.name,
            kernel.span,
            parameters={each.name: each.span for each in everything},
            positional=tuple(each.name for each in kernel.parameters if not each.keyword_only),
            tensors=tuple(each.name for each in everything if each.dimensions is not None),
            outputs=tuple(each.name for each in kernel.outputs),
            optional=tuple(each.name for each in kernel.parameters if is_optional(each)),
            constants=tuple(each.name for each in kernel.constants),
            tunable=tuple(each.name for each in kernel.constants if each.tune),
        )

    @property
    def takes_stream(self) -> bool:
        """Whether the keyword `stream` is the option, which a name of the kernel's own would hide."""
        return "stream" not in self.parameters and "stream" not in self.constants

    def match(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> Call:
        if len(arguments) > len(self.positional):
            raise ArgumentError(
                f"{self.name}({', '.join(self.positional)}) takes {len(self.positional)} arguments by "
                f"position, not {len(arguments)}; outputs and constants are passed by keyword",
                self.span,
            )
        call = Call(self, dict(zip(self.positional, arguments, strict=False)), {}, {})
        for name, value in keywords.items():
            if name in call.values:
                raise ArgumentError(f"'{name}' is given twice", self.parameters[name])
            if name in self.constants and isinstance(value, Helper):
                call.constants[name] = value.closure
                call.values.update({f"{name}.{key}": argument for key, argument in value.arguments.items()})
            elif name in self.constants:
                call.constants[name] = concrete(value)
            elif name in OPTIONS and name not in self.parameters:
                call.options[name] = value
            else:
                call.values[name] = value
        call.values = {name: value for name, value in call.values.items() if value is not None}
        self._describe(call)
        return call

    def _describe(self, call: Call) -> None:
        objects = {
            name: value
            for name, value in call.values.items()
            if not isinstance(value, Real | np.generic)
            and (name in self.tensors or (name not in self.parameters and is_array(value)))
        }
        stream = call.options.get("stream")
        if stream is not None and (not isinstance(stream, int) or not 0 <= stream < 2**64):
            raise ArgumentError(f"'stream' is a stream's handle, as an integer, not {stream!r:.60}")
        call.stream = stream_of(objects.values()) if stream is None else stream
        for name, value in objects.items():
            try:
                array = call.arrays[name] = describe(value, call.stream)
            except ArgumentError as error:
                raise ArgumentError(f"'{name}': {error.message}", self.parameters.get(name)) from None
            if not call.example or (call.gpu is None and array.gpu is not None):
                call.example, call.gpu = name, array.gpu
            elif array.gpu is not None and array.gpu != call.gpu:
                raise ArgumentError(f"'{name}' is on GPU {array.gpu}, but an earlier argument is on GPU {call.gpu}")

    def tensors_named(self, names: object) -> frozenset[str]:
        """Reads the option `general`."""
        if not isinstance(names, tuple | list) or not all(isinstance(x, str) and x in self.tensors for x in names):
            raise ArgumentError(f"'general' lists some of {', '.join(sorted(self.tensors))}, not {names!r:.60}")
        return frozenset(names)
