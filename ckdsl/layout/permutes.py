"""Finds out whether a rearrangement leaves every element in its lane."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckdsl.ir.nodes import Op, Value
from ckdsl.ir.ops import Concat, Reshape
from ckdsl.ir.registers import Layout
from ckdsl.ir.types import Data
from ckdsl.ir.views import slice_origin

Sources = tuple[tuple[int, int], ...]
OUTSIDE = -1


def _as_held(numbers: Data, layout: Layout) -> Data:
    """A tile as [thread, register], with OUTSIDE for padding."""
    padded = np.full(layout.extents, OUTSIDE)
    padded[tuple(map(slice, numbers.shape))] = numbers
    coordinates = layout.thread_coordinates()[:, None] + layout.register_coordinates()
    return np.asarray(padded[np.unstack(coordinates, axis=-1)])


def _rearranged(op: Op, arrays: list[Data]) -> Data:
    if isinstance(op, Concat):
        return np.concatenate(arrays, op.axis)
    if isinstance(op, Reshape):
        return arrays[0].reshape(op.result.shape)
    box = zip(slice_origin(op) or (), op.result.shape, strict=True)
    return arrays[0][tuple(slice(start, start + extent) for start, extent in box)]


def register_sources(operands: Sequence[Value], layout: Layout, op: Op | None) -> Sources | None:
    """For each register of the result, the (operand, register) that holds its element in every lane, if there is one.

    `op` is a concat, a reshape or a slice. With none, one tile only changes its layout.
    """
    ends = np.cumsum([operand.type.elements for operand in operands])
    numbers = [np.arange(end - x.type.elements, end).reshape(x.shape) for x, end in zip(operands, ends, strict=True)]
    wanted = _as_held(_rearranged(op, numbers) if op else numbers[0], layout)
    held = np.hstack([_as_held(n, x.distribution) for x, n in zip(operands, numbers, strict=True)])
    places = [(position, r) for position, operand in enumerate(operands) for r in range(operand.distribution.size)]
    sources = []
    for column in wanted.T:
        real = column != OUTSIDE
        thread = int(real.argmax())
        matches = np.flatnonzero(held[thread] == column[thread]) if real.any() else np.array([0])
        if not len(matches) or (held[real, matches[0]] != column[real]).any():
            return None
        sources.append(places[matches[0]])
    return tuple(sources)
