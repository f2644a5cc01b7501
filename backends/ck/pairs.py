"""Arithmetic on two f32 registers at once, for the targets that have it. LLVM finds few such pairs by itself."""

from __future__ import annotations

from ckdsl.backends.cxx.text import bare
from ckdsl.backends.cxx.values import MANY_REGISTERS, Values
from ckdsl.ir.nodes import Op, Value
from ckdsl.ir.ops import If
from ckdsl.ir.types import F32


def is_long(tile: Value) -> bool:
    return bool(tile.shape) and tile.distribution.size >= MANY_REGISTERS and tile.distribution.size % 2 == 0


def each_pair(tile: Value, statement: str) -> str:
    return f"FOR(r, {tile.distribution.size}) if (r % 2 == 0) {statement}"


def pair_of(values: Values, value: Value) -> str:
    return f"Pair{{{', '.join(bare(values.element(value, r)) for r in ('r', '(r + 1)'))}}}"


class Pairs:
    """Expressions for the registers r and r + 1."""

    def __init__(self, values: Values) -> None:
        self.values = values
        for value in list(values.inline):
            if self.takes(value.op) and not self.takes(values.users[value][0]):
                del values.inline[value]

    def takes(self, op: Op) -> bool:
        """Not what a branch computes: LLVM would copy the whole tile on the branch's other side."""
        in_branch = any(isinstance(outer, If) and outer.results for outer in self.values.enclosing[op][-1:])
        return op.code in ("add", "sub", "mul") and op.result.dtype is F32 and is_long(op.result) and not in_branch

    def element(self, value: Value) -> str:
        if value in self.values.inline and self.takes(value.op):
            return self.expression(value.op)
        return pair_of(self.values, value)

    def expression(self, op: Op) -> str:
        for product, other in (op.operands, op.operands[::-1]) if op.code == "add" else ():
            if product.op.code == "mul" and product in self.values.inline:
                return f"fma_pair({', '.join(bare(self.element(x)) for x in [*product.op.operands, other])})"
        a, b = map(self.element, op.operands)
        return (
            f"times_pair({bare(a)}, {bare(b)})" if op.code == "mul" else f"({a} {'+' if op.code == 'add' else '-'} {b})"
        )
