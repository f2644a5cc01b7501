"""Defers the cross-lane part of a running sum until after its loop. Each lane keeps a partial sum meanwhile.

    for j: l = l * f + sum(p, 1)    ->    for j: partial = partial * f + sum of this lane's own p
                                          l = join_lanes(partial)

Partial sums of opposite signs could overflow while their total stays small. So a float sum is deferred only if no term
and no factor can be negative, or if it has no factor and its terms are too small to overflow, as those from f16 are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, is_zero, users
from ckdsl.ir.ops import Broadcast, Elementwise, For, If, JoinLanes, Read, Reduce, Write
from ckdsl.ir.rewrite import Rewriter, ties
from ckdsl.ir.views import buffer_of, whole

MOST_TERMS = 2.0**48  # in one partial sum: 2^31 iterations, of fewer than 2^17 each


@dataclass(frozen=True)
class _Sum:
    """`x = x * factor + sum(tile, axis)`, where x starts at zero and the loop has no other use for it."""

    carried: Value  # x
    factor: Value | None
    reduction: Reduce
    joining: list[Op]  # if the waves divide the axis: the write, the read and the reduction that join their shares


def defer_reductions(function: Function, context: Context) -> Function:
    used_by, positive = users(function.body), _never_negative(function.body, set())
    results = [result for loop in function.body.find(For) for result in loop.results]
    sums = {result: found for result in results if (found := _running_sum(result, used_by, positive))}
    return _Deferrer(function, sums).run() if sums else function


def _running_sum(result: Value, used_by: dict[Value, list[Op]], positive: set[Value]) -> _Sum | None:
    _, carried, initial, following = ties(result)
    if following.op.code != "add" or not (following.shape and is_zero(initial)):
        return None
    kept, added = sorted(following.op.operands, key=lambda value: isinstance(value.op, Reduce))
    scales = kept is carried or (kept.op.code == "mul" and carried in kept.op.operands)
    alone = all(len(used_by[value]) == 1 for value in (carried, kept, added, following))
    if not (scales and alone and isinstance(reduction := added.op, Reduce)):
        return None
    if reduction.combine != "add" or reduction not in result.made_by(For).body.ops:
        return None
    factor = None if kept is carried else next(x for x in kept.op.operands if x is not carried)
    read = reduction.operands[0].op
    writes = [op for op in used_by[read.operands[0]] if isinstance(op, Write)] if isinstance(read, Read) else []
    if len(writes) == 1 and isinstance(share := writes[0].operands[1].op, Reduce) and share.per_wave:
        is_possible = share.result.distribution.projected(range(1, len(share.result.shape))) == added.layout
        found = _Sum(carried, factor, share, [writes[0], read, reduction])
    else:
        is_possible, found = bool(_lane_masks(reduction)), _Sum(carried, factor, reduction, [])
    parts = [found.reduction.operands[0], *filter(None, [factor])]
    if not is_possible:
        return None
    is_safe = added.dtype.is_integer or positive.issuperset(parts)
    return found if is_safe or (not factor and MOST_TERMS * _largest(parts[0]) < added.dtype.largest) else None


def _largest(value: Value, depth: int = 6) -> float:
    """A bound on its finite magnitudes. An infinity spoils a share just as it does the sum."""
    op, bound = value.op, value.dtype.largest if value.dtype.is_float else 2.0**value.dtype.bits
    if not (value.dtype.is_float and depth):
        return bound
    if isinstance(op, Const):
        return abs(float(op.value))
    if op.code not in ("add", "sub", "mul", "neg", "where", "cast", "broadcast", "permute", "pad"):
        return bound
    bounds = [_largest(x, depth - 1) for x in op.operands[op.code == "where" :]]
    return min(bound, math.prod(bounds) if op.code == "mul" else sum(bounds))


def _never_negative(block: Block, found: set[Value]) -> set[Value]:
    """Adds such floats. A NaN counts, as it spoils a share just as it does the sum."""
    for op in block.ops:
        for inner in op.blocks:
            _never_negative(inner, found)
        found.update(value for value in op.results if _is_never_negative(value, found))
    return found


def _is_never_negative(value: Value, known: set[Value]) -> bool:
    op = value.op
    if isinstance(op, Const):
        return not op.value < 0
    if op.code in ("exp", "exp2", "scaled_exp", "abs") or (op.code == "mul" and op.operands[0] is op.operands[1]):
        return True
    if op.code == "cast" and not op.operands[0].dtype.is_float:
        return op.operands[0].dtype.kind != "signed"
    if isinstance(op, If):
        return known.issuperset(ties(value)[1:])
    keeps_sign = op.code in ("add", "mul", "maximum", "minimum", "where", "cast", "sqrt", "broadcast", "permute", "pad")
    return keeps_sign and known.issuperset(op.operands[op.code == "where" :])


def _lane_masks(reduction: Reduce) -> tuple[int, ...]:
    return reduction.operands[0].distribution.lane_masks(reduction.axis)


class _Deferrer(Rewriter):
    """Each loop carries a share in the place of its sum. What made the sum is still copied, but nothing uses it."""

    def __init__(self, source: Function, sums: dict[Value, _Sum]) -> None:
        super().__init__(source)
        self.sums = sums  # by the loop's result
        self.updates = {ties(result)[-1].op: found for result, found in sums.items()}
        self.writes = {op for found in sums.values() for op in found.joining[:1]}  # they move after the loop

    def visit(self, op: Op) -> None:
        if isinstance(op, For):
            self._loop(op)
        elif op in self.updates:
            self.define(op.result, self._updated(self.updates[op]))
        elif op not in self.writes:
            self.copy(op)

    def _loop(self, old: For) -> None:
        new = old.with_operands(map(self.get, old.operands))
        for position, result in enumerate(old.results, 1):
            if found := self.sums.get(result):
                new.operands[position] = self._broadcast(self.b.const(0, result.dtype), found.reduction.result)
        self.fill(old.body, self.b.loop(new).body)
        for result, value in zip(old.results, new.results, strict=True):
            self.b.span = old.span
            self.define(result, self._joined(self.sums[result], value) if result in self.sums else value)

    def _broadcast(self, value: Value, like: Value) -> Value:
        if value.type == like.type:
            return value
        dims = tuple(range(len(like.shape) - len(value.shape), len(like.shape)))
        return self.b.value(Broadcast([value], dims=dims), like.type, like.layout)

    def _updated(self, found: _Sum) -> Value:
        b, share, reduction = self.b, self.get(found.carried), found.reduction
        own = Reduce([self.get(reduction.operands[0])], reduction.axis, "add", reduction.per_wave, per_lane=True)
        added = b.value(own, share.type, share.layout)
        if found.factor is not None:
            factor = self._broadcast(self.get(found.factor), share)
            share = b.value(Elementwise([share, factor], "mul"), share.type, share.layout)
        return b.value(Elementwise([share, added], "add"), share.type, share.layout)

    def _joined(self, found: _Sum, share: Value) -> Value:
        masks = _lane_masks(found.reduction)
        total = self.b.value(JoinLanes([share], combine="add", masks=masks), share.type, share.layout)
        if not found.joining:
            return total
        view, written = found.joining[0].operands
        self.new[view], self.new[written] = whole(self.b, buffer_of(view)), total
        for op in found.joining:
            self.copy(op)
        return self.get(found.joining[-1].result)
