"""Makes Hopper's two teams of waves take turns at a loop's exponentials: one does those while the other multiplies.

Left alone, they tend to reach the tensor cores together, and then the exponentials' unit together. A team takes the
baton before that work and passes it afterwards. The baton guards no data. It cannot deadlock, since whatever its
holder waits for lies before the place where the other team stands.
"""

from __future__ import annotations

import itertools

from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.opcodes import OPCODES
from ckdsl.passes.context import Context
from ckdsl.passes.masks import smallest_tile
from ckdsl.schedule.groups import is_phased
from ckdsl.schedule.roles import TEAM

_EXPONENTIALS = ("scaled_exp", "exp", "exp2", "tanh")


def pass_batons(function: Function, context: Context) -> Function:
    setting = context.schedule.groups
    if setting is None or setting.value == 1 or context.target.vendor != "nvidia":
        return function
    if function.waves != 2 * TEAM:
        raise CompileError(
            f"on {context.target.name} two groups need {2 * TEAM} waves, and there are {function.waves}", setting.span
        )
    bodies = [op.blocks[0] for op in function.body.walk() if is_phased(op)]
    if not sum(_bracket(body, smallest_tile(context)) for body in bodies):
        raise CompileError(
            f"on {context.target.name} two groups need a loop with a dot and a tile of exponentials", setting.span
        )
    return function


def _bracket(body: Block, smallest: int) -> bool:
    """Whether there was work to put the baton around."""
    first = next((op for op in body.ops if op.code in _EXPONENTIALS and op.result.type.elements >= smallest), None)
    if first is None:
        return False
    start = body.ops.index(first)
    end = start + len(list(itertools.takewhile(_may_hold_the_baton, body.ops[start:])))
    body.ops.insert(end, Op("baton", [], {"takes": False}, first.span))
    body.ops.insert(start, Op("baton", first.operands[-1:], {"takes": True}, first.span))
    return True


def _may_hold_the_baton(op: Op) -> bool:
    """A wait is let in because it ends a basic block. Within one, ptxas would pass the baton before the work."""
    is_arithmetic = all(OPCODES[inner.code].effect == "none" and inner.code != "dot" for inner in op.walk())
    return is_arithmetic or op.code in ("wait", "finish")
