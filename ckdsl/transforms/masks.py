"""Skips a mask on interior tiles. A scalar test of the tile's corners shows that the mask is all true.

    s = where(j + arange(64) < N, s, -inf)    ->    s = s if j + 63 < N else where(j + arange(64) < N, s, -inf)

FlashAttention splits its loop for this. A branch keeps one copy of the loop, and the test need not be monotonic.
`sink_into_branches` then moves the work that only the masked side needs, here the comparison, into that side.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from ckdsl.analysis.context import Context
from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.ir import affine
from ckdsl.ir.nodes import Block, Const, Function, Op, Value, users
from ckdsl.ir.ops import Broadcast, Elementwise, If, Param
from ckdsl.ir.rewrite import Rewriter, varying
from ckdsl.ir.types import BOOL, I32, Type

SMALLEST_SHARE = 256  # of a tile, for each wave: below this, the test costs as much as the mask
_STAYS = ("dot", "view", "for")


def smallest_tile(context: Context) -> int:
    waves = context.schedule.waves
    return SMALLEST_SHARE * min(4, waves.value if waves else 4)


def guard_masks(function: Function, context: Context) -> Function:
    return _Guard(function, context).run()


class _Guard(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.graph, self.smallest = LayoutGraph(source), smallest_tile(context)
        self.joins_branches = context.target.joins_branches

    def visit(self, op: Op) -> None:
        worthwhile = op.code == "where" and op.result.type.elements >= self.smallest and self.graph.loops(op)
        if not worthwhile or op.is_placed or not op.operands[1].shape or op.operands[1] in self.graph.free:
            return self.copy(op)
        b, (mask, kept, other) = self.b, map(self.get, op.operands)
        terms = list(self._terms(mask))
        tests = {term: test for term in terms if (test := self._all_true(term)) is not None}
        if not any(term.shape for term in tests):
            return self.copy(op)

        def every(conditions: list[Value]) -> Value:
            return reduce(lambda x, y: b.apply("and", x, y), conditions)

        if rest := [term for term in terms if term not in tests]:
            kept = b.apply("where", every(rest), kept, other)
        if self.joins_branches:
            # Another branch that usually does nothing goes inside this one.
            conditions = list(tests.values())
            with b.inside(Block()) as edge:
                edge.yields = [b.apply("where", every(list(tests)), kept, other)]
            if isinstance(kept.op, If) and len(kept.op.results) == 1 and not kept.op.blocks[0].ops:
                conditions, kept = [*conditions, kept.op.operands[0]], kept.op.blocks[0].yields[0]
            interior = every(self._merged(conditions, self.get(self.graph.loops(op)[-1].blocks[0].args[0])))
            return self.define(op.result, b.branch(interior, Block(yields=[kept]), edge).result)
        with b.inside(Block()) as edge:
            # A tile seldom crosses more than one of the mask's edges.
            masked = kept
            for term, test in tests.items():
                with b.inside(Block()) as crossed:
                    crossed.yields = [b.apply("where", term, masked, other)]
                masked = b.branch(test, Block(yields=[masked]), crossed).result
            edge.yields = [masked]
        if len(tests) == 1:
            b.block.ops += edge.ops
            return self.define(op.result, masked)
        return self.define(op.result, b.branch(every(list(tests.values())), Block(yields=[kept]), edge).result)

    def _merged(self, tests: list[Value], iteration: Value) -> list[Value]:
        """Tests that the loop does not change, and upper bounds on one position, become a single bound on that."""
        b, changing = self.b, varying(iteration.op)
        bounds = [
            test.op
            for test in tests
            if test.op.code in ("lt", "le")
            and [(x.dtype, x in changing) for x in test.op.operands] == [(I32, True), (I32, False)]
        ]
        bounds = [bound for bound in bounds if bound.operands[0] is bounds[0].operands[0]]
        steady, strict = [test for test in tests if test not in changing], [x for x in bounds if x.code == "lt"]
        if not strict or len(bounds) + len(steady) == 1:
            return tests
        position, end = strict[0].operands
        for bound in bounds:
            limit = bound.operands[1]
            is_included = b.cast(b.apply("lt", limit, end), I32) if bound.code == "le" else 0  # then it cannot overflow
            end = b.apply("add", b.apply("minimum", end, limit), is_included)
        holds = reduce(lambda x, y: b.apply("and", x, y), steady, b.const(True, BOOL))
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

    def _all_true(self, mask: Value) -> Value | None:
        """A scalar that is true only if every element is."""
        b, op = self.b, mask.op
        if not mask.shape:
            return mask
        if isinstance(op, Broadcast):
            return self._all_true(op.operands[0])
        if op.code in ("and", "or"):
            left, right = map(self._all_true, op.operands)
            if left is not None and right is not None:
                return b.apply(op.code, left, right)
            return left or right if op.code == "or" else None
        if op.code in ("lt", "le"):
            small, large = map(affine.linear, op.operands)
            if small is not None and large is not None:
                return b.apply(
                    op.code, b.linear((small * -1).least(mask.shape) * -1), b.linear(large.least(mask.shape))
                )
        return None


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
            is_pure = all(inner.effect == "none" and inner.code not in _STAYS for inner in op.walk())
            if (
                not is_pure
                or op.is_placed
                or len(op.results) != 1
                or isinstance(op, Const | Param)
                or (op.blocks and not nests)
            ):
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
