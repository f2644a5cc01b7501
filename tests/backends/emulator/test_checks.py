"""Each report is made for a kernel that earns it, and not for its sound twin."""

import numpy as np
import pytest

from ckdsl.backends.emulator import Fault, Kind, Trap, launch
from ckdsl.errors import KernelError, Span

from .building import ARCHES, hip, lanes_of, poisoned

SOURCE = r"""
#define FENCE asm volatile("" ::: "memory")
template <class T> __device__ T junk() { T x; asm volatile("" : "={v60}"(x)); return x; }

KERNEL copy(const f32* in, f32* out, i32 from, i32 to) { out[i32(THREAD) + to] = in[i32(THREAD) + from]; }

// The barriers guard, in turn, a read after a write, a write after a read, and a write after a write.
KERNEL exchange(const f32* in, f32* out, i32 barriers) {
    __shared__ f32 shared[256];
    const int i = threadIdx.x;
    shared[i] = in[i]; FENCE;
    if (barriers & 1) __syncthreads();
    out[i] = shared[255 - i]; FENCE;
    if (barriers & 2) __syncthreads();
    shared[i] = 1; FENCE;
    if (barriers & 4) __syncthreads();
    shared[255 - i] = 2; FENCE;
    __syncthreads();
    out[i] += shared[i];
}

// Workgroups leave the loop at different times, and one of them skips a barrier on its last iteration.
KERNEL stagger(f32* out, i32 careless) {
    __shared__ f32 shared[256];
    f32 x = threadIdx.x;
#pragma nounroll
    for (int iteration = blockIdx.x; iteration >= 0; --iteration) {
        __syncthreads();
        shared[threadIdx.x] = x; FENCE;
        if (iteration > 0 || blockIdx.x != careless) __syncthreads();
        x = shared[255 - threadIdx.x] + 1;
    }
    out[THREAD] = x;
}

KERNEL collide(f32* out, f32 step) {
    __shared__ f32 shared[32];
    shared[THREAD % 32] = THREAD % 32 + step * (THREAD / 64);
    __syncthreads();
    out[THREAD] = shared[THREAD / 8];
}

KERNEL interleave(u32* out) {
    __shared__ u32 words[64];
    ((u8*)words)[THREAD % 64 * 4 + THREAD / 64] = THREAD;
    __syncthreads();
    out[THREAD] = words[THREAD % 64];
}

// Each wave keeps to its own cells for a long time, and then perhaps reads a cell that another wave wrote at the start.
KERNEL solitary(i32* out, i32 iterations, i32 stray) {
    __shared__ i32 early[256], busy[256];
    early[THREAD] = busy[THREAD] = 1;
#pragma nounroll
    for (int iteration = 0; iteration < iterations; ++iteration) { FENCE; busy[THREAD] = busy[THREAD ^ 1] + 1; }
    out[THREAD] = busy[THREAD] + early[THREAD ^ stray];
}

KERNEL reach(f32* out, i32 shift) {
    extern __shared__ f32 dynamic[];
    dynamic[THREAD] = 1;
    __syncthreads();
    out[THREAD] = dynamic[THREAD + shift];
}

// Lanes from `filled` on hold junk from one of three places, and lanes below `kept` store what they hold.
KERNEL partial(const f32* in, f32* out, i32 place, i32 filled, i32 kept, i32 how) {
    __shared__ f32 shared[256];
    f32 own[40];
    const int i = threadIdx.x;
    f32 x = junk<f32>();
    if (i < filled) x = shared[i] = own[(i + place) % 40] = in[i];
    FENCE;
    if (place == 1) x = shared[i];
    if (place == 2) x = own[(i + 2) % 40];
    x = __shfl_xor(__shfl_xor(2 * x, 1), 1);
    if (how == 0 && i < kept) out[i] = x;
    if (how == 1) out[i] = i < kept ? x : 0;
    if (how == 2) out[i] = BITS(f32, BITS(i32, x) & (i - kept) >> 31);
    if (how == 3 && i < kept) atomicAdd(out + i, x);
}
KERNEL hidden_by_max(const f32* in, f32* out) { out[THREAD] = __builtin_fmaxf(in[THREAD], junk<f32>()); }
KERNEL chosen_by_junk(const f32* in, f32* out) { out[THREAD] = junk<f32>() > 0 ? 1.0f : 2.0f; }
KERNEL loaded_by_junk(const f32* in, f32* out) { out[THREAD] = in[junk<u32>() & 255]; }
KERNEL placed_by_junk(const f32* in, f32* out) { out[junk<u32>() & 255] = 1; }

KERNEL leave(f32* out, i32 stay) {
    if (__builtin_amdgcn_readfirstlane(THREAD) >= stay) return;
    __syncthreads();
    out[THREAD] = 1;
}
KERNEL spin(volatile i32* flag) { while (*flag) {} }
KERNEL trap(i32 thread) { if (THREAD == thread) __builtin_trap(); }
KERNEL strange(i32 reached) { if (reached) asm volatile("s_sethalt 1"); }
KERNEL private_array(f32* out, i32 index) { f32 own[40] = {}; own[THREAD % 40] = 1; out[THREAD] = own[index]; }

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
using Local = __attribute__((address_space(3))) void*;
extern "C" __device__ void to_lds(__amdgpu_buffer_rsrc_t, Local, i32, i32, i32, i32, i32)
    __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");
// Two direct loads are in flight across a barrier, and the first is read after the next barrier.
template <int LEFT, bool BEFORE> __device__ void pipeline(f32* in, f32* out) {
    __shared__ f32 shared[512];
    const auto resource = __builtin_amdgcn_make_buffer_rsrc(in, 0, 1024, 0x20000);
    const int first = __builtin_amdgcn_readfirstlane(THREAD);
    to_lds(resource, (Local)(shared + first), 4, 4 * THREAD, 0, 0, 0);
    to_lds(resource, (Local)(shared + 256 + first), 4, 4 * THREAD, 0, 0, 0);
    asm volatile("s_barrier" ::: "memory");
    if (BEFORE) asm volatile("s_waitcnt vmcnt(%0)" :: "n"(LEFT) : "memory");
    asm volatile("s_barrier" ::: "memory");
    if (!BEFORE) asm volatile("s_waitcnt vmcnt(%0)" :: "n"(LEFT) : "memory");
    f32 x;
    asm volatile("ds_read_b32 %0, %1\ns_waitcnt lgkmcnt(0)" : "=v"(x) : "v"((Local)(shared + 255 - THREAD)) : "memory");
    out[THREAD] = x;
}
KERNEL waits_enough(f32* in, f32* out) { pipeline<1, true>(in, out); }
KERNEL waits_too_little(f32* in, f32* out) { pipeline<2, true>(in, out); }
KERNEL waits_too_late(f32* in, f32* out) { pipeline<1, false>(in, out); }

KERNEL reads_across_barrier(f32* in, f32* out) {
    __shared__ f32 shared[256];
    shared[THREAD] = in[THREAD];
    __syncthreads();
    f32 x;
    asm volatile("ds_read_b32 %0, %1\ns_barrier\nds_write_b32 %2, %3\ns_waitcnt lgkmcnt(0)" : "=&v"(x)
                 : "v"((Local)(shared + 255 - THREAD)), "v"((Local)(shared + THREAD)), "v"(0) : "memory");
    out[THREAD] = x;
}
#endif
"""

