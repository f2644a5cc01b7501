"""What a call asks of a GPU, as data that names each array by its place in a list of addresses.

An action is issued at once, unless a `Recording` is open. That keeps it, to be issued for other addresses.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckdsl.runtime.arrays import Array, allocator, c_strides, describe
from ckdsl.runtime.driver import Driver, Function, MapShape
from ckdsl.runtime.reserve import reserve

# Where a recording pretends that its buffers lie. No real array is there.
_FIRST_BUFFER, _BUFFER_SPACING = 1 << 60, 1 << 50

Issue = Callable[[int], None]  # queues an action on a stream, in a thread where its device is current


class Launch(NamedTuple):
    function: Function
    shape: tuple[int, ...]  # the grid's and a workgroup's three extents, and the bytes of shared memory
    packer: struct.Struct
    values: tuple[Any, ...]  # the arguments, but for those that the next three name by position
    addresses: tuple[tuple[int, int, int], ...]  # position, place, offset
    tensor_maps: tuple[tuple[int, int, int, MapShape], ...]
    counter: int | None

    def at(self, driver: Driver, addresses: Sequence[int], counter: int) -> Issue:
        function, shape, packer, fixed, pointers, tensor_maps, counter_position = self
        values = [*fixed]
        for position, place, offset in pointers:
            values[position] = addresses[place] + offset
        for position, place, offset, map_shape in tensor_maps:
            values[position] = tensor_map(driver, addresses[place] + offset, map_shape)
        if counter_position is not None:
            values[counter_position] = counter
        return functools.partial(driver.enqueue, function, shape, packer.pack(*values))


class Fill(NamedTuple):
    place: int
    offset: int
    pattern: bytes
    elements: int

    def at(self, driver: Driver, addresses: Sequence[int], counter: int) -> Issue:
        return functools.partial(driver.fill, addresses[self.place] + self.offset, self.pattern, self.elements)


Action = Launch | Fill


def needs_counter(action: Action) -> bool:
    return isinstance(action, Launch) and action.counter is not None


@functools.lru_cache(maxsize=4096)
def tensor_map(driver: Driver, address: int, shape: MapShape) -> bytes:
    return driver.tensor_map(address, *shape)


class Immediate:
    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._addresses: list[int] = []

    def place(self, array: Array, is_written: bool) -> tuple[int, int]:
        """How an action names the array's address: a place, and an offset from the address there."""
        self._addresses.append(array.address)
        return len(self._addresses) - 1, 0

    def add(self, driver: Driver, action: Action) -> None:
        with driver.current():
            counter = reserve(driver).counter(self._stream) if needs_counter(action) else 0
            action.at(driver, self._addresses, counter)(self._stream)


class Unrecordable(Exception):
    """The call needs the host: it has host arrays, or waits for its result."""


@dataclass(frozen=True)
class Slot:
    """The `owner` of a recording's arrays, and so of their views."""

    place: int
    address: int


class Recording:
    """The call's own arrays have the first places, and the buffers that it makes have the rest."""

    def __init__(self, arrays: int, is_traced: bool) -> None:
        self.is_traced = is_traced  # then lengths stand for others too, for which these addresses mean nothing
        self.actions: list[Action] = []
        self.buffers: list[tuple[int, tuple[int, ...], np.dtype]] = []  # each with the place of its example
        self.used: set[int] = set()
        self.written: set[int] = set()
        self._arrays = arrays

    def place(self, array: Array, is_written: bool) -> tuple[int, int]:
        if not isinstance(slot := array.owner, Slot):
            raise Unrecordable
        self.used.add(slot.place)
        if is_written:
            self.written.add(slot.place)
        return slot.place, array.address - slot.address

    def add(self, driver: Driver, action: Action) -> None:
        self.actions.append(action)

    def allocate(self, example: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        slot = Slot(self._arrays + len(self.buffers), _FIRST_BUFFER + len(self.buffers) * _BUFFER_SPACING)
        self.buffers.append((self.place(example, False)[0], shape, dtype))
        return Array(dtype, shape, c_strides(shape), slot.address, example.gpu, True, slot)


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def queue_for(stream: int) -> Immediate | Recording:
    return RECORDING.get() or Immediate(stream)


def is_tracing() -> bool:
    return (recording := RECORDING.get()) is not None and recording.is_traced


def allocate(example: Any, shape: tuple[int, ...], dtype: np.dtype, stream: int) -> tuple[Any, Array]:
    """A new array of the example's kind, and its description."""
    if recording := RECORDING.get():
        array = recording.allocate(example, shape, dtype)
        return array, array
    made, _ = allocator(example, dtype)(shape, stream)
    return made, describe(made, stream)
