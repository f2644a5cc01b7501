"""Cuts a gather that TMA will make into boxes: one for each run of neighbouring rows, such as a page.

t = j + arange(32); load pool[table[t // 16], t % 16]    ->    load pool[table[j // 16], 0:16], boxes=16
                                                                    pool[table[j // 16 + 1], 0:16]
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Arange, Broadcast, Index, Load
from ckdsl.ir.rewrite import Rewriter
from ckdsl.schedule.gathers import Boxes, find_boxes, row_offsets, unmasked


def cut_into_boxes(function: Function, context: Context) -> Function:
    return _Cutter(function, context).run()


class _Cutter(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.context = context
        self.scalars: dict[Block, dict[tuple[Value, int], Value]] = defaultdict(dict)

    def visit(self, op: Op) -> None:
        if not (isinstance(op, Load) and op.staging and op.staging.engine == "tma") or self.context.is_box(op):
            return self.copy(op)
        b, gather = self.b, op.with_operands(map(self.get, op.operands))
        gather.results = op.results
        boxes = find_boxes(gather, self.context)
        assert boxes is not None
        axes = tuple((boxes.dim, 1) if axis == boxes.rising else along for axis, along in enumerate(op.axes))
        cut = replace(
            op.with_operands(_as_boxes(b, gather, boxes, self.scalars[b.block])), axes=axes, boxes=boxes.height
        )
        return self.define(op.result, b.value(cut, op.result.type))


def _as_boxes(b: Builder, load: Load, boxes: Boxes, scalars: dict[tuple[Value, int], Value]) -> list[Value]:
    """The operands of a `Load` with `boxes`: the fill, the first row's number, the range of the live rows, and then an
    access for each box. `scalars` remembers the elements that have been made."""

    def element(vector: Value, position: int) -> Value:
        op = vector.op
        if not vector.shape:
            return vector
        if (vector, position) not in scalars:
            if isinstance(op, Arange):
                made = b.const(position)
            elif isinstance(op, Load):
                made = b.load(op.tensor, [at(index, position) for index in op.indices], (), op.operands[0])
            else:
                operands = [element(operand, position) for operand in op.operands]
                made = operands[0] if isinstance(op, Broadcast) else b.apply(op.code, *operands, to=vector.dtype)
            scalars[vector, position] = made
        return scalars[vector, position]

    def at(index: Index, position: int) -> Index:
        offset = b.apply("add", element(index.offset, position), index.step * position)
        return Index(offset, index.lo, index.hi)

    def of_box(index: Index, first: int) -> Index:
        """A box is fetched if any of its rows is live. The others are zeroed after it lands."""
        vector, live = unmasked(row_offsets(index, boxes.dim) or index.offset)
        index = at(replace(index, offset=vector), first)
        if live is None:
            return index
        is_live = b.apply("lt", element(live.rows, first), live.end)
        if live.begin is not None:
            is_live = b.apply("and", is_live, b.apply("le", live.begin, element(live.rows, first + boxes.height - 1)))
        return replace(index, offset=b.apply("where", is_live, index.offset, -1))

    rows, live = load.result.shape[boxes.dim], boxes.live
    row = element(live.rows, 0) if live else b.const(0)
    operands = [load.operands[0], row, (live and live.begin) or row, live.end if live else b.const(rows)]
    for first in range(0, rows, boxes.height):
        for index in load.indices:
            index = index if index.dim == 1 - boxes.dim else of_box(index, first)
            operands += [index.offset, index.lo, index.hi]
    return operands
