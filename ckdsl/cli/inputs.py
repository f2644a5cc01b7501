"""The arguments of `ckdsl run` and `ckdsl tune`: read from files, or made up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click
import numpy as np

from ckdsl.cli import options
from ckdsl.errors import ArgumentError
from ckdsl.ir import opcodes
from ckdsl.ir.host import Number, solve
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import TensorAccess
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import BF16, BOOL, FROM_NUMPY, Data, DType, Shape
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.shapes import Sizes

# A size that is not given: long enough to leave a ragged tile where tiles are cut, and short elsewhere.
TILED_SIZE, OTHER_SIZE = 160, 2
RANDOM_INTEGERS = 4


def read_call(
    chosen: options.Selection, place: Mapping[str, Any], seed: int = 0
) -> tuple[Kernel, dict[str, Any], dict[str, Any]]:
    """The kernel that a command line describes, the constants that it sets, and every argument."""
    template, (constants, values) = chosen.template(), chosen.constants_and_inputs()
    values = {key: read_array(value) if isinstance(value, str) else value for key, value in values.items()}
    examples = {key: _as_example(value) for key, value in values.items()}
    kernel = template.specialize(**place, present=chosen.present, **constants | examples)
    return kernel, constants, _complete(kernel.function, values, np.random.default_rng(seed))


def _as_example(value: object) -> object:
    """A file's array as constants are inferred from it. A type that ckdsl lacks, such as float64, counts as 32-bit."""
    if not isinstance(value, np.ndarray) or value.dtype in FROM_NUMPY:
        return value
    if value.dtype.kind not in "fiu" and value.dtype != "V1":
        raise ArgumentError(f"an input file holds {value.dtype}, which is not a type of numbers that ckdsl has")
    return np.empty(value.shape, {"f": np.float32, "V": np.uint8}.get(value.dtype.kind, np.int32))


def _complete(function: Function, values: Mapping[str, Any], random: np.random.Generator) -> dict[str, Any]:
    """Every argument of the kernel, by the keyword that passes it."""
    signature = function.signature
    keywords = {name: name.rpartition(".")[2] for name in [*signature.tensors, *signature.scalars]}
    keywords |= {name: name for name in signature.sizes}
    given = {name: values[keyword] for name, keyword in keywords.items() if keyword in values}
    for name, value in given.items():
        tensor = signature.tensors.get(name)
        if tensor and not tensor.shape and isinstance(value, int | float):
            given[name] = np.array(float(value) if tensor.dtype.is_float else value)
        elif not isinstance(value, np.ndarray if tensor else int if name in signature.sizes else int | float):
            wanted = "a .npy file" if tensor else "an integer" if name in signature.sizes else "a number"
            raise ArgumentError(f"'{keywords[name]}' takes {wanted}")
    arrays = {name: adapt(x, signature.tensors[name]) for name, x in given.items() if name in signature.tensors}
    numbers = choose_numbers(function, arrays, {name: x for name, x in given.items() if name not in arrays})
    if numbers:
        click.echo("with " + ", ".join(f"{name}={number}" for name, number in numbers.items()))
    for name, tensor in signature.tensors.items():
        if name not in arrays:
            arrays[name] = make_tensor(tensor, numbers, random)
    return {keywords[name]: value for name, value in {**arrays, **numbers}.items()}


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
        return opcodes.cast(array.astype(np.float32), dtype)
    if array.dtype.kind in "iu" and dtype.is_integer and (array.astype(dtype.numpy) == array).all():
        return array.astype(dtype.numpy)
    return array


def choose_numbers(function: Function, arrays: Mapping[str, Data], given: Mapping[str, Number]) -> dict[str, Number]:
    """Every size and scalar: as given, as the arrays determine, or else made up."""
    signature, numbers = function.signature, dict(given)
    for name, scalar in signature.scalars.items():
        numbers.setdefault(name, (1.0 if scalar.dtype.is_float else 1) if scalar.default is None else scalar.default)
    shapes = [zip(signature.tensors[name].equations, array.shape, strict=False) for name, array in arrays.items()]
    solve([(expr, extent, None) for pairs in shapes for expr, extent in pairs], numbers)
    tiled = {
        op.tensor.packed if expr is op.tensor.shape[-1] and op.tensor.packed else expr
        for op in function.body.walk()
        if isinstance(op, TensorAccess)
        for expr, index in zip(op.tensor.shape, op.indices, strict=True)
        if index.dim is not None or index.gathers
    }
    return {name: TILED_SIZE if name in tiled else OTHER_SIZE for name in signature.sizes} | numbers


def make_tensor(tensor: Tensor, numbers: Mapping[str, Number], random: np.random.Generator) -> Data:
    shape = Sizes(numbers).shape_of(tensor)
    try:
        if tensor.packed is not None:
            return random.integers(0, 256, shape, np.uint8)
        return _poisoned(shape, tensor.dtype) if tensor.role == "out" else _random(shape, tensor.dtype, random)
    except (MemoryError, ValueError):
        raise ArgumentError(f"there is no memory for '{tensor.name}', of shape {shape}", tensor.span) from None


def _random(shape: Shape, dtype: DType, random: np.random.Generator) -> Data:
    if dtype.is_float:
        return opcodes.cast(random.standard_normal(shape, np.float32), dtype)
    return np.asarray(random.integers(0, 2 if dtype is BOOL else RANDOM_INTEGERS, shape)).astype(dtype.numpy)


def _poisoned(shape: Shape, dtype: DType) -> Data:
    """Values that a kernel is unlikely to write, so that what it misses shows."""
    poison: Any = np.nan if dtype.is_float else True if dtype is BOOL else np.iinfo(dtype.numpy).max - 90
    return np.full(shape, poison, dtype.numpy)
