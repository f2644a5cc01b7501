"""The cycle model against others' published microbenchmarks, whose sources docs/timing.md gives, and its own rules."""

from dataclasses import fields

import numpy as np
import pytest

from ckdsl.backends.emulator import Stall, launch
from ckdsl.backends.emulator.timing.chips import Chip, chip_of, parameters
from ckdsl.errors import Span
from ckdsl.targets import TARGETS

from .building import hip

SLOT = 4
MFMA = "v_mfma_f32_16x16x16_bf16 v[8:11], v[2:3], v[4:5], v[8:11]\n"
WIDE_MFMA = "v_mfma_f32_32x32x16_bf16 v[32:47], v[4:7], v[4:7], v[32:47]\n"
ADD, EXP, PACKED = "v_add_f32 v20, v2, v3\n", "v_exp_f32 v20, v2\n", "v_pk_mul_f32 v[20:21], v[2:3], v[4:5]\n"
GROUPS = 64
BESIDE_AN_MFMA = {
    # The instruction and its count: the published cycles in the same wave, and in the SIMD's other wave.
    (ADD, 1): (16, 16),
    (ADD, 3): (16, 16),
    (ADD, 4): (20, 20),
    (EXP, 1): (20, 20),
    (EXP, 4): (68, 68),
    (PACKED, 1): (28, 21),
    (PACKED, 4): (40, 36),
}
LOOPS = {
    "gfx942": [
        *((MFMA + other * n) * GROUPS for other, n in BESIDE_AN_MFMA),
        *(f"{MFMA * GROUPS}s_barrier\n.p2align 3\n{other * n * GROUPS}s_barrier\n" for other, n in BESIDE_AN_MFMA),
        (MFMA + ADD * 3 + MFMA + EXP) * GROUPS,
        (MFMA + MFMA + ADD * 3 + EXP) * GROUPS,
        "ds_read_b32 v20, v1\ns_waitcnt lgkmcnt(0)\n" * GROUPS,
        "ds_read_b128 v[20:23], v1\ns_waitcnt lgkmcnt(0)\n" * GROUPS,
        "ds_write_b128 v1, v[4:7]\n" * GROUPS,
    ],
    "gfx950": [
        PACKED * 64,
        "ds_read_b128 v[20:23], v1\n" * GROUPS,
        *((WIDE_MFMA + other) * GROUPS for other in (ADD * 6, ADD * 7, EXP * 3)),
    ],
    "gfx1100": [
        ("v_wmma_f32_16x16x16_f16 v[32:39], v[8:15], v[8:15], v[32:39]\n" + ADD * 2) * GROUPS,
        "v_add_f32 v20, v20, v3\n" * GROUPS,
    ],
}
ACCESSES = r"""
KERNEL stream(const vec<f32, 4>* x, vec<f32, 4>* y, i32 n, i32 apart, i32 working) {
    if (blockIdx.x >= working) return;
    vec<f32, 4> sum = 0;
    _Pragma("unroll 8") for (int i = 0; i < n; ++i) sum += x[blockIdx.x * apart + i * 256 + threadIdx.x];
    y[THREAD] = sum;
}
KERNEL twice(const volatile vec<f32, 4>* x, vec<f32, 4>* y, i32 n) {
    vec<f32, 4> sum = 0;
    for (int i = 0; i < 2 * n; ++i) sum += x[(blockIdx.x * n + i % n) * 256 + threadIdx.x];
    y[THREAD] = sum;
}
KERNEL uneven(i32 period) {
    for (int i = 0; i < (blockIdx.x % period ? 1 : 2000); ++i) asm volatile("s_nop 7");
}
"""


def source(arch):
    """Each loop starts on a 32-byte boundary, or with `shift` four bytes later. Waves 4 to 7 may lag by a barrier."""
    registers = ", ".join(f'"v{n}"' for n in range(2, 48))
    kernels = []
    for number, body in enumerate(LOOPS[arch]):
        for shift in range(1 + (body == PACKED * 64)):
            loop = (
                f".p2align 5\n{'s_nop 0' * shift}\n1:\n{body}s_sub_u32 %0, %0, 1\ns_cmp_lg_u32 %0, 0\ns_cbranch_scc1 1b"
            )
            lag = "if (__builtin_amdgcn_readfirstlane(threadIdx.x) {} 256) __builtin_amdgcn_s_barrier();"
            before, after = (lag.format(test) * ("s_barrier" in body) for test in (">=", "<"))
            kernels.append(
                f'extern "C" __global__ __launch_bounds__(512) void loop{number}_{shift}(i32 n, i32 pitch) {{ {before}'
                f'asm volatile(R"({loop})" : "+s"(n) : "{{v1}}"(threadIdx.x % 64 * pitch) : {registers}, "scc");'
                f"{after}}}"
            )
    return "\n".join(kernels) + ACCESSES


