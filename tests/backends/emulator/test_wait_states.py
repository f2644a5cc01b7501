"""Each hazard is reported with one wait state too few, and not with just enough."""

import numpy as np
import pytest

from ckdsl.backends.emulator import Fault, Kind, launch

from . import triton_kernels as kernels
from .building import ARCHES, arches, hip, lanes_of

DPP = "quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf"
SETS_SGPR = "v_readfirstlane_b32 s24, v9"
SETS_EXEC = "v_cmpx_eq_u32 vcc, v9, v9"
WRITES = "v_mov_b32 v10, 0"
SETREG = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 0"
DOT = "v_dot2_f32_f16 v10, v11, v12, v13"
ADDS = "v_add_f32 v8, v{0}, v{0}".format
OVERWRITES = "v_mov_b32 v{}, 0".format
STORES = "ds_write_b32 v9, v{}".format


def mfma(shape, size, width, d=32, a=10, c=None):
    """An MFMA whose result has `size` registers, and each of whose factors `width`."""

    def span(first, count):
        return f"v[{first}:{first + count - 1}]" if count > 1 else f"v{first}"

    return f"v_mfma_{shape} {span(d, size)}, {span(a, width)}, {span(20, width)}, {span(c or d, size)}"


F16_4, F16_16, F16_32 = ("f32_4x4x4f16", 4, 2), ("f32_16x16x16f16", 4, 2), ("f32_32x32x8f16", 16, 2)
F16_BLOCKS, F32, F64 = ("f32_32x32x4f16", 32, 2), ("f32_16x16x4f32", 4, 1), ("f64_16x16x4f64", 8, 2)
F16_WIDE, FP8_WIDE = ("f32_16x16x32_f16", 4, 4), ("f32_32x32x64_f8f6f4", 16, 8)

