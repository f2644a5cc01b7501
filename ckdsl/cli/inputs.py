"""The arguments of `ckdsl run`: read from files, or made up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir import numerics
from ckdsl.ir.access import indices_of
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Function
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import BF16, BOOL, Data, DType, Shape
from ckdsl.runtime.binding import shape_of
from ckdsl.runtime.sizes import solve

# A size that is not given: long enough to leave a ragged tile where tiles are cut, and short elsewhere.
TILED_SIZE, OTHER_SIZE = 160, 2
RANDOM_INTEGERS = 4


def read_array(path: str) -> Data:
    try:
        array = np.load(path, allow_pickle=False)
    except (ValueError, EOFError):
        raise ArgumentError(f"{path} is not a .npy file of numbers") from None
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"{path} holds several arrays; save each with numpy.save")
    # .npy has no name for bf16, and saves it as two opaque bytes.
    return array.view(BF16.numpy) if array.dtype == "V2" else array


def adapt(array: Data, tensor: Tensor) -> Data:
    """A file's array in the tensor's type. Floats are rounded, and integers must fit."""
    dtype = tensor.dtype
    if array.dtype == "V1" and dtype.is_float and dtype.size == 1:
        return array.view(dtype.numpy)
    if array.dtype.kind == "f" and dtype.is_float and array.dtype != dtype.numpy:
        return numerics.cast(array.astype(np.float32), dtype)
    if array.dtype.kind in "iu" and dtype.is_integer and (array.astype(dtype.numpy) == array).all():
        return array.astype(dtype.numpy)
    return array


def choose_numbers(function: Function, arrays: Mapping[str, Data], given: Mapping[str, Number]) -> dict[str, Number]:
    """Every size and scalar: as given, as the arrays determine, or else made up."""
    signature, numbers = function.signature, dict(given)
    for name, scalar in signature.scalars.items():
        numbers.setdefault(name, (1.0 if scalar.dtype.is_float else 1) if scalar.default is None else scalar.default)
    for name, array in arrays.items():
        for expr, extent in zip(signature.tensors[name].shape, array.shape, strict=False):
            if solution := solve(expr, extent, numbers):
                numbers[solution[0]] = solution[1]
    tiled = {
        expr
        for op in function.body.walk()
        if "tensor" in op.attrs
        for expr, index in zip(op.attrs["tensor"].shape, indices_of(op), strict=True)
        if index.dim is not None or index.gathers
    }
    return {name: TILED_SIZE if name in tiled else OTHER_SIZE for name in signature.sizes} | numbers


def make_tensor(tensor: Tensor, numbers: Mapping[str, Number], random: np.random.Generator) -> Data:
    shape = shape_of(tensor, numbers)
    try:
        return _poisoned(shape, tensor.dtype) if tensor.role == "out" else _random(shape, tensor.dtype, random)
    except (MemoryError, ValueError):
        raise ArgumentError(f"there is no memory for '{tensor.name}', of shape {shape}", tensor.span) from None


def _random(shape: Shape, dtype: DType, random: np.random.Generator) -> Data:
    if dtype.is_float:
        return numerics.cast(random.standard_normal(shape, np.float32), dtype)
    return np.asarray(random.integers(0, 2 if dtype is BOOL else RANDOM_INTEGERS, shape)).astype(dtype.numpy)


def _poisoned(shape: Shape, dtype: DType) -> Data:
    """Values that a kernel is unlikely to write, so that what it misses shows."""
    poison: Any = np.nan if dtype.is_float else True if dtype is BOOL else np.iinfo(dtype.numpy).max - 90
    return np.full(shape, poison, dtype.numpy)
