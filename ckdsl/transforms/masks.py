"""Skips a mask on interior tiles. A scalar test of the tile's corners shows that the mask is all true.

    s = where(j + arange(64) < N, s, -inf)    ->    s = s if j + 63 < N else where(j + arange(64) < N, s, -inf)

FlashAttention splits its loop for this. A branch keeps one copy of the loop, and the test need not be monotonic.
`sink_into_branches` then moves the work that only the masked side needs, here the comparison, into that side.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ckdsl.analysis.context import Context
from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.ir import affine
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, View, look_through, users
from ckdsl.ir.ops import Broadcast, Dot, Elementwise, For, If, Param
from ckdsl.ir.rewrite import Rewriter, varying
from ckdsl.ir.types import I32, Dims, Type
from ckdsl.transforms.invariants import hoist
from ckdsl.transforms.reload import can_reload

SMALLEST_SHARE = 256  # of a tile, for each wave: below this, the test costs as much as the mask
_IDENTITIES = {"add": -0.0, "mul": 1.0}
_IDEMPOTENT = {"add": ("0.0", "inf", "-inf"), "mul": ("0.0", "inf")}  # fills that do the same if applied twice


def smallest_tile(context: Context) -> int:
    waves = context.schedule.waves
    return SMALLEST_SHARE * min(4, waves.value if waves else 4)


def guard_masks(function: Function, context: Context) -> Function:
    return sink_into_branches(_hoist_bounds(_Guard(function, context).run()), context)


class Mask(NamedTuple):
    """A canonical mask: `where(condition, kept, fill)`, or `kept` plus or times `where(condition, identity, fill)`."""

    op: Op
    kept: Value
    condition: Value
    fill: Value
    dims: Dims | None = None  # along which the condition is broadcast


def as_mask(op: Op) -> Mask | None:
    if op.code == "where" and op.operands[1].shape and not op.is_placed:
        return Mask(op, op.operands[1], op.operands[0], op.operands[2])
    for kept, other in (op.operands, op.operands[::-1]) if op.code in _IDENTITIES and not op.is_placed else ():
        choice = look_through(other, "broadcast").op
        if choice.code == "where" and repr(choice.operands[1].constant) == repr(_IDENTITIES[op.code]) and kept.shape:
            dims = other.op.dims if isinstance(other.op, Broadcast) else None
            return None if choice.operands[2].shape else Mask(op, kept, choice.operands[0], choice.operands[2], dims)
    return None


def all_true(b: Builder, mask: Value) -> Value | None:
    """A scalar that is true only if every element is."""
    op = mask.op
    if not mask.shape:
        return mask
    if isinstance(op, Broadcast):
        return all_true(b, op.operands[0])
    if op.code in ("and", "or"):
        left, right = (all_true(b, operand) for operand in op.operands)
        if left is not None and right is not None:
            return b.apply(op.code, left, right)
        return left or right if op.code == "or" else None
    if op.code in ("lt", "le") and all(map(_is_monotonic, op.operands)):
        return b.apply(op.code, _extreme(b, op.operands[0], highest=True), _extreme(b, op.operands[1], highest=False))
    return None


def _is_monotonic(value: Value) -> bool:
    """Whether it is linear in positions, or rises with something that is, as a quotient does."""
    op = value.op
    if affine.linear(value) is not None:
        return True
    if value.dtype is not I32 or op.code not in ("broadcast", "add", "sub", "floordiv", "minimum", "maximum"):
        return False
    tiles = [x for x in op.operands if x.shape]
    if op.code == "floordiv" and (op.operands[1].shape or not affine.is_never_negative(op.operands[1])):
        return False
    return len(tiles) == 1 and _is_monotonic(tiles[0])


def _extreme(b: Builder, value: Value, highest: bool) -> Value:
    op = value.op
    if (form := affine.linear(value)) is not None:
        return b.linear((form * -1).least(value.shape) * -1 if highest else form.least(value.shape))
    operands = [_extreme(b, x, highest != (op.code == "sub" and place == 1)) for place, x in enumerate(op.operands)]
    return operands[0] if isinstance(op, Broadcast) else b.apply(op.code, *operands)


def _is_lower_bound(term: Value) -> bool:
    """Of the position along the last axis."""
    op, axis = term.op, len(term.shape) - 1
    if isinstance(op, Broadcast):
        return axis in op.dims and _is_lower_bound(op.operands[0])
    small, large = map(affine.linear, op.operands) if op.code in ("lt", "le") else (None, None)
    return small is not None and large is not None and (small - large).steps.get(axis, 0) < 0


class _Guard(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.graph, self.smallest = LayoutGraph(source), smallest_tile(context)
        self.joins_branches = context.target.joins_branches

    def visit(self, op: Op) -> None:
        b, mask = self.b, as_mask(op)
        if mask is None or not self._is_worthwhile(mask):
            return self.copy(op)
        condition = self.get(mask.condition)
        whole = b.broadcast(condition, op.result.shape, mask.dims) if condition.shape else condition
        kept, terms = self.get(mask.kept), list(self._terms(whole))
        tests = {term: test for term in terms if (test := all_true(b, term)) is not None}
        rest = [term for term in terms if term not in tests]
        # Taken term by term, the fill may be applied several times.
        is_idempotent = op.code == "where" or repr(mask.fill.constant) in _IDEMPOTENT[op.code]
        if not any(term.shape for term in tests) or (rest and not is_idempotent):
            return self.copy(op)
        kept, conditions = self._masked(mask, rest, kept) if rest else kept, list(tests.values())
        # A tile seldom crosses more than one of the mask's edges. Bounds on one side can share a comparison.
        sides = [list(side) for _, side in groupby(sorted(tests, key=_is_lower_bound), _is_lower_bound)]
        edges = sides if self.joins_branches else [[term] for term in tests]
        with b.inside(Block(yields=[kept])) as edge:
            if len(edges) == 1 or not is_idempotent:
                edge.yields = [self._masked(mask, tests, kept)]
            else:
                for bounds in edges:
                    with b.inside(Block()) as crossed:
                        crossed.yields = [self._masked(mask, bounds, edge.yields[0])]
                    edge.yields = [
                        b.branch(b.every(tests[x] for x in bounds), Block(yields=edge.yields), crossed).result
                    ]
        if self.joins_branches:
            # Another branch that usually does nothing goes inside this one.
            if isinstance(kept.op, If) and len(kept.op.results) == 1 and not kept.op.blocks[0].ops:
                usual, kept = kept.op.operands[0], kept.op.blocks[0].yields[0]
                is_implied = not rest and all_true(b, whole) in [usual, *usual.op.operands * (usual.op.code == "and")]
                conditions = [usual] if is_implied else [*conditions, usual]
            conditions = self._merged(conditions, self.get(self.graph.loops(op)[-1].body.args[0]))
        return self.define(
            op.result, b.branch(b.every(conditions), Block(yields=[kept]), edge, is_shortcut=True).result
        )

    def _is_worthwhile(self, mask: Mask) -> bool:
        is_rare = any(isinstance(op, If) and op.is_shortcut for op in self.graph.parents[mask.op])
        is_large = mask.op.result.type.elements >= self.smallest and mask.kept not in self.graph.free
        return is_large and not is_rare and bool(self.graph.loops(mask.op))

    def _masked(self, mask: Mask, terms: Iterable[Value], tile: Value) -> Value:
        b, code, fill = self.b, mask.op.code, self.get(mask.fill)
        if code == "where":
            return b.apply("where", b.every(terms), tile, fill)
        return b.apply(code, tile, b.apply("where", b.every(terms), _IDENTITIES[code], fill))

    def _merged(self, tests: list[Value], iteration: Value) -> list[Value]:
        """Tests that the loop does not change, and upper bounds on one position, become a single bound on that."""
        b, changing = self.b, varying(iteration.op)
        bounds = [test.op for test in tests if test.op.code in ("lt", "le") and test.op.operands[0].dtype is I32]
        bounds = [bound for bound in bounds if bound.operands[0] in changing and bound.operands[1] not in changing]
        bounds = [bound for bound in bounds if bound.operands[0] is bounds[0].operands[0]]
        steady, strict = [test for test in tests if test not in changing], [x for x in bounds if x.code == "lt"]
        if not strict or len(bounds) + len(steady) == 1:
            return tests
        position, end = strict[0].operands
        for bound in bounds:
            limit = bound.operands[1]
            is_included = b.cast(b.apply("lt", limit, end), I32) if bound.code == "le" else 0  # then it cannot overflow
            end = b.apply("add", b.apply("minimum", end, limit), is_included)
        holds = b.every(steady)
        end = b.value(Elementwise([holds, end, b.const(-(2**31))], "where", hidden=True), Type(I32))
        return [b.apply("lt", position, end), *(test for test in tests if test in changing and test.op not in bounds)]

    def _terms(self, mask: Value) -> Iterator[Value]:
        """Conditions whose conjunction is the mask."""
        op = mask.op
        if op.code == "and" and mask.shape:
            for operand in op.operands:
                yield from self._terms(operand)
        elif isinstance(op, Broadcast) and op.operands[0].shape:
            for term in self._terms(op.operands[0]):
                yield self.b.broadcast(term, mask.shape, op.dims) if term.shape else term
        else:
            yield mask


def _hoist_bounds(function: Function) -> Function:
    """The vendor's compiler cannot see into a merged bound, and so would work it out on every iteration."""
    return hoist(function, lambda loop: (op for op in loop.body.ops if isinstance(op, Elementwise) and op.hidden))


