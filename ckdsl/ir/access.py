"""Which elements a load, store, copy or extract touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckdsl.ir.nodes import Value


@dataclass(frozen=True)
class Index:
    """The coordinate along one axis of the source: `offset + step * (position along the tile's axis dim)`.

    `offset` is an i32 scalar, or for a gather an i32 tile of the accessed shape. An element whose coordinate lies
    outside `[lo, hi)` on any axis is not touched. Those two scalars never admit a coordinate outside the source.
    """

    offset: Value
    lo: Value
    hi: Value
    dim: int | None = None
    step: int = 0

    @property
    def gathers(self) -> bool:
        return bool(self.offset.shape)


Axes = tuple[tuple[int | None, int], ...]


def flatten(indices: Sequence[Index]) -> tuple[list[Value], Axes]:
    """An access as an operation holds it: the trailing operands, and its `axes`."""
    operands = [value for index in indices for value in (index.offset, index.lo, index.hi)]
    return operands, tuple((index.dim, index.step) for index in indices)
