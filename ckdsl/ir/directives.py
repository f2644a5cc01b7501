"""What a schedule asks for, once inheritance and the target's sections are resolved, and what is made of it."""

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


# direct: each lane loads its own piece, and a wave waits by counting. tma: one unit moves the tile, and signals.
# warpgroup: the producer's lanes load the pieces, which signal as TMA does.
Engine = Literal["direct", "tma", "warpgroup"]


@dataclass(frozen=True)
class Staging:
    """How a tile comes to shared memory or to registers: its `Placement`, with all that it left open decided."""

    name: str
    shared: bool
    inner: int = 0  # the axis that is contiguous in shared memory
    outer: int = 0  # the axis that is contiguous where the tile comes from
    engine: Engine | None = None  # None: through registers
    stages: int = 1
    prefetch: int = 0  # iterations by which a load into registers, or a copy into a single buffer, runs ahead
    slices: int = 1
    # The schedule's line, when it asked for the stages; they are then an error to give up.
    demanded: Span | None = field(default=None, repr=False)

    def __str__(self) -> str:
        counts = {"stages": self.stages > 1, "prefetch": self.prefetch > 0, "slices": self.slices > 1}
        options = [f"{name} {getattr(self, name)}" for name, is_set in counts.items() if is_set]
        return f"({', '.join(filter(None, ['shared' if self.shared else 'registers', self.engine, *options]))})"