# Two instructions, the register at stake, and the wait states on gfx90a, gfx942 and gfx950. None: no such instruction.
CDNA = [
    (SETREG, "s_getreg_b32 s24, hwreg(HW_REG_MODE)", "mode", 2, 2, 2),
    (SETREG, SETREG, "mode", 2, 2, 2),
    ("s_mov_b32 m0, 0", "s_movrels_b32 s24, s20", "m0", 1, 1, 1),
    ("s_mov_b32 m0, 0", "global_load_lds_dword v9, %0", "m0", None, 1, 1),
    ("s_mov_b32 m0, 0", "buffer_load_dword v9, s[20:23], 0 offen lds", "m0", 0, 0, 0),
    (SETS_SGPR, "buffer_load_dword v8, off, s[20:23], s24", "s24", 5, 5, 5),
    ("v_readfirstlane_b32 s22, v9", "buffer_load_dword v8, off, s[20:23], 0", "s22", 5, 5, 5),
    (f"{SETS_SGPR}; s_add_u32 s24, s24, 4", "buffer_load_dword v8, off, s[20:23], s24", "s24", 0, 0, 0),
    (SETS_EXEC, "global_load_dword v8, v9, %0", "exec", 5, 5, 5),
    (SETS_SGPR, "v_readlane_b32 s25, v9, s24", "s24", 4, 4, 4),
    (SETS_SGPR, "v_writelane_b32 v8, 0, s24", "s24", 4, 4, 4),
    (SETS_SGPR, "v_add_u32 v8, s24, v9", "s24", 0, 2, 2),
    ("v_add_co_u32 v8, vcc, v9, v9", "v_addc_co_u32 v10, vcc, v9, v9, vcc", "vcc", 0, 0, 0),
    ("v_cmp_eq_u32 vcc, v9, v9", "v_div_fmas_f32 v8, v9, v9, v9", "vcc", 4, 4, 4),
    (SETS_EXEC, SETS_SGPR, "exec", 0, 4, 4),
    (SETS_EXEC, f"v_mov_b32_dpp v8, v9 {DPP}", "exec", 5, 5, 5),
    (SETS_EXEC, "v_permlane32_swap_b32 v10, v11", "exec", None, None, 4),
    (WRITES, f"v_add_f32_dpp v8, v10, v9 {DPP}", "v10", 2, 2, 2),
    (WRITES, f"v_add_f32_dpp v8, v9, v10 {DPP}", "v10", 0, 0, 0),
    (WRITES, "v_readlane_b32 s24, v10, 0", "v10", 0, 1, 1),
    (WRITES, "v_permlane16_swap_b32 v11, v10", "v10", None, None, 2),
    (f"{WRITES}; v_permlane32_swap_b32 v12, v13", "v_permlane16_swap_b32 v11, v10", "v10", None, None, 0),
    ("v_exp_f32 v10, v9", ADDS(10), "v10", 0, 1, 1),
    ("v_exp_f32 v10, v9", "v_log_f32 v8, v10", "v10", 0, 0, 0),
    ("v_cvt_f16_f32_sdwa v10, v9 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:DWORD", ADDS(10), "v10", 0, 1, 1),
    ("v_fma_f16 v10, v9, v9, v9 op_sel:[0,0,0,1]", ADDS(10), "v10", 0, 1, 1),
    ("v_fma_f16 v10, v9, v9, v9 op_sel:[0,0,1,0]", ADDS(10), "v10", 0, 0, 0),
    ("v_cvt_pk_fp8_f32 v10, v9, v9 op_sel:[0,0,1]", ADDS(10), "v10", None, 1, 1),
    ("buffer_store_dwordx4 v[10:13], off, s[20:23], 0", OVERWRITES(13), "v13", 1, 2, 2),
    ("buffer_store_dwordx4 v[10:13], off, s[20:23], s22", OVERWRITES(13), "v13", 0, 0, 0),
    ("global_store_dwordx3 v9, v[10:12], %0", WRITES, "v10", 1, 2, 2),
    ("global_store_dwordx2 v9, v[10:11], %0", WRITES, "v10", 0, 0, 0),
    (DOT, ADDS(10), "v10", 3, 3, 3),
    (DOT, "v_dot2_f32_f16 v10, v11, v12, v10", "v10", 0, 0, 0),
    (DOT, "v_dot2_f32_f16 v8, v10, v12, v13", "v10", 3, 3, 3),
    (WRITES, mfma(*F16_16), "v10", 2, 2, 2),
    ("v_permlane32_swap_b32 v10, v12; v_nop", mfma(*F16_16), "v10", None, None, 0),
    (OVERWRITES(33), mfma(*F16_16), "v33", 2, 2, 2),
    (SETS_EXEC, mfma(*F16_16), "exec", 4, 4, 4),
    # A result's last register, and then its first.
    (mfma(*F16_4), ADDS(35), "v35", 5, 5, 5),
    (mfma(*F16_16), ADDS(35), "v35", 11, 7, 8),
    (mfma(*F16_32), ADDS(47), "v47", 19, 11, 12),
    (mfma(*F16_BLOCKS), OVERWRITES(63), "v63", 19, 19, 20),
    (mfma(*F16_WIDE), ADDS(35), "v35", None, None, 8),
    (mfma(*FP8_WIDE), ADDS(47), "v47", None, None, 20),
    (mfma(*F32), ADDS(35), "v35", 11, 10, 10),
    (mfma(*F64), ADDS(39), "v39", 11, 11, 19),
    (mfma(*F16_16), ADDS(32), "v32", 11, 4, 5),
    (mfma(*F16_32), ADDS(33), "v33", 19, 4, 5),
    (mfma(*F16_32), STORES(32), "v32", 19, 11, 12),
    (mfma(*F64), STORES(32), "v32", 18, 18, 18),
    # From one MFMA to another.
    (mfma(*F16_32), mfma(*F16_16, d=48, a=32), "v33", 19, 11, 12),
    (mfma(*F16_32), mfma(*F16_32), "v47", 0, 0, 0),
    (mfma(*F16_32), mfma(*F16_32, d=48, c=32), "v47", 0, 0, 0),
    (mfma(*F16_4), mfma(*F16_4), "v35", 0, 2, 2),
    (mfma(*F16_32), mfma(*F16_16), "v35", 16, 9, 10),
    (mfma(*F16_16), mfma(*F16_16, d=48, c=34), "v35", 8, 5, 6),
    (mfma(*F16_WIDE), mfma(*F16_16), "v35", None, None, 6),
    (mfma(*F16_16), mfma(*F64), "v35", 9, 5, 6),
    (mfma(*F32), mfma(*F32, d=48, c=34), "v35", 8, 8, 8),
    (mfma(*F64), mfma(*F64), "v39", 0, 0, 0),
    (mfma(*F64), mfma(*F64, d=48, c=34), "v39", 9, 9, 17),
    (mfma(*F16_32, c=48), OVERWRITES(50), "v50", 15, 7, 7),
    (mfma(*F16_32), WRITES, "v10", 0, 0, 0),
]


