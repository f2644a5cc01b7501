"""Lets each lane keep its own share of a running sum, so that the lanes meet once, after the loop."""

from __future__ import annotations

from ckdsl.ir.nodes import Function, Op, Value, users
from ckdsl.ir.rewrite import Rewriter
from ckdsl.passes.context import Context
from ckdsl.passes.simplify import is_zero


def defer_sums(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    sums = {
        result: reduction
        for loop in function.body.walk()
        if loop.code == "for"
        for position, result in enumerate(loop.results)
        if (reduction := _running_sum(loop, position, used_by))
    }
    return _Deferrer(function, sums).run() if sums else function


def _running_sum(loop: Op, position: int, used_by: dict[Value, list[Op]]) -> Op | None:
    """The sum in `x = x * factor + sum(tile, axis)`, if x starts at zero and the loop has no other use for it."""
    body = loop.blocks[0]
    carried, following = body.args[position + 1], body.yields[position]
    if following.op.code != "add" or not (following.shape and is_zero(loop.operands[position + 1])):
        return None
    for kept, added in (following.op.operands, following.op.operands[::-1]):
        reduction = added.op
        scales = kept is carried or (kept.op.code == "mul" and carried in kept.op.operands)
        is_sum = reduction.code == "reduce" and reduction.attrs["combine"] == "add" and reduction in body.ops
        alone = all(len(used_by[value]) == 1 for value in (carried, kept, added, following))
        if scales and is_sum and alone and _lane_masks(reduction):
            return reduction
    return None


def _lane_masks(reduction: Op) -> tuple[int, ...]:
    return reduction.operands[0].spread.lane_masks(reduction.attrs["axis"])


class _Deferrer(Rewriter):
    def __init__(self, source: Function, sums: dict[Value, Op]) -> None:
        super().__init__(source)
        self.sums = sums

    def visit(self, op: Op) -> None:
        self.copy(op, **({"per_lane": True} if op in self.sums.values() else {}))
        for result in op.results:
            if result in self.sums:
                masks = _lane_masks(self.sums[result])
                self.define(
                    result, self.b.value("sum_lanes", [self.get(result)], result.type, result.layout, masks=masks)
                )
