"""The elements that one access touches, as numpy keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ckdsl.ir.ops import Axes
from ckdsl.ir.types import Data, Shape, cdiv


class Selection(NamedTuple):
    """`source[in_source]` and `tile.transpose(order)[in_tile]` are the same elements."""

    in_source: tuple[Any, ...]
    in_tile: Any
    order: tuple[int, ...]
    may_repeat: bool

    def of_tile(self, tile: Any) -> Data:
        return np.asarray(np.asarray(tile).transpose(self.order)[self.in_tile])

    def gather(self, source: Data, shape: Shape, fill: Any) -> Data:
        tile = np.full(shape, fill, source.dtype)
        tile.transpose(self.order)[self.in_tile] = source[self.in_source]
        return tile

    def places(self, shape: Shape) -> Data:
        """The row-major number of each element in the source."""
        grids = [np.broadcast_to(grid, shape)[self.in_source] for grid in np.indices(shape, sparse=True)]
        return np.asarray(np.ravel_multi_index(grids, shape) if shape else 0)

    def coordinates(self, shape: Shape, marked: Data) -> list[int]:
        """The place in the source of the first marked element."""
        return [int(x) for x in np.unravel_index(self.places(shape)[marked].flat[0], shape)]


def select(axes: Axes, operands: Sequence[Any], shape: Shape) -> Selection | None:
    """`operands` holds (offset, lo, hi) for each axis. None means that every element is outside."""
    order = tuple(dim for dim, _ in axes if dim is not None)
    if sorted(order) != list(range(len(shape))) or any(offset.ndim for offset in operands[::3]):
        return _scattered(axes, operands, shape)
    numbers = [int(operand) for operand in operands]
    in_source: list[int | slice] = []
    in_tile = []
    for (dim, step), offset, lo, hi in zip(axes, numbers[::3], numbers[1::3], numbers[2::3], strict=True):
        if dim is None:
            if not lo <= offset < hi:
                return None
            in_source.append(offset)
            continue
        nearest, farthest = (lo, hi - 1) if step > 0 else (hi - 1, lo)
        first, last = max(0, cdiv(nearest - offset, step)), min(shape[dim] - 1, (farthest - offset) // step)
        if first > last:
            return None
        stop = offset + (last + 1) * step
        in_source.append(slice(offset + first * step, stop if stop >= 0 else None, step))
        in_tile.append(slice(first, last + 1))
    return Selection((*in_source, ...), (*in_tile, ...), order, may_repeat=False)


def _scattered(axes: Axes, operands: Sequence[Any], shape: Shape) -> Selection | None:
    positions = np.indices(shape, np.int64, sparse=True)
    inside = np.ones(shape, bool)
    coordinates = []
    for (dim, step), offset, lo, hi in zip(axes, operands[::3], operands[1::3], operands[2::3], strict=True):
        coordinate = offset if dim is None else offset + step * positions[dim]
        inside &= (lo <= coordinate) & (coordinate < hi)
        coordinates.append(np.broadcast_to(coordinate, shape))
    if not inside.any():
        return None
    in_source = tuple(coordinate[inside] for coordinate in coordinates)
    return Selection(in_source, inside, tuple(range(len(shape))), may_repeat=True)