X = np.random.default_rng(0).standard_normal(256, np.float32)
CDNA = ARCHES[:3]


def run(arch, kernel, *args, groups=1, **options):
    args = [np.int32(arg) if isinstance(arg, int) else arg for arg in args]
    return launch(hip(SOURCE, arch), kernel, (groups, 1, 1), (256, 1, 1), args, **options)


def fault_of(*args, **options):
    with pytest.raises(Fault) as caught:
        run(*args, **options)
    return caught.value


def output():
    return poisoned(256, np.float32)


@pytest.mark.parametrize("arch", ARCHES)
def test_each_wait_of_a_copy_is_needed_although_the_numbers_stay_right(arch):
    report = run(arch, "copy", X, output(), 0, 0)
    waits = [line for line in hip(SOURCE, arch).instructions() if report.executed[line.address] and "cnt" in line.text]
    assert len(waits) >= 2
    for wait in waits:
        fault = fault_of(arch, "copy", X, output(), 0, 0, skip={wait.address})
        assert fault.kind is Kind.MISSING_WAIT
        assert fault.other_address < wait.address < fault.address
        out = output()
        run(arch, "copy", X, out, 0, 0, skip={wait.address}, check=False)
        np.testing.assert_array_equal(out, X)


@pytest.mark.parametrize("arch", ARCHES)
def test_each_barrier_of_an_exchange_is_needed(arch):
    out = output()
    run(arch, "exchange", X, out, 7)
    np.testing.assert_array_equal(out, X[::-1] + 2)
    for barriers, words in ((6, "read .* write"), (5, "write .* read"), (3, "write .* write")):
        with pytest.raises(Fault, match=f"LDS race: this {words}, with no barrier"):
            run(arch, "exchange", X, out, barriers)


