"""Single instructions with answers worked out from the ISA manuals, for forms that a compiler emits only now and then.

Sources a, b and c are in v[12:13], v[14:15] and v[16:17], and in s[22:23], s[24:25] and s[26:27]. The destination,
v[10:11] or s[20:21], starts as OLD. Only as many bits are compared as the destination has.
"""

import numpy as np
import pytest

from ckdsl.backends.emulator import launch

from .building import hip, poisoned

OLD = 0x7777_6666_5555_4444


def f32(*values):
    return int.from_bytes(np.array(values, np.float32).tobytes(), "little")


def f16(*values):
    return int.from_bytes(np.array(values, np.float16).tobytes(), "little")


def bf16(low, high=0):
    return f32(low) >> 16 | f32(high)


def under_old(half):
    return 0x5555_0000 | half


SDWA = "dst_sel:{} dst_unused:UNUSED_{} src0_sel:{} src1_sel:{}"

# Each row: the instruction, its sources, and its result.
CASES = {
    "gfx942": [
        ("s_bfe_i64 s[20:21], s[22:23], s24", (0xF0 << 32, 8 << 16 | 32), -16),
        ("s_bfe_u64 s[20:21], s[22:23], s24", (0xABC << 28, 8 << 16 | 28), 0xBC),
        ("s_bfe_i32 s20, s22, s24", (0xFFFF, 4), 0),
        ("s_bfm_b32 s20, s22, s24", (4, 8), 0xF00),
        ("s_bfm_b64 s[20:21], s22, s24", (36, 4), 0xFF_FFFF_FFF0),
        ("s_bitset0_b32 s20, s22", (2,), 0x5555_4440),
        ("s_bitset1_b64 s[20:21], s22", (63,), OLD | 1 << 63),
        ("s_bcnt0_i32_b64 s20, s[22:23]", (7 << 40,), 61),
        ("s_ff0_i32_b32 s20, s22", (0b10111,), 3),
        ("s_flbit_i32_i64 s20, s[22:23]", (-256,), 56),
        ("s_absdiff_i32 s20, s22, s24", (-3, 4), 7),
        ("s_lshl3_add_u32 s20, s22, s24", (5, 1), 41),
        ("s_lshl4_add_u32 s20, s22, s24; s_cselect_b32 s20, 1, 2", (1 << 28, 0), 1),
        ("s_add_i32 s20, s22, s24; s_cselect_b32 s20, 1, 2", (2**31 - 1, 1), 1),
        ("s_add_i32 s20, s22, s24; s_cselect_b32 s20, 1, 2", (-1, 1), 2),
        ("s_cmpk_lt_i32 s22, 0xffff; s_cmovk_i32 s20, 0x8000", (-2,), -32768),
        ("s_cmpk_lt_u32 s22, 0xffff; s_cmov_b32 s20, 1", (0x10000,), OLD),
        ("s_nand_b32 s20, s22, s24", (0b1100, 0b1010), ~0b1000),
        ("s_nor_b64 s[20:21], s[22:23], s[24:25]", (0b1100, 0b1010), ~0b1110),
        ("s_orn2_b64 s[20:21], s[22:23], s[24:25]", (0b1100, 0b1010), ~0b0010),
        ("s_not_b64 s[20:21], s[22:23]", (5,), ~5),
        ("s_mov_b64 s[20:21], 0xffffffff", (), 0xFFFF_FFFF),
        ("s_pack_ll_b32_b16 s20, s22, s24", (0x1111_2222, 0x3333_4444), 0x4444_2222),
        ("s_pack_lh_b32_b16 s20, s22, s24", (0x1111_2222, 0x3333_4444), 0x3333_2222),
        ("s_pack_hh_b32_b16 s20, s22, s24", (0x1111_2222, 0x3333_4444), 0x3333_1111),
        ("s_mov_b32 m0, 2; s_nop 0; s_movrels_b64 s[20:21], s[22:23]", (1, 2 << 40), 2 << 40),
        ("s_mov_b32 m0, 1; s_nop 0; s_movreld_b32 s20, s22; s_mov_b32 s20, s21", (9,), 9),
        ("v_alignbyte_b32 v10, v12, v14, v16", (0x1122_3344, 0x5566_7788, 1), 0x4455_6677),
        ("v_bfm_b32 v10, v12, v14", (3, 4), 0x70),
        ("v_sad_u32 v10, v12, v14, v16", (3, 10, 100), 107),
        ("v_mul_hi_u32_u24 v10, v12, v14", (0xFF80_0000, 0x40_0000), 0x2000),
        ("v_mad_u32_u16 v10, v12, v14, v16 op_sel:[1,0,0,0]", (0xFFFF_0001, 0x1_0002, 5), 0x2_0003),
        ("v_mad_i32_i16 v10, v12, v14, v16", (0xFFFE, 3, 1), -5),
        ("v_mad_u16 v10, v12, v14, v16", (0x8001, 2, 5), under_old(7)),
        ("v_mad_i16 v10, v12, v14, v16 op_sel:[0,0,0,1] clamp", (0x4000, 2, 5), 0x7FFF_4444),
        ("v_add_u16 v10, v12, v14", (0xFFFF, 3), 2),
        ("v_swap_b32 v10, v12", (8,), 8),
        ("v_accvgpr_write_b32 a0, v12; v_accvgpr_mov_b32 a1, a0; v_accvgpr_read_b32 v10, a1", (42,), 42),
        (
            "v_add_u32_sdwa v10, sext(v12), v14 " + SDWA.format("DWORD", "PAD", "BYTE_2", "WORD_1"),
            (0xFE_0000, 5 << 16),
            3,
        ),
        ("v_add_u32_sdwa v10, v12, v14 " + SDWA.format("BYTE_1", "SEXT", "DWORD", "DWORD"), (0x80, 1), 0xFFFF_8100),
        (
            "v_add_u32_sdwa v10, v12, v14 " + SDWA.format("BYTE_2", "PRESERVE", "DWORD", "DWORD"),
            (0x100, 1),
            0x5501_4444,
        ),
        (
            "v_mul_f16_sdwa v10, -v12, v14 " + SDWA.format("WORD_1", "PAD", "WORD_1", "DWORD"),
            (f16(9, 2), f16(3)),
            f16(0, -6),
        ),
        ("v_subrev_f32 v10, v12, v14", (f32(1), f32(4)), f32(3)),
        ("v_add_f32 v10, -|v12|, v14 mul:2", (f32(-1), f32(4)), f32(6)),
        ("v_mul_legacy_f32 v10, v12, v14", (f32(0), f32(np.inf)), f32(0)),
        ("v_fract_f32 v10, v12", (f32(-1.25),), f32(0.75)),
        ("v_sin_f32 v10, v12", (f32(1.25),), f32(1)),
        ("v_cos_f16 v10, v12", (f16(0.5),), f16(-1)),
        ("v_exp_f32 v10, v12", (f32(-130),), f32(0)),
        ("v_rsq_f16 v10, v12", (f16(16),), f16(0.25)),
        ("v_ldexp_f16 v10, v12, v14", (f16(3), -2), f16(0.75)),
        ("v_frexp_exp_i16_f16 v10, v12", (f16(0.1),), 0xFFFD),
        ("v_med3_f16 v10, v12, v14, v16", (f16(5), f16(-1), f16(2)), under_old(f16(2))),
        ("v_madmk_f16 v10, v12, 0x4200, v14", (f16(2), f16(1)), under_old(f16(7))),
        ("v_cvt_flr_i32_f32 v10, v12", (f32(-1.5),), -2),
        ("v_cvt_rpi_i32_f32 v10, v12", (f32(-1.5),), -1),
        ("v_cvt_i32_f32 v10, v12", (f32(3e9),), 2**31 - 1),
        ("v_cvt_u32_f32 v10, v12", (f32(np.nan),), 0),
        ("v_cvt_i16_f16 v10, v12", (f16(-60000),), 0x8000),
        ("v_cvt_pkrtz_f16_f32 v10, v12, v14", (f32(1e9), f32(-np.inf)), f16(65504, -np.inf)),
        ("v_cvt_pk_i16_i32 v10, v12, v14", (-70000, 5), 0x5_8000),
        ("v_cvt_pk_u16_u32 v10, v12, v14", (70000, 5), 0x5_FFFF),
        ("v_pk_add_f16 v10, v12, 1.0 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[1,0]", (f16(2, 5),), f16(6, -1)),
        ("v_pk_sub_i16 v10, v12, v14 clamp", (0x8000_0005, 0x0001_0007), 0x8000_FFFE),
        ("v_pk_mul_f32 v[10:11], v[12:13], s[24:25] op_sel:[1,0] op_sel_hi:[0,1]", (f32(2, 3), f32(5, 7)), f32(15, 14)),
        (
            "v_fma_mixhi_f16 v10, v12, v14, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]",
            (f16(9, 2), f32(3)),
            f16(0, 7) | 0x4444,
        ),
        ("v_dot2_f32_f16 v10, v12, v14, v16 neg_hi:[1,0,0]", (f16(1, 2), f16(3, 4), f32(10)), f32(5)),
        ("v_dot2_i32_i16 v10, v12, v14, v16", (0xFFFF_0002, 0x0003_0004, 10), 15),
        ("v_dot4_i32_i8 v10, v12, v14, v16", (0xFF01_0203, 0x0202_0202, 1), 11),
        ("v_dot4_u32_u8 v10, v12, v14, v16", (0xFF01_0203, 0x0202_0202, 1), 523),
        ("v_dot8_i32_i4 v10, v12, v14, v16", (0xF000_0012, 0x3000_0033, 0), 6),
    ],
    "gfx950": [
        ("v_bitop3_b32 v10, v12, v14, v16 bitop3:0x1b", (0xF0, 0xCC, 0xAA), 0xFFFF_FF1B),
        ("v_cvt_f32_bf16_sdwa v10, v12 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:WORD_1", (bf16(1, 3),), f32(3)),
        ("v_dot2_f32_bf16 v10, v12, v14, v16", (bf16(1, 2), bf16(3, 4), f32(10)), f32(21)),
        ("v_maximum3_f32 v10, v12, v14, v16", (f32(1), f32(np.nan), f32(2)), f32(np.nan)),
        ("v_ashr_pk_i8_i32 v10, v12, v14, v16", (-4000, 20, 2), under_old(0x0580)),
        # 0x38 and 0x40 are 1 and 2 in e4m3, and 0x3c and 0x40 in e5m2. Only a scale's exponent counts.
        ("v_cvt_scalef32_f32_fp8 v10, v12, v14 op_sel:[0,1,0]", (0x40_3838, f32(5)), f32(8)),
        ("v_cvt_scalef32_pk_f32_bf8 v[10:11], v12, v14 op_sel:[1,0,0]", (0x403C_0000, f32(2)), f32(2, 4)),
        ("v_cvt_scalef32_pk_f16_fp8 v10, v12, 1.0", (0x4038,), f16(1, 2)),
        ("v_cvt_scalef32_pk_bf16_fp8 v10, v12, 0.5", (0x4038,), bf16(0.5, 1)),
        ("v_cvt_scalef32_pk_fp8_f32 v10, v12, v14, 4.0 op_sel:[0,0,0,1]", (f32(4), f32(8)), 0x4038_4444),
        ("v_cvt_scalef32_pk_bf8_f16 v10, v12, 1.0", (f16(1, 2),), under_old(0x403C)),
    ],
    "gfx1201": [
        ("s_fmac_f32 s20, s22, s24", (f32(2.0**42), f32(-1)), f32(0xD5_4444 * 2.0**20 - 2.0**42)),
        ("s_cvt_f16_f32 s20, s22", (f32(1.5),), f16(1.5)),
        ("s_cvt_hi_f32_f16 s20, s22", (f16(1, 2),), f32(2)),
        ("s_mul_u64 s[20:21], s[22:23], s[24:25]", (3 << 31, 5 << 3), 15 << 34),
        ("s_sub_nc_u64 s[20:21], s[22:23], s[24:25]", (1 << 32, 1), 0xFFFF_FFFF),
        ("s_pack_hl_b32_b16 s20, s22, s24", (0x1111_2222, 0x3333_4444), 0x4444_1111),
        ("s_cmp_nlt_f32 s22, s24; s_cselect_b32 s20, 1, 2", (f32(np.nan), f32(1)), 1),
        ("v_s_rcp_f32 s20, s22", (f32(4),), f32(0.25)),
        ("v_maxmin_num_f32 v10, v12, v14, v16", (f32(1), f32(5), f32(3)), f32(3)),
        ("v_minmax_i32 v10, v12, v14, v16", (-1, 5, -7), -1),
        ("v_add_nc_u16 v10, v12, v14 op_sel:[1,0,1]", (0x2_0009, 3), 0x5_4444),
        ("v_fmac_f16 v10, v12, v14", (f16(2), f16(2)), under_old(f16(4 + 4.265625))),  # the old value is 4.265625
        ("v_dot2_f16_f16 v10, v12, v14, v16", (f16(1, 2), f16(3, 4), f16(10)), under_old(f16(21))),
        ("v_dot4_i32_iu8 v10, v12, v14, v16 neg_lo:[1,1,0]", (0xFF01_0203, 0x0202_0202, 1), 11),
        ("v_dual_mov_b32 v12, v11 :: v_dual_mov_b32 v11, v12; v_mov_b32 v10, v11", (6,), 6),
    ],
}

