"""Conditional rescaling: a wave skips a product whose factors are all 1. `skip_idle_updates` marks the likely ones.

acc = mul acc, f, skips_ones        ->      if any_lane(f != 1): acc = mul acc, f
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.backends.ck.ops import AnyLane
from ckdsl.ir.nodes import Block, Function, Op, users
from ckdsl.ir.ops import Elementwise
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BOOL, Type


def branch_on_rescalings(function: Function, context: Context) -> Function:
    return _Brancher(function).run()


class _Brancher(Rewriter):
    def visit(self, op: Op) -> None:
        if not (isinstance(op, Elementwise) and op.skips_ones):
            return self.copy(op)
        if [user.code for user in users(self.source.body)[op.result]] == ["add"]:  # as a multiply-add it is free
            return self.copy(replace(op, skips_ones=False))
        b, (tile, factors) = self.b, map(self.get, op.operands)
        rows = factors.op.operands[0]
        changes = b.value(Elementwise([rows, b.const(1, rows.dtype)], "ne"), Type(BOOL, rows.shape), rows.layout)
        changes.name, test = "changes", b.value(AnyLane([changes], is_rare=False), Type(BOOL))
        with b.inside(Block()) as rescaled:
            product = replace(op.with_operands([tile, factors]), skips_ones=False)
            rescaled.yields = [b.value(product, tile.type, tile.layout)]
        return self.define(op.result, b.branch(test, rescaled, Block(yields=[tile])).result)