def wmma(width, d, a, c):
    return f"v_wmma_f32_16x16x16_f16 v[{d}:{d + 7}], v[{a}:{a + width - 1}], v[16:{15 + width}], v[{c}:{c + 7}]"


def cases(arch):
    if arch.startswith("gfx9"):
        column = ("gfx90a", "gfx942", "gfx950").index(arch)
        return [(*case[:3], case[3 + column]) for case in CDNA if case[3 + column] is not None]
    width = 8 if arch.startswith("gfx11") else 4
    first = wmma(width, 32, 16, 32)
    return [
        (first, f"s_nop 7; {wmma(width, 40, 32, 40)}", f"v{31 + width}", 1),  # only VALU instructions count
        (first, first, "v39", 0),
        (first, ADDS(32), "v32", 0),
        ("v_cmpx_eq_u32 v9, v9", "v_permlanex16_b32 v8, v9, s20, s20", "exec", 1),
    ]


def nops(count, arch="gfx942"):
    if not arch.startswith("gfx9"):
        return "v_nop;" * count
    return "".join(f"s_nop {min(count - done, 8) - 1};" for done in range(0, count, 8))


def kernel(name, body):
    """Assembly that starts with zeros in v9 and s[20:23], which is an empty buffer. %0 is an address, %1 a number."""
    start = "v_mov_b32 v9, 0; s_mov_b64 s[20:21], 0; s_mov_b64 s[22:23], 0; s_mov_b32 m0, 0; v_nop; s_nop 7"
    text = f"{start}; {body}; {nops(24)}".replace(";", r"\n")
    used = ", ".join([*(f'"v{n}"' for n in range(8, 64)), *(f'"s{n}"' for n in range(20, 26)), '"vcc", "scc"'])
    operands = '"s"(memory), "s"(numbers[blockIdx.x])'
    return f'KERNEL {name}(u32* memory, const u32* numbers) {{ asm volatile("{text}" :: {operands} : {used}); }}\n'


def run(code, name, numbers=(0,), **options):
    arguments = [np.zeros(4, np.uint32), np.array(numbers, np.uint32)]
    options = {"allow": [Kind.WAIT_STATES, Kind.UNINITIALISED], "shared_bytes": 256} | options
    report = launch(code, name, (len(numbers), 1, 1), (lanes_of(code.arch), 1, 1), arguments, **options)
    return [fault for fault in report.warnings if fault.kind is Kind.WAIT_STATES]


@pytest.mark.parametrize("arch", ARCHES)
def test_just_enough_and_one_too_few(arch):
    source = ""
    for number, (first, second, _, needed) in enumerate(cases(arch)):
        source += kernel(f"enough_{number}", f"{first}; {nops(needed, arch)} {second}")
        if needed:
            source += kernel(f"short_{number}", f"{first}; {nops(needed - 1, arch)} {second}")
    code = hip(source, arch)
    texts = {line.address: line.text for line in code.instructions()}
    for number, (first, second, register, needed) in enumerate(cases(arch)):
        assert not run(code, f"enough_{number}"), (first, second)
        if needed:
            faults = run(code, f"short_{number}")
            assert len(faults) == 1, (first, second)
            assert f" {register}, " in str(faults[0]), (first, second)
            assert f"{needed} needed, {needed - 1} present" in str(faults[0]), (first, second)
            assert texts[faults[0].other_address][:8] == first[:8]
            assert faults[0].instruction[:8] == second.split("; ")[-1][:8]


