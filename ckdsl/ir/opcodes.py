"""The table of elementwise operations: what each takes and what it means."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.ir.host import Number
from ckdsl.ir.types import BOOL, DTYPES, E2M1, E8M0, F32, TF32, U8, Data, DType

ANY = frozenset(DTYPES.values())
FLOAT = frozenset({F32})
INTEGER = frozenset(t for t in ANY if t.is_integer)
NUMBER = INTEGER | FLOAT
BITS = INTEGER | {BOOL}
ORDERED = NUMBER | {BOOL}


@dataclass(frozen=True)
class Opcode:
    meaning: str
    arity: int
    accepts: frozenset[DType]
    numpy: Callable[..., Any] | None = None
    compares: bool = False
    is_special: bool = False  # it takes the special function unit, which is several times slower than the others


OPCODES: dict[str, Opcode] = {
    "add": Opcode("a + b", 2, NUMBER, np.add),
    "sub": Opcode("a - b", 2, NUMBER, np.subtract),
    "mul": Opcode("a * b", 2, NUMBER, np.multiply),
    "div": Opcode("a / b", 2, FLOAT, np.divide, is_special=True),
    "floordiv": Opcode("a // b, rounding down", 2, INTEGER, np.floor_divide),
    "mod": Opcode("a % b, with the sign of b", 2, INTEGER, np.mod),
    "maximum": Opcode("the larger; a NaN loses to a number", 2, NUMBER, np.fmax),
    "minimum": Opcode("the smaller; a NaN loses to a number", 2, NUMBER, np.fmin),
    "and": Opcode("a & b", 2, BITS, np.bitwise_and),
    "or": Opcode("a | b", 2, BITS, np.bitwise_or),
    "xor": Opcode("a ^ b", 2, BITS, np.bitwise_xor),
    "shl": Opcode("a << (b modulo the width)", 2, INTEGER, lambda a, b: a << b % (8 * a.itemsize)),
    "shr": Opcode("a >> (b modulo the width)", 2, INTEGER, lambda a, b: a >> b % (8 * a.itemsize)),
    "lt": Opcode("a < b", 2, ORDERED, np.less, compares=True),
    "le": Opcode("a <= b", 2, ORDERED, np.less_equal, compares=True),
    "eq": Opcode("a == b", 2, ORDERED, np.equal, compares=True),
    "ne": Opcode("a != b", 2, ORDERED, np.not_equal, compares=True),
    "not": Opcode("~a", 1, BITS, np.invert),
    "neg": Opcode("-a", 1, NUMBER, np.negative),
    "abs": Opcode("|a|", 1, NUMBER, np.abs),
    "exp": Opcode("e ** a", 1, FLOAT, np.exp, is_special=True),
    "exp2": Opcode("2 ** a", 1, FLOAT, np.exp2, is_special=True),
    "log": Opcode("the natural logarithm", 1, FLOAT, np.log, is_special=True),
    "log2": Opcode("the binary logarithm", 1, FLOAT, np.log2, is_special=True),
    "log1p": Opcode("log(1 + a), accurate near 0", 1, FLOAT, np.log1p, is_special=True),
    "expm1": Opcode("exp(a) - 1, accurate near 0", 1, FLOAT, np.expm1, is_special=True),
    "tanh": Opcode("the hyperbolic tangent", 1, FLOAT, np.tanh, is_special=True),
    "sigmoid": Opcode("1 / (1 + exp(-a))", 1, FLOAT, lambda a: 1 / (1 + np.exp(-a)), is_special=True),
    "erf": Opcode("the error function", 1, FLOAT, np.vectorize(math.erf, [np.float32]), is_special=True),
    "sin": Opcode("the sine", 1, FLOAT, np.sin, is_special=True),
    "cos": Opcode("the cosine", 1, FLOAT, np.cos, is_special=True),
    "sqrt": Opcode("the square root", 1, FLOAT, np.sqrt, is_special=True),
    "rsqrt": Opcode("1 / sqrt(a)", 1, FLOAT, lambda a: 1 / np.sqrt(a), is_special=True),
    "floor": Opcode("a rounded down", 1, FLOAT, np.floor),
    "ceil": Opcode("a rounded up", 1, FLOAT, np.ceil),
    "trunc": Opcode("a rounded towards zero", 1, FLOAT, np.trunc),
    "where": Opcode("a if the condition holds, else b", 3, ANY, np.where),
    "broadcast_div": Opcode("a / b, by one reciprocal for all that share a b", 2, FLOAT, np.divide),
    "scaled_exp": Opcode("see `ScaledExp`", 3, FLOAT, is_special=True),
    "paired": Opcode("see `Paired`", 2, ANY),
    "cast": Opcode("a in the result's type; a narrow float converts only to and from f32", 1, ANY),
    "bitcast": Opcode("a's bits in the result's type, which has the same size", 1, ANY),
}


def identity(combine: str, dtype: DType) -> Number:
    """The number that leaves a reduction unchanged."""
    if dtype.is_float:
        return -0.0 if combine == "add" else math.nan
    if combine in ("maximum", "minimum"):
        limits = np.iinfo(dtype.numpy)
        return int(limits.min if combine == "maximum" else limits.max)
    return int(combine == "and")


def cast(x: Data, to: DType) -> Data:
    """Rounds to nearest even. A float saturates in an integer, or in 8 bits or fewer; an integer wraps."""
    x = np.asarray(x)
    if to is BOOL:
        return np.asarray(x != 0)
    if to.is_integer and x.dtype.kind == "f":
        limits = np.iinfo(to.numpy)
        rounded = np.rint(np.nan_to_num(x.astype(np.float64), nan=0.0))
        too_big = rounded >= float(limits.max)
        inside = np.where(too_big, 0, np.maximum(rounded, limits.min)).astype(to.numpy)
        return np.where(too_big, to.numpy.type(limits.max), inside)
    if to in (TF32, E8M0):
        return _by_bits(x.astype(np.float32), to)
    if to.is_float and to.size == 1:
        x = np.clip(np.where(np.isnan(x), 0, x) if to is E2M1 else x, -to.largest, to.largest)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x).astype(to.numpy)


def _by_bits(x: Data, to: DType) -> Data:
    """numpy has no tf32. An e8m0 is the power of two that is nearest to the magnitude, and a tie goes up."""
    bits = x.view(np.uint32).astype(np.int64)
    if to is TF32:
        rounded = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFF_E000
        return np.where(np.isnan(x), np.float32(np.nan), rounded.astype(np.uint32).view(np.float32))
    magnitude = bits & 0x7FFF_FFFF
    code = np.where(magnitude < 0x60_0000, 0, np.minimum((magnitude + 0x40_0000) >> 23, 254))
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(to.numpy)


def reinterpret(x: Data, source: DType, to: DType) -> Data:
    """As numpy's `view`, with two e2m1 to a byte, the low half first."""
    x = np.ascontiguousarray(x)
    if source is E2M1:
        x = x.view(U8.numpy)[..., ::2] | x.view(U8.numpy)[..., 1::2] << 4
    if to is E2M1:
        x = np.stack([x.view(U8.numpy) & 15, x.view(U8.numpy) >> 4], -1).reshape(*x.shape[:-1], -1)
    return x.view(to.numpy)


def compute(code: str, operands: list[Any], to: DType) -> Any:
    """An elementwise operation on numpy data."""
    if code == "cast":
        return cast(operands[0], to)
    if code == "bitcast":
        return np.asarray(operands[0]).view(to.numpy)
    function = OPCODES[code].numpy
    assert function is not None
    return function(*operands)
