"""Loop-invariant code motion, for what the vendors' compilers leave in a loop.

for j:                              u = load x[i]
    u = load x[i]           ->      for j:
    a = a + u * load x[j]               a = a + u * load x[j]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op
from ckdsl.ir.ops import Dot, For
from ckdsl.ir.rewrite import varying
from ckdsl.transforms.reload import can_reload

HOISTED_BYTES = 128  # of each lane's registers, for one loop


def hoist_loads(function: Function, context: Context) -> Function:
    """Small ones, from loops with no dot. A dot has better uses for the registers."""

    def small_loads(loop: For) -> Iterator[Op]:
        changing, room = varying(loop), HOISTED_BYTES
        for op in () if loop.body.find(Dot) else loop.body.ops:
            is_steady = can_reload(op) and op.result.shape and changing.isdisjoint(op.operands)
            if is_steady and (size := op.result.distribution.size * op.result.dtype.size) <= room:
                room -= size
                yield op

    return hoist(function, small_loads)


def hoist(function: Function, chosen: Callable[[For], Iterable[Op]]) -> Function:
    """Moves each loop's chosen operations to just before it, with what they need from its body."""
    for block in function.blocks():  # outer loops first, so that an operation leaves only its own
        for loop in [op for op in block.ops if isinstance(op, For)]:
            hoisted = set(chosen(loop))
            for op in reversed(loop.body.ops):
                hoisted.update(x.op for x in op.operands if op in hoisted)
            position = block.ops.index(loop)
            block.ops[position:position] = [op for op in loop.body.ops if op in hoisted]
            loop.body.ops = [op for op in loop.body.ops if op not in hoisted]
    return function
