"""How a tile comes to shared memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ckdsl.errors import Span

# direct: each lane loads its own piece, and a wave waits by counting. tma: one unit moves the tile, and signals.
Engine = Literal["direct", "tma"]


@dataclass(frozen=True)
class Staging:
    """The `staging` of the operation that makes the tile."""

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
