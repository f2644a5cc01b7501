"""Every address space, at every width."""

import ml_dtypes
import numpy as np
import pytest

from ckdsl.backends.emulator import launch

from .building import ARCHES, hip, mnemonics, poisoned

WIDTHS = {"i8": "i1", "u8": "u1", "i16": "i2", "u16": "u2", "i32": "i4"}
ATOMICS = {"i32": "i4", "u32": "u4", "i64": "i8", "u64": "u8"}
FLOAT_ATOMICS = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

SOURCE = """
template <class T, int N> struct alignas(N == 3 ? 4 : N * sizeof(T)) Pack { T at[N]; };

// Takes a value through LDS, scratch and a generic pointer into each space, and widens it at the end.
template <class T, int N> __device__ void relay(const Pack<T, N>* in, Pack<T, N>* spare, i64* out, const i32* picks) {
    __shared__ Pack<T, N> shared[128];
    Pack<T, N> own[24];
    const int i = threadIdx.x;
    shared[i] = in[i];
    __syncthreads();
    for (int k = 0; k < 24; ++k) own[(k + picks[i]) % 24] = shared[(i + k) % 128];
    __syncthreads();
    Pack<T, N>* anywhere = i % 3 == 0 ? shared + i : i % 3 == 1 ? own + picks[i] : spare + i;
    asm volatile("" : "+v"(anywhere));
    *anywhere = own[(5 + picks[i]) % 24];
    asm volatile("" : "+v"(anywhere) :: "memory");
    for (int k = 0; k < N; ++k) out[i * N + k] = anywhere->at[k];
}
#define RELAY(T, N) KERNEL relay_##T##_##N(Pack<T, N>* a, Pack<T, N>* b, i64* c, i32* d) { relay(a, b, c, d); }
RELAY(i8, 1) RELAY(u8, 1) RELAY(i16, 1) RELAY(u16, 1) RELAY(i32, 1) RELAY(i32, 2) RELAY(i32, 3) RELAY(i32, 4)

KERNEL halves(const u16* in, const i8* bytes, vec<u16, 2>* pairs, u16* tops) {
    __shared__ u16 shared[256];
    const int i = threadIdx.x;
    vec<u16, 2> pair = {in[i], in[255 - i]}, other = {u16(bytes[i]), u8(bytes[255 - i])};
    pair += other;
    shared[i] = pair[1];
    shared[128 + i] = pair[0];
    tops[i] = pair[1];
    __syncthreads();
    pairs[i] = vec<u16, 2>{shared[127 - i], shared[255 - i]} * pair;
}

KERNEL two_at_once(const vec<f32, 2>* in, f32* out) {
    __shared__ f32 words[512];
    __shared__ vec<f32, 2> doubles[256];
    const int i = threadIdx.x;
    words[i] = in[i][0]; words[i + 128] = in[i][1];
    doubles[i] = in[i]; doubles[i + 128] = 2 * in[i];
    __syncthreads();
    const vec<f32, 2> sum = doubles[i / 2] + doubles[i / 2 + 3];
    out[i] = words[i] - words[i + 5] + sum[0] * sum[1];
}

#if defined(__gfx1100__) || defined(__gfx1201__)
#define RESOURCE(pointer, size) __builtin_amdgcn_make_buffer_rsrc(pointer, 0, size, 0x31004000)
#else
#define RESOURCE(pointer, size) __builtin_amdgcn_make_buffer_rsrc(pointer, 0, size, 0x20000)
#endif
KERNEL buffers(u32* in, i32 in_bytes, u32* out, i32 out_bytes, u16* shorts) {
    const int offset = threadIdx.x * 16 - 32;
    const auto value = __builtin_amdgcn_raw_buffer_load_b128(RESOURCE(in, in_bytes), offset, 0, 0);
    __builtin_amdgcn_raw_buffer_store_b128(value, RESOURCE(out, out_bytes), threadIdx.x * 16, 0, 0);
    shorts[threadIdx.x] = __builtin_amdgcn_raw_buffer_load_b16(RESOURCE(in, in_bytes), offset + 2, 0, 0);
}

#if !defined(__gfx1100__) && !defined(__gfx1201__)
using Local = __attribute__((address_space(3))) void*;
extern "C" __device__ void to_lds(__amdgpu_buffer_rsrc_t, Local, i32 size, i32 vector, i32 scalar, i32 immediate, i32)
    __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");
template <int WORDS> __device__ void direct(u32* in, i32 in_bytes, u32* out) {
    __shared__ u32 shared[4 + 128 * WORDS];
    const int i = threadIdx.x, wave = __builtin_amdgcn_readfirstlane(i / 64);
    to_lds(RESOURCE(in, in_bytes), (Local)(shared + 64 * WORDS * wave), 4 * WORDS, 4 * WORDS * (127 - i), 0, 16, 0);
    __builtin_amdgcn_s_waitcnt(0);
    __syncthreads();
    for (int k = 0; k < WORDS; ++k) out[128 * k + i] = shared[4 + 128 * k + i];
}
KERNEL direct_1(u32* in, i32 in_bytes, u32* out) { direct<1>(in, in_bytes, out); }
#endif
#ifdef __gfx950__
KERNEL direct_4(u32* in, i32 in_bytes, u32* out) { direct<4>(in, in_bytes, out); }
#endif

#define RELAXED __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT
template <class T> __device__ void update(T* cells, T x, T* found) {
    found[0] = __hip_atomic_fetch_add(cells, x, RELAXED);
    __hip_atomic_fetch_min(cells + 1, x, RELAXED);
    __hip_atomic_fetch_max(cells + 2, x, RELAXED);
    __hip_atomic_fetch_xor(cells + 3, x, RELAXED);
    __hip_atomic_fetch_or(cells + 4, x & 0x1010, RELAXED);
    __atomic_fetch_sub(cells + 5, x, __ATOMIC_RELAXED);
    found[1] = __hip_atomic_exchange(cells + 6, x, RELAXED);
    T seen = 0;
    while (!__hip_atomic_compare_exchange_strong(cells + 7, &seen, seen + 3 * x, __ATOMIC_RELAXED, RELAXED)) {}
}
#define ATOMICS(T) \\
    KERNEL global_##T(T* cells, T* x, T* found) { update(cells + 8 * (THREAD % 16), x[THREAD], found + 2 * THREAD); } \\
    KERNEL shared_##T(T* cells, T* x, T* found) { \\
        __shared__ T shared[128]; \\
        shared[THREAD] = cells[THREAD]; \\
        __syncthreads(); \\
        update(shared + 8 * (THREAD % 16), x[THREAD], found + 2 * THREAD); \\
        __syncthreads(); \\
        cells[THREAD] = shared[THREAD]; }
ATOMICS(i32) ATOMICS(u32) ATOMICS(i64) ATOMICS(u64)
#define FLOAT_ATOMIC(T) \\
    KERNEL add_##T(T* cells, T* x) { __hip_atomic_fetch_add(cells + THREAD % 16, x[THREAD], RELAXED); }
FLOAT_ATOMIC(f32) FLOAT_ATOMIC(f64) FLOAT_ATOMIC(f16) FLOAT_ATOMIC(bf16)

__constant__ const i32 primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ i32 counter = 40;
__device__ const i32* volatile second_half = primes + 4;
KERNEL image(i32* out) { out[THREAD] = primes[THREAD % 8] * second_half[THREAD % 3] + 1000 * atomicAdd(&counter, 1); }
"""


