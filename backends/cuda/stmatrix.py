"""Instruction selection for writes: a 16-bit tile that lies as wgmma leaves its result goes by stmatrix.

write @ds, p    ->    store_matrices @ds, p
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.backends.cuda.ops import StoreMatrices
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Write
from ckdsl.ir.registers import Digit
from ckdsl.ir.shared import Vectors
from ckdsl.ir.views import buffer_of
from ckdsl.layout.buffers import coordinates_of, vectors_of


def select_stmatrix(function: Function, context: Context) -> Function:
    for block in function.blocks():
        block.ops = [(isinstance(op, Write) and _as_matrices(op)) or op for op in block.ops]
    return function


def by_rows(op: StoreMatrices) -> Write:
    """The write that has the same addresses."""
    return Write([op.operands[0], replace(op.operands[1], layout=op.layout)])


def _as_matrices(write: Write) -> StoreMatrices | None:
    view, tile = write.operands
    layout = tile.distribution
    is_replicated = any(digit.dim is None for digit in layout.waves + layout.lanes)
    if tile.dtype.size != 2 or layout.extents != tile.shape or is_replicated or len(layout.registers) < 3:
        return None
    pair, halves, top, *rest = layout.registers
    if (pair.size, pair.stride, halves.size, top.size % 2) != (2, 1, 2, 0) or len(layout.lanes) != 2:
        return None
    if layout.lanes[0] != Digit(4, pair.dim, 2):
        return None
    lanes = (layout.lanes[1], halves, replace(top, size=2))
    registers = (Digit(8, pair.dim, 1), Digit(top.size // 2, top.dim, 2 * top.stride), *rest)
    store = StoreMatrices(write.operands, replace(layout, lanes=lanes, registers=registers), span=write.span)
    offsets = buffer_of(view).layout.offsets(coordinates_of(by_rows(store)))
    return store if vectors_of(by_rows(store), offsets) == Vectors(8) else None