def timing_of(arch, name, args, workgroups=1, threads=64, **options):
    code = hip(source(arch), arch)
    return launch(code, name, (workgroups, 1, 1), (threads, 1, 1), args, check=False, timing=True, **options).timing


def iteration(arch, number, threads=64, pitch=16, shift=0):
    """Its cycles, as the difference of two runs."""
    name = f"loop{number}_{shift}"
    short, long = (
        timing_of(arch, name, [np.int32(n), np.int32(pitch)], 1, threads, shared_bytes=1 << 15).cycles for n in (2, 4)
    )
    return (long - short) / 2


@pytest.mark.parametrize(("number", "published"), list(enumerate(BESIDE_AN_MFMA.values())))
def test_vector_work_beside_an_mfma_on_gfx942(number, published):
    same_wave = iteration("gfx942", number) / GROUPS
    other_wave = iteration("gfx942", number + len(BESIDE_AN_MFMA), threads=512) / (2 * GROUPS)
    assert (same_wave, other_wave) == pytest.approx(published, abs=SLOT)


@pytest.mark.parametrize(
    ("number", "pitch", "published"), [(0, 0, 36), (1, 0, 48), (2, 4, 52), (3, 16, 64), (4, 16, 20)]
)
def test_orders_of_issue_and_the_lds_on_gfx942(number, pitch, published):
    cycles = iteration("gfx942", 2 * len(BESIDE_AN_MFMA) + number, pitch=pitch) / GROUPS
    assert cycles == pytest.approx(published, abs=1)


def test_a_taken_branch_and_a_misaligned_fetch_on_gfx950():
    assert [iteration("gfx950", 0, shift=shift) for shift in (0, 1)] == [288, 352]


@pytest.mark.parametrize(
    ("pitch", "one_wave", "four_waves"), [(16, 8, 16), (32, 8, 32), (64, 16, 64), (128, 32, 128), (20, 64, 256)]
)
def test_reads_with_conflicts_and_unaligned_ones_on_gfx950(pitch, one_wave, four_waves):
    cycles = [iteration("gfx950", 1, threads, pitch) / GROUPS for threads in (64, 256)]
    assert cycles == pytest.approx([one_wave, four_waves], abs=1)


def test_what_fits_under_an_mfma_on_gfx950():
    assert [iteration("gfx950", number) / GROUPS for number in (2, 3, 4)] == pytest.approx([32, 36, 32], abs=1)


def test_rdna_runs_nothing_under_a_wmma_and_waits_for_operands():
    assert [iteration("gfx1100", number, threads=32) / GROUPS for number in (0, 1)] == pytest.approx([34, 5], abs=0.5)


def test_the_last_partial_wave_of_workgroups_costs_a_whole_one():
    units, args = TARGETS["gfx950"].rates.processors, [np.int32(20), np.int32(0)]
    one, full, more = (
        timing_of("gfx950", "loop2_0", args, n, shared_bytes=100_000) for n in (1, units, units + 1)
    )  # fmt: skip
    assert one.cycles == full.cycles == pytest.approx(more.cycles / 2, rel=0.01)
    assert one.cycles_of(5 * units) == pytest.approx(5 * one.cycles, rel=0.01)
    assert more.work == pytest.approx((units + 1) * one.cycles, rel=0.02)  # a full unit has its scalar cache warm
    assert one.matrix_busy == pytest.approx(1 / 4, abs=0.02)  # one of the four SIMDs has a wave


def test_no_chiplet_takes_over_anothers_workgroups():
    """One workgroup in 7 or 8 is long. With 8, they all go to the same chiplet."""
    spread, piled = (timing_of("gfx942", "uneven", [np.int32(n)], 56, shared_bytes=40_000) for n in (7, 8))
    assert piled.cycles_of(304) == pytest.approx(7 * spread.cycles_of(304), rel=0.1)


