"""Makes stores asynchronous through TMA. Each wave has its own part of the epilogue buffer, so they need no barrier.

store acc, o[...]    ->    if the tile is whole: tma_store acc, @epilogue_buffer, o[...]
                           else: store acc, o[...]
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.ir import affine, views
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value
from ckdsl.ir.ops import Atomic, Store, TmaStore
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.shared import row_major
from ckdsl.ir.types import U8
from ckdsl.layout.subtiles import SUBTILE_ROWS, WIDEST_SUBTILE_BYTES, boxed_stores, subtile_columns
from ckdsl.schedule.allocate import planned_bytes

SWIZZLE_PERIOD = 1024


def use_tma_stores(function: Function, context: Context) -> Function:
    stores = boxed_stores(function, context)
    for row_bytes in (WIDEST_SUBTILE_BYTES, WIDEST_SUBTILE_BYTES // 2):
        widths = {op: subtile_columns(op, op.operands[0].distribution, context, row_bytes) for op in stores}
        if fitting := {op: width for op, width in widths.items() if width}:
            stored_by_tma = _TmaStores(function, fitting, row_bytes).run()
            if planned_bytes(stored_by_tma) <= context.target.shared_bytes:
                return stored_by_tma
    return function


class _TmaStores(Rewriter):
    def __init__(self, source: Function, widths: dict[Store, int], row_bytes: int) -> None:
        super().__init__(source)
        self.widths = widths
        shape, first = (
            (source.waves, SUBTILE_ROWS * row_bytes),
            next(op for op in source.body.walk() if op in widths),
        )
        self.epilogue_buffer = Buffer(
            "epilogue_buffer", U8, shape, first.span, replace(row_major(shape, U8), alignment=SWIZZLE_PERIOD)
        )

    def visit(self, op: Op) -> None:
        if not isinstance(op, Store) or op not in self.widths:
            return self.copy(op)
        b, (tile, *access) = self.b, map(self.get, op.operands)
        starts, stays = self._conditions(op)
        with b.inside(Block()) as whole:
            epilogue_buffer = views.whole(b, self.epilogue_buffer, ahead=None)
            b.emit(
                TmaStore(
                    [tile, epilogue_buffer, *access],
                    op.tensor,
                    isinstance(op, Atomic),
                    self.widths[op],
                    axes=op.axes,
                )
            )
        with b.inside(Block()) as clipped:
            if not stays.constant:
                self.copy(op)
        b.branch(b.apply("and", starts, stays), whole, clipped)
        return None

    def _conditions(self, store: Store) -> tuple[Value, Value]:
        """That the tile starts before its tensor's ends, and that nothing but those ends clips it."""
        b, shape = self.b, store.operands[0].shape
        starts, stays = [], []
        for old, index, size in zip(store.indices, self.indices(store), store.tensor.shape, strict=True):
            starts.append(b.apply("lt", index.offset, index.hi))
            stays.append(b.apply("le", index.lo, index.offset))
            if index.dim is not None and not affine.spans_axis(old, size):
                stays.append(
                    b.apply("le", index.offset, b.apply("sub", b.apply("maximum", index.hi, 0), shape[index.dim]))
                )
        return b.every(starts), b.every(stays)
