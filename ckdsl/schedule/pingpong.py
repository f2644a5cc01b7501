"""Ping-pong scheduling, as in CUTLASS and FlashAttention-3: two groups of waves alternate on the matrix unit.

    before, all waves:  dot | vector work | dot         | vector work
    after, group 0:     dot | vector work | dot         | vector work
           group 1:         | dot         | vector work | dot

The schedule line `groups 2` asks for it. The pass finds the phases that keep a wave off the matrix unit, and brackets
each so that only one group is in it at a time. The other group then multiplies.

    s = dot(q, k)                       s = dot(q, k)
    p = exp(s - m)              ->      enter                     waits until the other group has left
    acc = dot(p, v, acc)                p = exp(s - m)
                                        leave                     lets the other group in
                                        acc = dot(p, v, acc)

Where dots take their operands from registers, those phases are the reads of shared memory. Where they are asynchronous,
it is the longest stretch of vector work: in the loop, or else in its epilogue.

With split barriers, `leave` only arrives, and the pair guards no data. Otherwise both are the workgroup's barrier, and
a `phase_shift` makes group 1 pass one extra before the loop, and group 0 one after it. In between, the groups meet at
different barriers, so it takes two of them to order one access after another.
"""

from __future__ import annotations

import itertools
from typing import TypeGuard

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir import ops
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.types import F32
from ckdsl.schedule.warp_specialize import WARPGROUP
from ckdsl.targets import Rates, Target

LEAST_SHARE = 1 / 8  # of its dots' cycles: with less vector work than that, a loop's epilogue is the phase


def ping_pong(function: Function, context: Context) -> Function:
    target, setting = context.target, context.schedule.groups
    if setting is None or setting.value == 1:
        return function
    if function.waves % 2 or (target.split_barriers and function.waves != 2 * WARPGROUP):
        needed = f"{2 * WARPGROUP if target.split_barriers else 'an even number of'} waves"
        raise CompileError(f"on {target.name} two groups need {needed}, and there are {function.waves}", setting.span)
    loops = [(block, op) for block in function.blocks() for op in block.ops if is_main_loop(op)]
    if not loops:
        raise CompileError("two groups need a loop with a dot", setting.span)
    for outer, loop in loops:
        for phase in _vector_phases(outer, loop, target.rates) if target.async_dots else _read_phases(loop.body):
            _bracket(outer if phase[0] in outer.ops else loop.body, phase, target)
        if not target.split_barriers:
            begin, end = (ops.PhaseShift([], begins, span=loop.span) for begins in (True, False))
            position = outer.ops.index(loop)
            outer.ops[position : position + 1] = [ops.Barrier([], phase=True, span=loop.span), begin, loop, end]
    return function


def shifts_phases(context: Context) -> bool:
    """Whether the groups will meet at different barriers. The passes before this one prepare for that."""
    setting = context.schedule.groups
    return setting is not None and setting.value > 1 and not context.target.split_barriers


def is_main_loop(op: Op) -> TypeGuard[ops.For]:
    """Whether it is an innermost loop of dots that runs to its end."""
    inside = {type(inner) for block in op.blocks for inner in block.walk()}
    return isinstance(op, ops.For) and ops.Dot in inside and ops.For not in inside and not op.may_end_early


def _bracket(block: Block, phase: list[Op], target: Target) -> None:
    start, span = block.ops.index(phase[0]), phase[0].span
    enter: Op = ops.Barrier([], phase=True, span=span)
    leave: Op = ops.Barrier([], phase=True, span=span)
    if target.split_barriers:
        # Within a basic block, only an operand keeps the C++ compiler from moving them across the work.
        made = [] if any(op.effect != "none" for op in phase) else [value for op in phase for value in op.results]
        first, last = ([x for x in tiles if x.layout and x.dtype is F32][-1:] for tiles in (phase[0].operands, made))
        enter, leave = ops.PingPong(first, True, span=span), ops.PingPong(last, False, span=span)
    block.ops[start : start + len(phase)] = [enter, *phase, leave]


def _read_phases(body: Block) -> list[list[Op]]:
    def prepares(op: Op) -> bool:
        moves = isinstance(op, ops.Free | ops.Arange | ops.Read | ops.Permute | ops.Copy)
        return moves or (isinstance(op, ops.Elementwise) and not op.result.dtype.is_float)

    runs = [list(run) for _, run in itertools.groupby(body.ops, prepares)]
    before_dots = (run for run, following in itertools.pairwise(runs) if isinstance(following[0], ops.Dot))
    return [run for run in before_dots if any(isinstance(op, ops.Read) for op in run)]


def _vector_phases(outer: Block, loop: ops.For, rates: Rates) -> list[list[Op]]:
    """At most one. It cannot deadlock: a group in it waits only for copies and dots that are already on their way."""

    def may_be_inside(op: Op) -> bool:
        is_arithmetic = all(inner.effect == "none" and not isinstance(inner, ops.Dot) for inner in op.walk())
        return is_arithmetic or isinstance(op, ops.Wait | ops.DotWait)

    def cycles(op: Op) -> float:
        if not (isinstance(op, ops.Elementwise) and op.result.shape):
            return 0
        return op.result.type.elements / (rates.special_lanes if OPCODES[op.code].is_special else rates.vector_lanes)

    matrix_cycles = sum(rates.dot_cycles(dot) for dot in loop.body.find(ops.Dot))
    epilogue = itertools.takewhile(lambda op: not isinstance(op, ops.For), outer.ops[outer.ops.index(loop) + 1 :])
    for work, least in ((loop.body.ops, LEAST_SHARE * matrix_cycles), (epilogue, 0)):
        runs = [list(run) for is_inside, run in itertools.groupby(work, may_be_inside) if is_inside]
        longest = max(runs, key=lambda run: sum(map(cycles, run)), default=[])
        if sum(map(cycles, longest)) > least:
            # What comes before its heaviest operation, such as a mask, both groups may do at once.
            return [longest[longest.index(max(longest, key=cycles)) :]]
    return []
