"""The language's operators, on constants and on run-time values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckdsl.frontend import limits
from ckdsl.frontend.objects import Object, describe
from ckdsl.frontend.rules import Operand, Rules, natural_dtype
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Value
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.types import BOOL, E2M1, E8M0, F32, I8, SCALE_BLOCK, DType

MAX_INTEGER_POWER = 64
_ROUNDINGS = ("floor", "ceil", "trunc")


def _ignoring_nan(choose: Callable[[Number, Number], Number], a: Number, b: Number) -> Number:
    chosen = b if a != a else a if b != b else choose(a, b)
    return float(chosen) if isinstance(a, float) or isinstance(b, float) else chosen


# Each operator's opcode, and what it does to constants. `>` and `>=` swap their operands.
_BINARY: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "+": ("add", operator.add),
    "-": ("sub", operator.sub),
    "*": ("mul", operator.mul),
    "/": ("div", operator.truediv),
    "//": ("floordiv", operator.floordiv),
    "%": ("mod", operator.mod),
    "&": ("and", operator.and_),
    "|": ("or", operator.or_),
    "^": ("xor", operator.xor),
    "<<": ("shl", operator.lshift),
    ">>": ("shr", operator.rshift),
    "<": ("lt", operator.lt),
    "<=": ("le", operator.le),
    ">": ("lt", operator.gt),
    ">=": ("le", operator.ge),
    "==": ("eq", operator.eq),
    "!=": ("ne", operator.ne),
    "maximum": ("maximum", partial(_ignoring_nan, max)),
    "minimum": ("minimum", partial(_ignoring_nan, min)),
}
_ON_BOOLS = {"maximum": "or", "minimum": "and", "mul": "and"}


def binary(rules: Rules, symbol: str, left: Object, right: Object) -> Operand:
    user = f"'{symbol}'"
    rules.builder.count_step()  # comparing with a tuple comes here for each of its items
    a, b = rules.operand(left, user), rules.operand(right, user)
    if symbol == "@":
        return dot(rules, a, b)
    if not isinstance(a, Value) and not isinstance(b, Value):
        return _on_constants(rules, symbol, a, b)
    if symbol == "**":
        return _power(rules, a, b)
    code = _BINARY[symbol][0]
    dtype = _operand_dtype(rules, code, a, b, user)
    if dtype is BOOL:
        code = _ON_BOOLS.get(code, code)
    operands = [rules.widened(a, dtype), rules.widened(b, dtype)]
    if symbol in (">", ">="):
        operands.reverse()
    if code in ("floordiv", "mod") and dtype.is_float:
        result = _float_division(rules, code, operands, user)
    elif operands[0].dtype in OPCODES[code].accepts:
        result = rules.elementwise(code, operands, user)
    elif dtype is BOOL:
        raise rules.error(f"{user} does not take bools; use & | ^ ~, or cast with i32(...)")
    else:
        hint = "; comparisons bind less tightly, so write (a < b) & (c < d)" if symbol in "&|" else ""
        raise rules.error(f"{user} needs integers or bools, not {dtype}{hint}")
    return result if OPCODES[code].compares else rules.builder.cast(result, dtype)


def _operand_dtype(rules: Rules, code: str, a: Operand, b: Operand, user: str) -> DType:
    if code in ("shl", "shr") and isinstance(a, Value) and a.dtype.is_integer and natural_dtype(b).is_integer:
        if not isinstance(b, Value) and not 0 <= b < 8 * a.dtype.size:
            raise rules.error(f"{a.dtype} cannot be shifted by {b} bits")
        return a.dtype
    dtype = rules.meet(a, b, user)
    if code in ("floordiv", "mod") and dtype.is_integer and not isinstance(b, Value) and b == 0:
        raise rules.error("division by zero")
    return F32 if code == "div" and not dtype.is_float else dtype


def _float_division(rules: Rules, code: str, operands: list[Value], user: str) -> Value:
    quotient = rules.builder.apply("floor", rules.elementwise("div", operands, user))
    if code == "floordiv":
        return quotient
    return rules.elementwise("sub", [operands[0], rules.elementwise("mul", [quotient, operands[1]], user)], user)


def _on_constants(rules: Rules, symbol: str, a: Number, b: Number) -> Number:
    too_large = rules.error(f"this constant needs more than {limits.CONSTANT_BITS} bits")
    grows = (symbol == "**" and abs(a) > 1) or (symbol == "<<" and a != 0)
    if grows and isinstance(a, int) and isinstance(b, int) and b > limits.CONSTANT_BITS:
        raise too_large
    try:
        result: Number = a**b if symbol == "**" else _BINARY[symbol][1](a, b)
    except ZeroDivisionError:
        raise rules.error("division by zero") from None
    except OverflowError:
        raise rules.error("this constant is too large for a float") from None
    except (TypeError, ValueError):
        raise rules.error(f"'{symbol}' is not defined on {a} and {b}") from None
    if isinstance(result, complex):
        raise rules.error(f"{a} ** {b} is not a real number")
    if isinstance(result, int) and result.bit_length() > limits.CONSTANT_BITS:
        raise too_large
    return result


def _power(rules: Rules, base: Operand, exponent: Operand) -> Value:
    builder = rules.builder
    dtype = rules.meet(base, exponent, "'**'")
    is_small = not isinstance(exponent, Value) and abs(exponent) <= MAX_INTEGER_POWER and exponent == int(exponent)
    if not dtype.is_float and not (is_small and isinstance(exponent, int) and exponent >= 0 and dtype is not BOOL):
        raise rules.error(
            f"an integer's exponent must be a constant from 0 to {MAX_INTEGER_POWER}; use <<, or a float base"
        )
    x = rules.widened(base, dtype)
    if is_small and not isinstance(exponent, Value):
        result = builder.broadcast(builder.const(1, x.dtype), x.shape)
        for bit in f"{abs(int(exponent)):b}":
            result = builder.apply("mul", result, result)
            result = builder.apply("mul", result, x) if bit == "1" else result
        result = builder.apply("div", 1, result) if exponent < 0 else result
    elif exponent in (0.5, -0.5):
        result = builder.apply("sqrt" if exponent == 0.5 else "rsqrt", x)
    else:
        logarithm = builder.apply("log2", x)
        result = builder.apply("exp2", rules.elementwise("mul", [logarithm, rules.widened(exponent, dtype)], "'**'"))
    return builder.cast(result, dtype)


def compare(rules: Rules, symbol: str, left: Object, right: Object) -> Operand:
    if symbol in ("is", "is not"):
        if left is not None and right is not None and not isinstance(left, DType):
            raise rules.error(f"'{symbol}' compares with None; use == or != for values")
        return (left is right) == (symbol == "is")
    if symbol in ("in", "not in"):
        if not isinstance(right, tuple):
            raise rules.error(f"'{symbol}' needs a tuple on its right, not {describe(right)}")
        found: Operand = False
        for item in right:
            found = binary(rules, "|", found, compare(rules, "==", left, item))
        return found if symbol == "in" else unary(rules, "not", found)
    if symbol in ("==", "!=") and isinstance(left, tuple) and isinstance(right, tuple):
        same: Operand = len(left) == len(right)
        for a, b in zip(left, right, strict=False):
            same = binary(rules, "&", same, compare(rules, "==", a, b))
        return same if symbol == "==" else unary(rules, "not", same)
    if symbol in ("==", "!=") and any(x is None or isinstance(x, DType | str) for x in (left, right)):
        return (left == right) == (symbol == "==")
    return binary(rules, symbol, left, right)


def unary(rules: Rules, symbol: str, thing: Object) -> Operand:
    if symbol == "not":
        condition = rules.truth(thing, "'not'")
        return rules.builder.apply("not", condition) if isinstance(condition, Value) else not condition
    operand = rules.operand(thing, f"'{symbol}'")
    dtype = natural_dtype(operand)
    if symbol == "+":
        return operand
    if symbol == "~" and dtype.is_float:
        raise rules.error(f"'~' needs integers or bools, not {dtype}")
    if not isinstance(operand, Value):
        if symbol == "~":
            return not operand if isinstance(operand, bool) else ~int(operand)
        return -operand if symbol == "-" else abs(operand)
    if symbol != "~" and dtype is BOOL:
        raise rules.error(f"'{symbol}' does not take bools; invert with ~, or cast with i32(...)")
    code = {"-": "neg", "~": "not", "abs": "abs"}[symbol]
    return rules.builder.cast(rules.builder.apply(code, rules.widened(operand, dtype)), dtype)


def mathematical(rules: Rules, code: str, thing: Object) -> Operand:
    """A function of one float. Constants are computed in double precision."""
    operand = rules.operand(thing, code)
    if isinstance(operand, Value):
        if code in _ROUNDINGS and operand.dtype.is_integer:
            return operand
        dtype = operand.dtype if operand.dtype.is_float else F32
        return rules.builder.cast(rules.builder.apply(code, rules.widened(operand, dtype)), dtype)
    function = math.erf if code == "erf" else OPCODES[code].numpy
    assert function is not None
    with np.errstate(all="ignore"):
        result = float(function(np.float64(operand)))
    return int(result) if code in _ROUNDINGS and abs(result) < 2**63 else result


def where(rules: Rules, condition: Object, a: Object, b: Object) -> Operand:
    chooser = rules.operand(condition, "where")
    if natural_dtype(chooser) is not BOOL:
        raise rules.error(f"the condition of where must be bool, not {describe(chooser)}; compare it, as in x != 0")
    first, second = rules.operand(a, "where"), rules.operand(b, "where")
    if not any(isinstance(operand, Value) for operand in (chooser, first, second)):
        return first if chooser else second
    dtype = rules.meet(first, second, "where")
    operands = [rules.convert(chooser, BOOL), rules.convert(first, dtype), rules.convert(second, dtype)]
    return rules.elementwise("where", operands, "where")


def dot(rules: Rules, a: Object, b: Object, acc: Object = None) -> Value:
    left, right = rules.value(a, "dot"), rules.value(b, "dot")
    operands, dtypes = f"{left.type} and {right.type}", {left.dtype, right.dtype}
    if not {len(left.shape), len(right.shape)} <= {1, 2}:
        raise rules.error(f"dot takes tiles of one or two axes, not {operands}")
    if E8M0 in dtypes or (dtypes != {I8} and not all(dtype.is_float for dtype in dtypes)):
        raise rules.error(f"dot takes floats or two tiles of i8, not {operands}; cast them, as in f16(x)")
    if len(dtypes) > 1 and not all(dtype.is_fp8 for dtype in dtypes):
        narrower = min(left.dtype, right.dtype, key=lambda dtype: (dtype is E2M1, dtype.size, dtype is F32))
        raise rules.error(f"dot mixes {operands}; cast one of them, as in {narrower}(x)")
    return _product(rules, left, right, acc)


def dot_scaled(rules: Rules, a: Object, a_scale: Object, b: Object, b_scale: Object, acc: Object) -> Value:
    left, right = rules.value(a, "dot_scaled"), rules.value(b, "dot_scaled")
    for name, factor in (("a", left), ("b", right)):
        if len(factor.shape) != 2 or not factor.dtype.is_float or factor.dtype.size > 2 or factor.dtype is E8M0:
            raise rules.error(f"dot_scaled's {name} must be e2m1, an fp8, f16 or bf16 in two axes, not {factor.type}")
    if a_scale is None and b_scale is None:
        return _product(rules, left, right, acc)
    (rows, depth), columns = left.shape, right.shape[1]
    if depth % SCALE_BLOCK:
        raise rules.error(f"each scale serves {SCALE_BLOCK} terms, and that does not divide the contraction, {depth}")
    scales, blocks = [], depth // SCALE_BLOCK
    for name, given, shape in (("a_scale", a_scale, (rows, blocks)), ("b_scale", b_scale, (blocks, columns))):
        scale = rules.exactly(1.0 if given is None else given, E8M0, f"dot_scaled's {name}")
        scales.append(rules.broadcast(scale, shape, name))
    return _product(rules, left, right, acc, scales)


def _product(rules: Rules, left: Value, right: Value, acc: Object, scales: Sequence[Value] = ()) -> Value:
    if left.shape[-1] != right.shape[0]:
        hint = "; transpose the second with .T?" if left.shape[-1] == right.shape[-1] else ""
        operands = f"{left.type} and {right.type}"
        raise rules.error(f"dot cannot multiply {operands}: {left.shape[-1]} is not {right.shape[0]}{hint}")
    shape, reshape = left.shape[:-1] + right.shape[1:], rules.builder.reshape
    rows, depth, columns = math.prod(left.shape[:-1]), right.shape[0], math.prod(right.shape[1:])
    start = None
    if acc is not None:
        start = rules.exactly(acc, left.dtype.accumulator, "the accumulator of dot")
        start = reshape(rules.broadcast(start, shape, "the product"), (rows, columns))
    product = rules.builder.dot(reshape(left, (rows, depth)), reshape(right, (depth, columns)), start, scales)
    return reshape(product, shape)
