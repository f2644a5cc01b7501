"""Folds a softmax's scale into its exponential, as FlashAttention does: one multiply-add and one exp2 for each element.

    s = where(seen, x * k, -inf)            u = where(seen, x, -inf)
    m = max(s, 1)                    ->     m = max(u, 1) * k
    p = exp(s - m)                          p = scaled_exp(u, k, m)

A positive k commutes exactly with a maximum, a transpose, and a mask that fills with infinity. Where that fails, as for
a negative k or on a tile that any other mask cuts, a scalar branch takes u = s and k = 1. A division by a scalar
becomes a product with its reciprocal. The multiply-add rounds differently, by an amount that grows with m, so it is
used only for rows whose m is small. With no shift, a constant scale just joins the log2(e).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.ops import Broadcast, Elementwise, Reduce, ScaledExp
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import F32
from ckdsl.ir.views import is_transpose
from ckdsl.transforms.masks import all_true, as_mask, sink_into_branches, smallest_tile

ORDINARY = (2.0**-60, 2.0**60)  # factors whose product with log2(e) is sure to be a normal number


class _Product(NamedTuple):
    """A value is `tile * factor`, for a positive factor, if the conditions hold."""

    tile: Value
    factor: Value
    conditions: tuple[Value, ...] = ()


class _Exponent(NamedTuple):
    """`tile - shift`, or with a `scaling` that difference times or over a scalar."""

    tile: Value
    shift: Value
    scaling: Op | None


def fuse_exponentials(function: Function, context: Context) -> Function:
    return sink_into_branches(_Fuser(function, smallest_tile(context)).run(), context)


def _scaled_tile(op: Op) -> Value | None:
    """The tile in `tile * scalar` or `tile / scalar`."""
    tiles = [operand for operand in op.operands if operand.shape]
    is_scaled = len(tiles) == 1 and (op.code == "mul" or (op.code == "div" and tiles[0] is op.operands[0]))
    return tiles[0] if is_scaled and op.result.dtype is F32 and not op.is_placed else None


def _times_constant(op: Op) -> tuple[Value, float] | None:
    """The operands of `tile * constant`, if the constant can take in an exponential's own product with log2(e)."""
    if op.code != "mul" or (tile := _scaled_tile(op)) is None:
        return None
    factor = next(x for x in op.operands if x is not tile).constant or 0
    return (tile, factor) if ORDINARY[0] <= abs(factor) <= ORDINARY[1] else None


def _exponent(op: Op) -> _Exponent | None:
    if op.code not in ("exp", "exp2") or op.is_placed:
        return None
    scaled = _scaled_tile(op.operands[0].op)
    difference = (scaled or op.operands[0]).op
    if difference.code != "sub" or difference.is_placed:
        return None
    tile, shift = difference.operands
    is_by_rows = tile.shape and isinstance(shift.op, Broadcast) and not is_transpose(shift.op)
    return _Exponent(tile, shift, op.operands[0].op if scaled else None) if is_by_rows else None


def _commuting(op: Op) -> Value | None:
    """The operand whose factor may be taken out past this operation."""
    if is_transpose(op) and not op.is_placed:
        return op.operands[0]
    return mask.kept if (mask := as_mask(op)) else _scaled_tile(op)


def _converts_base(factor: Value) -> bool:
    """Whether it is a constant such as log2(e), which joins another factor with no new way to overflow."""
    return bool(1 <= (factor.constant or 0) <= 2)


