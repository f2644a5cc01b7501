"""What each vector ALU instruction computes for one lane. `rules.py` explains the notation."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.rules import FLOAT_COMPARISONS, INTEGER_COMPARISONS, Function, Rule, rule, same


def wide(values: Array) -> Array:
    return values.astype(np.int64)


def with_carry(exact: Array) -> tuple[Array, Array]:
    return exact, exact >> 32 != 0


def _pack(low: Array, high: Array) -> Array:
    return np.asarray(low.astype(np.uint32) & 0xFFFF | high.astype(np.uint32) << 16)


def _funnel(high: Array, low: Array, shift: Array) -> Array:
    return np.asarray((high.astype(np.uint64) << 32 | low) >> shift)


def _mad_unsigned(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    total = a.astype(np.uint64) * b + c
    return total, total < c


def _mad_signed(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = wide(a) * b
    total = product + c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)  # bit 64 of the exact sum


def _count_below(mask: Array, base: Array, lanes: Array) -> Array:
    return np.asarray(np.bitwise_count(mask & ((1 << np.clip(wide(lanes), 0, 32)) - 1)) + base)


def _legacy_product(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0, a.astype(np.float64) * b)


def _bitwise(bits: int) -> dict[str, Rule]:
    u, i, b, top = f"u{bits}", f"i{bits}", f"b{bits}", bits - 1
    count = min(bits, 32)  # the width of a shift's count
    return {
        f"v_mov_{b}": rule(f"{u} = {u}", same),
        f"v_cndmask_{b}": rule(f"{u} = {u} {u} mask", lambda a, b, chosen: np.where(chosen, b, a)),
        f"v_not_{b}": rule(f"{u} = {u}", operator.invert),
        f"v_and_{b}": rule(f"{u} = {u} {u}", operator.and_),
        f"v_or_{b}": rule(f"{u} = {u} {u}", operator.or_),
        f"v_xor_{b}": rule(f"{u} = {u} {u}", operator.xor),
        f"v_bitop3_{b}": rule(f"{u} = {u} {u} {u} u32@bitop3", num.truth_table),
        f"v_lshlrev_{b}": rule(f"{u} = u{count} {u}", lambda n, a: a << (n & top)),
        f"v_lshrrev_{b}": rule(f"{u} = u{count} {u}", lambda n, a: a >> (n & top)),
        f"v_ashrrev_{i}": rule(f"{i} = i{count} {i}", lambda n, a: a >> (n & top)),
    }


_BITS = {
    **_bitwise(16),
    **_bitwise(32),
    **_bitwise(64),
    **{f"v_accvgpr_{verb}_b32": rule("u32 = u32", same) for verb in ("read", "write", "mov")},
    "v_xnor_b32": rule("u32 = u32 u32", lambda a, b: ~(a ^ b)),
    "v_or3_b32": rule("u32 = u32 u32 u32", lambda a, b, c: a | b | c),
    "v_xor3_b32": rule("u32 = u32 u32 u32", lambda a, b, c: a ^ b ^ c),
    "v_and_or_b32": rule("u32 = u32 u32 u32", lambda a, b, c: a & b | c),
    "v_lshl_or_b32": rule("u32 = u32 u32 u32", lambda a, n, c: a << (n & 31) | c),
    "v_alignbit_b32": rule("u32 = u32 u32 u32", lambda high, low, n: _funnel(high, low, n & 31)),
    "v_alignbyte_b32": rule("u32 = u32 u32 u32", lambda high, low, n: _funnel(high, low, 8 * (n & 3))),
    "v_bfe_u32": rule("u32 = u32 u32 u32", lambda a, at, width: num.bit_field(a, at & 31, width & 31)),
    "v_bfe_i32": rule("i32 = i32 u32 u32", lambda a, at, width: num.bit_field(a, at & 31, width & 31)),
    "v_bfi_b32": rule("u32 = u32 u32 u32", lambda mask, a, b: mask & a | ~mask & b),
    "v_bfm_b32": rule("u32 = u32 u32", lambda width, at: ((1 << (width & 31)) - 1) << (at & 31)),
    "v_bfrev_b32": rule("u32 = u32", num.reverse_bits),
    "v_bcnt_u32_b32": rule("u32 = u32 u32", lambda a, base: np.bitwise_count(a) + base),
    "v_ffbh_u32": rule("i32 = u32", num.leading_zeros),
    "v_ffbh_i32": rule("i32 = i32", num.leading_sign_bits),
    "v_ffbl_b32": rule("i32 = u32", num.trailing_zeros),
    "v_perm_b32": rule("u32 = u32 u32 u32", num.permute_bytes),
    "v_pack_b32_f16": rule("u32 = f16bits f16bits", _pack),
    "v_mbcnt_lo_u32_b32": rule("u32 = u32 u32 i32@lane", _count_below),
    "v_mbcnt_hi_u32_b32": rule("u32 = u32 u32 i32@lane", lambda mask, base, lane: _count_below(mask, base, lane - 32)),
}

_INTEGERS = {
    "v_add_co_u32": rule("u32 mask = u32 u32", lambda a, b: with_carry(wide(a) + b)),
    "v_sub_co_u32": rule("u32 mask = u32 u32", lambda a, b: with_carry(wide(a) - b)),
    "v_subrev_co_u32": rule("u32 mask = u32 u32", lambda a, b: with_carry(wide(b) - a)),
    "v_addc_co_u32": rule("u32 mask = u32 u32 mask", lambda a, b, carry: with_carry(wide(a) + b + carry)),
    "v_subb_co_u32": rule("u32 mask = u32 u32 mask", lambda a, b, borrow: with_carry(wide(a) - b - borrow)),
    "v_subbrev_co_u32": rule("u32 mask = u32 u32 mask", lambda a, b, borrow: with_carry(wide(b) - a - borrow)),
    "v_add3_u32": rule("u32 = u32 u32 u32", lambda a, b, c: a + b + c),
    "v_xad_u32": rule("u32 = u32 u32 u32", lambda a, b, c: (a ^ b) + c),
    "v_add_lshl_u32": rule("u32 = u32 u32 u32", lambda a, b, n: (a + b) << (n & 31)),
    "v_lshl_add_u32": rule("u32 = u32 u32 u32", lambda a, n, c: (a << (n & 31)) + c),
    "v_lshl_add_u64": rule("u64 = u64 u32 u64", lambda a, n, c: (a << (n & 7)) + c),
    "v_mul_lo_u16": rule("u16 = u16 u16", operator.mul),
    "v_mul_lo_u32": rule("u32 = u32 u32", operator.mul),
    "v_mul_hi_u32": rule("u32 = u32 u32", lambda a, b: a.astype(np.uint64) * b >> 32),
    "v_mul_hi_i32": rule("i32 = i32 i32", lambda a, b: wide(a) * b >> 32),
    "v_mad_u64_u32": rule("u64 mask = u32 u32 u64", _mad_unsigned),
    "v_mad_i64_i32": rule("i64 mask = i32 i32 i64", _mad_signed),
    "v_sad_u32": rule("u32 = u32 u32 u32", lambda a, b, c: np.abs(wide(a) - b) + c),
}


def _integer_families(sign: str) -> dict[str, Rule]:
    """The instructions that come signed ("i") and unsigned ("u")."""
    word, half = f"{sign}32", f"{sign}16"
    rules = {
        f"v_mul_{word}_{sign}24": rule(f"{word} = {word} {word}", lambda a, b: num.low_24(a) * num.low_24(b)),
        f"v_mul_hi_{word}_{sign}24": rule(f"{word} = {word} {word}", lambda a, b: num.low_24(a) * num.low_24(b) >> 32),
        f"v_mad_{word}_{sign}24": rule(
            f"{word} = {word} {word} {word}", lambda a, b, c: num.low_24(a) * num.low_24(b) + c
        ),
        f"v_mad_{word}_{half}": rule(f"{word} = {half} {half} {word}", lambda a, b, c: wide(a) * b + c),
        f"v_mad_{half}": rule(f"{half} = {half} {half} {half}", lambda a, b, c: a * b + c),
        f"v_mad_legacy_{half}": rule(f"{half} = {half} {half} {half}", lambda a, b, c: a * b + c),
        f"v_cvt_{word}_{half}": rule(f"{word} = {half}", same),
    }
    for count, bits in ((2, 16), (4, 8), (8, 4)):
        dot = partial(num.integer_dot, bits=bits)
        rules[f"v_dot{count}_{word}_{sign}{bits}"] = rule(f"{word} = {word} {word} {word}", dot)
        rules[f"v_dot{count}c_{word}_{sign}{bits}"] = rule(f"{word} = {word} {word} {word}@dst", dot)
    for t in (half, word):
        rules |= _sums(t) | _extremes(t, "min", np.minimum, "max", np.maximum)
    return rules


def _sums(t: str) -> dict[str, Rule]:
    return {
        f"v_add_{t}": rule(f"{t} = {t} {t}", operator.add),
        f"v_sub_{t}": rule(f"{t} = {t} {t}", operator.sub),
        f"v_subrev_{t}": rule(f"{t} = {t} {t}", lambda a, b: b - a),
        f"v_med3_{t}": rule(f"{t} = {t} {t} {t}", num.median),
    }


def _extremes(t: str, low: str, lesser: Function, high: str, greater: Function) -> dict[str, Rule]:
    three = f"{t} = {t} {t} {t}"
    return {
        f"v_{low}_{t}": rule(f"{t} = {t} {t}", lesser),
        f"v_{high}_{t}": rule(f"{t} = {t} {t}", greater),
        f"v_{low}3_{t}": rule(three, lambda a, b, c: lesser(lesser(a, b), c)),
        f"v_{high}3_{t}": rule(three, lambda a, b, c: greater(greater(a, b), c)),
        f"v_{low}{high}_{t}": rule(three, lambda a, b, c: greater(lesser(a, b), c)),
        f"v_{high}{low}_{t}": rule(three, lambda a, b, c: lesser(greater(a, b), c)),
    }


_TRANSCENDENTALS: dict[str, Function] = {
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda a: (1 / np.sqrt(a.astype(np.float64))).astype(a.dtype),
    "exp": np.exp2,
    "log": np.log2,
    "sin": lambda turns: np.sin(2 * np.pi * (turns.astype(np.float64) % 1)),
    "cos": lambda turns: np.cos(2 * np.pi * (turns.astype(np.float64) % 1)),
}


def _flushing(function: Function) -> Function:
    return lambda a: num.flush(function(num.flush(a)))


def _float_families(t: str) -> dict[str, Rule]:
    one, two, three = f"{t} = {t}", f"{t} = {t} {t}", f"{t} = {t} {t} {t}"
    power = "i16" if t == "f16" else "i32"
    unfused = rule(three, lambda a, b, c: (a * b).astype(num.DTYPES[t]) + c)
    rules = {
        **{f"v_{name}_{t}": unfused for name in ("mad", "mad_legacy", "madak", "madmk")},
        f"v_mac_{t}": rule(f"{two} {t}@dst", unfused.function),
        f"v_mul_{t}": rule(two, operator.mul),
        **{f"v_{name}_{t}": rule(three, num.fma) for name in ("fma", "fmaak", "fmamk")},
        f"v_fmac_{t}": rule(f"{two} {t}@dst", num.fma),
        f"v_floor_{t}": rule(one, np.floor),
        f"v_ceil_{t}": rule(one, np.ceil),
        f"v_trunc_{t}": rule(one, np.trunc),
        f"v_rndne_{t}": rule(one, np.rint),
        f"v_fract_{t}": rule(one, partial(num.fraction, name=t)),
        f"v_ldexp_{t}": rule(f"{t} = {t} {power}", np.ldexp),
        f"v_frexp_mant_{t}": rule(one, lambda a: np.frexp(a)[0]),
        f"v_frexp_exp_{power}_{t}": rule(f"{power} = {t}", num.exponent),
        # A division ends in v_div_fixup, which is given the original operands. It divides, so nothing needs scaling.
        f"v_div_scale_{t}": rule(f"{t} mask = {t} {t} {t}", lambda a, _b, _c: (a, np.zeros((1, 1), np.bool_))),
        f"v_div_fmas_{t}": rule(three, num.fma),
        f"v_div_fixup_{t}": rule(three, lambda _estimate, denominator, numerator: numerator / denominator),
    }
    for name, function in _TRANSCENDENTALS.items():
        rules[f"v_{name}_{t}"] = rule(one, _flushing(function) if t == "f32" else function)
    rules |= _extremes(t, "min", np.fmin, "max", np.fmax)  # these drop a NaN
    rules |= _extremes(t, "minimum", np.minimum, "maximum", np.maximum)  # these keep it
    return rules | _sums(t)


_LEGACY = {
    "v_mul_legacy_f32": rule("f32 = f32 f32", _legacy_product),
    "v_fma_legacy_f32": rule("f32 = f32 f32 f32", lambda a, b, c: _legacy_product(a, b) + c),
    "v_fmac_legacy_f32": rule("f32 = f32 f32 f32@dst", lambda a, b, c: _legacy_product(a, b) + c),
    "v_fma_legacy_f16": rule("f16 = f16 f16 f16", num.fma),
}


def _dots(t: str) -> dict[str, Rule]:
    def dot(a: Array, b: Array, total: Array) -> Array:
        (a_low, a_high), (b_low, b_high) = num.split_halves(a, t), num.split_halves(b, t)
        return np.asarray(a_low.astype(np.float64) * b_low + a_high.astype(np.float64) * b_high + total)

    return {
        f"v_dot2_f32_{t}": rule(f"f32 = {t}x2 {t}x2 f32", dot),
        f"v_dot2c_f32_{t}": rule(f"f32 = {t}x2 {t}x2 f32@dst", dot),
        f"v_dot2_{t}_{t}": rule(f"{t} = {t}x2 {t}x2 {t}", dot),
    }


def _pack_floats(name: str, low: Array, high: Array) -> Array:
    return _pack(num.narrow_bits(low, name), num.narrow_bits(high, name))


def _pack_saturated_bytes(low: int, high: int, a: Array, b: Array, shift: Array) -> Array:
    return np.asarray(np.clip(a >> (shift & 31), low, high) & 0xFF | np.clip(b >> (shift & 31), low, high) << 8)


_CONVERSIONS = {
    **{
        f"v_cvt_{to}_{of}": rule(f"{to} = {of}", same)
        for to, sources in {"f16": "f32 i16 u16", "f32": "f16 bf16 f64 i32 u32", "f64": "f32 i32 u32"}.items()
        for of in sources.split()
    },
    **{
        f"v_cvt_{to}_{of}": rule(f"{to} = {of}", partial(num.to_integer, name=to))
        for of, results in {"f16": "i16 u16", "f32": "i32 u32", "f64": "i32 u32"}.items()
        for to in results.split()
    },
    "v_cvt_flr_i32_f32": rule("i32 = f32", lambda a: num.to_integer(np.floor(a), "i32")),
    "v_cvt_rpi_i32_f32": rule("i32 = f32", lambda a: num.to_integer(np.floor(a + 0.5), "i32")),
    **{f"v_cvt_f32_ubyte{n}": rule("f32 = u32", lambda a, n=n: a >> 8 * n & 0xFF) for n in range(4)},
    "v_cvt_pkrtz_f16_f32": rule("u32 = f32 f32", lambda a, b: _pack(num.f16_toward_zero(a), num.f16_toward_zero(b))),
    "v_cvt_pk_f16_f32": rule("u32 = f32 f32", partial(_pack_floats, "f16")),
    "v_cvt_pk_bf16_f32": rule("u32 = f32 f32", partial(_pack_floats, "bf16")),
    "v_cvt_pk_u16_u32": rule("u32 = u32 u32", lambda a, b: _pack(np.minimum(a, 0xFFFF), np.minimum(b, 0xFFFF))),
    "v_cvt_pk_i16_i32": rule("u32 = i32 i32", lambda a, b: _pack(a.clip(-32768, 32767), b.clip(-32768, 32767))),
    "v_sat_pk_u8_i16": rule("u16 = i32", lambda a: (a << 16 >> 16).clip(0, 255) | (a >> 16).clip(0, 255) << 8),
    "v_ashr_pk_i8_i32": rule("u16 = i32 i32 i32", partial(_pack_saturated_bytes, -128, 127)),
    "v_ashr_pk_u8_i32": rule("u16 = i32 i32 i32", partial(_pack_saturated_bytes, 0, 255)),
}


def _power_of_two(scale: Array) -> Array:
    """Scaled conversions use only the exponent field of their scale."""
    return np.asarray(np.exp2(wide(scale.view(np.uint32) >> 23 & 0xFF) - 127.0))


def _byte_floats(t: str) -> dict[str, Rule]:
    """Conversions from and to one 8-bit float: "fp8" (e4m3) or "bf8" (e5m2). Only gfx950 has the scaled ones."""

    def widen(fnuz: Array, byte: Array, scale: Array | None = None) -> Array:
        value = num.widening_table(t, fnuz.item()).take(byte & 0xFF)
        return value if scale is None else np.asarray(value * _power_of_two(scale), np.float32)

    def widen_two(fnuz: Array, pair: Array, scale: Array | None = None) -> tuple[Array, Array]:
        return widen(fnuz, pair, scale), widen(fnuz, pair >> 8, scale)

    def narrow_two(fnuz: Array, mode: Array, a: Array, b: Array, scale: Array | None = None) -> Array:
        values = (a, b) if scale is None else (a / _power_of_two(scale), b / _power_of_two(scale))
        low, high = (num.narrow_bits(value, t, fnuz.item(), mode & num.FP16_OVERFLOW) for value in values)
        return np.asarray(low | high << 8)

    def with_halves(half: str) -> dict[str, Rule]:
        return {
            f"v_cvt_scalef32_pk_{half}_{t}": rule(
                "u32 = bool@fnuz u16 f32", lambda *sources: _pack_floats(half, *widen_two(*sources))
            ),
            f"v_cvt_scalef32_pk_{t}_{half}": rule(
                f"u16 = bool@fnuz u32@mode {half}x2 f32",
                lambda fnuz, mode, pair, scale: narrow_two(fnuz, mode, *num.split_halves(pair, half), scale),
            ),
        }

    rules = {
        f"v_cvt_f32_{t}": rule("f32 = bool@fnuz u8", widen),
        f"v_cvt_pk_f32_{t}": rule("f32x2 = bool@fnuz u16", widen_two),
        f"v_cvt_pk_{t}_f32": rule("u16 = bool@fnuz u32@mode f32 f32", narrow_two),
        f"v_cvt_scalef32_f32_{t}": rule("f32 = bool@fnuz u8 f32", widen),
        f"v_cvt_scalef32_f16_{t}": rule("f16 = bool@fnuz u8 f32", widen),
        f"v_cvt_scalef32_pk_f32_{t}": rule("f32x2 = bool@fnuz u16 f32", widen_two),
        f"v_cvt_scalef32_pk_{t}_f32": rule("u16 = bool@fnuz u32@mode f32 f32 f32", narrow_two),
    }
    return rules | with_halves("f16") | with_halves("bf16")


def _comparisons() -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for t in ("i16", "u16", "i32", "u32", "i64", "u64"):
        rules |= {f"v_cmp_{name}_{t}": rule(f"mask = {t} {t}", test) for name, test in INTEGER_COMPARISONS.items()}
    for t in ("f16", "f32", "f64"):
        rules |= {f"v_cmp_{name}_{t}": rule(f"mask = {t} {t}", test) for name, test in FLOAT_COMPARISONS.items()}
        rules[f"v_cmp_class_{t}"] = rule(f"mask = {t}bits u32", partial(num.in_class, name=t))
    return rules


VECTOR_RULES = {
    **_BITS,
    **_INTEGERS,
    **_integer_families("i"),
    **_integer_families("u"),
    **_float_families("f16"),
    **_float_families("f32"),
    **_float_families("f64"),
    **_LEGACY,
    **_dots("f16"),
    **_dots("bf16"),
    **_CONVERSIONS,
    **_byte_floats("fp8"),
    **_byte_floats("bf8"),
    **_comparisons(),
}
