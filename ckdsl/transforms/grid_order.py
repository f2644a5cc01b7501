"""Grid rasterization: renumbers the programs, to change the order in which they start.

    program_id(axis)    ->    program_id(axis, f(linear_id))

`descending` and `ascending` start the longest programs of the grid's tail first (longest processing time first), as
causal attention needs. `chiplets` is XCD swizzling. In the plain order, neighbours share their operands in the L2
cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

from ckdsl.analysis.context import Context
from ckdsl.ir import affine
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Dot, For, LinearId, ProgramId
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import I32, Type

TAIL = 384  # programs: about three for each multiprocessor of a large GPU

# How a scalar moves as the position along the grid's first axis rises. None: either way, for all that is known.
Trend = Literal[-1, 0, 1] | None


def order_grid(function: Function, context: Context) -> Function:
    setting = context.schedule.order
    order = setting.value if setting else _automatic(function) if context.target.orders_grid else "plain"
    if order == "plain" or not function.signature.grid or (order == "chiplets" and context.target.chiplets == 1):
        return function
    if order == "chiplets":
        return _Renumberer(function, functools.partial(_by_chiplet, context.target.chiplets)).run()
    return _Renumberer(function, functools.partial(_by_length, order == "descending")).run()


def _automatic(function: Function) -> str:
    trends: dict[Value, Trend] = {}
    counts = []
    for op in function.body.walk():
        trends |= {result: _trend(op, [trends.get(operand) for operand in op.operands]) for result in op.results}
        if isinstance(op, For):
            trends[op.blocks[0].args[0]] = 0
            counts += [op.operands[0]] if any(isinstance(inner, Dot) for inner in op.walk()) else []
    overall = _together(*map(trends.get, counts))
    return "descending" if overall == 1 else "ascending" if overall == -1 else "plain"


def _trend(op: Op, trends: list[Trend]) -> Trend:
    """Of an operation's result, given those of its operands."""
    if isinstance(op, ProgramId):
        return 1 if op.axis == 0 else 0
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


def _by_length(descending: bool, b: Builder, linear_id: Value, first: Value, rows: Value) -> Value:
    """Starts the longest programs of the grid's last stretch first, so that all multiprocessors finish together."""
    # The stretch is the last `band` rows of the grid, taken column by column.
    band = b.apply("minimum", rows, b.apply("add", b.apply("floordiv", TAIL - 1, first), 1))
    top = b.apply("sub", rows, band)
    rank = b.apply("sub", linear_id, b.apply("mul", top, first))
    within = b.apply("maximum", rank, 0)
    column, row = b.apply("floordiv", within, band), b.apply("add", top, b.apply("mod", within, band))
    if descending:
        column = b.apply("sub", b.apply("sub", first, 1), column)
    moved = b.apply("add", b.apply("mul", row, first), column)
    return b.apply("where", b.apply("lt", rank, 0), linear_id, moved)


def _by_chiplet(chiplets: int, b: Builder, linear_id: Value, first: Value, rows: Value) -> Value:
    """XCD remapping. Workgroups are dealt round-robin to the chiplets, and each chiplet has its own L2.

    So each is given runs of neighbours: whole rows, or else one share of the grid. The remainder keeps its order.
    """
    share = b.apply("floordiv", b.apply("mul", first, rows), chiplets)
    run = b.apply("maximum", b.apply("minimum", first, share), 1)
    place = b.apply("floordiv", linear_id, chiplets)  # among its chiplet's linear ids
    deal = b.apply("floordiv", place, run)
    is_dealt = b.apply("lt", deal, b.apply("floordiv", share, run))
    number = b.apply("add", b.apply("mul", deal, chiplets), b.apply("mod", linear_id, chiplets))
    moved = b.apply("add", b.apply("mul", number, run), b.apply("mod", place, run))
    return b.apply("where", is_dealt, moved, linear_id)


class _Renumberer(Rewriter):
    def __init__(self, source: Function, number_of: Callable[[Builder, Value, Value, Value], Value]) -> None:
        """`number_of` takes a linear_id, the programs along the grid's first axis, and the count of such rows."""
        super().__init__(source)
        b = self.b
        first, *others = map(b.host, source.signature.grid)
        rows = functools.reduce(functools.partial(b.apply, "mul"), others, b.const(1))
        self.number = number_of(b, b.value(LinearId([]), Type(I32)), first, rows)

    def visit(self, op: Op) -> None:
        if not isinstance(op, ProgramId):
            return self.copy(op)
        operands = [*map(self.get, op.operands), self.number]
        return self.define(op.result, self.b.value(op.with_operands(operands), op.result.type))
