"""Grid rasterization: renumbers the programs, to change the order in which they start.

    program_id(axis)    ->    program_id(axis, f(linear_id))

`descending` and `ascending` start the longest programs of the grid's tail first (longest processing time first), as
a triangle of tiles needs. `grouped` walks two axes in bands, as Triton's and CUTLASS's GEMMs do, so that the programs
that run together share both of their operands in the L2 cache. `chiplets` is XCD swizzling.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from ckdsl.analysis.context import Context
from ckdsl.ir import affine
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Dot, For, LinearId, Load, ProgramId
from ckdsl.ir.types import BOOL, I32, Type

SMALLEST_OPERAND = 4096  # bytes
BANDS = (8, 16)  # about the root of a large GPU's multiprocessors
TAIL = 384  # programs: about three for each multiprocessor of a large GPU

# The ways in which a scalar may move as the position along the grid's first axis rises: 1 is up, and -1 is down.
Trend = set[int]


def order_grid(function: Function, context: Context) -> Function:
    target, setting, trend = context.target, context.schedule.order, _trend_of_loops(function)
    band = _band(function) if setting is None or setting.value in ("grouped", "chiplets") else None
    if setting:
        order = setting.value
    elif target.chiplets > 1:  # only a loop of dots reads its operands often enough to need the L2
        order = "chiplets" if any(loop.body.find(Dot) for loop in function.body.find(For)) else "plain"
    else:
        by_length = "grouped" if len(trend) != 1 else "descending" if 1 in trend else "ascending"
        order = by_length if target.orders_grid else "plain"
    is_idle = (order == "chiplets" and target.chiplets == 1) or (order == "grouped" and not band)
    if order == "plain" or is_idle or not function.signature.grid:
        return function
    b = Builder(function)
    with b.inside(Block()) as prologue:
        first, *others = map(b.host, function.signature.grid)  # the grid is `rows` rows of `first` programs
        rows = functools.reduce(functools.partial(b.apply, "mul"), others, b.const(1))
        linear_id = b.value(LinearId([]), Type(I32))
        if order == "grouped" and band:
            number = _in_bands(band, b, linear_id, first, others[0])
        elif order == "chiplets" and band and len(trend) != 1:
            dealt = _by_chiplet(target.chiplets, trend, b, linear_id, b.apply("mul", first, rows), b.const(1))
            number = _in_bands(band, b, dealt, first, others[0])
        elif order == "chiplets":
            number = _by_chiplet(target.chiplets, trend, b, linear_id, first, rows)
        else:
            number = _by_length(order == "descending", b, linear_id, first, rows)
    for op in function.body.find(ProgramId):
        op.operands.append(number)
    function.body.ops[:0] = prologue.ops
    return function


def _band(function: Function) -> int | None:
    """How many rows of the grid to walk together, if the loops load some tiles by its first axis and not its second,
    and others the other way round."""
    streams: dict[tuple[bool, ...], int] = defaultdict(int)  # bytes, by which of the two their addresses depend on
    loops = [loop for loop in function.body.find(For) if loop.body.find(Dot)]
    for load in dict.fromkeys(load for loop in loops for load in loop.body.find(Load)):
        if (nbytes := load.result.type.elements * load.result.dtype.size) >= SMALLEST_OPERAND:
            axes = {op.axis for op in _address_of(load) if isinstance(op, ProgramId)}
            streams[0 in axes, 1 in axes] += nbytes
    by_column, by_row = streams[True, False], streams[False, True]
    return BANDS[by_column > by_row] if by_column and by_row else None


def _address_of(load: Load) -> set[Op]:
    """The operations that its offsets come from. Where a loop starts and ends changes little of what it loads."""
    found, work = set[Op](), [index.offset for index in load.indices]
    while work:
        if (op := work.pop().op) not in found and not isinstance(op, For):
            found.add(op)
            work += op.inputs()
    return found


def _in_bands(band: int, b: Builder, linear_id: Value, columns: Value, rows: Value) -> Value:
    """Each band of rows is walked column by column."""
    row = b.apply("mod", b.apply("floordiv", linear_id, columns), rows)
    into_band = b.apply("mod", row, band)
    height = b.apply("minimum", band, b.apply("sub", rows, b.apply("sub", row, into_band)))
    rank = b.apply("add", b.apply("mul", into_band, columns), b.apply("mod", linear_id, columns))
    place = b.apply("add", b.apply("mul", b.apply("mod", rank, height), columns), b.apply("floordiv", rank, height))
    return b.apply("add", b.apply("sub", linear_id, rank), place)


def _trend_of_loops(function: Function) -> Trend:
    """Of the iterations of the loops of dots."""
    trends: dict[Value, Trend] = defaultdict(lambda: {1, -1})
    overall: Trend = set()
    for op in function.body.walk():
        if not op.blocks:
            trends |= {result: _trend(op, [trends[operand] for operand in op.operands]) for result in op.results}
        elif isinstance(op, For):
            trends[op.body.args[0]] = set()
            overall |= trends[op.operands[0]] if op.body.find(Dot) else set()
    return overall


def _trend(op: Op, trends: list[Trend]) -> Trend:
    """Of an operation's result, given those of its operands."""
    if isinstance(op, ProgramId):
        return {1} if op.axis == 0 else set()
    if not any(trends):
        return set()
    match op.code if op.result.type == Type(I32) else None, trends:
        case "add" | "minimum" | "maximum", [a, b]:
            return a | b
        case "cast", _ if op.operands[0].dtype is BOOL:  # at most 1, as in rounding a quotient up
            return set()
        case "sub", [a, b]:
            return a | {-way for way in b}
        case "where", [condition, a, b] if not condition:
            return a | b
        case "mul" | "floordiv", [a, b] if not b and affine.is_never_negative(op.operands[1]):
            return a
    return {1, -1}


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


def _by_chiplet(chiplets: int, trend: Trend, b: Builder, linear_id: Value, first: Value, rows: Value) -> Value:
    """XCD remapping. Workgroups are dealt round-robin to the chiplets, and each chiplet has its own L2.

    So each is given runs of neighbours: whole rows, or else one share of the grid. The remainder keeps its order.
    Where programs grow or shrink along a row, only whole rows are equal work, and each starts with its longest.
    """
    share = b.apply("floordiv", b.apply("mul", first, rows), chiplets)
    run = b.apply("maximum", first if len(trend) == 1 else b.apply("minimum", first, share), 1)
    place = b.apply("floordiv", linear_id, chiplets)  # among its chiplet's linear ids
    deal = b.apply("floordiv", place, run)
    is_dealt = b.apply("lt", deal, b.apply("floordiv", share, run))
    number = b.apply("add", b.apply("mul", deal, chiplets), b.apply("mod", linear_id, chiplets))
    column = b.apply("mod", place, run)
    if trend == {1}:
        column = b.apply("sub", b.apply("sub", run, 1), column)
    moved = b.apply("add", b.apply("mul", number, run), column)
    return b.apply("where", is_dealt, moved, linear_id)
