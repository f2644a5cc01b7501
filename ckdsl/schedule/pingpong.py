"""Ping-pong scheduling, as in CUTLASS and FlashAttention-3: two groups of waves alternate on the matrix unit.

    before, all waves:  dot | vector work | dot         | vector work
    after, group 0:     dot | vector work | dot         | vector work
           group 1:         | dot         | vector work | dot

The schedule line `groups 2` asks for it. Each vendor has its own mechanism.

On Hopper a group is a warpgroup, and a pair of named barriers lets only one at a time compute the loop's exponentials.
They guard no data. They cannot deadlock: between the two `pingpong` operations, a warpgroup waits only for copies and
dots that are already on their way.

    s = dot(q, k)                       s = dot(q, k)
    p = exp(s - m)              ->      pingpong waits=True       until the other warpgroup has left this section
    acc = dot(p, v, acc)                p = exp(s - m)
                                        pingpong waits=False      lets the other warpgroup in
                                        acc = dot(p, v, acc)

AMD has only the workgroup's barrier. So barriers cut the loop into phases that read shared memory and phases that
multiply, and `phase_shift` makes group 1 pass one extra barrier before the loop, and group 0 one after it. In between,
the groups meet at different barriers, so it takes two of them to order one access after another.
"""

from __future__ import annotations

import itertools

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError, Span
from ckdsl.ir.nodes import Block, Const, Function, Op, View
from ckdsl.ir.ops import (
    Arange,
    Barrier,
    Broadcast,
    Copy,
    Dot,
    DotWait,
    Elementwise,
    For,
    Param,
    Permute,
    PhaseShift,
    PingPong,
    Read,
    ScaledExp,
    Wait,
)
from ckdsl.schedule.warp_specialize import WARPGROUP
from ckdsl.transforms.masks import smallest_tile

_EXPONENTIALS = ("scaled_exp", "exp", "exp2", "tanh")


def ping_pong(function: Function, context: Context) -> Function:
    setting = context.schedule.groups
    if setting is not None and setting.value > 1:
        (_shift_phases if shifts_phases(context) else _alternate_warpgroups)(function, context, setting.span)
    return function


def shifts_phases(context: Context) -> bool:
    """Whether AMD's form of ping-pong is asked for. The passes before this one prepare for it."""
    setting = context.schedule.groups
    return setting is not None and setting.value > 1 and not context.target.split_barriers


def _is_main_loop(loop: Op) -> bool:
    """Whether it is an innermost loop of dots that runs to its end."""
    inside = {op.code for block in loop.blocks for op in block.walk()}
    return isinstance(loop, For) and "dot" in inside and not inside & {"for", "return"}


def _alternate_warpgroups(function: Function, context: Context, span: Span | None) -> None:
    needs = f"on {context.target.name} two groups need"
    if function.waves != 2 * WARPGROUP:
        raise CompileError(f"{needs} {2 * WARPGROUP} waves, and there are {function.waves}", span)
    bodies = [op.blocks[0] for op in function.body.walk() if _is_main_loop(op)]
    if not sum(_enclose_exponentials(body, smallest_tile(context)) for body in bodies):
        raise CompileError(f"{needs} a loop with a dot and a tile of exponentials", span)


def _enclose_exponentials(body: Block, smallest: int) -> bool:
    """Makes a critical section of the first tile of exponentials, if there is one, and the arithmetic after it."""
    first = next((op for op in body.ops if op.code in _EXPONENTIALS and op.result.type.elements >= smallest), None)
    if first is None:
        return False
    start = body.ops.index(first)
    end = start + len(list(itertools.takewhile(_may_be_enclosed, body.ops[start:])))
    body.ops.insert(end, PingPong([], waits=False, span=first.span))
    body.ops.insert(start, PingPong(first.operands[-1:], waits=True, span=first.span))
    return True


def _may_be_enclosed(op: Op) -> bool:
    """A wait is included because it ends a basic block. Within one, ptxas would move the arrival before the work."""
    is_arithmetic = all(inner.effect == "none" and not isinstance(inner, Dot) for inner in op.walk())
    return is_arithmetic or isinstance(op, Wait | DotWait)


def _shift_phases(function: Function, context: Context, span: Span | None) -> None:
    if function.waves % 2 or not any(map(_is_main_loop, function.body.walk())):
        raise CompileError("two groups need an even number of waves, and a loop with a dot", span)
    for block in function.blocks():
        for loop in [op for op in block.ops if _is_main_loop(op)]:
            _separate_phases(loop.blocks[0])
            _interleave(loop.blocks[0])
            begin, end = (PhaseShift([], begins=begins, span=loop.span) for begins in (True, False))
            position = block.ops.index(loop)
            block.ops[position : position + 1] = [_barrier(loop), begin, loop, end]


def _barrier(before: Op) -> Op:
    return Barrier([], tensors=False, phase=True, span=before.span)


def _separate_phases(body: Block) -> None:
    for dot in [op for op in body.ops if isinstance(op, Dot)]:
        end = start = body.ops.index(dot)
        while start and _prepares(body.ops[start - 1]):
            start -= 1
        if any(isinstance(op, Read) for op in body.ops[start:end]):
            body.ops.insert(end, _barrier(dot))
            body.ops.insert(start, _barrier(dot))


def _interleave(body: Block) -> None:
    """If a phase does not need its dot's result, the dot moves to be interleaved with the phase's exponentials."""
    for dot in [op for op in body.ops if isinstance(op, Dot)]:
        start = body.ops.index(dot)
        phase = list(itertools.takewhile(lambda op: not isinstance(op, Barrier), body.ops[start:]))
        own = [dot, *(op for op in phase if isinstance(op, Broadcast) and op.operands == dot.results)]
        others = [op for op in phase if op not in own]
        is_needed = any(isinstance(op, Dot) or any(value.op in own for value in op.inputs()) for op in others)
        if not is_needed and (partner := next((op for op in others if isinstance(op, ScaledExp)), None)):
            after = others.index(partner) + 1
            body.ops[start : start + len(phase)] = [*others[:after], *own, *others[after:]]
            partner.interleaved = True


def _prepares(op: Op) -> bool:
    moves = isinstance(op, View | Const | Param | Arange | Read | Permute | Broadcast | Copy)
    return moves or (isinstance(op, Elementwise) and not op.result.dtype.is_float)
