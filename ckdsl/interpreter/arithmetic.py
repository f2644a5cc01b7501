"""Elementwise operations and reductions, trapping what the language leaves undefined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckdsl.errors import KernelError
from ckdsl.ir.opcodes import OPCODES, compute
from ckdsl.ir.ops import Scan
from ckdsl.ir.types import F32, I32, SCALE_BLOCK, Data, DType

_MAY_OVERFLOW: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "neg": operator.neg,
    "abs": abs,
}


def elementwise(code: str, operands: list[Any], dtype: DType) -> Any:
    if code in ("floordiv", "mod") and not operands[1].all():
        raise KernelError("integer division by zero")
    if dtype.kind != "signed" or code not in _MAY_OVERFLOW:
        return compute(code, operands, dtype)
    return _narrowed(_MAY_OVERFLOW[code](*_exact(operands, dtype)), dtype)


def reduce(combine: str, tile: Any, axis: int, dtype: DType) -> Any:
    if combine == "add" and dtype.kind == "signed":
        return _narrowed(_exact([tile], dtype)[0].sum(axis), dtype)
    function: Any = OPCODES[combine].numpy
    return function.reduce(tile, axis, dtype=dtype.numpy)


def scan(op: Scan, operands: list[Any]) -> Any:
    """By doubling: each element takes in the one that is 1, 2, 4 and so on before it."""
    count, step = len(op.outputs), -1 if op.reverse else 1
    tiles = [np.moveaxis(np.asarray(tile), op.axis, 0)[::step] for tile in operands[:count]]
    for shift in (1 << bit for bit in range((len(tiles[0]) - 1).bit_length())):
        values = [*(tile[:-shift] for tile in tiles), *(tile[shift:] for tile in tiles), *operands[count:]]
        for code, dtype, sources in op.steps:
            values.append(elementwise(code, [values[source] for source in sources], dtype))
        later = [np.broadcast_to(values[output], values[0].shape) for output in op.outputs]
        tiles = [np.concatenate([tile[:shift], rest]) for tile, rest in zip(tiles, later, strict=True)]
    return np.moveaxis(tiles[op.index][::step], 0, op.axis)


def dot(a: Data, b: Data, acc: Data, *scales: Data) -> Any:
    """In f32, BLAS would round a row differently by its place in the tile. Products of i8 are exact in f64."""
    factors = [a.astype(np.float64), b.astype(np.float64)]
    for factor, scale, along_k in zip(factors, scales, (1, 0), strict=False):
        factor *= np.repeat(scale.astype(np.float64), SCALE_BLOCK, along_k)
    product = factors[0] @ factors[1]
    return (
        product.astype(np.float32) + acc if acc.dtype == F32.numpy else _narrowed(product.astype(np.int64) + acc, I32)
    )


def _exact(operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The operands in a type that one operation cannot overflow."""
    return [x.astype(np.int64 if dtype.size <= 4 else object) if x.ndim else int(x) for x in operands]


def _narrowed(exact: Any, dtype: DType) -> Any:
    limit = 1 << (8 * dtype.size - 1)
    is_tile = isinstance(exact, np.ndarray)
    for number in (exact.min(), exact.max()) if is_tile else (exact,):
        if not -limit <= number < limit:
            advice = f"i{2 * dtype.bits} for a wider range, or " * (dtype.size < 8) + f"u{dtype.bits} to wrap"
            raise KernelError(f"signed overflow: {number} does not fit in {dtype}; use {advice}")
    return exact.astype(dtype.numpy) if is_tile else dtype.numpy.type(exact)