def run(arch, kernel, *args):
    return launch(hip(SOURCE, arch), kernel, (1, 1, 1), (128, 1, 1), args)


def integers(shape, dtype):
    info = np.iinfo(dtype)
    return np.random.default_rng(0).integers(info.min, info.max, shape, dtype)


@pytest.mark.parametrize(("name", "count"), [*((name, 1) for name in WIDTHS), ("i32", 2), ("i32", 3), ("i32", 4)])
@pytest.mark.parametrize("arch", ARCHES)
def test_every_space_and_width(arch, name, count):
    data = integers((128, count), WIDTHS[name])
    out = poisoned(data.shape, np.int64)
    picks = np.random.default_rng(1).integers(0, 24, 128, np.int32)
    report = run(arch, f"relay_{name}_{count}", data, poisoned(data.shape, data.dtype), out, picks)
    np.testing.assert_array_equal(out, np.roll(data, -5, axis=0))
    assert any(name.startswith("flat_store") for name in mnemonics(hip(SOURCE, arch), report))


@pytest.mark.parametrize("arch", ARCHES)
def test_half_registers(arch):
    shorts, small = integers(256, np.uint16), integers(256, np.int8)
    pairs, tops = poisoned((128, 2), np.uint16), poisoned(128, np.uint16)
    run(arch, "halves", shorts, small, pairs, tops)
    low, high = shorts[:128] + small[:128].astype(np.uint16), shorts[:127:-1] + small[:127:-1].view(np.uint8)
    np.testing.assert_array_equal(tops, high)
    np.testing.assert_array_equal(pairs, np.stack([high[::-1] * low, low[::-1] * high], axis=1))


