"""Reads and writes DLPack capsules, both the versioned kind and the legacy one."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from ckdsl.errors import ArgumentError

CUDA, ROCM = 2, 10
HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned by CUDA or ROCm
GPU_DEVICES = (CUDA, ROCM, 13)  # the last is CUDA's managed memory
VERSION = (1, 1)

_READ_ONLY = 1

# By DLPack's type code and bits.
_DTYPES: dict[tuple[int, int], np.dtype] = {
    **{(0, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): np.dtype(ml_dtypes.bfloat16),
    (6, 8): np.dtype(bool),
    (10, 8): np.dtype(ml_dtypes.float8_e4m3fn),
    (11, 8): np.dtype(ml_dtypes.float8_e4m3fnuz),
    (12, 8): np.dtype(ml_dtypes.float8_e5m2),
    (13, 8): np.dtype(ml_dtypes.float8_e5m2fnuz),
    (14, 8): np.dtype(ml_dtypes.float8_e8m0fnu),
}
CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}


class Tensor(ctypes.Structure):
    """DLTensor, with its two inner structs written out."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> np.dtype:
        dtype = _DTYPES.get((self.code, self.bits))
        if dtype is None or self.lanes != 1:
            raise ArgumentError(f"unsupported element type (DLPack code {self.code}, {self.lanes} x {self.bits} bits)")
        return dtype


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own, since the attributes of ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def request(producer: Any, device_type: int, stream: int) -> object:
    """A capsule of `producer`'s memory, which the producer makes safe to use on `stream`."""
    # On CUDA the protocol calls the default stream 1, and on ROCm 0.
    named = None if device_type in HOST_DEVICES else stream if device_type == ROCM else stream or 1
    try:
        return producer.__dlpack__(stream=named, max_version=VERSION)
    except TypeError:  # a producer from before version 1
        return producer.__dlpack__(stream=named)


def read(capsule: object) -> tuple[Tensor, bool]:
    """The capsule's tensor, in place, and whether it may be written.

    The capsule is left unconsumed, so it keeps the memory alive and its own destructor releases it.
    """
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), True
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major == VERSION[0]:
            return managed.tensor, not managed.flags & _READ_ONLY
    raise ArgumentError("its DLPack capsule is used up, or of a version that ckdsl does not know")
