"""Number formats, and the arithmetic that numpy lacks. Narrow floats are computed in a wider type and rounded once."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ckdsl.backends.emulator.core.arrays import Array

FP16_OVERFLOW = 1 << 23  # the bit of MODE that makes conversions to f16 and fp8 saturate
_BEYOND_F32, _F32_TIE = 2**29 - 1, 2**28  # in the bits of an f64
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal

# numpy's type for each name that mnemonics and rules use.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    "bf8": np.dtype(ml_dtypes.float8_e5m2),
}
_FNUZ_DTYPES = DTYPES | {"fp8": np.dtype(ml_dtypes.float8_e4m3fnuz), "bf8": np.dtype(ml_dtypes.float8_e5m2fnuz)}


@cache
def widening_table(name: str, fnuz: bool = False) -> Array:
    """The f32 value of every bit pattern of a narrow float. Looking up is several times faster than converting."""
    dtype = (_FNUZ_DTYPES if fnuz else DTYPES)[name]
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def narrow_bits(values: Array, name: str, fnuz: bool = False, saturate: Array | None = None) -> Array:
    """Round to nearest even in a narrow format. Where `saturate` is set, finite values stay finite."""
    dtype = (_FNUZ_DTYPES if fnuz else DTYPES)[name]
    if saturate is not None and saturate.any():
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        values = np.where((saturate != 0) & np.isfinite(values), np.clip(values, -largest, largest), values)
    return values.astype(dtype).view(f"u{dtype.itemsize}").astype(np.uint32)


def f16_toward_zero(values: Array) -> Array:
    nearest = values.astype(np.float16)
    went_away = np.abs(nearest.astype(np.float32)) > np.abs(values)
    return np.asarray(nearest.view(np.uint16).astype(np.uint32) - went_away)


def split_halves(words: Array, name: str) -> tuple[Array, Array]:
    table = widening_table(name)
    return table.take(words & 0xFFFF), table.take(words >> 16)


def flush(values: Array) -> Array:
    """Turn f32 denormals into zeros, as the transcendental unit always does."""
    return np.asarray(values * (np.abs(values) >= _SMALLEST_NORMAL))


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float64:
        return _sum_for_rounding(a.astype(np.float64) * b, c)  # the product is exact
    product: Array = a * b
    (a_high, a_low), (b_high, b_low) = _split_mantissa(a), _split_mantissa(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    share = total - product
    exact = total + ((product - (total - share)) + (c - share) + product_error)
    # Where a step above overflowed, or the sign of a zero matters, extended precision serves.
    return np.where(np.isfinite(exact) & (exact != 0), exact, (a.astype(np.longdouble) * b + c).astype(np.float64))


def _sum_for_rounding(a: Array, b: Array) -> Array:
    """An f64 sum that rounds to a normal f32 as the exact one would: it is moved off a false tie."""
    total = np.asarray(a + b)
    if not (ties := total.view(np.uint64) & _BEYOND_F32 == _F32_TIE).any():
        return total
    share = total - a
    error = (a - (total - share)) + (b - share)  # Knuth's two-sum
    return np.where(ties, total + np.sign(error) * np.abs(total) * 2.0**-40, total)


def _split_mantissa(values: Array) -> tuple[Array, Array]:
    """Dekker's split: two numbers of 26 bits whose sum is the value."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def to_integer(values: Array, name: str) -> Array:
    """Truncate and saturate; NaN gives zero."""
    limits = np.iinfo(DTYPES[name])
    wide = values.astype(np.float64)
    return np.asarray(np.clip(np.where(np.isnan(wide), 0, wide), limits.min, limits.max).astype(np.int64))


def median(a: Array, b: Array, c: Array) -> Array:
    """The middle of three; with a NaN among them, the least."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), np.fmin(np.fmin(a, b), c), middle)


def fraction(values: Array, name: str) -> Array:
    return np.asarray(np.minimum(values - np.floor(values), 1 - np.finfo(DTYPES[name]).epsneg))


def exponent(values: Array) -> Array:
    return np.where(np.isfinite(values), np.frexp(values)[1], 0)


def in_class(bits: Array, classes: Array, name: str) -> Array:
    """Test a float against a set of classes: signalling and quiet NaN, then -inf up to +inf by kind."""
    info = np.finfo(DTYPES[name])
    magnitude = bits & ((1 << info.bits - 1) - 1)
    infinity = ((1 << info.nexp) - 1) << info.nmant
    rank = (magnitude > 0).astype(np.int64) + (magnitude >= 1 << info.nmant) + (magnitude == infinity)
    number = np.where(magnitude != bits, 5 - rank, 6 + rank)
    number = np.where(magnitude > infinity, (magnitude >> (info.nmant - 1) & 1).astype(np.int64), number)
    return np.asarray(classes >> number & 1 != 0)


def leading_zeros(values: Array) -> Array:
    """Of an unsigned integer; -1 for zero."""
    smeared = values
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.where(values == 0, -1, 8 * values.itemsize - np.bitwise_count(smeared).astype(np.int32))


def leading_sign_bits(values: Array) -> Array:
    return leading_zeros(np.where(values < 0, ~values, values).astype(f"u{values.dtype.itemsize}"))


def trailing_zeros(values: Array) -> Array:
    """Of an unsigned integer; -1 for zero."""
    return np.where(values == 0, -1, np.bitwise_count(~values & (values - 1)).astype(np.int32))


def reverse_bits(values: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(values)[..., None].view(np.uint8), axis=-1)
    return np.packbits(bits[..., ::-1], axis=-1).view(values.dtype)[..., 0]


def bit_field(values: Array, offset: Array, width: Array) -> Array:
    """Extract a field, extending its sign if the values are signed."""
    spare = 8 * values.itemsize - np.minimum(width, 8 * values.itemsize).astype(values.dtype)
    return np.asarray(values >> offset.astype(values.dtype) << spare >> spare)


def low_24(values: Array) -> Array:
    """The low 24 bits as a 64-bit number, with their sign if the values are signed."""
    return np.asarray((values << 8 >> 8).astype(np.int64))


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Each byte of the result is the byte of {high, low} that its selector names, or a sign, or a constant."""
    result: Array = np.zeros((1, 1), np.uint32)
    if (selectors == selectors.flat[0]).all() and not int(selectors.flat[0]) & 0xF8F8F8F8:
        for place, selector in enumerate(int(selectors.flat[0]).to_bytes(4, "little")):
            result = result | ((high if selector & 4 else low) >> 8 * (selector & 3) & 0xFF) << 8 * place
        return result
    pair = high.astype(np.uint64) << 32 | low
    for place in range(4):
        chosen = selectors >> 8 * place & 0xFF
        sign = (pair >> 16 * (chosen & 3) + 15 & 1) * 0xFF
        byte = np.select(
            [chosen < 8, chosen < 12], [pair >> 8 * (chosen & 7) & 0xFF, sign], (chosen > 12) * np.uint8(0xFF)
        )
        result = result | byte.astype(np.uint32) << 8 * place
    return result


def truth_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    """Any function of three bits, applied bit by bit. Row 4a + 2b + c of `table` is its value."""
    result: Array = np.zeros((1, 1), a.dtype)
    for row in range(8):
        if table.item() >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def integer_dot(a: Array, b: Array, total: Array, bits: int) -> Array:
    """Add the products of the packed fields of two words, which are signed if the words are."""
    for shift in range(0, 32, bits):
        total = total + (a << shift >> 32 - bits).astype(np.int64) * (b << shift >> 32 - bits)
    return total
