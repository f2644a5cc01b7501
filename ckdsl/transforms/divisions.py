"""Strength reduction for a float division whose divisor many of a lane's elements share.

    y = div x, (broadcast total)    ->    y = broadcast_div x, (broadcast total)

A division takes about a dozen instructions. With the divisor's reciprocal, each quotient takes a product and two
multiply-adds, and is still correctly rounded: see `corrected_quotient` in the prelude.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, parents
from ckdsl.ir.ops import Broadcast, Dot, Elementwise, For

FEWEST_FOR_EACH_DIVISOR = 8  # with fewer, the reciprocals and the test of their range cost what is saved


def share_reciprocals(function: Function, context: Context) -> Function:
    """The result branches, so a loop with a dot keeps its divisions, which can be scheduled under the dot."""
    enclosing = parents(function.body)
    for op in function.body.find(Elementwise):
        if _shares_divisors(op) and not any(isinstance(x, For) and x.body.find(Dot) for x in enclosing[op]):
            op.code = "broadcast_div"
    return function


def _shares_divisors(op: Op) -> bool:
    if op.code != "div" or not op.operands[0].shape or isinstance(op.operands[0].op, Broadcast):
        return False
    divisor = op.operands[1]
    source = divisor.op.operands[0] if isinstance(divisor.op, Broadcast) else divisor
    divisors = source.distribution.size if source.shape else 1
    return op.result.distribution.size >= FEWEST_FOR_EACH_DIVISOR * divisors
