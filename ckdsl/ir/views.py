"""Parts of tiles that need no data to move: transposes and slices, and `View`s of shared buffers."""

from __future__ import annotations

import math
from typing import TypeGuard

import numpy as np

from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Buffer, Op, Value, View
from ckdsl.ir.ops import Broadcast, Extract, Index
from ckdsl.ir.types import Data, Dims, Shape, Type


def is_transpose(op: Op) -> TypeGuard[Broadcast]:
    """A broadcast that only reorders, adds or drops axes."""
    return isinstance(op, Broadcast) and bool(op.dims) and op.operands[0].type.elements == op.result.type.elements


def inverse(dims: Dims, rank: int) -> Dims:
    return tuple(dims.index(dim) if dim in dims else None for dim in range(rank))


def slice_origin(op: Op) -> Shape | None:
    """Where an `extract` starts, if it is a constant box that lies inside its tile and keeps every axis."""
    if not isinstance(op, Extract) or op.axes != tuple((axis, 1) for axis in range(len(op.result.shape))):
        return None
    for index, extent in zip(op.indices, op.result.shape, strict=True):
        start, lo, hi = index.offset.constant, index.lo.constant, index.hi.constant
        if None in (start, lo, hi) or not lo <= start <= hi - extent:
            return None
    return tuple(index.offset.constant for index in op.indices)


def cut(b: Builder, tile: Value, dim: int, start: int, extent: int) -> Value:
    indices = [
        Index(b.const(start if axis == dim else 0), b.const(0), b.const(size), axis, 1)
        for axis, size in enumerate(tile.shape)
    ]
    return b.extract(tile, indices, (*tile.shape[:dim], extent, *tile.shape[dim + 1 :]))


def whole(b: Builder, buffer: Buffer, ahead: int | None = 0) -> Value:
    rank = len(buffer.shape)
    return part(b, buffer, buffer.shape, tuple(range(rank)), (0,) * rank, ahead)


def part(b: Builder, buffer: Buffer, shape: Shape, dims: Dims | None, origin: Shape, ahead: int | None = 0) -> Value:
    return b.value(View([b.const(0)], buffer, dims, origin, ahead), Type(buffer.dtype, shape, "shared"))


def buffer_of(view: Value) -> Buffer:
    return view.made_by(View).buffer


def dims_of(view: Value) -> Dims:
    """The buffer's axis that each of the view's runs along, if one does."""
    return view.made_by(View).dims or (None,) * len(view.shape)


def views_of(op: Op) -> list[Value]:
    return [operand for operand in op.operands if operand.type.shared]


def steps_in_buffer(view: Value) -> Data:
    """The matrix that takes the view's coordinates to the buffer's, apart from the origin."""
    dims, shape = view.made_by(View).dims, view.shape
    if dims is None:
        return np.array([[math.prod(shape[axis + 1 :])] for axis in range(len(shape))], np.int64).reshape(-1, 1)
    rank = len(buffer_of(view).shape)
    return np.array([[dim == axis for axis in range(rank)] for dim in dims], np.int64).reshape(-1, rank)


def in_buffer(view: Value, coordinates: Data) -> Data:
    return np.asarray(coordinates @ steps_in_buffer(view) + view.made_by(View).origin)
