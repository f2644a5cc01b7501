"""Copies of host arrays on a GPU, with the same strides and alignment as the originals."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ckdsl.runtime.aliasing import byte_range
from ckdsl.runtime.arrays import Array, allocator, as_numpy, current_stream, describe
from ckdsl.runtime.driver import Driver, require_gpu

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


def home_of(obj: Any) -> object:
    """Equal for the arrays of one library on one device."""
    return allocator(obj, np.dtype(np.int32))


def copy_beside(obj: Any, example: Any) -> Any:
    """A copy from the library of `example`, and on its device. It goes through the host, and so waits for the GPU."""
    source = describe(obj, stream := current_stream(obj))
    host = np.empty(source.shape, source.dtype)
    if source.gpu is None:
        host[...] = as_numpy(source)
    elif host.size:
        download(require_gpu(source.gpu), source, describe(host), stream)
    made, address = allocator(example, source.dtype)(source.shape, stream := current_stream(example))
    if (copy := describe(made, stream)).gpu is None:
        as_numpy(copy)[...] = host
    elif host.size:
        require_gpu(copy.gpu).upload(address, host, stream)
    return made
