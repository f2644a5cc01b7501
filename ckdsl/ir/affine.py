"""What is known about i32 values: linear forms, bounds and divisors.

Signed overflow is an error in the language, so these treat i32 as the integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckdsl.ir.host import OPERATIONS, Expr
from ckdsl.ir.nodes import Const, Value
from ckdsl.ir.ops import Arange, Broadcast, For, Index, Param, ProgramId
from ckdsl.ir.types import BOOL, I32, DType, Shape

PROOF_DEPTH = 5
PROOF_STEPS = 50  # the search branches at each minimum and maximum


@dataclass(frozen=True)
class Linear:
    """constant + sum(factor * scalar) + sum(step * position along a tile axis)."""

    constant: int = 0
    scalars: Mapping[Value, int] = field(default_factory=dict)
    steps: Mapping[int, int] = field(default_factory=dict)

    @property
    def is_constant(self) -> bool:
        return not self.scalars and not self.steps

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.constant + other, self.scalars, self.steps)
        return Linear(self.constant + other.constant, _sum(self.scalars, other.scalars), _sum(self.steps, other.steps))

    def __mul__(self, by: int) -> Linear:
        if by == 0:
            return Linear()
        scalars = {value: factor * by for value, factor in self.scalars.items()}
        return Linear(self.constant * by, scalars, {dim: step * by for dim, step in self.steps.items()})

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def divided(self, by: int) -> Linear | None:
        """The quotient of a scalar form, rounded down, if that is a linear form too."""
        if any(factor % by for factor in self.scalars.values()):
            return None
        return Linear(self.constant // by, {value: factor // by for value, factor in self.scalars.items()})

    def least(self, shape: Shape) -> Linear:
        """The smallest element of a tile of this shape."""
        descent = sum(min(0, step * (shape[dim] - 1)) for dim, step in self.steps.items())
        return Linear(self.constant + descent, self.scalars)


def _sum(a: Mapping[Any, int], b: Mapping[Any, int]) -> dict[Any, int]:
    return {term: factor for term in {**a, **b} if (factor := a.get(term, 0) + b.get(term, 0))}


def linear(value: Value) -> Linear | None:
    """The value as a linear form, if it is one. An i32 scalar always is: at worst, of itself."""
    if value.dtype is not I32:
        return None
    if value.linear is ...:
        value.linear = _decompose(value)
    return Linear(0, {value: 1}) if value.linear is None and not value.shape else value.linear


def scalar(value: Value) -> Linear:
    form = linear(value)
    assert form is not None and not value.shape
    return form


def _decompose(value: Value) -> Linear | None:
    op = value.op
    if isinstance(op, Const):
        return Linear(op.value)
    if isinstance(op, Arange):
        return Linear(steps={0: 1} if value.shape[0] > 1 else {})
    if op.code not in ("add", "sub", "mul", "neg", "broadcast"):
        return None
    match op.code, [linear(operand) for operand in op.operands]:
        case "add", [Linear() as a, Linear() as b]:
            return a + b
        case "sub", [Linear() as a, Linear() as b]:
            return a - b
        case "neg", [Linear() as a]:
            return a * -1
        case "mul", [Linear() as a, Linear() as b] if a.is_constant or b.is_constant:
            return b * a.constant if a.is_constant else a * b.constant
        case _, [Linear() as a] if isinstance(op, Broadcast):
            steps = {to: step for dim, step in a.steps.items() if (to := op.dims[dim]) is not None}
            return Linear(a.constant, a.scalars, steps)
    return None


def is_nonnegative(form: Linear, depth: int = PROOF_DEPTH, steps: Iterator[int] | None = None) -> bool:
    """Whether a scalar form is provably at least zero, by putting bounds in place of its terms."""
    if not form.scalars:
        return form.constant >= 0
    steps = steps or itertools.count()
    if depth == 0 or len(form.scalars) > PROOF_DEPTH or next(steps) > PROOF_STEPS:
        return False
    for value, factor in form.scalars.items():
        rest = form - Linear(0, {value: factor})
        for cases in _bounds(value, factor < 0, depth - 1):
            if all(is_nonnegative(rest + bound * factor, depth - 1, steps) for bound in cases):
                return True
    return False


def _bounds(value: Value, upper: bool, depth: int) -> Iterator[list[Linear]]:
    """Lists of forms. In each list, at least one bounds the value."""
    op = value.op
    if isinstance(op, ProgramId) or (isinstance(op, For) and value is op.body.args[0]):
        yield [scalar(op.operands[0]) - 1 if upper else Linear()]
    elif isinstance(op, Param) and op.is_size and not upper:
        yield [Linear()]
    elif op.code in ("minimum", "maximum"):
        sides = [scalar(operand) for operand in op.operands]
        yield from ([side] for side in sides) if upper == (op.code == "minimum") else [sides]
    elif op.code == "cast" and op.operands[0].dtype is BOOL:
        yield [Linear(int(upper))]
    elif op.code == "mod" and (op.operands[1].constant or 0) > 0:
        yield [Linear(op.operands[1].constant - 1 if upper else 0)]
    elif op.code in ("mul", "floordiv", "mod") and not upper:
        signs = (is_nonnegative(scalar(operand), depth) for operand in op.operands)
        yield from [[Linear()]] if all(signs) else []


def at_most(a: Value, b: Value) -> bool:
    return is_nonnegative(scalar(b) - scalar(a))


def is_never_negative(value: Value) -> bool:
    form = linear(value)
    return form is not None and is_nonnegative(form.least(value.shape))


def divisor(value: Value, known: Mapping[Expr, int], depth: int = PROOF_DEPTH) -> int:
    """A number that divides an i32 scalar, given one for some host expressions. Zero means that the scalar is zero."""

    def given(scalar: Value) -> int:
        return known.get(host_expression(scalar) or 1, 1) if isinstance(scalar.op, Param) or has_expressions else 1

    def of_term(term: Value) -> int:
        op = term.op
        if given(term) > 1:
            return given(term)
        if depth == 0 or op.code not in ("mul", "minimum", "maximum", "where", "mod", "floordiv", "shl", "shr"):
            return 1
        parts, by = [divisor(operand, known, depth - 1) for operand in op.operands[-2:]], op.operands[-1].constant
        if op.code in ("shl", "shr") and by is not None:
            by = 2 ** (by % 32)
        if op.code in ("floordiv", "shr"):
            return parts[0] // abs(by) if by and parts[0] % by == 0 else 1
        if op.code == "shl":  # it may wrap round, which keeps only the factors of two
            return math.gcd(parts[0] * (by or 1), 2**31)
        return math.prod(parts) if op.code == "mul" else math.gcd(*parts)

    form, has_expressions = scalar(value), any(isinstance(key, tuple) for key in known)
    by_terms = math.gcd(form.constant, *(factor * of_term(term) for term, factor in form.scalars.items()))
    return math.lcm(by_terms, given(value))


def host_expression(value: Value) -> Expr | None:
    """The scalar as the host would compute it, if it depends on sizes and scalar arguments alone."""
    op = value.op
    if isinstance(op, Const | Param):
        return op.value if isinstance(op, Const) else op.name
    if value.shape or (op.code not in OPERATIONS and op.code != "cast"):
        return None
    operands = [host_expression(operand) for operand in op.operands]
    if None in operands:
        return None
    return _host_cast(operands[0], op.operands[0].dtype, value.dtype) if op.code == "cast" else (op.code, *operands)


def _host_cast(operand: Expr | None, source: DType, to: DType) -> Expr | None:
    if BOOL in (source, to):
        return ("ne", operand, 0) if to is BOOL else ("where", operand, 1, 0)
    if source.is_float:
        return None
    if to.is_float or (to.kind == "signed" and to.size > source.size):
        return operand
    count = 1 << to.bits
    half = count // 2 if to.kind == "signed" else 0
    return ("sub", ("mod", ("add", operand, half), count), half)


def spans_axis(index: Index, size: Expr) -> bool:
    """Whether an index is bounded by nothing but the ends of its tensor's axis."""
    return index.lo.constant == 0 and host_expression(index.hi) == size