class _Fuser(Rewriter):
    def __init__(self, source: Function, smallest: int) -> None:
        super().__init__(source)
        large = [op for op in source.body.find(Elementwise) if op.result.type.elements >= smallest]
        self.exponents: dict[Op, _Exponent] = {op: exponent for op in large if (exponent := _exponent(op))}
        self.wanted: set[Op] = set()  # those whose results are better as products
        for exponent in self.exponents.values():
            value: Value | None = exponent.tile
            while value is not None:
                self.wanted.add(value.op)
                value = _commuting(value.op)
        # Every division on the way to an exponent becomes a product, so that a score and its maximum round alike.
        feeding = {op.operands[0].op for op in large if op.code in ("exp", "exp2", "tanh", "sigmoid")}
        for op in reversed(list(source.body.walk())):
            if op in feeding and op.code in ("add", "sub", "mul", "div", "maximum", "where", "broadcast"):
                feeding.update(operand.op for operand in op.operands)
                self.wanted.update([op] if op.code == "div" else [])
        self.products: dict[Value, _Product] = {}
        self.settled: dict[Value, _Product] = {}  # the same, with no conditions
        self.first: dict[Value, tuple[_Product, Value]] = {}  # and as first found, each with its plain value

    def visit(self, op: Op) -> None:
        if op in self.exponents:
            self._fuse(op, self.exponents[op])
        elif op.code == "exp" and not op.is_placed and (scaled := _times_constant(op.operands[0].op)):
            tile, constant = scaled
            exponent = self.b.apply("mul", self.get(tile), constant * math.log2(math.e))
            self.define(op.result, self.b.apply("exp2", exponent))
        elif isinstance(op, Reduce) and op.combine != "add" and op.operands[0] in self.settled and not op.is_placed:
            tile, factor, _ = self.settled[op.operands[0]]
            self.define(op.result, self.b.apply("mul", self.b.reduce(op.combine, tile, op.axis), factor))
        else:
            if op in self.wanted and op.code == "div" and _scaled_tile(op):
                self.define(op.result, self._quotient(*map(self.get, op.operands)))
            else:
                self.copy(op)
            if op in self.wanted and (product := self._product(op)):
                self._record(op, product)

    def _quotient(self, tile: Value, divisor: Value) -> Value:
        """By multiplication. A divisor whose reciprocal would overflow is scaled up first."""
        b = self.b
        gain = b.apply("where", b.apply("lt", b.apply("abs", divisor), ORDINARY[0]), b.const(2.0**64, F32), 1.0)
        return b.apply("mul", b.apply("mul", tile, b.apply("div", 1.0, b.apply("mul", divisor, gain))), gain)

    def _record(self, op: Op, product: _Product) -> None:
        self.first[op.result] = product, self.get(op.result)
        settled = self.settled[op.result] = self._settled(product, self.get(op.result))
        settled.tile.name = settled.tile.name or (op.result.name and f"unscaled_{op.result.name}")
        scaled = _scaled_tile(op)
        rounds_anew = scaled is not None and (op.code == "div" or product.tile is not self.get(scaled))
        # Whatever else reads it then agrees with the maximum, and needs no second mask or division.
        if rounds_anew or not product.conditions:
            product, self.new[op.result] = settled, self.b.apply("mul", settled.tile, settled.factor)
        self.products[op.result] = product

    def _product(self, op: Op) -> _Product | None:
        b = self.b
        if scaled := _scaled_tile(op):
            inner, factor = self.products.get(scaled), self._factor(op)
            if inner and _converts_base(factor):
                return inner._replace(factor=b.apply("mul", inner.factor, factor))
            return self._scaled(self.get(scaled), factor)
        if (operand := _commuting(op)) is None or operand not in self.products:
            return None
        inner, (tile, factor, _) = self.products[operand], self.settled[operand]
        if (mask := as_mask(op)) is None:
            return _Product(b.broadcast(tile, op.result.shape, op.result.made_by(Broadcast).dims), factor)
        if op.code != "mul" and mask.fill.constant in (math.inf, -math.inf):
            return _Product(b.apply(op.code, *(tile if x is operand else self.get(x) for x in op.operands)), factor)
        if (test := all_true(b, self.get(mask.condition))) is None:
            return None
        if op.code != "where" or mask.fill.shape:
            return inner._replace(conditions=(*inner.conditions, test))
        # The fill can be divided by the factor instead, if the product gives it back exactly. It mostly does.
        (inner, value), fill = self.first[operand], self.get(mask.fill)
        quotient = b.apply("div", fill, inner.factor)
        is_exact = b.apply("eq", b.apply("mul", quotient, inner.factor), fill)
        conditions = (*inner.conditions, b.apply("or", test, is_exact))
        # Two branches, each of which works in place. With one, ptxas copies the tile on the usual side.
        tile, factor, _ = self._settled(inner._replace(conditions=conditions), value)
        fill = b.apply("where", b.every(conditions), quotient, fill)
        return _Product(b.apply("where", self.get(mask.condition), tile, fill), factor)

    def _factor(self, scaling: Op) -> Value:
        scalar = next(self.get(operand) for operand in scaling.operands if not operand.shape)
        return scalar if scaling.code == "mul" else self.b.apply("div", 1.0, scalar)

    def _scaled(self, tile: Value, factor: Value) -> _Product | None:
        b = self.b
        ordinary = b.apply("and", b.apply("le", ORDINARY[0], factor), b.apply("le", factor, ORDINARY[1]))
        if ordinary.constant is None:
            return _Product(tile, factor, (ordinary,))
        return _Product(tile, factor) if ordinary.constant else None

    def _settled(self, product: _Product, value: Value) -> _Product:
        if not product.conditions:
            return product
        b, holds = self.b, self.b.every(product.conditions)
        tile = b.branch(holds, Block(yields=[product.tile]), Block(yields=[value]), is_shortcut=True).result
        return _Product(tile, b.apply("where", holds, product.factor, 1.0))

    def _fuse(self, op: Op, exponent: _Exponent) -> None:
        b, base, shifts_first = self.b, math.e if op.code == "exp" else 2.0, False
        tile, factor, _ = self.settled.get(exponent.tile) or (self.get(exponent.tile), b.const(1, F32), ())
        shift = self.get(exponent.shift)
        if exponent.scaling and _converts_base(outer := self._factor(exponent.scaling)):
            base **= outer.constant
        elif exponent.scaling:
            if (product := self._scaled(self.get(exponent.tile), outer)) is None:
                return self.copy(op)
            tile, factor, _ = self._settled(product, self.get(op.operands[0]))
            shift, shifts_first = b.apply("where", b.every(product.conditions), shift, 0.0), True
        fused = ScaledExp([tile, factor, shift], base=base, shifts_first=shifts_first)
        return self.define(op.result, b.value(fused, tile.type))
