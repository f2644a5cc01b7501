"""Runs two groups of waves out of phase: while one reads its operands from shared memory, the other multiplies.

Barriers part a loop's phases. One group passes an extra barrier before the loop and the other one after it, so inside
it they meet at different barriers, and an access is ordered after another only across two of them.
"""

from __future__ import annotations

import itertools

from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.opcodes import is_elementwise
from ckdsl.passes.context import Context


def runs_in_groups(context: Context) -> bool:
    """On Hopper, ckdsl.schedule.batons gives the directive its meaning."""
    setting = context.schedule.groups
    return setting is not None and setting.value > 1 and context.target.vendor == "amd"


def is_phased(loop: Op) -> bool:
    """Whether it is an innermost loop of dots that runs to its end."""
    inside = {op.code for block in loop.blocks for op in block.walk()}
    return loop.code == "for" and "dot" in inside and not inside & {"for", "return"}


def stagger_groups(function: Function, context: Context) -> Function:
    setting = context.schedule.groups
    if setting is None or not runs_in_groups(context):
        return function
    if function.waves % 2 or not any(map(is_phased, function.body.walk())):
        raise CompileError("two groups need an even number of waves, and a loop with a dot", setting.span)
    for block in [function.body, *(block for op in function.body.walk() for block in op.blocks)]:
        for loop in [op for op in block.ops if is_phased(op)]:
            _part_phases(loop.blocks[0])
            _interleave(loop.blocks[0])
            position = block.ops.index(loop)
            block.ops[position : position + 1] = [_barrier(loop), _stagger(loop, True), loop, _stagger(loop, False)]
    return function


def _barrier(before: Op) -> Op:
    return Op("barrier", [], {"tensors": False, "phase": True}, before.span)


def _stagger(loop: Op, begins: bool) -> Op:
    return Op("stagger", [], {"begins": begins}, loop.span)


def _part_phases(body: Block) -> None:
    for dot in [op for op in body.ops if op.code == "dot"]:
        end = start = body.ops.index(dot)
        while start and _prepares(body.ops[start - 1]):
            start -= 1
        if any(op.code == "read" for op in body.ops[start:end]):
            body.ops.insert(end, _barrier(dot))
            body.ops.insert(start, _barrier(dot))


def _interleave(body: Block) -> None:
    """A dot whose phase does not need its result moves behind that phase's exponentials, and takes turns with them."""
    for dot in [op for op in body.ops if op.code == "dot"]:
        start = body.ops.index(dot)
        phase = list(itertools.takewhile(lambda op: op.code != "barrier", body.ops[start:]))
        own = [dot, *(op for op in phase if op.code == "broadcast" and op.operands == dot.results)]
        others = [op for op in phase if op not in own]
        is_needed = any(op.code == "dot" or any(value.op in own for value in op.inputs()) for op in others)
        if not is_needed and (partner := next((op for op in others if op.code == "scaled_exp"), None)):
            after = others.index(partner) + 1
            body.ops[start : start + len(phase)] = [*others[:after], *own, *others[after:]]
            partner.attrs["interleaved"] = True


def _prepares(op: Op) -> bool:
    moves = op.code in ("view", "const", "param", "arange", "read", "permute", "broadcast", "copy")
    return moves or (is_elementwise(op) and not op.result.dtype.is_float)
