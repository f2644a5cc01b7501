"""Parts of tiles that need no data to move: transposes and slices, and `View`s of shared buffers."""

from __future__ import annotations

import math
from typing import TypeGuard

import numpy as np

from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Buffer, Const, Op, Value, View
from ckdsl.ir.opcodes import compute
from ckdsl.ir.ops import Arange, Broadcast, Elementwise, Extract, Index
from ckdsl.ir.types import Data, Dims, Shape, Type

DEEPEST_CONSTANT = 8  # operations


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


def is_strided_slice(op: Op) -> TypeGuard[Extract]:
    """Whether an `extract` takes constant slices, of any step, and single positions, which may be run-time ones."""
    return isinstance(op, Extract) and all(
        not index.gathers and (index.dim is None or index.offset.constant is not None) for index in op.indices
    )


def exchanged_axis(op: Op) -> int | None:
    """The axis along which a constant gather reorders its tile, as a step of a sorting network does."""
    if not isinstance(op, Extract) or op.result.shape != op.operands[0].shape:
        return None
    gathers = [axis for axis, index in enumerate(op.indices) if index.gathers]
    return gathers[0] if gathers and all(constant_array(value) is not None for value in op.operands[1:]) else None


def piece_of(op: Extract) -> Shape:
    """For a strided slice: the largest box that its tile can be cut into, so that the slice takes whole boxes."""

    def length(index: Index, extent: int) -> int:
        if index.dim is None:
            return 1
        start = index.offset.constant // index.step * index.step if index.step > 0 else 0
        return math.gcd(extent, start, op.result.shape[index.dim] * index.step)

    return tuple(map(length, op.indices, op.operands[0].shape))


def broadcast_array(tile: Data, dims: Dims, shape: Shape) -> Data:
    """What a `Broadcast` makes of numpy data."""
    order = sorted(range(tile.ndim), key=lambda axis: dims[axis] or 0)
    aligned = [extent if dim in dims else 1 for dim, extent in enumerate(shape)]
    return np.broadcast_to(tile.transpose(order).reshape(aligned), shape)


def constant_array(value: Value, depth: int = DEEPEST_CONSTANT) -> Data | None:
    """The elements of a value that is made from constants and `arange`s alone."""
    op = value.op
    if isinstance(op, Const | Arange):
        return np.array(op.value, value.dtype.numpy) if isinstance(op, Const) else np.arange(value.shape[0], dtype="i")
    if not depth or type(op) not in (Broadcast, Elementwise):
        return None
    operands = []
    for operand in op.operands:
        if (array := constant_array(operand, depth - 1)) is None:
            return None
        operands.append(array)
    if isinstance(op, Broadcast):
        return broadcast_array(operands[0], op.dims, value.shape)
    with np.errstate(all="ignore"):
        return np.broadcast_to(compute(op.code, operands, value.dtype), value.shape)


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
