"""The table of elementwise operations: what each takes and what it means."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.ir import numerics
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Op
from ckdsl.ir.types import BOOL, DTYPES, F32, DType

ANY = frozenset(DTYPES.values())
FLOAT = frozenset({F32})
INTEGER = frozenset(t for t in ANY if t.is_integer)
NUMBER = INTEGER | FLOAT
BITS = INTEGER | {BOOL}


@dataclass(frozen=True)
class Opcode:
    meaning: str
    arity: int
    accepts: frozenset[DType] = ANY
    numpy: Callable[..., Any] | None = None
    compares: bool = False
    is_special: bool = False  # it takes the special function unit, which is several times slower than the others


def _unary(meaning: str, accepts: frozenset[DType], numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=1, accepts=accepts, numpy=numpy)


def _special(meaning: str, numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=1, accepts=FLOAT, numpy=numpy, is_special=True)


def _binary(meaning: str, accepts: frozenset[DType], numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=2, accepts=accepts, numpy=numpy)


def _comparison(meaning: str, numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=2, accepts=NUMBER | {BOOL}, numpy=numpy, compares=True)


OPCODES: dict[str, Opcode] = {
    "add": _binary("a + b", NUMBER, np.add),
    "sub": _binary("a - b", NUMBER, np.subtract),
    "mul": _binary("a * b", NUMBER, np.multiply),
    "div": Opcode("a / b", arity=2, accepts=FLOAT, numpy=np.divide, is_special=True),
    "floordiv": _binary("a // b, rounding down", INTEGER, np.floor_divide),
    "mod": _binary("a % b, with the sign of b", INTEGER, np.mod),
    "maximum": _binary("the larger; a NaN loses to a number", NUMBER, np.fmax),
    "minimum": _binary("the smaller; a NaN loses to a number", NUMBER, np.fmin),
    "and": _binary("a & b", BITS, np.bitwise_and),
    "or": _binary("a | b", BITS, np.bitwise_or),
    "xor": _binary("a ^ b", BITS, np.bitwise_xor),
    "shl": _binary("a << (b modulo the width)", INTEGER, numerics.shift_left),
    "shr": _binary("a >> (b modulo the width)", INTEGER, numerics.shift_right),
    "lt": _comparison("a < b", np.less),
    "le": _comparison("a <= b", np.less_equal),
    "eq": _comparison("a == b", np.equal),
    "ne": _comparison("a != b", np.not_equal),
    "not": _unary("~a", BITS, np.invert),
    "neg": _unary("-a", NUMBER, np.negative),
    "abs": _unary("|a|", NUMBER, np.abs),
    "exp": _special("e ** a", np.exp),
    "exp2": _special("2 ** a", np.exp2),
    "log": _special("the natural logarithm", np.log),
    "log2": _special("the binary logarithm", np.log2),
    "tanh": _special("the hyperbolic tangent", np.tanh),
    "erf": _special("the error function", numerics.erf),
    "sin": _special("the sine", np.sin),
    "cos": _special("the cosine", np.cos),
    "sqrt": _special("the square root", np.sqrt),
    "rsqrt": _special("1 / sqrt(a)", numerics.rsqrt),
    "floor": _unary("a rounded down", FLOAT, np.floor),
    "ceil": _unary("a rounded up", FLOAT, np.ceil),
    "where": Opcode("a if the condition holds, else b", arity=3, numpy=np.where),
    "scaled_exp": Opcode("see `ScaledExp`", arity=3, accepts=FLOAT, is_special=True),
    "cast": Opcode("a in the result's type; a narrow float converts only to and from f32", arity=1),
    "bitcast": Opcode("a's bits in the result's type, which has the same size", arity=1),
}


def must_stay(op: Op) -> bool:
    return any(inner.effect == "writes" for inner in op.walk())


def identity(combine: str, dtype: DType) -> Number:
    """The number that leaves a reduction unchanged."""
    if dtype.is_float:
        return -0.0 if combine == "add" else math.nan
    if combine in ("maximum", "minimum"):
        limits = np.iinfo(dtype.numpy)
        return int(limits.min if combine == "maximum" else limits.max)
    return int(combine == "and")


def compute(code: str, operands: list[Any], to: DType) -> Any:
    """An elementwise operation on numpy data."""
    if code == "cast":
        return numerics.cast(operands[0], to)
    if code == "bitcast":
        return np.asarray(operands[0]).view(to.numpy)
    function = OPCODES[code].numpy
    assert function is not None
    return function(*operands)
