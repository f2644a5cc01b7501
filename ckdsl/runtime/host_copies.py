"""Copies of host arrays on a GPU, with the same strides and alignment as the originals."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckdsl.runtime.aliasing import byte_range
from ckdsl.runtime.arrays import Array, as_numpy
from ckdsl.runtime.driver import Driver

_ALIGNMENT = 256  # of every device allocation


def upload(driver: Driver, host: Array, stream: int) -> Array:
    low, high = byte_range(host)
    memory = driver.allocate(high - low + _ALIGNMENT)
    start = memory.address + (host.address + low) % _ALIGNMENT
    extent = Array(np.dtype(np.uint8), (high - low,), (1,), host.address + low, None, False, host.owner)
    driver.upload(start, as_numpy(extent), stream)
    return replace(host, address=start - low, gpu=driver.number, owner=memory)


def download(driver: Driver, copy: Array, host: Array, stream: int) -> None:
    """Writes the elements of `host` alone: the gaps between them may belong to another argument."""
    low, high = byte_range(copy)
    extent = np.empty(high - low, np.uint8)
    driver.download(copy.address + low, extent, stream)
    as_numpy(host)[...] = as_numpy(replace(host, address=extent.ctypes.data - low, owner=extent))