def test_memory_bounds_a_launch_unless_its_workgroups_share_their_lines():
    n, workgroups = 64, 16
    x, y = np.ones((workgroups * n * 256, 4), np.float32), np.empty((workgroups * 256, 4), np.float32)
    own, shared = (
        timing_of("gfx942", "stream", [x, y, *np.int32([n, apart, workgroups])], workgroups, 256)
        for apart in (n * 256, 0)
    )
    peak = TARGETS["gfx942"].rates.memory_rate * TARGETS["gfx942"].rates.processors
    assert 0.7 < 1000 * x.nbytes / own.cycles_of(1000) / peak < 1
    assert shared.cycles_of(1000) < own.cycles_of(1000) / 3
    assert own.stalls.most_common(1)[0][0] in (Stall.MEMORY, Stall.MEMORY_QUEUE)


def test_a_figure_does_not_depend_on_which_were_asked_for_before():
    x, y = np.ones((8 * 256 + 64 * 3, 4), np.float32), np.empty((64 * 256, 4), np.float32)
    timing = timing_of("gfx942", "stream", [x, y, *np.int32([8, 3, 64])], 64, 256)
    assert len({timing.cycles_of(12) for _ in range(4)}) == 1


@pytest.mark.parametrize(("n", "working"), [(2, 64), (128, 16)], ids=["short", "mostly idle"])
def test_a_full_unit_gets_no_more_than_its_share_of_memory(n, working):
    x, y = np.ones((working * n * 256, 4), np.float32), np.empty((working * 256, 4), np.float32)
    timing = timing_of("gfx942", "stream", [x, y, *np.int32([n, n * 256, working])], 64, 256)
    share = TARGETS["gfx942"].rates.memory_rate * chip_of("gfx942").memory_efficiency
    assert (x.nbytes + y.nbytes) / timing.work == pytest.approx(share, rel=0.1)


def test_a_sampled_workgroup_does_not_find_its_own_lines_again():
    x, y = np.ones((4 * 256, 4), np.float32), np.empty((4 * 256, 4), np.float32)
    timing = timing_of("gfx942", "stream", [x, y, *np.int32([1, 256, 4])], 4, 256)
    share = TARGETS["gfx942"].rates.memory_rate * chip_of("gfx942").memory_efficiency
    assert timing.busy["memory"] * timing.work * share == pytest.approx(x.nbytes + y.nbytes, rel=0.1)


def test_work_pays_for_lines_that_a_small_grid_keeps_in_the_l1():
    x, y = np.ones((6 * 256, 4), np.float32), np.empty((2 * 256, 4), np.float32)
    timing = timing_of("gfx942", "stream", [x, y, *np.int32([6, 0, 2])], 2, 256)
    share = TARGETS["gfx942"].rates.memory_rate * chip_of("gfx942").memory_efficiency
    assert timing.work * share == pytest.approx(x.nbytes + y.nbytes, rel=0.02)


def test_a_line_that_has_left_the_l1_comes_again_from_the_l2():
    x, y = np.ones((16 * 64 * 256, 4), np.float32), np.empty((16 * 256, 4), np.float32)
    timing, chip = timing_of("gfx942", "twice", [x, y, np.int32(64)], 16, 256), chip_of("gfx942")
    share = TARGETS["gfx942"].rates.memory_rate * chip.memory_efficiency
    assert timing.busy["L2"] * timing.work * chip.l2_rate == pytest.approx(2 * x.nbytes, rel=0.1)
    assert timing.busy["memory"] * timing.work * share == pytest.approx(x.nbytes, rel=0.1)


def test_stalls_are_charged_to_instructions_and_lines():
    code, number = hip(source("gfx942"), "gfx942"), 2 * len(BESIDE_AN_MFMA) + 3
    waits = {x.address for x in code.instructions() if x.mnemonic == "s_waitcnt"}
    line = Span("<test>", 7, 1, 1, "x")
    timing = timing_of(
        "gfx942",
        f"loop{number}_0",
        [np.int32(400), np.int32(16)],  # long enough to be measured in one run
        shared_bytes=1024,
        locate=lambda address: line if address in waits else None,
    )
    assert timing.stalls_by_line[line][Stall.LDS] == timing.stalls[Stall.LDS] == 400 * GROUPS * (64 - 2 * SLOT)
    (trace,) = timing.traces
    assert trace[0] == code.kernel(f"loop{number}_0").descriptor.entry
    assert len(trace) * SLOT + timing.stalls.total() + chip_of("gfx942").dispatch == timing.cycles


@pytest.mark.parametrize("arch", [name for name, target in TARGETS.items() if target.vendor == "amd"])
def test_every_chip_has_every_parameter_and_agrees_with_its_target(arch):
    assert parameters(arch).keys() == {field.name for field in fields(Chip)}
    assert 4 * chip_of(arch).multiply_adds["2"] == TARGETS[arch].rates.multiply_adds[2]
