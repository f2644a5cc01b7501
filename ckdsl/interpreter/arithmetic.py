"""Elementwise operations and reductions, trapping what the language leaves undefined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckdsl.errors import KernelError
from ckdsl.ir.opcodes import OPCODES, compute
from ckdsl.ir.types import DType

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


def _exact(operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The operands in a type that one operation cannot overflow."""
    return [x.astype(np.int64 if dtype.size == 4 else object) if x.ndim else int(x) for x in operands]


def _narrowed(exact: Any, dtype: DType) -> Any:
    limit = 1 << (8 * dtype.size - 1)
    is_tile = isinstance(exact, np.ndarray)
    for number in (exact.min(), exact.max()) if is_tile else (exact,):
        if not -limit <= number < limit:
            advice = "i64 for a wider range, or u32 to wrap" if dtype.size == 4 else "u64 to wrap"
            raise KernelError(f"signed overflow: {number} does not fit in {dtype}; use {advice}")
    return exact.astype(dtype.numpy) if is_tile else dtype.numpy.type(exact)
