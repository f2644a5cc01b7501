"""Finds out whether a rearrangement leaves every element in its lane, or at least in its wave.

The elements of its operands are numbered, one operand after another. A rearrangement is then an array of those numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckdsl.ir.nodes import Op, Value
from ckdsl.ir.ops import Concat, Extract, Permute, Shuffle
from ckdsl.ir.registers import Layout, count
from ckdsl.ir.types import Data
from ckdsl.ir.views import broadcast_array, constant_array

PADDING = -1


def numbered(tiles: Sequence[Value]) -> list[Data]:
    ends = np.cumsum([tile.type.elements for tile in tiles])
    return [np.arange(end - x.type.elements, end).reshape(x.shape) for x, end in zip(tiles, ends, strict=True)]


def rearranged(op: Op) -> Data | None:
    """For a concat, a reshape or an extract. That must be constant, and stay inside its tile."""
    if not isinstance(op, Extract):
        numbers = numbered(op.operands)
        return np.concatenate(numbers, op.axis) if isinstance(op, Concat) else numbers[0].reshape(op.result.shape)
    shape, coordinates = op.result.shape, []
    for index in op.indices:
        if (at := constant_array(index.offset)) is None or None in (index.lo.constant, index.hi.constant):
            return None
        if index.dim is not None:
            at = at + broadcast_array(index.step * np.arange(shape[index.dim]), (index.dim,), shape)
        if at.min() < index.lo.constant or at.max() >= index.hi.constant:
            return None
        coordinates.append(np.broadcast_to(at, shape))
    return np.asarray(np.ravel_multi_index(coordinates, op.operands[0].shape))


def in_registers(tiles: list[Value], numbers: Data, layout: Layout, may_shuffle: bool = False) -> Op | None:
    """The `permute` or `shuffle` that makes these elements in this layout, if there is one."""
    wanted = _as_held(numbers, layout)
    held = np.hstack([_as_held(own, tile.distribution) for tile, own in zip(tiles, numbered(tiles), strict=True)])
    places = [(position, r) for position, tile in enumerate(tiles) for r in range(tile.distribution.size)]
    if (registers := _registers(wanted, held)) is not None:
        return Permute(tiles, tuple(places[r] for r in registers))
    lanes, threads = count(layout.lanes), np.arange(len(held))
    for keep, flip in _exchanges(wanted[:lanes, 0], held[:lanes]) if may_shuffle else ():
        if (registers := _registers(wanted, held[threads & (keep - lanes) ^ flip])) is not None:
            return Shuffle(tiles, tuple(places[r] for r in registers), keep, flip)
    return None


def _as_held(numbers: Data, layout: Layout) -> Data:
    """A tile as [thread, register]."""
    padded = np.full(layout.extents, PADDING)
    padded[tuple(map(slice, numbers.shape))] = numbers
    coordinates = layout.thread_coordinates()[:, None] + layout.register_coordinates()
    return np.asarray(padded[np.unstack(coordinates, axis=-1)])


def _registers(wanted: Data, held: Data) -> list[int] | None:
    """For each wanted register, the held one that has its element in every thread."""
    found = []
    for column in wanted.T:
        real = column != PADDING
        thread = int(real.argmax())
        matches = np.flatnonzero(held[thread] == column[thread]) if real.any() else np.array([0])
        if not len(matches) or (held[real, matches[0]] != column[real]).any():
            return None
        found.append(int(matches[0]))
    return found


def _exchanges(wanted: Data, held: Data) -> list[tuple[int, int]]:
    """The `keep` and `flip` of the shuffle that would bring one wave its first register, judging by a few lanes."""
    bits = [1 << bit for bit in range(len(wanted).bit_length() - 1)]
    return [
        (sum(bit for bit in bits if wanted[bit] in (PADDING, held[flip ^ bit, register])), flip)
        for flip, register in np.argwhere(held == wanted[0]).tolist()[:1]
    ]
