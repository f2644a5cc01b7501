"""Divergence, calls, spills and the first state of a wave."""

import numpy as np
import pytest

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.backends.rocm.toolchain import find_toolchain

from .building import ARCHES, PRELUDE, arches, hip, mnemonics, poisoned

SOURCE = """
KERNEL ids(i32* out) {
    extern __shared__ i32 dynamic[];
    const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    const int size = blockDim.x * blockDim.y * blockDim.z;
    const int group = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    dynamic[thread] = group * size + thread;
    __syncthreads();
    out[group * size + size - 1 - thread] = dynamic[size - 1 - thread] + 1000000 * gridDim.z;
}

__device__ __noinline__ u32 collatz(u32 n) {
    u32 steps = 0;
    for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
    return steps;
}

// Lanes loop for different times inside a loop of barriers, which workgroups leave at different times.
KERNEL diverge(const u32* seeds, u32* out) {
    __shared__ u32 shared[256];
    u32 value = seeds[THREAD];
    if (blockIdx.x == 2) return;
    for (u32 round = 0; round <= blockIdx.x; ++round) {
        shared[threadIdx.x] = threadIdx.x / 64 % 2 ? collatz(value) + 1 : value + 1;
        __syncthreads();
        value = shared[(threadIdx.x + 77) % 256];
        __syncthreads();
    }
    out[THREAD] = value;
}

KERNEL indexed(const vec<f32, 16>* in, const i32* picks, vec<f32, 16>* out) {
    vec<f32, 16> row = in[THREAD];
    row[picks[blockIdx.x] & 15] = row[picks[THREAD] & 15] + 1;
    out[THREAD] = row;
}
"""

SPILL = """
extern "C" __global__ __launch_bounds__(1024) void spill(const f32* __restrict__ in, f32* out) {
    f32 kept[300], uniform[120];
#pragma unroll
    for (int k = 0; k < 300; ++k) { kept[k] = in[k * 128 + THREAD]; asm volatile("" : "+v"(kept[k])); }
#pragma unroll
    for (int k = 0; k < 120; ++k) { uniform[k] = in[k]; asm volatile("" : "+s"(uniform[k])); }
    f32 total = 0;
#pragma unroll
    for (int k = 0; k < 300; ++k) { asm volatile("" : "+v"(total)); total = kept[299 - k] * uniform[k % 120] - total; }
    out[THREAD] = total;
}
"""


def collatz(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def check_divergence(code, **options):
    seeds = np.random.default_rng(0).integers(1, 20, (4, 256), np.uint32)
    out = poisoned(seeds.shape, np.uint32)
    expected = out.copy()
    report = launch(code, "diverge", (4, 1, 1), (256, 1, 1), [seeds, out], **options)
    for group in (0, 1, 3):
        values = seeds[group].tolist()
        for _ in range(group + 1):
            values = np.roll([1 + (collatz(v) if i // 64 % 2 else v) for i, v in enumerate(values)], -77).tolist()
        expected[group] = values
    np.testing.assert_array_equal(out, expected)
    return report


@pytest.mark.parametrize("arch", ARCHES)
def test_ids_in_three_dimensions(arch):
    out = poisoned(2 * 3 * 4 * 105, np.int32)
    launch(hip(SOURCE, arch), "ids", (2, 3, 4), (7, 5, 3), [out], shared_bytes=4 * 105, batch_lanes=640)
    np.testing.assert_array_equal(out, 4_000_000 + np.arange(len(out)))


@pytest.mark.parametrize("arch", ARCHES)
def test_divergent_loops_calls_and_barriers(arch):
    code = hip(SOURCE, arch)
    assert "s_swappc_b64" in mnemonics(code, check_divergence(code))


def test_batching_and_checks_change_no_count():
    code = hip(SOURCE, "gfx942")
    assert check_divergence(code).executed == check_divergence(code, batch_lanes=1, check=False).executed


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_long_branches(arch):
    source = PRELUDE + SOURCE[: SOURCE.index("KERNEL indexed")].replace("__noinline__", "")
    code = CodeObject(find_toolchain().compile(source, arch, flags=["-mllvm", "-amdgpu-s-branch-bits=5"]))
    assert "s_setpc_b64" in mnemonics(code, check_divergence(code))


@pytest.mark.parametrize("arch", ARCHES)
def test_registers_chosen_at_run_time(arch):
    rng = np.random.default_rng(0)
    rows, picks = rng.standard_normal((256, 16), np.float32), rng.integers(0, 16, 256, np.int32)
    out = poisoned(rows.shape, np.float32)
    launch(hip(SOURCE, arch), "indexed", (2, 1, 1), (128, 1, 1), [rows, picks, out])
    thread = np.arange(256)
    rows[thread, picks[thread // 128]] = rows[thread, picks] + 1
    np.testing.assert_array_equal(out, rows)


@pytest.mark.parametrize("arch", arches("gfx942"))
def test_spills(arch):
    code = hip(SPILL, arch)
    assert code.kernels["spill"].vgpr_spills > 0
    assert code.kernels["spill"].sgpr_spills > 0
    x = np.random.default_rng(0).integers(-9, 9, (300, 128)).astype(np.float32)
    out = poisoned(128, np.float32)
    launch(code, "spill", (1, 1, 1), (128, 1, 1), [x, out])
    k = np.arange(300)
    np.testing.assert_array_equal(out, (x[0, k % 120] * (-1.0) ** (299 - k)) @ x[::-1])
