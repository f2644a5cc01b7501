"""Loads a tile twice if dots contract over both of its axes, and the target has no transposing read.

    x = load t[...]                         x1, x2 = load t[...], load t[...]
    dot(a, x); dot(b, x.T)          ->      dot(a, x1); dot(b, x2.T)

Each copy then has a buffer that is contiguous along its own contraction. One would be read an element at a time.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Broadcast, Dot
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.views import is_transpose
from ckdsl.transforms.placements import dim_in_root, root_of
from ckdsl.transforms.reload import can_reload, reload


def duplicate_loads(function: Function, context: Context) -> Function:
    return function if context.target.reads_transposed or context.fallback else _Loader(function).run()


class _Loader(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.tiles: dict[Value, dict[int | None, Value]] = {}  # for each load, its copy for each contraction

    def visit(self, op: Op) -> None:
        if not isinstance(op, Dot):
            return self.copy(op)
        a, b, *others = map(self.get, op.operands)
        operands = [self._own(a, 1), self._own(b, 0), *others]
        return self.define(op.result, self.b.value(op.with_operands(operands), op.result.type))

    def _own(self, operand: Value, along_k: int) -> Value:
        root = root_of(operand)
        is_whole = operand is root or (is_transpose(operand.op) and operand.op.operands[0] is root)
        if not (is_whole and can_reload(root.op) and root.dtype.size < 4) or root.op.placement:
            return operand
        dim = dim_in_root(operand, along_k)
        copies = self.tiles.setdefault(root, {dim: root})
        if dim not in copies:
            with self.b.beside(root):
                copies[dim] = reload(self.b, root.op, 0, 0, root.shape[0])
        return (
            copies[dim]
            if operand is root
            else self.b.broadcast(copies[dim], operand.shape, operand.made_by(Broadcast).dims)
        )
