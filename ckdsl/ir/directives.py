"""What a schedule asks for, once inheritance and the target's sections are resolved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from ckdsl.errors import Span

T = TypeVar("T")
MAX_STAGES = 8


@dataclass(frozen=True)
class Placement:
    """`kt in shared, async, stages 2 over j, slices 4`"""

    name: str
    space: Literal["registers", "shared"]
    asynchronous: bool = False
    stages: int = 1
    over: str | None = None
    slices: int = 1
    transposed: bool = False  # stored as it is loaded, and transposed by the hardware as a dot reads it
    split: int | None = None  # the axis that the waves divide between them
    span: Span | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        options = {
            "async": self.asynchronous,
            f"stages {self.stages}" + (f" over {self.over}" if self.over else ""): self.stages > 1 or self.over,
            f"slices {self.slices}": self.slices > 1,
            "transposed": self.transposed,
            f"split {self.split}": self.split is not None,
        }
        return f"({', '.join([self.space, *(text for text, is_set in options.items() if is_set)])})"


@dataclass(frozen=True)
class Setting(Generic[T]):
    value: T
    span: Span | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Schedule:
    """Whatever is left unsaid, the compiler chooses."""

    name: str = "automatic"
    constants: Mapping[str, Setting[Any]] = field(default_factory=dict)  # `BM = 64`, for constants marked `tune`
    placements: Mapping[tuple[str, str], Placement] = field(default_factory=dict)  # keyed as Function.bindings is
    waves: Setting[int] | None = None  # `waves 8`
    matrix: Setting[int] | None = None  # `matrix 16`: rows of the matrix instruction
    producer: Setting[bool] | None = None  # `producer on`, `producer off`
    persistent: Setting[bool] | None = None  # `persistent off`: a workgroup for each program, even with a producer
    overlap: Setting[bool] | None = None  # `overlap off`: each dot is waited for at once
    order: Setting[str] | None = None  # `order descending`: the order in which the grid's programs start
    groups: Setting[int] | None = None  # `groups 2`: half the waves run one phase behind the others
