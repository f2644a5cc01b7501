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
from collections.abc import Callable, Iterator
from typing import TypeGuard

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir import ops
from ckdsl.ir.nodes import Block, Const, Function, Op, View
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.types import F32
from ckdsl.schedule.warp_specialize import WARPGROUP
from ckdsl.targets import Rates, Target

LEAST_SHARE = 1 / 8  # of its dots' cycles: with less vector work than that, a loop's epilogue is the phase

Phase = tuple[Block, list[Op]]


def ping_pong(function: Function, context: Context) -> Function:
    target, setting = context.target, context.schedule.groups
    if setting is None or setting.value == 1:
        return function
    if function.waves % 2 or (target.split_barriers and function.waves != 2 * WARPGROUP):
        needed = 2 * WARPGROUP if target.split_barriers else "an even number of"
        raise CompileError(
            f"on {target.name} two groups need {needed} waves, and there are {function.waves}", setting.span
        )
    loops = [(block, op) for block in function.blocks() for op in block.ops if _is_main_loop(op)]
    if not loops:
        raise CompileError("two groups need a loop with a dot", setting.span)
    for outer, loop in loops:
        for block, phase in _vector_phase(outer, loop, target.rates) if target.async_dots else _read_phases(loop.body):
            start, end = block.ops.index(phase[0]), block.ops.index(phase[-1]) + 1
            enter, leave = _brackets(phase, target)
            block.ops[start:end] = [enter, *phase, leave]
        if not target.split_barriers:
            _interleave(loop.body)
            begin, end_shift = (ops.PhaseShift([], begins, span=loop.span) for begins in (True, False))
            position = outer.ops.index(loop)
            outer.ops[position : position + 1] = [ops.Barrier([], phase=True, span=loop.span), begin, loop, end_shift]
    return function


def shifts_phases(context: Context) -> bool:
    """Whether the groups will meet at different barriers. The passes before this one prepare for that."""
    setting = context.schedule.groups
    return setting is not None and setting.value > 1 and not context.target.split_barriers


def _is_main_loop(op: Op) -> TypeGuard[ops.For]:
    """Whether it is an innermost loop of dots that runs to its end."""
    return (
        isinstance(op, ops.For)
        and bool(op.body.find(ops.Dot))
        and not op.body.find(ops.For)
        and not op.body.find(ops.Return)
    )


def _brackets(phase: list[Op], target: Target) -> tuple[Op, Op]:
    span = phase[0].span
    if not target.split_barriers:
        return ops.Barrier([], phase=True, span=span), ops.Barrier([], phase=True, span=span)
    # Within a basic block, only an operand keeps the C++ compiler from moving them across the work.
    taken, made = phase[0].operands, [value for op in phase for value in op.results]
    first, last = ([x for x in tiles if x.layout and x.dtype is F32][-1:] for tiles in (taken, made))
    ends_a_block = any(isinstance(op, ops.Wait | ops.DotWait) for op in phase)
    return ops.PingPong(first, True, span=span), ops.PingPong([] if ends_a_block else last, False, span=span)


def _read_phases(body: Block) -> list[Phase]:
    def prepares(op: Op) -> bool:
        moves = isinstance(
            op, View | Const | ops.Param | ops.Arange | ops.Read | ops.Permute | ops.Broadcast | ops.Copy
        )
        return moves or (isinstance(op, ops.Elementwise) and not op.result.dtype.is_float)

    stretches = _stretches(body.ops, prepares)
    return [
        (body, listed)
        for listed, end in stretches
        if isinstance(end, ops.Dot) and any(isinstance(x, ops.Read) for x in listed)
    ]


def _vector_phase(outer: Block, loop: ops.For, rates: Rates) -> list[Phase]:
    """It cannot deadlock: a group that is in it waits only for copies and dots that are already on their way."""

    def may_be_inside(op: Op) -> bool:
        return isinstance(op, ops.Wait | ops.DotWait) or all(
            x.effect == "none" and not isinstance(x, ops.Dot) for x in op.walk()
        )

    def cycles(listed: list[Op]) -> float:
        tiles = [op for op in listed if isinstance(op, ops.Elementwise) and op.result.shape]
        return sum(
            op.result.type.elements / (rates.special_lanes if _is_special(op) else rates.vector_lanes) for op in tiles
        )

    least = LEAST_SHARE * sum(rates.dot_cycles(dot.planned, dot.factors[0].shape[1]) for dot in loop.body.find(ops.Dot))
    epilogue = list(itertools.takewhile(lambda op: not isinstance(op, ops.For), outer.ops[outer.ops.index(loop) + 1 :]))
    for block, listed, enough in ((loop.body, loop.body.ops, least), (outer, epilogue, 0)):
        longest = max((listed for listed, _ in _stretches(listed, may_be_inside)), key=cycles, default=[])
        if cycles(longest) > enough:
            # The work before the special function unit's is light, and both groups may do it at once.
            heaviest = max(longest, key=lambda op: (_is_special(op) and cycles([op])) or bool(cycles([op])))
            return [(block, longest[longest.index(heaviest) :])]
    return []


def _is_special(op: Op) -> bool:
    return isinstance(op, ops.Elementwise) and OPCODES[op.code].is_special


def _stretches(listed: list[Op], belongs: Callable[[Op], bool]) -> Iterator[tuple[list[Op], Op | None]]:
    """Each longest run of such operations, and the one that ends it."""
    run: list[Op] = []
    for op in [*listed, None]:
        if op is not None and belongs(op):
            run.append(op)
        elif run:
            yield run, op
            run = []


def _interleave(body: Block) -> None:
    """If a phase does not need its dot's result, the dot moves to be interleaved with the phase's exponentials."""
    for dot in [op for op in body.ops if isinstance(op, ops.Dot)]:
        start = body.ops.index(dot)
        phase = list(itertools.takewhile(lambda op: not isinstance(op, ops.Barrier), body.ops[start:]))
        own = [dot, *(op for op in phase if isinstance(op, ops.Broadcast) and op.operands == dot.results)]
        others = [op for op in phase if op not in own]
        is_needed = any(isinstance(op, ops.Dot) or any(value.op in own for value in op.inputs()) for op in others)
        if not is_needed and (partner := next((op for op in others if isinstance(op, ops.ScaledExp)), None)):
            after = others.index(partner) + 1
            body.ops[start : start + len(phase)] = [*others[:after], *own, *others[after:]]
            partner.interleaved = True
