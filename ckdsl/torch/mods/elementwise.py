"""torch's elementwise operations as .ckd, with interval arithmetic on integers. Others decompose into these."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from ckdsl.torch.mods.terms import (
    SCORE,
    STORED,
    Bounds,
    Index,
    Term,
    UntranslatableError,
    bounds_of,
    fits,
    hull,
    type_of,
)

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SAME_NAME = "exp exp2 expm1 log log2 log1p tanh erf sin cos sqrt rsqrt sigmoid floor ceil round trunc abs"
_FOR_ALL = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in COMPARISONS.items()},
    "copy": "{0}",
    "where": "where({0}, {1}, {2})",
}
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}"}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}", "bitwise_not": "~{0}"}
_FOR_FLOATS = {
    **_FOR_ALL,
    **_ARITHMETIC,
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    "div": "{0} / {1}",
    "floor_divide": "floor({0} / {1})",
    "trunc_divide": "trunc({0} / {1})",
    "remainder": "{0} - floor({0} / {1}) * {1}",
    "fmod": "{0} - trunc({0} / {1}) * {1}",
    "reciprocal": "1.0 / {0}",
    "log10": f"log2({{0}}) * {math.log10(2)}",
    "tan": "sin({0}) / cos({0})",
    "sinh": "0.5 * (expm1({0}) - expm1(-{0}))",
    "cosh": "0.5 * (exp({0}) + exp(-{0}))",
    "erfc": "1.0 - erf({0})",
    "sign": "f32({0} > 0.0) - f32({0} < 0.0)",
    # torch hands on a NaN, which .ckd's own `maximum` would drop.
    "maximum": "where(({0} > {1}) | isnan({0}), {0}, {1})",
    "minimum": "where(({0} < {1}) | isnan({0}), {0}, {1})",
    "pow": "where({1} == 0.0, 1.0, abs({0}) ** {1} * where({0} < 0.0, where({1} == floor({1}), "
    "1.0 - 2.0 * ({1} - 2.0 * floor(0.5 * {1})), nan), 1.0))",
}
_FOR_INTEGERS = {
    **_FOR_ALL,
    **_ARITHMETIC,
    **_BITS,
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), "{0}"),
    "abs": "abs({0})",
    "sign": "clip({0}, -1, 1)",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "floor_divide": "{0} // {1}",
    "remainder": "{0} % {1}",
    "trunc_divide": "where(({0} < 0) == ({1} < 0), {0} // {1}, -(-{0} // {1}))",
    "fmod": "where({0} < 0, -(-{0} % abs({1})), {0} % abs({1}))",
    "bitwise_left_shift": "{0} << {1}",
    "bitwise_right_shift": "{0} >> {1}",
}
_FOR_BOOLS = {
    **{name: _FOR_ALL[name] for name in ("eq", "ne", "copy", "where")},
    **_BITS,
    **dict.fromkeys(("add", "maximum"), "{0} | {1}"),
    **dict.fromkeys(("mul", "minimum"), "{0} & {1}"),
}
_TEMPLATES = {"f32": _FOR_FLOATS, "i32": _FOR_INTEGERS, "i64": _FOR_INTEGERS, "bool": _FOR_BOOLS}
NAMES = frozenset({*_FOR_FLOATS, *_FOR_INTEGERS})
_NEUTRAL = {"bitwise_and": True, "bitwise_or": False}  # with which `and_masks` and `or_masks` start
_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
# These reach their extremes at the corners of their operands' bounds.
_MONOTONIC: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC},
    **dict.fromkeys(("copy", "floor", "ceil", "round", "trunc"), int),
    "maximum": max,
    "minimum": min,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": lambda x, by: x << min(max(by, 0), 64),
    "bitwise_right_shift": lambda x, by: x >> max(by, 0),
}


def elementwise(name: str, operands: Sequence[Term], dtype: torch.dtype, shape: tuple[int, ...]) -> Term:
    """`dtype` and `shape` are the result's."""
    if dtype is torch.bool and name in _NEUTRAL and operands[0].number == _NEUTRAL[name] and operands[1].type == "bool":
        return operands[1]
    numbers = operands[name == "where" :]
    bounds = exact = bounds_of(dtype)
    if not dtype.is_floating_point and dtype is not torch.bool and all(x.type != "f32" for x in numbers):
        exact = _bounds(name, [x.bounds for x in numbers])
        bounds = exact if fits(exact, dtype) else bounds
    result, common = type_of(dtype, bounds), hull(exact, *(x.bounds for x in numbers))
    if name in COMPARISONS:
        inner = "f32" if any(x.type == "f32" for x in numbers) else type_of(torch.int64, common)
    else:
        inner = type_of(dtype, common)
    template = _power(operands[0].number, operands[1].number, inner) if name == "pow" else None
    if name == "div" and SCORE in operands[0].varies and SCORE not in operands[1].varies:
        template = "{0} * (1.0 / {1})"  # a score has been rounded already, and a position may be exact
    template = template or _TEMPLATES[inner].get(name)
    if template is None:
        raise UntranslatableError(f"it takes '{name}' of {dtype}")

    def at(index: Index) -> str:
        texts = [x.read(index, "bool" if name == "where" and not n else inner) for n, x in enumerate(operands)]
        if name in _DIVISIONS and inner != "f32" and operands[1].bounds[0] <= 0 <= operands[1].bounds[1]:
            texts[1] = f"where({texts[1]} == 0, 1, {texts[1]})"  # as it is wherever a ragged tile overhangs a table
        text = f"({template.format(*texts)})"
        if exact != bounds and STORED[dtype] != inner:
            return f"{result}({STORED[dtype]}{text})"  # wraps
        return text if name in COMPARISONS or inner == result else f"{result}{text}"

    return Term(at, result, shape, bounds, frozenset().union(*(x.varies for x in operands)))


def _power(base: float | None, exponent: float | None, kind: str) -> str | None:
    if exponent is not None and float(exponent).is_integer() and 0 <= exponent <= 64:
        return f"{{0}} ** {int(exponent)}"
    if kind != "f32":
        return "where({1} < 0, 0, {0} >> 1 << {1})" if base == 2 else None
    if exponent == 0.5:
        return "sqrt({0})"
    return f"exp2({{1}} * {math.log2(base)})" if base is not None and 0 < base < math.inf else None


def _bounds(name: str, operands: Sequence[Bounds]) -> Bounds:
    if name in _MONOTONIC:
        corners = [_MONOTONIC[name](*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    largest, reach = max(-low, high), max(max(-low, high) for low, high in operands)
    match name:
        case "where":
            return hull(*operands)
        case "abs":
            return 0, largest
        case "floor_divide" if other_low > 0:
            return hull(*((low // by, high // by) for by in (other_low, other_high)))
        case "remainder":
            return min(other_low + 1, 0), max(other_high - 1, 0)
        case "floor_divide" | "trunc_divide" | "fmod" | "sign":
            return 0 if min(low, other_low) >= 0 else -largest, largest
        case "bitwise_and" if max(low, other_low) >= 0:
            return 0, min(high for low, high in operands if low >= 0)
        case "pow":
            power = largest ** min(max(other_high, 0), 64)
            return 0 if low >= 0 else -power, power
    whole = 1 << reach.bit_length()
    return 0 if min(low, other_low) >= 0 else -whole, whole - 1