@pytest.mark.parametrize("arch", ARCHES)
def test_a_race_in_one_workgroup_of_a_batch_that_has_parted(arch):
    out = poisoned((4, 256), np.float32)
    run(arch, "stagger", out, -1, groups=4)
    np.testing.assert_array_equal(out[:, 0], [256, 2, 258, 4])
    for careless in range(4):
        fault = fault_of(arch, "stagger", out, careless, groups=4)
        assert (fault.kind, fault.workgroup) == (Kind.LDS_RACE, (careless, 0, 0))


@pytest.mark.parametrize("arch", ARCHES)
def test_waves_may_write_one_cell_only_with_one_value(arch):
    out = output()
    run(arch, "collide", out, np.float32(0))
    np.testing.assert_array_equal(out, np.arange(256) // 8)
    assert fault_of(arch, "collide", out, np.float32(1)).kind is Kind.LDS_RACE


@pytest.mark.parametrize("arch", ARCHES)
def test_waves_may_write_different_bytes_of_a_word(arch):
    out = poisoned(256, np.uint32)
    run(arch, "interleave", out)
    np.testing.assert_array_equal(out, 0xC0804000 + 0x01010101 * (np.arange(256) % 64))


def test_an_old_write_is_remembered_through_a_long_stretch_without_barriers():
    out = poisoned(256, np.int32)
    run("gfx942", "solitary", out, 1100, 1)
    assert (out == 1102).all()
    assert fault_of("gfx942", "solitary", out, 1100, 64).kind is Kind.LDS_RACE


@pytest.mark.parametrize("arch", CDNA)
def test_a_direct_load_must_be_waited_for_before_the_barrier(arch):
    out = output()
    run(arch, "waits_enough", X, out)
    np.testing.assert_array_equal(out, X[::-1])
    for kernel in ("waits_too_little", "waits_too_late"):
        with pytest.raises(Fault, match="direct load, not waited for before the barrier"):
            run(arch, kernel, X, out)


@pytest.mark.parametrize("arch", CDNA)
def test_a_read_in_flight_across_a_barrier_has_its_own_kind_and_can_be_allowed(arch):
    out = output()
    assert fault_of(arch, "reads_across_barrier", X, out).kind is Kind.UNFINISHED_READ
    report = run(arch, "reads_across_barrier", X, out, allow=["unfinished LDS read"])
    assert [warning.kind for warning in report.warnings] == [Kind.UNFINISHED_READ]
    np.testing.assert_array_equal(out, X[::-1])


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (1, 0, "lane 63 reads 4 bytes at offset 1024 of argument 0, which spans 1024 bytes"),
        (-1, 0, "lane 0 reads 4 bytes at offset -4 of argument 0"),
        (0, 1, "lane 63 writes 4 bytes at offset 1024 of argument 1"),
    ],
)
def test_one_element_outside_an_argument(source, target, message, check):
    arena = np.zeros(1024, np.float32)
    fault = fault_of("gfx942", "copy", arena[100:356], arena[600:856], source, target, check=check)
    assert fault.kind is Kind.OUT_OF_BOUNDS
    assert message in fault.message


