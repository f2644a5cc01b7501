"""Instruction selection for scalar division, which the chips have no instruction for. Small numbers go through f32.

                                            q = floordiv linear_id, tiles, through_f32
    i = program_id tiles, 1         ->      i = grid_position tiles, (mod linear_id, tiles, through_f32)
    h = program_id H, tiles                 h = grid_position H, q

Each axis of the grid takes the remainder of one division, and leaves its quotient to the next.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.backends.ck.ops import Division, GridPosition
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import LinearId, ProgramId
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import I32, Type


def select_divisions(function: Function, context: Context) -> Function:
    return _Selector(function).run()


class _Selector(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.quotients: dict[tuple[Value, ...], Value] = {}  # of the program's number, by the product of these

    def visit(self, op: Op) -> None:
        if isinstance(op, ProgramId):
            self.define(op.result, self._position(op))
        elif op.code in ("floordiv", "mod") and op.result.type == Type(I32) and op.operands[1].constant is None:
            a, b = map(self.get, op.operands)
            self.define(op.result, self._divide(a, b)[op.code == "mod"])
        else:
            self.copy(op)

    def _divide(self, a: Value, b: Value, unsigned: bool = False) -> list[Value]:
        """The quotient and the remainder."""
        if b.constant == 1:
            return [a, self.b.const(0)]
        ops = (Division([a, b], x, through_f32=b.constant is None, unsigned=unsigned) for x in ("floordiv", "mod"))
        return [self.b.value(op, a.type) for op in ops]

    def _position(self, op: ProgramId) -> Value:
        count, inner, *number = map(self.get, op.operands)
        rest = self.quotients.get(tuple(inner.op.operands) if inner.op.code == "mul" else ())
        if (rest := rest or self.quotients.get((inner,))) is None:
            rest = self._divide(number[0] if number else self.b.value(LinearId([]), Type(I32)), inner, True)[0]
        if op.axis < len(self.source.signature.grid) - 1:
            self.quotients[(count,) if inner.constant == 1 else (count, inner)], rest = self._divide(rest, count, True)
        rest.name = rest.name or (op.result.name if rest.constant is None else None)
        return self.b.value(GridPosition([count, rest], axis=op.axis), Type(I32))
