"""Finds the stores that TMA can make. Each wave stores its own rows of the tile, an epilogue subtile at a time."""

from __future__ import annotations

import math
from collections import Counter

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import distinct_stores
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Atomic, Store, TensorAccess
from ckdsl.ir.registers import Digit, Layout
from ckdsl.ir.shared import NARROWEST_PANEL_BYTES
from ckdsl.ir.types import F32
from ckdsl.ir.variants import VECTOR_BYTES

SUBTILE_ROWS, WIDEST_SUBTILE_BYTES = 16, 128


def boxed_stores(function: Function, context: Context) -> set[Store]:
    """TMA's writes are ordered with no other access, so each must be its tensor's only one, or else add."""
    if not context.target.has_tma or context.fallback:
        return set()
    distinct = distinct_stores(function)
    accesses = Counter(op.tensor.name for op in function.body.find(TensorAccess))

    def qualifies(op: Store) -> bool:
        tensor = op.tensor
        if accesses[tensor.name] > 1 or not context.is_box(op):
            return False
        row = tensor.shape[context.variant[tensor.name] or 0]
        if isinstance(row, int) and row * tensor.dtype.size % VECTOR_BYTES:
            return False
        if isinstance(op, Atomic):
            return op.only_adds and tensor.dtype is F32
        return tensor.dtype.size in (2, 4) and op in distinct

    return {op for op in function.body.find(Store) if qualifies(op)}


def subtile_columns(
    op: TensorAccess, layout: Layout, context: Context, row_bytes: int = WIDEST_SUBTILE_BYTES
) -> int | None:
    """The width of a boxed store's subtiles, if its tile has no padding and lies as wgmma leaves its result."""
    tile, columns = op.tile, context.inner_dim(op)
    rows = next(index.dim for index in op.indices if index.dim not in (None, columns))
    dense = next(axis for axis, index in enumerate(op.indices) if index.dim == columns)
    # Padding that lies past the tensor's end is never stored.
    fills_rows = op.indices[dense].offset.constant == 0 and op.tensor.shape[dense] == tile.shape[columns]
    if (
        any(layout.extents[dim] != tile.shape[dim] for dim in ([rows] if fills_rows else [rows, columns]))
        or any(digit.dim is None for digit in layout.waves)
        or layout.lanes != (Digit(4, columns, 2), Digit(8, rows, 1))
        or layout.registers[:2] != (Digit(2, columns, 1), Digit(2, rows, 8))
        or [(digit.dim, digit.stride) for digit in layout.registers[2:3]] != [(columns, 8)]
    ):
        return None
    width = math.gcd(8 * layout.registers[2].size, row_bytes // tile.dtype.size)
    return width if width * tile.dtype.size >= NARROWEST_PANEL_BYTES else None
