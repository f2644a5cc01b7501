"""Parts of tiles that need no data to move: transposes and slices, and `view`s of shared buffers.

A view's axis i runs along its buffer's axis dims[i], from `origin`. With no dims, the buffer has one axis and the view
lies in it in row-major order. `ahead` counts iterations from the running one to the one whose stage it is, or is None
if that is not known; only the barrier and wait analyses read it.
"""

from __future__ import annotations

import math

import numpy as np

from ckdsl.ir.access import Index, indices_of
from ckdsl.ir.builder import Builder, Dims
from ckdsl.ir.nodes import Buffer, Op, Value
from ckdsl.ir.types import Data, Shape, Type


def is_transpose(op: Op) -> bool:
    """A broadcast that only reorders, adds or drops axes."""
    return (
        op.code == "broadcast"
        and bool(op.operands[0].shape)
        and op.operands[0].type.elements == op.result.type.elements
    )


def inverse(dims: Dims, rank: int) -> Dims:
    return tuple(dims.index(dim) if dim in dims else None for dim in range(rank))


def slice_origin(op: Op) -> Shape | None:
    """Where an `extract` starts, if it is a constant box that lies inside its tile and keeps every axis."""
    if op.code != "extract":
        return None
    origin = []
    for axis, index in enumerate(indices_of(op)):
        start, lo, hi = index.offset.constant, index.lo.constant, index.hi.constant
        if (
            None in (start, lo, hi)
            or (index.dim, index.step) != (axis, 1)
            or len(op.result.shape) != len(op.attrs["axes"])
        ):
            return None
        if not lo <= start <= hi - op.result.shape[axis]:
            return None
        origin.append(start)
    return tuple(origin)


def cut(b: Builder, tile: Value, dim: int, start: int, extent: int) -> Value:
    indices = [
        Index(b.const(start if axis == dim else 0), b.const(0), b.const(size), axis, 1)
        for axis, size in enumerate(tile.shape)
    ]
    return b.extract(tile, indices, (*tile.shape[:dim], extent, *tile.shape[dim + 1 :]))


def whole(b: Builder, buffer: Buffer, slot: Value | None = None, ahead: int | None = 0) -> Value:
    rank = len(buffer.shape)
    return part(b, buffer, buffer.shape, tuple(range(rank)), (0,) * rank, slot, ahead)


def part(
    b: Builder,
    buffer: Buffer,
    shape: Shape,
    dims: Dims | None,
    origin: Shape,
    slot: Value | None = None,
    ahead: int | None = 0,
) -> Value:
    type_ = Type(buffer.dtype, shape, shared=True)
    return b.value("view", [slot or b.const(0)], type_, buffer=buffer, dims=dims, origin=origin, ahead=ahead)


def buffer_of(view: Value) -> Buffer:
    buffer: Buffer = view.op.attrs["buffer"]
    return buffer


def views_of(op: Op) -> list[Value]:
    return [operand for operand in op.operands if operand.type.shared]


def steps_in_buffer(view: Value) -> Data:
    """The matrix that takes the view's coordinates to the buffer's, apart from the origin."""
    dims, shape = view.op.attrs["dims"], view.shape
    if dims is None:
        return np.array([[math.prod(shape[axis + 1 :])] for axis in range(len(shape))], np.int64).reshape(-1, 1)
    rank = len(buffer_of(view).shape)
    return np.array([[dim == axis for axis in range(rank)] for dim in dims], np.int64).reshape(-1, rank)


def in_buffer(view: Value, coordinates: Data) -> Data:
    return np.asarray(coordinates @ steps_in_buffer(view) + view.op.attrs["origin"])
