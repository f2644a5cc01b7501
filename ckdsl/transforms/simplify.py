"""Constant folding, common subexpression elimination and dead code elimination, which every `Rewriter` does, and two
rewrites of its own: a branch on a constant is inlined, and a dot accumulates in place.

    acc + dot(a, b, 0)    ->    dot(a, b, acc)
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, Value, users
from ckdsl.ir.ops import Broadcast, Dot, If
from ckdsl.ir.rewrite import Rewriter


def simplify(function: Function, context: Context) -> Function:
    return _Simplifier(function).run()


def is_zero(value: Value) -> bool:
    return bool((value.op.operands[0] if isinstance(value.op, Broadcast) else value).constant == 0)


class _Simplifier(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.users = users(source.body)

    def visit(self, op: Op) -> None:
        if isinstance(op, If) and (condition := self.get(op.operands[0]).constant) is not None:
            taken = op.blocks[0 if condition else 1]
            self.visit_all(taken.ops)
            self.new.update({result: self.get(value) for result, value in zip(op.results, taken.yields, strict=True)})
        elif not (op.code == "add" and self._accumulate_in_place(op)):
            self.copy(op)

    def _accumulate_in_place(self, add: Op) -> bool:
        """x + dot(a, b) becomes dot(a, b, x)."""
        for product, other in (add.operands, add.operands[::-1]):
            dot = product.op
            alone = self.users[product] == [add] and self.get(product).op in self.b.block.ops
            if isinstance(dot, Dot) and alone and is_zero(dot.operands[2]) and not (dot.is_placed or add.is_placed):
                self.b.span = dot.span
                total = self.b.broadcast(self.get(other), product.shape)
                self.define(add.result, self.b.dot(self.get(dot.operands[0]), self.get(dot.operands[1]), total))
                return True
        return False
