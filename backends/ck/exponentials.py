"""Instruction selection for `scaled_exp`."""

from __future__ import annotations

import math

from ckdsl.analysis.context import Context
from ckdsl.backends.ck.ops import AnyLane
from ckdsl.backends.cxx.values import MANY_REGISTERS
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Broadcast, Elementwise, ScaledExp
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BOOL, F32, Type

FEWEST_FOR_EACH_SHIFT = 4  # with fewer elements, the test for large shifts costs more than the multiply-add saves
LARGE_SHIFT = 64.0  # as in `is_large` of the prelude


def expand_exponentials(function: Function, context: Context) -> Function:
    """One multiply-add and one `exp2` for each element. A row whose shift is large subtracts it as the source does.

                                        start = -m * log2(e)
        p = scaled_exp s, k, m    ->    if any_lane(large): s, start = where(large, ((s * k - m) / k, 0), (s, start))
                                        p = exp2(s * (k * log2(e)) + start)

    With too many rows to hold a start for each, `scaled_exp` stays.
    """
    return _Expander(function).run()


class _Expander(Rewriter):
    def visit(self, op: Op) -> None:
        if not isinstance(op, ScaledExp):
            return self.copy(op)
        (tile, k, shift), b, apply, log2 = map(self.get, op.operands), self.b, self._apply, math.log2(op.base)
        source = shift.op.operands[0] if isinstance(shift.op, Broadcast) else shift
        rows = source if source.shape else shift

        def difference() -> Value:
            return apply("sub", tile if op.shifts_first else apply("mul", tile, k), shift)

        def spread(x: Value) -> Value:
            wide = shift.op.with_operands([x])
            return x if rows is shift else b.value(wide, Type(x.dtype, shift.shape), shift.layout)

        if source.shape and tile.distribution.size < FEWEST_FOR_EACH_SHIFT * rows.distribution.size:
            exponent = apply("mul", difference(), k) if op.shifts_first else difference()
            return self.define(op.result, apply("exp2", apply("mul", exponent, log2)))
        if rows.distribution.size > MANY_REGISTERS:
            return self.copy(op)
        m = apply("mul", rows, k) if op.shifts_first else rows
        large = apply("not", apply("le", apply("abs", m), LARGE_SHIFT))
        usual = Block(yields=[tile, start := apply("mul", m, -log2)])
        test = b.value(AnyLane([large]), Type(BOOL))
        with b.inside(Block()) as rare:
            unscaled = difference() if op.shifts_first else apply("mul", difference(), b.apply("div", 1.0, k))
            rare.yields = [apply("where", spread(large), unscaled, tile), apply("where", large, 0.0, start)]
        tile, start = b.branch(test, rare, usual).results
        large.name, start.name = "large", "start"
        exponent = apply("add", apply("mul", tile, b.apply("mul", k, log2)), spread(start))
        return self.define(op.result, apply("exp2", exponent))

    def _apply(self, code: str, first: Value, *others: Value | float) -> Value:
        operands = [first, *(x if isinstance(x, Value) else self.b.const(x, F32) for x in others)]
        dtype = BOOL if code in ("le", "not") else F32
        return self.b.value(Elementwise(operands, code), Type(dtype, first.shape), first.layout)
