"""C++ expressions: for one element of a tile, and for where that element is."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from ckdsl.backends.cxx.text import bare
from ckdsl.ir import affine
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Op
from ckdsl.ir.ops import Dot, Paired
from ckdsl.ir.registers import Digits, Layout, count, with_places
from ckdsl.ir.types import BOOL, F16, F32, I32, DType

_TYPES = {"i32": "int", "f32": "float", "tf32": "float"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BINDS_LOOSELY = re.compile(r" (\?|<<|>>|&|\||\^) ")
_FLOAT_CALLS = {
    "maximum": "fmaxf",
    "minimum": "fminf",
    "abs": "fabsf",
    "exp2": "power_of_2",
    "tanh": "hyperbolic_tangent",
    "erf": "error_function",
    "rsqrt": "inverse_root",
    "sigmoid": "logistic",
}


def c_type(dtype: DType) -> str:
    return "fp8" if dtype.is_float and dtype.size == 1 else _TYPES.get(dtype.name, dtype.name)


def literal(number: Number, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype is I32:
        return str(number) if number >= 0 else "(-2147483647 - 1)" if number == -(2**31) else f"({number})"
    if dtype.is_integer:
        return f"{dtype}({int(number) % 2**64}ull)" if abs(number) >= 2**31 else f"{dtype}({number})"
    if dtype is F32 and not (math.isnan(number) and math.copysign(1, number) < 0):
        text = f"{np.float32(number)!s}f".replace("inff", "infinity()").replace("nanf", "not_a_number()")
        return f"({text})" if text.startswith("-") else text
    bits = int(np.array(number, dtype.numpy).view(f"u{dtype.size}"))
    return f"reinterpret<{c_type(dtype)}>(u{8 * dtype.size}({bits:#x}))"


def binary(code: str, dtype: DType, a: str, b: str) -> str:
    """An operation that needs to know nothing about its operands."""
    if code in ("maximum", "minimum"):
        integer = f"{'larger' if code == 'maximum' else 'smaller'}<{c_type(dtype)}>"
        return f"{_FLOAT_CALLS[code] if dtype.is_float else integer}({bare(a)}, {bare(b)})"
    return _narrowed(f"({a} {_INFIX[code]} {b})", dtype)


def _narrowed(expression: str, dtype: DType) -> str:
    """C++ widens small types to int."""
    return f"{c_type(dtype)}({bare(expression)})" if dtype.size < 4 else expression


def elementwise(op: Op, operands: list[str]) -> str:
    code, dtype, a = op.code, op.operands[-1].dtype, operands[0]
    if code == "where":
        return f"({a} ? {operands[1]} : {operands[2]})"
    if code == "mul" and dtype is F32:
        return f"times({bare(a)}, {bare(operands[1])})"
    if code in _COMPARISONS:
        return f"({a} {_COMPARISONS[code]} {operands[1]})"
    if code in ("floordiv", "mod"):
        return _division(op, *operands)
    if code in ("shl", "shr"):
        known, mask = op.operands[1].constant, 8 * dtype.size - 1
        amount = f"({operands[1]} & {mask})" if known is None else known & mask
        if code == "shl" and dtype.kind == "signed":
            return f"{c_type(dtype)}(u{8 * dtype.size}({bare(a)}) << {amount})"
        return _narrowed(f"({a} {'<<' if code == 'shl' else '>>'} {amount})", dtype)
    if len(operands) == 2:
        return binary(code, dtype, *operands)
    if code == "cast":
        return _cast(bare(a), dtype, op.result.dtype)
    if code == "bitcast":
        return f"reinterpret<{c_type(op.result.dtype)}>({bare(a)})"
    if code in ("neg", "not"):
        return f"(!{a})" if dtype is BOOL else _narrowed(f"({'-' if code == 'neg' else '~'}{a})", dtype)
    if code == "abs" and dtype.is_integer:
        return a if dtype.kind == "unsigned" else binary("maximum", dtype, a, f"-{a}")
    if code == "exp":
        return f"power_of_2({a} * {literal(math.log2(math.e), F32)})"
    return f"{_FLOAT_CALLS.get(code, f'{code}f')}({bare(a)})"


def _division(op: Op, a: str, b: str) -> str:
    dtype, divisor, divides = op.result.dtype, op.operands[1].constant or 0, op.code == "floordiv"
    if divisor > 0 and divisor.bit_count() == 1:
        return _narrowed(f"({a} >> {divisor.bit_length() - 1})" if divides else f"({a} & {divisor - 1})", dtype)
    if dtype.kind == "signed" and not all(map(affine.is_never_negative, op.operands)):
        name, types = "floor_div" if divides else "floor_mod", c_type(dtype)
        if affine.is_never_negative(op.operands[1]):
            name, types = f"{name}_by_size", f"{types}, u{8 * dtype.size}"
        return f"{name}<{types}>({bare(a)}, {bare(b)})"
    return f"{c_type(dtype)}({'quotient' if divides else 'leftover'}<u{8 * dtype.size}>({bare(a)}, {bare(b)}))"


def _cast(a: str, source: DType, to: DType) -> str:
    if source.is_narrow or to.is_narrow:
        return f"from_{source}({a})" if source.is_narrow else f"to_{to}({a})"
    if source.is_float and to.is_integer:
        limits = np.iinfo(to.numpy)
        return f"to_integer<{c_type(to)}, {literal(limits.min, to)}, {literal(limits.max, to)}>({a})"
    return f"{c_type(to)}({a})"


# Mixed-radix arithmetic.


def digit(number: str, place: int, size: int, limit: int | None, factor: int = 1) -> str:
    """number / place % size * factor, for a number from 0 to limit - 1."""
    text = number if place == 1 else f"{number} / {place}"
    text += "" if limit is not None and place * size >= limit else f" % {size}"
    return text if factor == 1 else f"{text} * {factor}"


def total(terms: Iterable[str]) -> str:
    """A sum, in parentheses unless it is a single word."""
    parts = [term if _BINDS_LOOSELY.search(term) else bare(term) for term in terms if term != "0"]
    text = " + ".join(parts) or "0"
    return f"({text})" if " " in text and bare(text) == text else text


def linear(*terms: tuple[str, int]) -> str:
    return total(name if factor == 1 else f"{name} * {factor}" for name, factor in terms if name != "0")


def nest(**counts: int) -> tuple[str, ...]:
    """The head of unrolled loops, then each loop's variable. A loop of one iteration is left out."""
    head = "".join(f"FOR({name}, {count}) " for name, count in counts.items() if count > 1)
    return head, *(name if count > 1 else "0" for name, count in counts.items())


