"""What a kernel takes, once its constants are fixed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ckdsl.errors import Span
from ckdsl.ir.host import Expr, Number
from ckdsl.ir.types import DType


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    role: Literal["in", "inout", "out"] = "in"
    fill: Number | None = None  # an output that every launch fills first
    span: Span | None = field(default=None, compare=False)
    packed: Expr | None = None  # if its bytes hold e2m1: how many lie along the last axis

    @property
    def writable(self) -> bool:
        return self.role != "in"

    @property
    def equations(self) -> tuple[Expr, ...]:
        """Its shape, in the form from which sizes are solved."""
        return self.shape if self.packed is None else (*self.shape[:-1], ("div", self.packed, 2))


@dataclass(frozen=True)
class Scalar:
    name: str
    dtype: DType
    default: Number | None = None
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Requirement:
    condition: Expr
    message: str
    span: Span | None


@dataclass(frozen=True)
class Assertion:
    message: str
    span: Span | None


@dataclass
class Signature:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, Scalar] = field(default_factory=dict)
    sizes: list[str] = field(default_factory=list)  # run-time dimension names: i32, never negative
    requirements: list[Requirement] = field(default_factory=list)
    grid: list[Expr] = field(default_factory=list)  # programs along each axis; the first axis varies fastest