READS_SGPR = "buffer_load_dword v8, off, s[20:23], s24; s_waitcnt vmcnt(0)"  # needs 5; a taken branch is 4
PATHS = (
    # The nop is jumped over if the number is 1.
    kernel("fork", f"s_cmp_eq_u32 %1, 1; {SETS_SGPR}; s_cbranch_scc1 1f; s_nop 3; 1:; {READS_SGPR}")
    # The loop goes round as often as the number says.
    + kernel(
        "loop",
        f"s_mov_b32 s24, 0; s_mov_b32 s25, %1; 1:; {READS_SGPR}; s_sub_u32 s25, s25, 1; {SETS_SGPR}; s_cbranch_scc0 1b",
    )
    # Waves meet between two branches. Bit 0 of the number asks for the write, and bit 1 for the read.
    + kernel(
        "cross",
        f"s_mov_b32 s24, 0; s_bitcmp1_b32 %1, 0; s_cbranch_scc0 1f; {SETS_SGPR}; 1:;"
        f"s_bitcmp1_b32 %1, 1; s_cbranch_scc0 2f; {READS_SGPR}; 2:",
    )
)


@pytest.mark.parametrize(
    ("name", "numbers", "culprit", "present"),
    [
        ("fork", [0, 0], None, None),
        ("fork", [0, 0, 1, 0], 2, 4),
        ("loop", [0, 0], None, None),
        ("loop", [0, 1], 1, 4),
        ("cross", [0, 1, 2], None, None),
        ("cross", [0, 1, 2, 3], 3, 2),
    ],
)
def test_each_wave_is_judged_by_its_own_path(name, numbers, culprit, present):
    faults = run(hip(PATHS, "gfx942"), name, numbers)
    assert [fault.workgroup[0] for fault in faults] == ([] if culprit is None else [culprit])
    assert all(f"5 needed, {present} present" in str(fault) for fault in faults)


def test_an_mfma_between_counts_for_the_passes_that_it_waits():
    """The second starts 8 passes after the first, however many nops lie between them."""
    first, second = mfma(*F16_32), mfma(*F16_32, d=48)
    bodies = {"enough": (0, 3), "early": (0, 2), "hidden": (7, 2), "late": (8, 2)}
    code = hip(
        "".join(kernel(name, f"{first}; {nops(m)} {second}; {nops(n)} {ADDS(47)}") for name, (m, n) in bodies.items()),
        "gfx942",
    )
    assert [name for name in bodies if run(code, name)] == ["early", "hidden"]


def test_options():
    code = hip(PATHS, "gfx942")
    for _ in range(2):  # a run that is remembered is reported again
        with pytest.raises(Fault, match="too few wait states") as raised:
            run(code, "fork", [1], allow=())
    run(code, "fork", [1], allow=(), check=False)
    assert not run(code, "fork", [1], skip=[raised.value.other_address])
    assert not run(code, "fork", [0])
    assert run(code, "fork", [0], skip=[line.address for line in code.instructions() if line.text == "s_nop 3"])
    assert not run(code, "fork", [0])


@pytest.mark.parametrize("arch", arches("gfx942", among=("gfx90a", "gfx942", "gfx950")))
def test_nops_deleted_from_attention(arch):
    q, k, v, o = np.random.default_rng(0).standard_normal((4, 1, 256, 128)).astype(np.float16)
    code, report = kernels.run_attention(arch, q, k, v, o)
    nops = [line.address for line in code.instructions() if line.mnemonic == "s_nop" and report.executed[line.address]]
    _, report = kernels.run_attention(arch, q, k, v, o, skip=nops, allow=[Kind.WAIT_STATES])
    assert any("MFMA" in str(fault) for fault in report.warnings)
    for fault in report.warnings:
        assert fault.other_address > fault.address or any(fault.other_address < nop < fault.address for nop in nops)
