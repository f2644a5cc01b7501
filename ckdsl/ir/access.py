"""Which elements a load, store, copy or extract touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckdsl.ir.nodes import Op, Value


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
    """An access as an operation holds it: the trailing operands, and the `axes` attribute."""
    operands = [value for index in indices for value in (index.offset, index.lo, index.hi)]
    return operands, tuple((index.dim, index.step) for index in indices)


def leading_operands(op: Op) -> list[Value]:
    """The operands that are no part of the operation's access."""
    return op.operands[: len(op.operands) - 3 * len(op.attrs.get("axes", ()))]


def indices_of(op: Op) -> list[Index]:
    values = op.operands[len(leading_operands(op)) :]
    return [
        Index(offset, lo, hi, dim, step)
        for offset, lo, hi, (dim, step) in zip(values[::3], values[1::3], values[2::3], op.attrs["axes"], strict=True)
    ]


def boxes_of(op: Op) -> list[list[Index]]:
    """The accesses of a `copy`: one, or with {boxes} one for each so many rows, of which the last is the usual one."""
    if "boxes" not in op.attrs:
        return [indices_of(op)]
    length = 3 * len(op.attrs["axes"])
    ends = range(len(op.operands), 0, -length)[: op.operands[0].shape[0] // op.attrs["boxes"]]
    return [indices_of(replace(op, operands=op.operands[:end])) for end in reversed(ends)]


def accessed(op: Op) -> Value:
    """The tile that an access reads into or writes from."""
    return op.result if op.results else op.operands[0]
