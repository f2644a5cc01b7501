"""Stops at what the language allows, but is often where a mistake first shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.errors import KernelError
from ckdsl.ir import ops
from ckdsl.ir.nodes import Op


@dataclass(frozen=True)
class Traps:
    nan: bool = False
    index: bool = False


TRAPS: ContextVar[Traps | None] = ContextVar("traps", default=None)


@contextmanager
def trap(*, nan: bool = True, index: bool = True) -> Iterator[None]:
    """Inside it, the interpreter stops at the first NaN that an operation makes, and at a scalar index that is outside
    its tensor or view. Kernels for other targets run as usual."""
    token = TRAPS.set(Traps(nan, index))
    try:
        yield
    finally:
        TRAPS.reset(token)


def check_nan(op: Op, operands: Sequence[Any], result: Any) -> None:
    """A NaN that was loaded, written as `nan` or handed on is not one that the operation made."""
    is_arithmetic = isinstance(op, ops.Elementwise | ops.Reduce | ops.Scan | ops.Dot) and op.code != "bitcast"
    if not (is_arithmetic and op.result.dtype.is_float and (made := np.isnan(result)).any()):
        return
    for position, given in enumerate(map(np.isnan, operands)):
        if isinstance(op, ops.Dot) and position != 2:
            given = given.any(1 - position % 3 % 2, keepdims=True)
        elif isinstance(op, ops.Reduce | ops.Scan) and given.ndim:
            given = given.any(op.axis, keepdims=isinstance(op, ops.Scan))
        made = made & ~given
    if made.any():
        first = tuple(int(x) for x in np.argwhere(made)[0])
        sources = [str(np.broadcast_to(x, made.shape)[first]) for x in operands if isinstance(op, ops.Elementwise)]
        what = f"{op.code}({', '.join(sources)})" if sources else f"this {op.code}"
        raise KernelError(f"{what} makes a NaN" + f", at {list(first)} of a {op.result.type}" * bool(first))


def check_index(op: ops.TensorAccess, operands: Sequence[Any]) -> None:
    bounds = operands[len(op.leading) :]
    for axis, (index, offset, lo, hi) in enumerate(zip(op.indices, *(bounds[n::3] for n in range(3)), strict=True)):
        if index.dim is None and not index.gathers and not lo <= offset < hi:
            raise KernelError(f"the index {offset} is outside {lo}:{hi}, along axis {axis} of '{op.tensor.name}'")