@pytest.mark.parametrize("arch", ARCHES)
def test_paired_lds_accesses(arch):
    x = np.random.default_rng(0).integers(-99, 99, (128, 2)).astype(np.float32)
    out = poisoned(128, np.float32)
    report = run(arch, "two_at_once", x, out)
    words, half = x.T.ravel(), np.arange(128) // 2
    np.testing.assert_array_equal(out, words[:128] - words[5:133] + (x[half] + x[half + 3]).prod(axis=1))
    assert any("2st64" in name or "stride64" in name for name in mnemonics(hip(SOURCE, arch), report))


@pytest.mark.parametrize("arch", ARCHES)
def test_buffers_check_each_word(arch):
    data = integers(301, np.uint32)
    out, shorts = poisoned(512, np.uint32), poisoned(128, np.uint16)
    expected = out.copy()
    run(arch, "buffers", data, np.int32(data.nbytes), out, np.int32(4 * 402), shorts)
    loaded = np.pad(data, (8, 512 - 8 - 301))
    expected[:402] = loaded[:402]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(shorts, loaded[::4] >> 16)


RECORDS = """
extern "C" __device__ u32 load_record(__amdgpu_buffer_rsrc_t, i32 index, i32 vector, i32 scalar, i32)
    __asm("llvm.amdgcn.struct.ptr.buffer.load.i32");
KERNEL records(u32* in, i32 count, u32* out) {
    const auto records = __builtin_amdgcn_make_buffer_rsrc(in, 12, count, 0x20000);
    out[THREAD] = load_record(records, 63 - THREAD, 8, 0, 0);
    out[64 + THREAD] = load_record(records, THREAD, THREAD % 3 * 4, 0, 0);
}
"""


def test_structured_buffers_check_the_index():
    data, out = integers(150, np.uint32).reshape(50, 3), poisoned((2, 64), np.uint32)
    launch(hip(RECORDS, "gfx942"), "records", (1, 1, 1), (64, 1, 1), [data, np.int32(50), out])
    padded, lanes = np.pad(data, ((0, 14), (0, 0))), np.arange(64)
    np.testing.assert_array_equal(out, [padded[::-1, 2], padded[lanes, lanes % 3]])


@pytest.mark.parametrize(("arch", "words"), [("gfx90a", 1), ("gfx942", 1), ("gfx950", 1), ("gfx950", 4)])
def test_direct_loads_fill_lds_by_lane(arch, words):
    data = integers(100 * words, np.uint32)
    out = poisoned((128, words), np.uint32)
    run(arch, f"direct_{words}", data, np.int32(data.nbytes), out)
    np.testing.assert_array_equal(out, np.pad(data[4:], (0, 28 * words + 4)).reshape(128, words)[::-1])


@pytest.mark.parametrize("name", ATOMICS)
@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("arch", ARCHES)
def test_integer_atomics(arch, space, name):
    x = integers((8, 16), ATOMICS[name])
    cells, found = np.full((16, 8), 5, x.dtype), poisoned((8, 16, 2), x.dtype)
    run(arch, f"{space}_{name}", cells, x, found)
    every = np.concatenate([np.full((1, 16), 5, x.dtype), x])
    total = x.sum(axis=0, dtype=x.dtype)
    expected = [5 + total, every.min(axis=0), every.max(axis=0), np.bitwise_xor.reduce(every)]
    expected += [5 | np.bitwise_or.reduce(x & 0x1010), 5 - total, cells[:, 6], 5 + 3 * total]
    np.testing.assert_array_equal(cells.T, expected)
    # In whatever order they ran, each update found what the one before it left.
    for column, left in ((0, found[..., 0] + x), (6, x)):
        seen = np.concatenate([found[..., int(column > 0)], cells[None, :, column]])
        np.testing.assert_array_equal(np.sort(seen, axis=0), np.sort(np.concatenate([every[:1], left]), axis=0))


@pytest.mark.parametrize("name", FLOAT_ATOMICS)
@pytest.mark.parametrize("arch", ARCHES)
def test_float_atomics(arch, name):
    x = (np.random.default_rng(0).integers(-8, 9, (8, 16)) / 4).astype(FLOAT_ATOMICS[name])  # sums are exact
    cells = np.ones(16, x.dtype)
    run(arch, f"add_{name}", cells, x)
    np.testing.assert_array_equal(cells.astype(np.float64), 1 + x.astype(np.float64).sum(axis=0))


@pytest.mark.parametrize("arch", ARCHES)
def test_each_launch_loads_a_fresh_image(arch):
    primes, thread = np.array([2, 3, 5, 7, 11, 13, 17, 19]), np.arange(128)
    for _ in range(2):
        out = poisoned(128, np.int32)
        run(arch, "image", out)
        np.testing.assert_array_equal(out % 1000, primes[thread % 8] * primes[4 + thread % 3])
        np.testing.assert_array_equal(np.sort(out // 1000), 40 + thread)