def test_null_empty_read_only_and_gapped_arguments_are_protected():
    frozen = np.zeros(256, np.float32)
    frozen.flags.writeable = False
    wide = np.zeros((8, 40), np.float32)
    for target, message in ((None, "far from every"), (frozen, "read-only"), (wide[:, :32], "between its elements")):
        assert message in fault_of("gfx942", "copy", X, target, 0, 0).message
    assert fault_of("gfx942", "copy", X, wide[:0], 0, 0).kind is Kind.OUT_OF_BOUNDS
    assert not frozen.any()
    assert not wide.any()


@pytest.mark.parametrize("arch", ARCHES)
def test_outside_lds_and_scratch(arch):
    out = output()
    run(arch, "reach", out, 0, shared_bytes=1024)
    assert fault_of(arch, "reach", out, 1, shared_bytes=1024).kind is Kind.LDS_OUT_OF_BOUNDS
    run(arch, "reach", out, 1, shared_bytes=1024, check=False)
    np.testing.assert_array_equal(out, np.arange(256) < 255)
    run(arch, "private_array", out, 39)
    np.testing.assert_array_equal(out, np.arange(256) % 40 == 39)
    assert "private memory" in fault_of(arch, "private_array", out, 100).message


@pytest.mark.parametrize("how", range(4), ids=["branch", "select", "bit mask", "atomic"])
@pytest.mark.parametrize("place", range(3), ids=["register", "lds", "scratch"])
@pytest.mark.parametrize("arch", ARCHES)
def test_junk_is_reported_only_when_it_is_stored(arch, place, how):
    out = np.zeros(256, np.float32)
    run(arch, "partial", X, out, place, 100, 100, how)
    np.testing.assert_array_equal(out, np.where(np.arange(256) < 100, 2 * X, 0))
    fault = fault_of(arch, "partial", X, out, place, 100, 101, how)
    assert fault.kind is Kind.UNINITIALISED
    assert (fault.wave, f"lane {100 % lanes_of(arch)} " in fault.message) == (100 // lanes_of(arch), True)


@pytest.mark.parametrize("kernel", ["hidden_by_max", "chosen_by_junk", "loaded_by_junk", "placed_by_junk"])
@pytest.mark.parametrize("arch", ARCHES)
def test_junk_that_leaves_no_nan(arch, kernel):
    out = np.zeros(256, np.float32)
    run(arch, kernel, X, out, check=False)
    assert np.isfinite(out).all()
    assert fault_of(arch, kernel, X, out).kind is Kind.UNINITIALISED


@pytest.mark.parametrize("arch", ARCHES)
def test_a_barrier_that_some_waves_never_reach(arch):
    out = output()
    run(arch, "leave", out, 256)
    assert (out == 1).all()
    assert fault_of(arch, "leave", out, 128).kind is Kind.BARRIER


def test_a_barrier_that_is_never_signalled():
    signals = {line.address for line in hip(SOURCE, "gfx1201").instructions() if line.mnemonic == "s_barrier_signal"}
    assert "can never open" in fault_of("gfx1201", "leave", output(), 256, skip=signals).message


def test_runaway_loop():
    assert run("gfx942", "spin", np.zeros(1, np.int32), max_instructions=500).waves == 4
    assert fault_of("gfx942", "spin", np.ones(1, np.int32), max_instructions=500).kind is Kind.RUNAWAY


def test_an_unknown_instruction_matters_only_if_it_runs():
    assert run("gfx942", "strange", 0).waves == 4
    fault = fault_of("gfx942", "strange", 1)
    assert (fault.kind, fault.instruction) == (Kind.UNKNOWN_INSTRUCTION, "s_sethalt 1")


@pytest.mark.parametrize("arch", ARCHES)
def test_a_trap_says_where_it_was(arch):
    asked = []

    def locate(address):
        asked.append(address)
        return Span("kernel.ckd", 7, 5, 6, "    assert ok")

    run(arch, "trap", -1, groups=3, locate=locate)
    assert not asked
    fault = fault_of(arch, "trap", 2 * 256 + 130, groups=3, locate=locate)
    assert isinstance(fault, Trap)
    assert isinstance(fault, KernelError)
    assert (fault.workgroup, fault.wave, asked) == ((2, 0, 0), 130 // lanes_of(arch), [fault.address])
    assert str(fault).startswith("kernel.ckd:7:5: trap")
    assert f"{fault.address:#x}: s_trap" in str(fault)
