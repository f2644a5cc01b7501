"""Reads a call's arguments into a cache key and a list of numbers. This runs on every call, so it is written for speed.

The key holds names, types, devices, alignments and options. The numbers are the numeric arguments, and then each
array's extents and strides. A plan follows from the two, and from which arrays start at one address.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.frontend.objects import Closure
from ckdsl.ir.types import DType
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.runtime import autograd
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.helper import Helper

_PLAIN = frozenset({str, bool, type(None)})
_ARRAY_TYPES: set[type] = set()  # those seen so far that can be on a GPU


def read_values(values: Iterable[Any], key: list[object], numbers: list[int | float], arrays: list[Any]) -> bool:
    """False if there is a numpy array, or anything else that only the executor knows."""
    for value in values:
        kind = type(value)
        key.append(kind)
        if kind in _ARRAY_TYPES:
            arrays.append(value)
        elif kind in _PLAIN:
            key.append(value)
        elif _is_number(value):
            numbers.append(value)
        elif kind is Helper:
            key += value.closure, *value.arguments
            if not read_values(value.arguments.values(), key, numbers, arrays):
                return False
        elif kind in (tuple, list) and all(type(item) is int or type(item) in _PLAIN for item in value):
            key.append(repr(value))
        elif isinstance(value, np.ndarray):
            return False
        elif isinstance(value, float | np.generic):
            key.append(np.asarray(value).tobytes())
        elif isinstance(value, int | str | type | np.dtype | DType | Closure) or kind.__name__ == "dtype":
            key.append(value)
        elif is_array(value):
            _ARRAY_TYPES.add(kind)
            arrays.append(value)
        else:
            return False
    return True


def _is_number(value: Any) -> bool:
    """0.0 and -0.0 are equal, and yet differ in what they do, so they go in the key as bytes."""
    return type(value) is int or (type(value) is float and value != 0)


# The two readers add their arrays to a key and its numbers alike. They give the addresses, the stream, and
# whatever keeps the memory alive.


def read_torch_tensors(
    arrays: list[Any], key: list[object], numbers: list[int | float]
) -> tuple[list[int], int, Any] | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    kinds, forward_ad, current_stream = _torch_parts(torch)
    extents, addresses = [], []
    facts: list[object] = []
    if forward_ad._current_level >= 0:  # some tensor may have a tangent
        return None
    try:
        for x in arrays:
            if type(x) not in kinds or not x.is_cuda or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                return None
            addresses.append(address := x.data_ptr())
            extents += x.shape
            extents += x.stride()
            facts += x.dtype, (ordinal := x.get_device()), address % VECTOR_BYTES, len(extents)
    except RuntimeError:  # it is sparse, or nested
        return None
    key += facts
    numbers += extents
    return addresses, current_stream(ordinal), None


@functools.cache
def _torch_parts(torch: Any) -> tuple[Any, Any, Any]:
    """Looked up once. A CPU build has no streams, and no tensor that would ask for one."""
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return {torch.Tensor, torch.nn.Parameter}, torch.autograd.forward_ad, current_stream


def read_arrays(
    arrays: list[Any], stream: Any, key: list[object], numbers: list[int | float]
) -> tuple[list[int], int, Any] | None:
    if any(map(autograd.needs_gradient, arrays)):
        return None
    if stream is None:
        stream = stream_of(arrays)
    elif type(stream) is not int or not 0 <= stream < 2**64:
        return None
    try:
        described = [describe(obj, stream) for obj in arrays]
    except ArgumentError:
        return None
    for x in described:
        if x.gpu is None:
            return None
        numbers += x.shape
        numbers += x.strides
        key += x.writable, x.dtype, x.gpu, x.address % VECTOR_BYTES, len(numbers)
    return [x.address for x in described], stream, described


def replaced(value: Any, numbers: Iterator[Any], arrays: Iterator[Array]) -> object:
    """An argument with its numbers and arrays taken from these, in the order in which `read_values` met them."""
    if isinstance(value, Helper):
        return replace(value, arguments={name: replaced(x, numbers, arrays) for name, x in value.arguments.items()})
    return next(arrays) if type(value) in _ARRAY_TYPES else next(numbers) if _is_number(value) else value
