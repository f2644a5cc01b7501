"""A library call as data: the buffers that it needs, and the kernels that it launches.

A plan follows from the options and from the types, shapes and strides of the arrays. Of an address it may ask
only its alignment to 16 bytes, and whether another is equal; warm calls rely on that. It reads nothing from an array.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ckdsl.errors import ArgumentError
from ckdsl.ir.host import Number
from ckdsl.ir.types import DType, Shape
from ckdsl.library.sources import library_file
from ckdsl.runtime import autograd
from ckdsl.runtime.arrays import Array, c_strides
from ckdsl.runtime.gpu_launch import fill_array
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.queues import allocate

# Saved libraries hold kernels that later plans launch. Add 1 when an argument or constant keeps its name and its shape
# but changes its meaning.
CONTRACT = 1


class View(NamedTuple):
    """One of the call's arrays, with its axes rearranged. Nothing is copied."""

    name: str
    dtype: DType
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
        if missing < 0 or any(have not in (1, want) for have, want in zip(padded.shape, shape, strict=True)):
            raise ArgumentError(f"'{self.name}' has the shape {self.shape}, which does not broadcast to {shape}")
        axes = [
            axis if have == want else None for axis, have, want in zip(padded.axes, padded.shape, shape, strict=True)
        ]
        return View(self.name, self.dtype, shape, tuple(axes))

    def of(self, array: Array) -> Array:
        strides = tuple([0 if axis is None else array.strides[axis] for axis in self.axes])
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
    """One launch of a kernel in the library's file `file`.ckd."""

    file: str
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
    results: tuple[str, ...]  # buffers, or arrays of the caller's
    example: str  # the array whose kind the buffers take


class Request(NamedTuple):
    """A call of one of the library's functions, as it was written."""

    function: str
    arguments: Mapping[str, Any]


class Launcher(Protocol):
    """Takes a step's arguments, and launches its kernel."""

    def __call__(self, /, *arguments: object, **keywords: object) -> Any: ...

    def writes(self, parameter: str) -> bool: ...


@dataclass(frozen=True)
class PlannedCall:
    """A plan, with the arrays that it was made for."""

    plan: Plan
    objects: Mapping[str, Any] = field(repr=False)  # as the caller gave them
    arrays: Mapping[str, Array]
    stream: int
    request: Request | None = field(default=None, repr=False)
    prebuilt: Sequence[Launcher] | None = None  # for each step

    def run(self) -> Any:
        """Launches the kernels. Gives None, the one result, or a tuple of them."""
        autograd.refuse_gradients(self.objects)
        autograd.mark_written(self.objects.get(name) for name in self._written())
        objects, arrays = self._allocate()
        for name, buffer in self.plan.buffers.items():
            if buffer.fill is not None:
                fill_array(arrays[name], buffer.fill, self.stream)
        for index, step in enumerate(self.plan.steps):
            arguments = self._arguments(step, arrays)
            if self.prebuilt is None:
                library_file(step.file)[step.kernel](**arguments, **self._choices(step))
            else:
                self.prebuilt[index](**arguments)
        results = tuple([objects[name] for name in self.plan.results])
        return results if len(results) > 1 else results[0] if results else None

    def kernels(self) -> list[Kernel]:
        """The kernel of each step, which is built when its source, binary or resources are first read."""
        arrays = self._allocate()[1]
        return [
            library_file(step.file)[step.kernel].specialize(**self._arguments(step, arrays), **self._choices(step))
            for step in self.plan.steps
        ]

    def _written(self) -> Iterator[str]:
        """The names of the arrays that some step writes, and of those that lend their memory."""
        for index, step in enumerate(self.plan.steps):
            kernel = library_file(step.file)[step.kernel] if self.prebuilt is None else self.prebuilt[index]
            yield from (x.name for name, x in step.arguments.items() if isinstance(x, View) and kernel.writes(name))
        yield from (buffer.within for buffer in self.plan.buffers.values() if buffer.within)

    def _allocate(self) -> tuple[dict[str, Any], dict[str, Array]]:
        objects, arrays = dict(self.objects), dict(self.arrays)
        for name, buffer in self.plan.buffers.items():
            dtype, shape = buffer.dtype.numpy, buffer.shape
            if buffer.within is not None:
                lender = arrays[buffer.within]
                arrays[name] = Array(dtype, shape, c_strides(shape), lender.address, lender.gpu, True, lender.owner)
                continue
            try:
                objects[name], arrays[name] = allocate(objects[self.plan.example], shape, dtype, self.stream)
            except (MemoryError, ValueError):
                raise ArgumentError(f"there is no memory for '{name}', of shape {shape}") from None
        return objects, arrays

    def _arguments(self, step: Step, arrays: Mapping[str, Array]) -> dict[str, object]:
        return {
            **{name: x.of(arrays[x.name]) if isinstance(x, View) else x for name, x in step.arguments.items()},
            "device": self.plan.device,
            "stream": self.stream,
            "debug": self.plan.debug,
        }

    def _choices(self, step: Step) -> dict[str, object]:
        return {**step.constants, "schedule": step.schedule, "arch": self.plan.arch}
