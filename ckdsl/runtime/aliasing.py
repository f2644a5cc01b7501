"""Whether arrays share memory. The tests are exact, and look only at addresses, so they serve GPU arrays too."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ckdsl.runtime.arrays import Array, as_numpy

# The exact problem is NP-hard. Strides so tangled that this much work cannot settle them count as overlapping.
_MAX_WORK = 1_000_000


def byte_range(array: Array) -> tuple[int, int]:
    """The bytes from the array's lowest element to the end of its highest, relative to its address."""
    if 0 in array.shape:
        return 0, 0
    reaches = [stride * (extent - 1) for stride, extent in zip(array.strides, array.shape, strict=True)]
    size = array.dtype.itemsize
    return size * sum(min(reach, 0) for reach in reaches), size * (sum(max(reach, 0) for reach in reaches) + 1)


def overlap(a: Array, b: Array) -> bool:
    (a_low, a_high), (b_low, b_high) = byte_range(a), byte_range(b)
    return (
        a.gpu == b.gpu
        and a_low - b_high < b.address - a.address < a_high - b_low
        and _share(_addresses(a), _addresses(b))
    )


def overlaps_itself(array: Array) -> bool:
    if 0 in array.shape or _nested_length(array) is not None:
        return False
    # If two elements coincide, so do two whose indices are 0 up to the axis where they first differ.
    view = _addresses(array)
    return any(_share(view[(0,) * axis][:1], view[(0,) * axis][1:]) for axis in range(view.ndim))


def is_gapless(array: Array) -> bool:
    """Whether the elements fill one stretch of memory, in any order."""
    return _nested_length(array) == math.prod(array.shape)


def _nested_length(array: Array) -> int | None:
    """The elements that the array spans, if each stride clears all the smaller ones together."""
    length = 1
    axes = [(abs(stride), extent) for stride, extent in zip(array.strides, array.shape, strict=True) if extent != 1]
    for stride, extent in sorted(axes, key=lambda axis: axis[0]):
        if extent and stride < length:
            return None
        length += stride * (extent - 1)
    return length


def _addresses(array: Array) -> np.ndarray:
    """A numpy view that must never be read: the memory may be a GPU's."""
    return as_numpy(
        replace(array, shape=tuple(map(int, array.shape)), strides=tuple(map(int, array.strides)), gpu=None)
    )


def _share(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