KERNEL = """
KERNEL case{number}(u64 a, u64 b, u64 c, u64* out) {{
    u64 vector = {old}, scalar = {old}, first = a;
    asm volatile("{text}\\ns_nop 2" : "+{{v[10:11]}}"(vector), "+{{s[20:21]}}"(scalar), "+{{v[12:13]}}"(first)
                 : "{{v[14:15]}}"(b), "{{v[16:17]}}"(c), "{{s[22:23]}}"(a), "{{s[24:25]}}"(b), "{{s[26:27]}}"(c)
                 : "scc"{clobbers});
    out[THREAD] = {result};
}}
"""


def source_of(number, text):
    clobbers = ', "a0", "a1"' if "accvgpr" in text else ""
    result = "vector" if "v10" in text or "v[10" in text else "scalar"
    return KERNEL.format(number=number, old=OLD, text=text.replace("; ", r"\n"), clobbers=clobbers, result=result)


@pytest.mark.parametrize(
    ("arch", "number"),
    [pytest.param(arch, n, id=f"{arch}-{case[0].split()[0]}") for arch in CASES for n, case in enumerate(CASES[arch])],
)
def test_instruction(arch, number):
    code = hip("".join(source_of(n, case[0]) for n, case in enumerate(CASES[arch])), arch)
    text, sources, expected = CASES[arch][number]
    out = poisoned(1, np.uint64)
    args = [np.uint64(source % 2**64) for source in (*sources, 0, 0, 0)[:3]]
    launch(code, f"case{number}", (1, 1, 1), (1, 1, 1), [*args, out])
    modulus = 2**64 if "[10:11]" in text or "[20:21]" in text else 2**32
    assert hex(int(out[0]) % modulus) == hex(expected % modulus)
