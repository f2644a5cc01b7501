"""Brings equal programs to one form by a table of exact rules, so that the passes for speed need match only that.

    where(j > i, -inf, s)                   ->    where(j <= i, s, -inf)
    s + (1.0 - f32(seen)) * -1e4            ->    s + where(seen, -0.0, -1e4)

Like every `Rewriter` it also folds constants and eliminates common subexpressions and dead code. It inlines a branch on
a constant, and makes a dot accumulate in place: `acc + dot(a, b, 0)` becomes `dot(a, b, acc)`. Beside `mulhi(a, b)`,
`a * b` is the low half of the same 64-bit product, since one instruction gives both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ckdsl.analysis.context import Context
from ckdsl.ir import affine
from ckdsl.ir.nodes import Block, Function, Op, Value, is_zero, look_through, users
from ckdsl.ir.ops import Broadcast, Dot, Elementwise, If, Reduce
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BOOL, F32, I32, U32, U64
from ckdsl.transforms.patterns import Match, parse

DEEPEST = 32  # rewrites within rewrites


@dataclass(frozen=True)
class Rule:
    before: str
    after: str
    when: Callable[[Match], object] = lambda match: True
    loses_zero_sign: bool = False  # so it applies only where nothing can tell 0.0 from -0.0


def _on_integers(match: Match) -> bool:
    return match["a"].dtype.is_integer


def _on_positions(match: Match) -> bool:
    return any(match[name].shape for name in "bc") and all(affine.linear(match[name]) for name in "abc")


def _on_truths(match: Match) -> bool:
    return match.root.dtype is BOOL


def _fills_infinity(match: Match) -> bool:
    return math.isinf(match["K"].constant)


def _is_invertible(match: Match) -> bool:
    """Whether the constant is a power of two, with a reciprocal that is a normal number."""
    fraction, exponent = math.frexp(match["K"].constant)
    return abs(fraction) == 0.5 and abs(exponent) < 120


def _divides_evenly(match: Match) -> bool:
    return match.root.dtype is I32 and match["K2"].constant != 0 and match["K1"].constant % match["K2"].constant == 0


RULES = (
    # Negations sink into comparisons.
    Rule("~~a", "a"),
    Rule("~(a < b)", "b <= a", _on_integers),
    Rule("~(a <= b)", "b < a", _on_integers),
    Rule("~(a == b)", "a != b"),
    Rule("~(a != b)", "a == b"),
    Rule("~(a & b)", "~a | ~b", _on_truths),
    Rule("~(a | b)", "~a & ~b", _on_truths),
    # A bound on several things is several bounds, each of which a scalar test can follow.
    Rule("a < minimum(b, c)", "(a < b) & (a < c)", _on_positions),
    Rule("a <= minimum(b, c)", "(a <= b) & (a <= c)", _on_positions),
    Rule("maximum(b, c) < a", "(b < a) & (c < a)", _on_positions),
    Rule("maximum(b, c) <= a", "(b <= a) & (c <= a)", _on_positions),
    Rule("abs(a) < b", "(a < b) & (-a < b)", lambda m: m["a"].dtype is I32),
    Rule("abs(a) <= b", "(a <= b) & (-a <= b)", lambda m: m["a"].dtype is I32),
    # A mask keeps its first value, and fills with its second.
    Rule("where(c, S, x)", "where(~c, x, S)", lambda m: m["x"].shape and m["c"].shape),
    Rule("where(~c, x, y)", "where(c, y, x)", lambda m: m["y"].shape),
    Rule("where(c, where(d, x, S), S)", "where(c & d, x, S)", lambda m: m["c"].shape and m["d"].shape),
    Rule("where(c, x, where(d, x, S))", "where(c | d, x, S)"),
    # Arithmetic on a condition is a choice between constants.
    Rule("cast(c)", "where(c, 1, 0)", lambda m: m["c"].dtype is BOOL and m["c"].shape),
    Rule("f(where(c, K1, K2))", "where(c, f(K1), f(K2))", lambda m: m["c"].shape),
    Rule("f(where(c, K1, K2), K)", "where(c, f(K1, K), f(K2, K))", lambda m: m["c"].shape),
    Rule("f(K, where(c, K1, K2))", "where(c, f(K, K1), f(K, K2))", lambda m: m["c"].shape),
    Rule("where(c, 1, 0)", "c", _on_truths),
    Rule("where(c, 0, 1)", "~c", _on_truths),
    # A mask that is added or multiplied has the identity first, which for floats is -0.0.
    Rule("where(c, 0.0, K) + where(d, 0.0, K)", "where(c & d, 0.0, K)", _fills_infinity),
    Rule("x - where(c, K1, K2)", "x + where(c, -K1, -K2)", lambda m: m.root.dtype is F32),
    Rule("x + where(c, K, 0)", "x + where(~c, 0, K)", lambda m: m["K"].constant, loses_zero_sign=True),
    Rule("x + where(c, 0.0, K)", "x + where(c, -0.0, K)", loses_zero_sign=True),
    Rule("x * where(c, K, 1)", "x * where(~c, 1, K)", lambda m: m["K"].constant != 1),
    Rule("x + where(c, -0.0, K) + where(d, -0.0, K)", "x + where(c & d, -0.0, K)", _fills_infinity),
    # Arithmetic.
    Rule("x + 0", "x", loses_zero_sign=True),
    Rule("x + -y", "x - y", lambda m: m.root.dtype is F32),
    Rule("x / K", "x * (1.0 / K)", _is_invertible),
    Rule("a * K1 // K2", "a * (K1 // K2)", _divides_evenly),
)


def canonicalize(function: Function, context: Context) -> Function:
    return Canonicalizer(function).run()


class Canonicalizer(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.users = users(source.body)
        self.unsigned = _blind_to_zero_sign(source.body, self.users)
        self.wide_products = {_factors(op) for op in source.body.walk() if op.code == "mul" and op.result.dtype is U64}
        self.fired: set[Rule] = set()

    def visit(self, op: Op) -> None:
        if isinstance(op, If) and (condition := self.get(op.operands[0]).constant) is not None:
            taken = op.blocks[0 if condition else 1]
            self.visit_all(taken.ops)
            self.new.update({result: self.get(value) for result, value in zip(op.results, taken.yields, strict=True)})
        elif op.code == "mul" and op.result.dtype is U32 and _factors(op) in self.wide_products:
            product = self.b.apply("mul", *(self.b.cast(self.get(x), U64) for x in op.operands))
            self.define(op.result, self.b.cast(product, U32))
        elif not (op.code == "add" and self._accumulate_in_place(op)):
            self.copy(op)
            if isinstance(op, Elementwise):
                self.define(op.result, self._rewritten(self.get(op.result), op.result in self.unsigned))

    def _rewritten(self, value: Value, is_unsigned: bool, depth: int = 0) -> Value:
        if isinstance(op := value.op, Broadcast) and not op.is_placed:
            return self.b.broadcast(self._rewritten(op.operands[0], is_unsigned, depth), value.shape, op.dims)
        if not isinstance(op, Elementwise) or depth == DEEPEST:
            return value
        # In the builder's own table, so that it is forgotten at the end of the block.
        key = ("canonical", value, is_unsigned)
        if key not in self.b.shared:
            self.b.shared[key] = self._by_first_rule(value, is_unsigned, depth)
        return self.b.shared[key]

    def _by_first_rule(self, value: Value, is_unsigned: bool, depth: int) -> Value:
        for rule in RULES:
            matches = Match(value).extend(parse(rule.before), value) if is_unsigned or not rule.loses_zero_sign else ()
            if match := next(filter(rule.when, matches), None):
                self.fired.add(rule)
                new = match.build(self.b, parse(rule.after), lambda made: self._rewritten(made, False, depth + 1))
                assert isinstance(new, Value)
                return self._rewritten(self.b.broadcast(new, value.shape), is_unsigned, depth + 1)
        return value

    def _accumulate_in_place(self, add: Op) -> bool:
        for product, other in (add.operands, add.operands[::-1]):
            if not isinstance(dot := product.op, Dot) or not is_zero(dot.acc) or dot.is_placed or add.is_placed:
                continue
            addend = look_through(self.get(other), "broadcast").op
            is_mask = addend.code == "where" and addend.operands[1].constant is not None  # most tiles will skip it
            if self.users[product] == [add] and self.get(product).op in self.b.block.ops and not is_mask:
                self.b.span = dot.span
                a, b, _, *scales = map(self.get, dot.operands)
                self.define(add.result, self.b.dot(a, b, self.b.broadcast(self.get(other), product.shape), scales))
                return True
        return False


def _factors(product: Op) -> tuple[object, ...]:
    return tuple(look_through(x, "cast") if x.constant is None else x.constant for x in product.operands)


def _blind_to_zero_sign(body: Block, used_by: dict[Value, list[Op]]) -> set[Value]:
    """The values that only reach an exponential, a comparison or a maximum, none of which tells the zeros apart."""
    blind: set[Value] = set()

    def ignores(user: Op, value: Value) -> bool:
        is_extremum = isinstance(user, Reduce) and user.combine != "add"
        if is_extremum or user.code in ("exp", "exp2", "abs", "lt", "le", "eq", "ne"):
            return True
        passes_on = user.code in ("add", "sub", "mul", "neg", "where", "broadcast", "tanh")
        return (passes_on or (user.code == "div" and value is not user.operands[1])) and user.result in blind

    for op in reversed(list(body.walk())):
        blind.update(value for value in op.results if all(ignores(user, value) for user in used_by[value]))
    return blind
