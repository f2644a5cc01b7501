"""Folds a softmax's scale into its exponential, as FlashAttention does: one multiply-add and one exp2 for each element.

    s = where(seen, x * k, -inf)            u = where(seen, x, -inf)
    m = max(s, 1)                    ->     m = max(u, 1) * k
    p = exp(s - m)                          p = scaled_exp(u, k, m)

A positive k commutes exactly with a maximum and with a mask that fills with infinity. The multiply-add rounds
differently, by an amount that grows with m, so the emitters use it only for rows whose m is small.
"""

from __future__ import annotations

import math

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Broadcast, Reduce, ScaledExp
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import F32
from ckdsl.ir.views import is_transpose
from ckdsl.transforms.masks import smallest_tile

ORDINARY = (2.0**-60, 2.0**60)  # factors whose product with log2(e) is sure to be a normal number


def fuse_exponentials(function: Function, context: Context) -> Function:
    return _Fuser(function, smallest_tile(context)).run()


def _shifted(op: Op, smallest: int) -> tuple[Value, Value] | None:
    if op.code not in ("exp", "exp2") or op.is_placed or op.result.type.elements < smallest:
        return None
    difference = op.operands[0].op
    if difference.code != "sub" or difference.is_placed:
        return None
    tile, shift = difference.operands
    return (tile, shift) if tile.shape and isinstance(shift.op, Broadcast) and not is_transpose(shift.op) else None


class _Fuser(Rewriter):
    def __init__(self, source: Function, smallest: int) -> None:
        super().__init__(source)
        self.smallest = smallest
        self.exponents = {pair[0] for op in source.body.walk() if (pair := _shifted(op, smallest))}
        self.factored: dict[Value, tuple[Value, Value]] = {}

    def visit(self, op: Op) -> None:
        b, first = self.b, op.operands[0] if op.operands else None
        if pair := _shifted(op, self.smallest):
            tile, factor = self.factored.get(pair[0]) or (self.get(pair[0]), b.const(1, F32))
            base = math.e if op.code == "exp" else 2.0
            self.define(op.result, b.value(ScaledExp([tile, factor, self.get(pair[1])], base=base), tile.type))
        elif isinstance(op, Reduce) and op.combine != "add" and first in self.factored and not op.is_placed:
            tile, factor = self.factored[first]
            self.define(op.result, b.apply("mul", b.reduce(op.combine, tile, op.axis), factor))
        else:
            self.copy(op)
        for result in self.exponents.intersection(op.results):
            if found := self._factor(self.get(result)):
                self.factored[result] = found
                found[0].name = found[0].name or (result.name and f"unscaled_{result.name}")
                self.new[result] = b.apply("mul", *found)

    def _factor(self, value: Value) -> tuple[Value, Value] | None:
        """A tile and a positive scalar whose product is exactly the value."""
        b, op = self.b, value.op
        if op.is_placed:
            return None
        if op.code == "where" and op.operands[2].constant in (math.inf, -math.inf):
            inner = self._factor(op.operands[1])
            return inner and (b.apply("where", op.operands[0], inner[0], op.operands[2]), inner[1])
        if op.code != "mul" or sorted(bool(operand.shape) for operand in op.operands) != [False, True]:
            return None
        factor, tile = sorted(op.operands, key=lambda operand: bool(operand.shape))
        ordinary = b.apply("and", b.apply("le", ORDINARY[0], factor), b.apply("le", factor, ORDINARY[1]))
        if ordinary.constant is not None:
            return (tile, factor) if ordinary.constant else None
        return b.branch(ordinary, Block(yields=[tile]), Block(yields=[value])).result, b.apply(
            "where", ordinary, factor, 1.0
        )