def fragments(dot: Dot) -> tuple[dict[str, int], list[str]]:
    """The loops over a dot's instructions, and the first register that one of them takes of each operand."""
    unit, (rows, columns) = dot.planned.instruction, dot.planned.repeats
    steps = dot.depth // unit.k
    _, ik, jn, im = nest(**(counts := {"ik": steps, "jn": columns, "im": rows}))
    sizes = ((im, unit.a.size), (jn, unit.b.size), (im, 1), (jn, 1))
    a, b, *scales = (linear((across, steps * size), (ik, size)) for across, size in sizes[: len(dot.contracted)])
    return counts, [a, b, linear((jn, rows * unit.c.size), (im, unit.c.size)), *scales]


def _along(number: str, digits: Digits, dim: int) -> list[str]:
    parts = [(place, d) for place, d in with_places(digits) if d.dim == dim and number != "0"]
    return [digit(number, place, d.size, count(digits), d.stride) for place, d in parts]


def thread_coordinate(layout: Layout, dim: int) -> str:
    return total([*_along("wave", layout.waves, dim), *_along("lane", layout.lanes, dim)])


def wave_coordinate(layout: Layout, dim: int) -> str:
    return total(_along("wave", layout.waves, dim))


def register_coordinate(layout: Layout, dim: int, r: str) -> str:
    return total(_along(r, layout.registers, dim))


def coordinate(layout: Layout, dim: int, r: str) -> str:
    return total([thread_coordinate(layout, dim), register_coordinate(layout, dim, r)])


def projected_register(layout: Layout, kept: Iterable[int | None], r: str) -> str:
    """Where register r's element is in the layout's projection on some axes."""
    dims, terms, factor = set(kept), [], 1
    survivors = [(place, d.size) for place, d in with_places(layout.registers) if d.dim in dims]
    while survivors and r != "0":
        place, size = survivors.pop(0)
        while survivors and survivors[0][0] == place * size:
            size *= survivors.pop(0)[1]
        terms.append(digit(r, place, size, layout.size, factor))
        factor *= size
    return total(terms)


def first_replica(layout: Layout) -> list[str]:
    """Conditions that hold in one of the threads that have the same elements."""
    parts = (("wave", layout.waves), ("lane", layout.lanes))
    return [
        f"{digit(number, place, d.size, count(digits))} == 0"
        for number, digits in parts
        for place, d in with_places(digits)
        if d.dim is None
    ]


def fitted(table: Sequence[int], r: str) -> str | None:
    """table[r] in closed form, if the table counts in a mixed radix."""
    terms, place, values = [str(table[0])], 1, np.array(table) - table[0]
    while len(values) > 1:
        step = int(values[1])
        size = next((n for n in range(2, len(values)) if values[n] != n * step), len(values))
        if len(values) % size or (values.reshape(-1, size) != values[::size, None] + values[:size]).any():
            return None
        terms += [digit(r, place, size, len(table), step)] if step and r != "0" else []
        place, values = place * size, values[::size]
    return total(terms)


def paired(op: Paired, operands: list[list[str]]) -> str:
    """A word of two results, from two elements of each operand."""
    to, source, (low, high) = op.result.dtype, op.operands[0].dtype, operands[0]
    if op.operation != "widen":
        return f"{op.operation}_{to}s({', '.join(f'two_halves({a}, {b})' for a, b in operands)})"
    if source is F32:
        return f"exactly_{to}s({low}, {high})"

    def twice(number: float) -> str:
        return f"{int(np.array(number, to.numpy).view(np.uint16)) * 0x10001:#x}"

    if source.is_fp8:
        return f"exactly_{to}s(from_{source}({low}), from_{source}({high}))"
    (least, most), large = op.bounds or (0, 15), 2 ** (to.precision - 1)
    digits = f"spread_nibbles({low})" if op.from_bytes else f"two_halves<u16>({low}, {high})"
    if op.bounds is None:  # e2m1's bits, in the place of the lowest exponents
        return f"mul_{to}s(spread_e2m1<{to.precision - 2}>({digits}), {twice(2.0 ** (14 if to is F16 else 126))})"
    if op.from_bytes:
        least, most = 0, 15
    elif least:
        digits = f"two_halves<u16>(({low}) - {literal(least, I32)}, ({high}) - {literal(least, I32)})"
    if most - least < large:
        return f"sub_{to}s({digits} | {twice(large)}, {twice(large - least - op.plus)})"
    # With its top bit clear, twice as much is subtracted.
    low_bits, top_bit = f"{digits} & {(large - 1) * 0x10001:#x}", f"~{digits} & {large * 0x10001:#x}"
    centred = f"sub_{to}s(({low_bits}) | {twice(large)}, {twice(large)} + ({top_bit}))"
    return f"add_{to}s({centred}, {twice(offset)})" if (offset := large + least + op.plus) else centred
