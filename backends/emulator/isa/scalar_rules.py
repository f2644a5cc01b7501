"""What each scalar ALU instruction computes. `rules.py` explains the notation."""

from __future__ import annotations

import operator

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.isa import numerics as num
from ckdsl.backends.emulator.isa.rules import FLOAT_COMPARISONS, INTEGER_COMPARISONS, Function, Rule, rule, same
from ckdsl.backends.emulator.isa.vector_rules import VECTOR_RULES, wide, with_carry


def _with_overflow(exact: Array) -> tuple[Array, Array]:
    return exact, exact != exact.astype(np.int32)


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

_ARITHMETIC = {
    "s_movk_i32": rule("i32 = i16", same),
    "s_cmovk_i32": rule("i32 = i16 i32@dst bool@scc", lambda a, old, scc: np.where(scc, a, old)),
    "s_add_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) + b)),
    "s_sub_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) - b)),
    "s_addc_u32": rule("u32 bool@scc = u32 u32 bool@scc", lambda a, b, carry: with_carry(wide(a) + b + carry)),
    "s_subb_u32": rule("u32 bool@scc = u32 u32 bool@scc", lambda a, b, borrow: with_carry(wide(a) - b - borrow)),
    "s_add_i32": rule("i32 bool@scc = i32 i32", lambda a, b: _with_overflow(wide(a) + b)),
    "s_sub_i32": rule("i32 bool@scc = i32 i32", lambda a, b: _with_overflow(wide(a) - b)),
    "s_addk_i32": rule("i32 bool@scc = i32@dst i16", lambda a, b: _with_overflow(wide(a) + b)),
    "s_add_u64": rule("u64 = u64 u64", operator.add),
    "s_sub_u64": rule("u64 = u64 u64", operator.sub),
    "s_mul_u64": rule("u64 = u64 u64", operator.mul),
    "s_mul_i32": rule("i32 = i32 i32", operator.mul),
    "s_mulk_i32": rule("i32 = i32@dst i16", operator.mul),
    "s_min_i32": rule("i32 bool@scc = i32 i32", lambda a, b: (np.minimum(a, b), a < b)),
    "s_min_u32": rule("u32 bool@scc = u32 u32", lambda a, b: (np.minimum(a, b), a < b)),
    "s_max_i32": rule("i32 bool@scc = i32 i32", lambda a, b: (np.maximum(a, b), a >= b)),
    "s_max_u32": rule("u32 bool@scc = u32 u32", lambda a, b: (np.maximum(a, b), a >= b)),
    "s_abs_i32": rule("i32 nonzero = i32", np.abs),
    "s_absdiff_i32": rule("i32 nonzero = i32 i32", lambda a, b: np.abs(a - b)),
    "s_lshl1_add_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) * 2 + b)),
    "s_lshl2_add_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) * 4 + b)),
    "s_lshl3_add_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) * 8 + b)),
    "s_lshl4_add_u32": rule("u32 bool@scc = u32 u32", lambda a, b: with_carry(wide(a) * 16 + b)),
    "s_sext_i32_i8": rule("i32 = i32", lambda a: a << 24 >> 24),
    "s_sext_i32_i16": rule("i32 = i32", lambda a: a << 16 >> 16),
    "s_pack_ll_b32_b16": rule("u32 = u32 u32", lambda a, b: a & 0xFFFF | b << 16),
    "s_pack_lh_b32_b16": rule("u32 = u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF_0000),
    "s_pack_hl_b32_b16": rule("u32 = u32 u32", lambda a, b: a >> 16 | b << 16),
    "s_pack_hh_b32_b16": rule("u32 = u32 u32", lambda a, b: a >> 16 | b & 0xFFFF_0000),
    "s_flbit_i32": rule("i32 = i32", num.leading_sign_bits),
    "s_flbit_i32_i64": rule("i32 = i64", num.leading_sign_bits),
    "s_cvt_hi_f32_f16": rule("f32 = u32", lambda a: num.split_halves(a, "f16")[1]),
    "s_set_gpr_idx_on": rule("u32@m0 = u32", lambda index: index & 0xFF),
    "s_set_gpr_idx_idx": rule("u32@m0 = u32", lambda index: index & 0xFF),
}


def _bitwise(bits: int) -> dict[str, Rule]:
    u, i, b, top = f"u{bits}", f"i{bits}", f"b{bits}", bits - 1
    one = np.ones((1, 1), f"u{bits // 8}")
    rules = {
        f"s_mov_{b}": rule(f"{u} = {u}", same),
        f"s_cmov_{b}": rule(f"{u} = {u} {u}@dst bool@scc", lambda a, old, scc: np.where(scc, a, old)),
        f"s_cselect_{b}": rule(f"{u} = {u} {u} bool@scc", lambda a, b, scc: np.where(scc, a, b)),
        f"s_not_{b}": rule(f"{u} nonzero = {u}", operator.invert),
        f"s_lshl_{b}": rule(f"{u} nonzero = {u} u32", lambda a, n: a << (n & top)),
        f"s_lshr_{b}": rule(f"{u} nonzero = {u} u32", lambda a, n: a >> (n & top)),
        f"s_ashr_{i}": rule(f"{i} nonzero = {i} i32", lambda a, n: a >> (n & top)),
        f"s_bfe_{u}": rule(f"{u} nonzero = {u} u32", lambda a, field: num.bit_field(a, field & top, field >> 16 & 127)),
        f"s_bfe_{i}": rule(f"{i} nonzero = {i} u32", lambda a, field: num.bit_field(a, field & top, field >> 16 & 127)),
        f"s_bfm_{b}": rule(f"{u} = u32 u32", lambda width, at: ((one << (width & top)) - 1) << (at & top)),
        f"s_brev_{b}": rule(f"{u} = {u}", num.reverse_bits),
        f"s_bcnt0_i32_{b}": rule(f"u32 nonzero = {u}", lambda a: np.bitwise_count(~a)),
        f"s_bcnt1_i32_{b}": rule(f"u32 nonzero = {u}", np.bitwise_count),
        f"s_ff0_i32_{b}": rule(f"i32 = {u}", lambda a: num.trailing_zeros(~a)),
        f"s_ff1_i32_{b}": rule(f"i32 = {u}", num.trailing_zeros),
        f"s_flbit_i32_{b}": rule(f"i32 = {u}", num.leading_zeros),
        f"s_bitset0_{b}": rule(f"{u} = {u}@dst u32", lambda a, n: a & ~(one << (n & top))),
        f"s_bitset1_{b}": rule(f"{u} = {u}@dst u32", lambda a, n: a | one << (n & top)),
        f"s_bitcmp0_{b}": rule(f"bool@scc = {u} u32", lambda a, n: a >> (n & top) & 1 == 0),
        f"s_bitcmp1_{b}": rule(f"bool@scc = {u} u32", lambda a, n: a >> (n & top) & 1 == 1),
    }
    for name, logic in _LOGIC.items():
        rules[f"s_{name}_{b}"] = rule(f"{u} nonzero = {u} {u}", logic)
        for kind, saves in (("saveexec", True), ("wrexec", False)):
            signature = f"{u} {u}@exec bool@scc = {u} {u}@exec"
            rules[f"s_{name}_{kind}_{b}"] = rule(signature, _changing_exec(logic, saves))
    return rules


def _changing_exec(logic: Function, saves: bool) -> Function:
    def change(source: Array, old: Array) -> tuple[Array, Array, Array]:
        new = logic(source, old)
        return old if saves else new, new, new != 0

    return change


def _comparisons() -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for name, test in INTEGER_COMPARISONS.items():
        rules |= {f"s_cmp_{name}_{t}": rule(f"bool@scc = {t} {t}", test) for t in ("i32", "u32", "u64")}
        rules |= {f"s_cmpk_{name}_{sign}32": rule(f"bool@scc = {sign}32 {sign}16", test) for sign in "iu"}
    for name, test in FLOAT_COMPARISONS.items():
        rules |= {f"s_cmp_{name}_{t}": rule(f"bool@scc = {t} {t}", test) for t in ("f16", "f32")}
    return rules


def _shared_with_vector_unit() -> dict[str, Rule]:
    """Instructions that do for a wave what their vector namesakes do for a lane."""
    names = ["mul_hi_u32", "mul_hi_i32", "fmaak_f32", "fmamk_f32", "cvt_pkrtz_f16_f32"]
    names += [f"cvt_{pair}" for pair in ("f32_i32", "f32_u32", "i32_f32", "u32_f32", "f16_f32", "f32_f16")]
    floats = ("add", "sub", "mul", "fmac", "min", "max", "minimum", "maximum", "ceil", "floor", "trunc", "rndne")
    names += [f"{name}_{t}" for name in floats for t in ("f16", "f32")]
    transcendental = [f"{name}_{t}" for name in ("exp", "log", "rcp", "rsq", "sqrt") for t in ("f16", "f32")]
    rules = {f"s_{name}": VECTOR_RULES[f"v_{name}"] for name in names}
    return rules | {f"v_s_{name}": VECTOR_RULES[f"v_{name}"] for name in transcendental}


SCALAR_RULES = _ARITHMETIC | _bitwise(32) | _bitwise(64) | _comparisons() | _shared_with_vector_unit()
