"""Expands each `bitcast` between widths into shifts of a new last axis, which layouts can keep in a lane's registers.

reinterpret x: u16[n] as u8        ->      reshape(u8(x[:, None] >> 8 * arange(2)), [2 * n])
reinterpret x: u8[2 * n] as u16    ->      reduce or, u16(reshape(x, [n, 2])) << 8 * arange(2)
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Reinterpret
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import E2M1, UNSIGNED, DType


def expand_bitcasts(function: Function, context: Context) -> Function:
    return _Expander(function).run() if function.body.find(Reinterpret) else function


class _Expander(Rewriter):
    def visit(self, op: Op) -> None:
        if not isinstance(op, Reinterpret):
            return self.copy(op)
        b, source, to = self.b, self.get(op.operands[0]), op.result
        narrow, wide = sorted((source, to), key=lambda tile: tile.dtype.bits)
        parts, word = (*wide.shape, wide.dtype.bits // narrow.dtype.bits), UNSIGNED[wide.dtype.size]
        shifts = b.broadcast(b.cast(b.apply("mul", b.arange(parts[-1]), narrow.dtype.bits), word), parts)
        bits = self._retyped(source, UNSIGNED[source.dtype.size])
        if source is wide:
            bits = b.apply("shr", b.broadcast(bits, parts, tuple(range(len(source.shape)))), shifts)
            bits = b.cast(b.apply("and", bits, 15) if to.dtype is E2M1 else bits, UNSIGNED[to.dtype.size])
            bits = b.reshape(bits, to.shape)
        else:
            bits = b.reduce("or", b.apply("shl", b.cast(b.reshape(bits, parts), word), shifts), len(to.shape))
        return self.define(to, self._retyped(bits, to.dtype))

    def _retyped(self, tile: Value, to: DType) -> Value:
        return tile if tile.dtype is to else self.b.apply("bitcast", tile, to=to)