def _may_sink(op: Op) -> bool:
    is_pure = all(
        (inner.effect == "none" and not isinstance(inner, Dot | View | For))
        or (can_reload(inner) and inner.result.shape)
        for inner in op.walk()
    )
    return is_pure and len(op.results) == 1 and not op.is_placed and not isinstance(op, Const | Param)


def sink_into_branches(function: Function, context: Context) -> Function:
    """Moves pure work that only one side of an `if` needs into that side."""
    used_by, nests = users(function.body), context.target.joins_branches

    def where_used(value: Value, user: Op, sides: dict[Op, Block]) -> list[Block | None]:
        if isinstance(user, If) and user not in sides and value is not user.operands[0]:
            return [side for side in user.blocks if value in side.yields]
        return [sides.get(user)]

    def sink(block: Block) -> None:
        own = [side for op in block.ops if isinstance(op, If) for side in op.blocks]
        sides = {inner: side for side in own for inner in side.walk()}
        for op in reversed(list(block.ops)):
            if not _may_sink(op) or (op.blocks and not nests):
                continue
            needed_in = {side for user in used_by[op.result] for side in where_used(op.result, user, sides)}
            if len(needed_in) == 1 and (side := needed_in.pop()) is not None and side in own:
                block.ops.remove(op)
                side.ops.insert(0, op)
                sides |= dict.fromkeys(op.walk(), side)
        for op in block.ops:
            for inner in op.blocks:
                sink(inner)

    sink(function.body)
    return function
