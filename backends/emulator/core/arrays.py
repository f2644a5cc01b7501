"""Gathers, scatters and atomic updates on flat byte buffers. Every address space is built on these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# Takes the old bytes and the operand's bytes, both [n, size], and gives the new bytes.
Update = Callable[[Array, Array], Array]


class Transfer(NamedTuple):
    """What an instruction asks of memory, for each lane: a load, with `data` a store, and with `update` an atomic."""

    size: int
    data: Array | None = None  # bytes, [wave, lane, ...]
    update: Update | None = None
    direct: bool = False  # whether a store to LDS brings its data straight from global memory
    slack: int = 1  # a load may run on past an array's end, to a multiple of this

    @property
    def found_size(self) -> int:
        """How many bytes come back. A store gets none."""
        return self.size if self.data is None or self.update else 0

    def apply(self, buffer: Array, offsets: Array, values: Array | None) -> Array:
        """Do it at n offsets, with those lanes' part of `data`. Returns [n, found_size] bytes."""
        if values is None:
            return gather(buffer, offsets, self.size)
        if self.update:
            return _update_in_turn(buffer, offsets, self.size, values, self.update)
        scatter(buffer, offsets, values)
        return values[:, :0]


def alignment(offsets: Array, size: int) -> int:
    """The largest power of two that divides `size` and every offset."""
    bits = int(np.bitwise_or.reduce(offsets, axis=None)) | size
    return bits & -bits


def gather(buffer: Array, offsets: Array, size: int) -> Array:
    """The `size` bytes at each of n offsets, as [n, size]."""
    if alignment(offsets, size) == size:
        found = _aligned_items(buffer, size).take(offsets >> (size.bit_length() - 1))
    else:
        found = _sliding_items(buffer, size)[offsets]
    return found.view(np.uint8).reshape(-1, size)


def scatter(buffer: Array, offsets: Array, data: Array) -> None:
    """Write [n, size] bytes. Where offsets repeat, the last one wins."""
    size = data.shape[1]
    items = np.ascontiguousarray(data).view(f"V{size}").ravel()
    if alignment(offsets, size) == size:
        _aligned_items(buffer, size).put(offsets >> (size.bit_length() - 1), items)
    else:
        _sliding_items(buffer, size)[offsets] = items


def _update_in_turn(buffer: Array, offsets: Array, size: int, operand: Array, update: Update) -> Array:
    """Apply an atomic update at each offset, in order where offsets repeat. Returns what each one found."""
    order = np.argsort(offsets, kind="stable")
    ordered = offsets[order]
    turn = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    by_turn = order[np.argsort(turn, kind="stable")]
    found = np.empty((len(offsets), size), np.uint8)
    for chosen in np.split(by_turn, np.cumsum(np.bincount(turn))[:-1]):
        found[chosen] = old = gather(buffer, offsets[chosen], size)
        scatter(buffer, offsets[chosen], update(old, operand[chosen]))
    return found


def pick(values: Array, active: Array | None) -> Array:
    """Flatten [wave, lane, ...] to the active lanes. None means that all are."""
    return values.reshape(-1, *values.shape[2:]) if active is None else values[active]


def spread(values: Array, shape: tuple[int, ...], active: Array | None) -> Array:
    """The inverse of `pick` for [n, size] bytes, with zeros in the idle lanes."""
    if active is None:
        return values.reshape(*shape, values.shape[1])
    full = np.zeros((*shape, values.shape[1]), np.uint8)
    full[active] = values
    return full


def narrow(active: Array | None, condition: Array) -> Array | None:
    """The active lanes that also meet a condition."""
    both = condition if active is None else active & condition
    return None if both.all() else both


def _aligned_items(buffer: Array, size: int) -> Array:
    return np.ndarray((len(buffer) // size,), f"V{size}", buffer)


def _sliding_items(buffer: Array, size: int) -> Array:
    return np.ndarray((max(len(buffer) - size + 1, 0),), f"V{size}", buffer, strides=(1,))
