"""Makes f16 and bf16 two at a time, in the halves of one register, wherever that gives the same bits as f32 would.

    bf16(f32(q & 15) - 8.0)        ->      paired widen, q & 15, bounds=(0, 15), plus=-8
    bf16(f32(w) * f32(scale))      ->      paired mul, w, scale

Rounding a sum or a product of two such numbers to f32 and then to 16 bits equals rounding it once. A small integer is
widened as in Marlin and FasterTransformer: it is put into the low bits of a large float, which is then subtracted.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, Value, look_through
from ckdsl.ir.opcodes import cast
from ckdsl.ir.ops import Broadcast, Paired
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, DType, Type

SMALLEST = 256  # elements: with fewer, a lane seldom holds a pair
DEEPEST = 8  # operations that a proof of bounds looks through
_MOVES = ("broadcast", "reshape")

Bounds = tuple[int, int]


def pair_halves(function: Function, context: Context) -> Function:
    return _Pairer(function, context).run()


class _Pairer(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.target = context.target
        self.exact: dict[Value, Value] = {}  # for a narrow tile that lost nothing, its f32

    def visit(self, op: Op) -> None:
        self.copy(op)
        if op.code != "cast" or op.result.type.elements < SMALLEST:
            return
        source, to = self.get(op.operands[0]), op.result.dtype
        if source in self.exact and not source.op.is_placed:
            self.define(op.result, self.exact[source])
        elif to in (F16, BF16) and source.shape and _holds(to, source):
            self.define(op.result, self._narrowed(source, to))
            self.exact[self.get(op.result)] = source
        elif to in self.target.paired and _is_arithmetic_in(to, source.op):
            self.define(op.result, self._arithmetic(source, to))

    def _paired(self, operation: Any, operands: list[Value], to: DType, **fields: Any) -> Value:
        shape = max(operand.shape for operand in operands)
        return self.b.value(Paired(operands, operation=operation, **fields), Type(to, shape))

    def _arithmetic(self, value: Value, to: DType) -> Value:
        return self._paired(value.op.code, [self._narrowed(operand, to) for operand in value.op.operands], to)

    def _narrowed(self, value: Value, to: DType) -> Value:
        """An f32 that the type holds."""
        b, op, (origin, plus) = self.b, value.op, _without_offset(value)
        if isinstance(op, Broadcast) and not op.is_placed:
            return b.broadcast(self._narrowed(op.operands[0], to), value.shape, op.dims)
        if origin.dtype is to and not plus:
            return origin
        if value.type.elements < SMALLEST or op.is_placed:
            return b.cast(value, to)
        if origin.dtype in (E4M3, E5M2) and not self.target.multiplies(origin.dtype):  # and so cannot convert it
            halves = self._paired("widen", [origin], F16)
            return halves if to is F16 else self._paired("widen", [b.cast(halves, F32)], to)
        if to in self.target.paired:
            bounds = _bounds(origin) if origin.dtype.is_integer else None
            if bounds and _can_widen(to, bounds, plus):
                return self._paired("widen", [origin], to, bounds=bounds, plus=plus)
            if origin.dtype is E2M1 and not plus:
                return self._paired("widen", [origin], to)
            if _is_arithmetic_in(to, op):
                return self._arithmetic(value, to)
        return b.cast(value, to) if self.target.rounds_pairs else self._paired("widen", [value], to)


def _without_offset(value: Value) -> tuple[Value, int]:
    """What an f32 was cast from, and the integer that has been added since."""
    op = value.op
    if op.code in ("add", "sub") and _bounds(value) and op.operands[1].constant is not None and not op.is_placed:
        origin, plus = _without_offset(op.operands[0])
        return origin, plus + int(op.operands[1].constant) * (1 if op.code == "add" else -1)
    return (op.operands[0] if op.code == "cast" and not op.is_placed else value), 0


def _is_arithmetic_in(to: DType, op: Op) -> bool:
    return op.code in ("add", "sub", "mul") and not op.is_placed and all(_holds(to, x) for x in op.operands)


def _can_widen(to: DType, bounds: Bounds, plus: int) -> bool:
    """A float of 2 ** (precision - 1) takes all but the top bit of an integer of `precision` bits."""
    return bounds[1] - bounds[0] < 1 << to.precision and abs(bounds[0] + plus) <= 1 << (to.precision - 1)


def _holds(to: DType, value: Value) -> bool:
    """Whether every element of an f32 is also one of that type."""
    op = look_through(value, *_MOVES).op
    if (number := op.results[0].constant) is not None:
        return bool(cast(np.array(number, np.float32), to) == np.float32(number))
    if op.code == "cast" and op.operands[0].dtype.is_float:
        return to.holds(op.operands[0].dtype)
    if op.code == "mul" and to is BF16 and any(map(_is_power_of_two, op.operands)):
        return all(_holds(to, operand) for operand in op.operands)  # but for a denormal, which may round otherwise
    bounds = _bounds(value)
    return bounds is not None and max(map(abs, bounds)) <= 2**to.precision


def _is_power_of_two(value: Value) -> bool:
    while value.op.code in (*_MOVES, "cast") and value.dtype.is_float and value.dtype is not E8M0:
        value = value.op.operands[0]
    return value.dtype is E8M0


def _bounds(value: Value, depth: int = DEEPEST) -> Bounds | None:
    """The least and the most that it can be, if it is sure to be an integer."""
    value = look_through(value, *_MOVES)
    op, dtype, found = value.op, value.dtype, None
    if (number := value.constant) is not None:
        return (int(number), int(number)) if float(number).is_integer() and repr(number) != "-0.0" else None
    if depth and op.code in ("cast", "add", "sub", "and", "shr", "mod"):
        found = _of_operation(op.code, [_bounds(operand, depth - 1) for operand in op.operands], dtype)
    if dtype.is_float:
        return found if found and max(map(abs, found)) <= 2**dtype.precision <= dtype.largest else None
    least, most = (int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)) if dtype.is_integer else (0, 1)
    return found if found and least <= found[0] and found[1] <= most else (least, most)


def _of_operation(code: str, operands: list[Bounds | None], dtype: DType) -> Bounds | None:
    match code, operands:
        case "cast", [bounds]:
            return bounds
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "and", [(a, b), (c, d)] if max(a, c) >= 0:
            return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
        case "shr", [(a, b), (c, d)] if c == d:
            return a >> c % dtype.bits, b >> c % dtype.bits
        case "mod", [_, (c, d)] if c > 0:
            return 0, d - 1
    return None
