"""A call as data: the buffers that it allocates, and the kernels that it launches.

A call of one kernel is a plan of one step. A plan follows from the options and from the types, shapes and strides of
the arrays, and its numbers may be symbols. Of an address it may ask only its alignment to 16 bytes, and whether another
is equal; the plan cache relies on that. It reads nothing from an array.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckdsl.errors import ArgumentError
from ckdsl.ir.host import Number
from ckdsl.ir.types import DType, Shape
from ckdsl.runtime.arrays import Array


class View(NamedTuple):
    """One of the call's arrays, with its axes rearranged. Nothing is copied."""

    name: str
    dtype: DType  # if it is narrower than the array's, the view takes each element's low bytes
    shape: Shape
    axes: tuple[int | None, ...]  # the array's axis that each runs along, or None for a stride of 0

    @staticmethod
    def whole(name: str, dtype: DType, shape: Shape) -> View:
        return View(name, dtype, shape, tuple(range(len(shape))))

    def arranged(self, *order: int | None) -> View:
        """Takes the axes in this order. None makes a new one of extent 1."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in order])
        return View(self.name, self.dtype, shape, tuple([None if axis is None else self.axes[axis] for axis in order]))

    def broadcast(self, shape: Shape) -> View:
        missing = len(shape) - len(self.shape)
        padded = self.arranged(*[None] * missing, *range(len(self.shape)))
        pairs = list(zip(padded.axes, padded.shape, shape, strict=False))
        if missing < 0 or any(axis is not None and have not in (want, 1) for axis, have, want in pairs):
            raise ArgumentError(f"'{self.name}' has the shape {self.shape}, which does not broadcast to {shape}")
        axes = tuple(axis if axis is not None and have == want else None for axis, have, want in pairs)
        return View(self.name, self.dtype, shape, axes)

    def of(self, array: Array) -> Array:
        step = array.dtype.itemsize // self.dtype.size
        strides = tuple([0 if axis is None else array.strides[axis] * step for axis in self.axes])
        return Array(self.dtype.numpy, self.shape, strides, array.address, array.gpu, array.writable, array.owner)


@dataclass(frozen=True)
class Buffer:
    """A contiguous array that the call makes."""

    dtype: DType
    shape: Shape
    fill: Number | None = None
    within: str | None = None  # the caller's array that lends it memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    file: str  # for one of the library's kernels, its file in `kernels/`
    kernel: str
    schedule: str | None
    constants: Mapping[str, object]
    arguments: Mapping[str, View | Number]


@dataclass(frozen=True)
class Plan:
    arch: str
    device: str
    debug: bool
    buffers: Mapping[str, Buffer]
    steps: tuple[Step, ...]  # in order, on one stream
    results: tuple[str, ...]  # buffers, or arrays of the caller's; an output that the kernel lacks is passed over
    example: str  # the array whose kind the buffers take

    def with_schedule(self, index: int, schedule: str | None) -> Plan:
        step = replace(self.steps[index], schedule=schedule)
        return replace(self, steps=(*self.steps[:index], step, *self.steps[index + 1 :]))
