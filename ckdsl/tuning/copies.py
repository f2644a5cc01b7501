"""Host copies of a call's arrays, on which the same builds run as on the originals."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckdsl.ir.types import Data
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.runtime.aliasing import byte_range
from ckdsl.runtime.arrays import Array, as_numpy
from ckdsl.runtime.driver import require_gpu
from ckdsl.runtime.execute import PlannedCall

_ALIGNMENT = 256
_POISON = 0xFF  # NaN in most floats, and -1 in integers


def room_for(array: Array) -> tuple[Array, Data]:
    """A host array with the same strides and variant, and the bytes that it spans.

    It starts at a cache line, as a GPU's allocation does. numpy's seldom do, which the cycle model would charge for.
    """
    low, high = byte_range(array)
    memory = np.empty(high - low + _ALIGNMENT, np.uint8)
    skip = (array.address % VECTOR_BYTES + low - memory.ctypes.data) % _ALIGNMENT
    room = replace(array, address=memory.ctypes.data + skip - low, gpu=None, writable=True, owner=memory)
    return room, memory[skip : skip + high - low]


def on_host(array: Array, stream: int) -> Array:
    if array.gpu is None:
        return array
    room, extent = room_for(array)
    if extent.size:
        require_gpu(array.gpu).download(array.address + byte_range(array)[0], extent, stream)
    return room


def copy_of(array: Array, keeps_values: bool) -> Array:
    """Without its values it is poisoned, or a candidate that wrote nothing could pass on an earlier call's result."""
    room, extent = room_for(array)
    extent[...] = 1 if array.dtype == bool else _POISON
    if keeps_values:
        as_numpy(room)[...] = as_numpy(array)
    return room


def emulated(call: PlannedCall) -> PlannedCall:
    """The call in the emulator, on copies, even if its arrays are on a GPU."""
    arrays = {name: copy_of(on_host(x, call.stream), True) for name, x in call.arrays.items()}
    own = {name: buffer for name, buffer in call.plan.buffers.items() if buffer.within is None}
    arrays |= {name: room_for(x)[0] for name, x in call.placeholders(own).items() if name in own}
    buffers = {name: replace(x, within=x.within or name) for name, x in call.plan.buffers.items()}
    plan = replace(call.plan, device="emulator", buffers=buffers)
    return replace(call, plan=plan, objects=arrays, arrays=arrays, stream=0)
