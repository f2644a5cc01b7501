"""Defers the cross-lane part of a running sum until after its loop. Each lane keeps a partial sum meanwhile.

    for j: l = l * f + sum(p, 1)    ->    for j: partial = partial * f + sum of this lane's own p
                                          l = join_lanes(partial)

Partial sums of opposite signs could overflow while their total stays small. So a float sum is deferred only if no term
and no factor can be negative.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Const, Function, Op, Value, is_zero, users
from ckdsl.ir.ops import Broadcast, Elementwise, For, If, JoinLanes, Read, Reduce, Write
from ckdsl.ir.rewrite import Rewriter

PROOF_DEPTH = 8


@dataclass(frozen=True)
class _Sum:
    """`x = x * factor + sum(tile, axis)`, where x starts at zero and the loop has no other use for it."""

    position: int  # of x among the carried values
    factor: Value | None
    reduction: Reduce
    joining: list[Op]  # if the waves divide the axis: the write, the read and the reduction that join their shares


def defer_reductions(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    sums = {
        loop: found
        for loop in function.body.walk()
        if isinstance(loop, For) and (found := [x for n in range(len(loop.results)) if (x := _find(loop, n, used_by))])
    }
    return _Deferrer(function, sums).run() if sums else function


def _find(loop: Op, position: int, used_by: dict[Value, list[Op]]) -> _Sum | None:
    body = loop.blocks[0]
    carried, following = body.args[position + 1], body.yields[position]
    if following.op.code != "add" or not (following.shape and is_zero(loop.operands[position + 1])):
        return None
    for kept, added in (following.op.operands, following.op.operands[::-1]):
        scales = kept is carried or (kept.op.code == "mul" and carried in kept.op.operands)
        alone = all(len(used_by[value]) == 1 for value in (carried, kept, added, following))
        if scales and alone and isinstance(added.op, Reduce) and added.op.combine == "add" and added.op in body.ops:
            factor = None if kept is carried else next(x for x in kept.op.operands if x is not carried)
            read = added.op.operands[0].op
            writes = [op for op in used_by[read.operands[0]] if isinstance(op, Write)] if isinstance(read, Read) else []
            if len(writes) == 1 and isinstance(share := writes[0].operands[1].op, Reduce) and share.per_wave:
                is_possible = share.result.distribution.projected(range(1, len(share.result.shape))) == added.layout
                found = _Sum(position, factor, share, [writes[0], read, added.op])
            else:
                is_possible, found = bool(_lane_masks(added.op)), _Sum(position, factor, added.op, [])
            parts = [found.reduction.operands[0], *filter(None, [factor])]
            return found if is_possible and (added.dtype.is_integer or all(map(_is_never_negative, parts))) else None
    return None


def _is_never_negative(value: Value, depth: int = PROOF_DEPTH) -> bool:
    """Of a float. A NaN counts, as it spoils a share just as it does the sum."""
    op = value.op
    if isinstance(op, Const):
        return not op.value < 0
    if op.code in ("exp", "exp2", "scaled_exp", "abs") or (op.code == "mul" and op.operands[0] is op.operands[1]):
        return True
    if op.code == "cast" and not op.operands[0].dtype.is_float:
        return op.operands[0].dtype.kind != "signed"
    if isinstance(op, If):
        sources = [side.yields[op.results.index(value)] for side in op.blocks]
    elif op.code in ("add", "mul", "maximum", "minimum", "where", "cast", "sqrt", "broadcast", "permute"):
        sources = op.operands[op.code == "where" :]
    else:
        return False
    return depth > 0 and all(_is_never_negative(source, depth - 1) for source in sources)


def _lane_masks(reduction: Reduce) -> tuple[int, ...]:
    return reduction.operands[0].distribution.lane_masks(reduction.axis)


class _Deferrer(Rewriter):
    def __init__(self, source: Function, sums: dict[For, list[_Sum]]) -> None:
        super().__init__(source)
        self.sums = sums

    def visit(self, op: Op) -> None:
        if not isinstance(op, For) or op not in self.sums:
            return self.copy(op)
        b, body, sums = self.b, op.blocks[0], self.sums[op]
        iterations, *initial = map(self.get, op.operands)
        shares = [self._broadcast(b.const(0, x.reduction.result.dtype), x.reduction.result) for x in sums]
        loop = b.loop(For([iterations, *initial, *shares], op.name))
        # The old sums are still made, but nothing uses them. Only their writes would outlive that.
        skipped = {inner for x in sums for inner in x.joining[:1]}
        with b.inside(loop.blocks[0]) as block:
            for old, new in zip(body.args, block.args, strict=False):
                self.define(old, new)
            updates = {}
            for inner in body.ops:
                self.visit_all([] if inner in skipped else [inner])
                for x, share in zip(sums, block.args[len(body.args) :], strict=True):
                    if inner is body.yields[x.position].op:
                        updates[x.position] = self._updated(x, share)
            block.yields = [*map(self.get, body.yields), *(updates[x.position] for x in sums)]
        for old, new in zip(op.results, loop.results, strict=False):
            self.define(old, new)
        b.span = op.span
        for x, share in zip(sums, loop.results[len(initial) :], strict=True):
            self.define(op.results[x.position], self._joined(x, share))
        return None

    def _broadcast(self, value: Value, like: Value) -> Value:
        if value.type == like.type:
            return value
        dims = tuple(range(len(like.shape) - len(value.shape), len(like.shape)))
        return self.b.value(Broadcast([value], dims=dims), like.type, like.layout)

    def _updated(self, x: _Sum, share: Value) -> Value:
        b, reduction = self.b, x.reduction
        added = b.value(
            replace(reduction.with_operands([self.get(reduction.operands[0])]), per_lane=True), share.type, share.layout
        )
        if x.factor is not None:
            share = b.value(
                Elementwise([share, self._broadcast(self.get(x.factor), share)], "mul"), share.type, share.layout
            )
        return b.value(Elementwise([share, added], "add"), share.type, share.layout)

    def _joined(self, x: _Sum, share: Value) -> Value:
        masks = _lane_masks(x.reduction)
        total = self.b.value(JoinLanes([share], combine="add", masks=masks), share.type, share.layout)
        if not x.joining:
            return total
        self.new[x.reduction.result] = total
        self.visit_all([x.joining[0].operands[0].op.operands[0].op, x.joining[0].operands[0].op, *x.joining])
        return self.get(x.joining[-1].result)
