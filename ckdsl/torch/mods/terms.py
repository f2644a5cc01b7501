"""A value of a mod, as .ckd text. Floats are all f32, and an integer is i32 wherever its bounds prove that it fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

Bounds = tuple[int, int]  # both included
Index = Sequence[str]
ROWS, KEYS, SCORE = "i", "j", "s"
STORED = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


class UntranslatableError(Exception):
    """Says what a mod does that has no form in .ckd."""


class Part(NamedTuple):
    """One summand of a gradient: `value`, placed at an index. Its axes take the places of the index's Nones."""

    place: Sequence[str | None]
    varies: frozenset[str]  # the index's
    value: Term


@dataclass(frozen=True)
class Term:
    """A mod's scalar is a tile in the kernel. So a value with axes of its own is never built, but read by element."""

    at: Callable[[Index], str]
    type: str  # bool, i32, i64 or f32
    shape: tuple[int, ...] = ()
    bounds: Bounds = (0, 1)  # of an integer or a bool
    varies: frozenset[str] = field(default_factory=frozenset)  # with the rows, the keys, the score itself
    number: float | None = None  # if it is a constant
    sizes: Sequence[str] | None = None  # its shape at run time, where the text need not depend on `shape`
    parts: Sequence[Part] | None = None  # if it is zero but for these

    def read(self, index: Index = (), to: str | None = None) -> str:
        """The element that broadcasting puts at this index, converted as torch would."""
        to = to or self.type
        if self.number is not None:
            return literal(self.number, to)
        own = index[len(index) - len(self.shape) :]
        text = self.at(["0" if size == 1 else at for at, size in zip(own, self.shape, strict=True)])
        if to == self.type:
            return text
        if to == "bool":
            return f"({text} != 0)"
        return f"{to}(trunc({text}))" if self.type == "f32" else f"{to}({text})"


def constant(number: float, shape: tuple[int, ...] = ()) -> Term:
    bounds = (0, 1) if isinstance(number, float) else (int(number), int(number))
    kind = "bool" if isinstance(number, bool) else "f32" if isinstance(number, float) else integer_type(bounds)
    return Term(lambda _: literal(number, kind), kind, shape, bounds, number=number)


def literal(number: float, to: str) -> str:
    if to == "bool":
        return "true" if number else "false"
    if to == "f32" and abs(number) > torch.finfo(torch.float32).max:
        number = math.copysign(math.inf, number)
    text = repr(float(number) if to == "f32" else int(number))
    return f"i64({text})" if to == "i64" else f"({text})" if text.startswith("-") else text


def bounds_of(dtype: torch.dtype) -> Bounds:
    return (
        (0, 1) if dtype is torch.bool or dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


def hull(*many: Bounds) -> Bounds:
    return min(low for low, _ in many), max(high for _, high in many)


def fits(bounds: Bounds, dtype: torch.dtype) -> bool:
    return hull(bounds, bounds_of(dtype)) == bounds_of(dtype)


def integer_type(bounds: Bounds) -> str:
    return "i32" if fits(bounds, torch.int32) else "i64"


def type_of(dtype: torch.dtype, bounds: Bounds) -> str:
    if dtype.is_complex:
        raise UntranslatableError("it makes a complex number")
    return "bool" if dtype is torch.bool else "f32" if dtype.is_floating_point else integer_type(bounds)
