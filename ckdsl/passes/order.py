"""Starts the longest cells of a grid's last stretch first, so that all processors finish together.

Cells before that stretch keep their order, in which neighbours share their operands in the cache.
"""

from __future__ import annotations

import functools
from typing import Literal

from ckdsl.ir import affine
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import I32, Type
from ckdsl.passes.context import Context

STRETCH = 384  # cells: about three for each processor of a large GPU

# How a scalar moves as the position along the grid's first axis rises. None: either way, for all that is known.
Trend = Literal[-1, 0, 1] | None


def order_cells(function: Function, context: Context) -> Function:
    setting = context.schedule.order
    order = setting.value if setting else _automatic(function) if context.target.orders_cells else "plain"
    if order == "plain" or not function.signature.grid:
        return function
    return _Sorter(function, descending=order == "descending").run()


def _automatic(function: Function) -> str:
    trends: dict[Value, Trend] = {}
    counts = []
    for op in function.body.walk():
        trends |= {result: _trend(op, [trends.get(operand) for operand in op.operands]) for result in op.results}
        if op.code == "for":
            trends[op.blocks[0].args[0]] = 0
            counts += [op.operands[0]] if any(inner.code == "dot" for inner in op.walk()) else []
    overall = _together(*map(trends.get, counts))
    return "descending" if overall == 1 else "ascending" if overall == -1 else "plain"


def _trend(op: Op, trends: list[Trend]) -> Trend:
    """Of an operation's result, given those of its operands."""
    if op.code == "cell":
        return 1 if op.attrs["axis"] == 0 else 0
    if op.blocks:
        return None
    if all(trend == 0 for trend in trends):
        return 0
    if op.result.type != Type(I32):
        return None
    if op.code in ("add", "minimum", "maximum"):
        return _together(*trends)
    if op.code == "sub":
        return _together(trends[0], _opposite(trends[1]))
    if op.code == "where" and trends[0] == 0:
        return _together(*trends[1:])
    if op.code in ("mul", "floordiv") and trends[1] == 0 and affine.is_never_negative(op.operands[1]):
        return trends[0]
    return None


def _together(*trends: Trend) -> Trend:
    moving = set(trends) - {0}
    return None if len(moving) > 1 else next(iter(moving), 0)


def _opposite(trend: Trend) -> Trend:
    return -1 if trend == 1 else 1 if trend == -1 else trend


class _Sorter(Rewriter):
    def __init__(self, source: Function, descending: bool) -> None:
        super().__init__(source)
        b = self.b
        first, *others = map(b.host, source.signature.grid)
        rows = functools.reduce(functools.partial(b.apply, "mul"), others, b.const(1))
        # The stretch is the last `band` rows of the grid, taken column by column.
        band = b.apply("minimum", rows, b.apply("add", b.apply("floordiv", STRETCH - 1, first), 1))
        top = b.apply("sub", rows, band)
        ticket = b.value("ticket", [], Type(I32))
        rank = b.apply("sub", ticket, b.apply("mul", top, first))
        within = b.apply("maximum", rank, 0)
        column, row = b.apply("floordiv", within, band), b.apply("add", top, b.apply("mod", within, band))
        if descending:
            column = b.apply("sub", b.apply("sub", first, 1), column)
        moved = b.apply("add", b.apply("mul", row, first), column)
        self.number = b.apply("where", b.apply("lt", rank, 0), ticket, moved)

    def visit(self, op: Op) -> None:
        if op.code != "cell":
            return self.copy(op)
        operands = [*map(self.get, op.operands), self.number]
        return self.define(op.result, self.b.value("cell", operands, op.result.type, **op.attrs))
