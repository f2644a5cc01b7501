"""The public interface: code objects, arguments, counters, progress and memory use."""

import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from ckdsl.backends.emulator import CodeObject, launch
from ckdsl.backends.emulator.global_memory import Allocation
from ckdsl.errors import ArgumentError

from .building import ARCHES, hip, lanes_of, poisoned

SOURCE = """
KERNEL strided(const u16* in, i64 in_stride, u16* out, i64 out_stride) {
    out[THREAD * out_stride] = in[THREAD * in_stride];
}

struct Bundle { const f32* in; f32* out; i8 offset; };
KERNEL by_value(u8 small, Bundle bundle, f16 half, f64 large, const f32* optional) {
    bundle.out[THREAD] = bundle.in[THREAD] * f32(half) + small + bundle.offset + large + (optional ? *optional : 0);
}

template <class T> __device__ void banks(T* out, i32 stride) {
    __shared__ T shared[2048];
    for (int i = threadIdx.x; i < 2048; i += 64) shared[i] = T(i);
    __syncthreads();
    out[THREAD] = shared[threadIdx.x * stride];
}
KERNEL words(i32* out, i32 stride) { banks(out, stride); }
KERNEL quads(vec<i32, 4>* out, i32 stride) { banks(out, stride); }
"""


def strided(source, target, count, arch="gfx942", **options):
    args = [source, np.int64(source.strides[0] // 2), target, np.int64(target.strides[0] // 2)]
    return launch(hip(SOURCE, arch), "strided", (count // 64, 1, 1), (64, 1, 1), args, **options)


@pytest.mark.parametrize("arch", ARCHES)
def test_code_object_describes_its_kernels(arch):
    code = hip(SOURCE, arch)
    assert code.arch == arch
    assert set(code.kernels) == {"strided", "by_value", "words", "quads"}
    kernel = code.kernels["quads"]
    assert (kernel.shared_bytes, kernel.scratch_bytes, kernel.wave_size) == (32768, 0, lanes_of(arch))
    slots = [(slot.offset, slot.size) for slot in code.kernels["by_value"].explicit_arguments]
    assert slots == [(0, 1), (8, 24), (32, 2), (40, 8), (48, 8)]
    assert "<quads>:" in code.disassembly()
    assert kernel.descriptor.entry in {line.address for line in code.instructions()}


def test_registers_that_only_cap_the_occupancy_are_counted():
    source = "KERNEL __attribute__((amdgpu_waves_per_eu(1, 2))) capped(i32* out) { *out = 1; }"
    assert 512 // hip(source, "gfx942").kernels["capped"].vgprs == 2


def test_other_files_are_refused():
    binary = hip(SOURCE, "gfx942").binary
    for wrong in (b"", b"__CLANG_OFFLOAD_BUNDLE__" + bytes(64), binary[:200], binary[: len(binary) // 2]):
        with pytest.raises(ArgumentError, match="not a linked AMD code object"):
            CodeObject(wrong)


def test_arrays_of_any_strides_are_used_in_place():
    data = np.random.default_rng(0).standard_normal(384).astype(ml_dtypes.bfloat16)
    for source in (data[::-3], np.broadcast_to(data[5:6], 128)):
        backing = np.zeros(256, data.dtype)
        strided(source, backing[::-2], 128)
        np.testing.assert_array_equal(backing[::-2], source)
        assert not backing[::2].any()


def test_the_writable_bytes_of_a_view_are_exactly_its_elements():
    rng = np.random.default_rng(0)
    for _ in range(200):
        backing = np.zeros((4, 6, 8), np.uint16)
        steps = rng.choice([1, 1, 2, -1, -2], 3)
        view = backing[tuple(slice(rng.integers(3), rng.integers(3, 9)) for _ in range(3))]
        view = view[tuple(slice(None, None, step) for step in steps)].transpose(rng.permutation(3))
        view[...] = 0x0101
        covered = Allocation("view", view).covers(backing.ctypes.data + np.arange(backing.nbytes))
        np.testing.assert_array_equal(covered, backing.view(np.uint8).ravel())


def test_arguments_may_overlap():
    data = np.arange(256, dtype=np.uint16)
    strided(data[::2], data[1::2], 128)
    np.testing.assert_array_equal(data, np.arange(256) // 2 * 2)


@pytest.mark.parametrize("arch", ARCHES)
def test_values_structures_and_null(arch):
    x, out = np.arange(64, dtype=np.float32), poisoned(64, np.float32)
    bundle = struct.pack("<QQb7x", x.ctypes.data, out.ctypes.data, -3)
    for optional, extra in ((None, 0), (np.array(0.25, np.float32), 0.25)):
        args = [np.uint8(200), bundle, np.float16(1.5), np.float64(1000), optional]
        launch(hip(SOURCE, arch), "by_value", (1, 1, 1), (64, 1, 1), args, memory=[x, out])
        np.testing.assert_array_equal(out, 1.5 * x + 1197 + extra)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "word"}, "did you mean 'words'"),
        ({"args": [None]}, "takes 2 arguments, not 1"),
        ({"args": [None, np.int64(1)]}, "argument 1 of 'words' has 4 bytes, but 8 were given"),
        ({"args": [None, 1]}, "argument 1 must be an array, a numpy scalar, bytes or None, not int"),
        ({"grid": (1, 1)}, "three sizes"),
        ({"grid": (1, -1, 1)}, "the grid must be"),
        ({"block": (512, 1, 1)}, "1 to 256 threads"),
        ({"shared_bytes": 60_000}, "gfx942 has 65536"),
        ({"allow": ["races"]}, "not a kind of hazard"),
    ],
)
def test_a_wrong_launch_is_explained(change, message):
    right = {"kernel": "words", "grid": (1, 1, 1), "block": (64, 1, 1), "args": [None, np.int32(1)]}
    with pytest.raises(ArgumentError, match=message):
        launch(hip(SOURCE, "gfx942"), **right | change)


def test_an_empty_grid_does_nothing():
    assert not strided(np.zeros(0, np.uint16), np.zeros(0, np.uint16), 0).executed


@pytest.mark.parametrize("arch", ARCHES)
def test_counters(arch):
    report = strided(np.zeros(640, np.uint16), poisoned(640, np.uint16), 640, arch)
    assert report.waves == 640 // lanes_of(arch)
    assert (report.global_bytes_read, report.global_bytes_written) == (1280, 1280)
    assert report.instructions["global"] == 2 * report.waves
    assert report.instructions.total() == len(report.executed) * report.waves


@pytest.mark.parametrize(
    ("arch", "kernel", "stride", "extra_cycles"),
    [
        ("gfx942", "words", 0, 0),  # one word, broadcast
        ("gfx942", "words", 1, 0),
        ("gfx942", "words", 2, 2 * 1),  # two phases, each with two words in a bank
        ("gfx942", "words", 31, 0),
        ("gfx942", "words", 32, 2 * 31),
        ("gfx1201", "words", 32, 2 * 31),  # two waves
        ("gfx942", "quads", 1, 0),
        ("gfx942", "quads", 8, 8 * 7),  # eight phases of eight lanes
        ("gfx950", "quads", 1, 0),
        ("gfx950", "quads", 8, 4 * 7),  # four phases of sixteen lanes, over twice the banks
    ],
)
def test_bank_conflicts(arch, kernel, stride, extra_cycles):
    out = poisoned((64, 4 if kernel == "quads" else 1), np.int32)
    report = launch(hip(SOURCE, arch), kernel, (1, 1, 1), (64, 1, 1), [out, np.int32(stride)])
    assert (out == stride * np.arange(64)[:, None]).all()
    assert report.lds_bank_conflicts == extra_cycles


def test_progress_is_shown_only_on_long_runs(capsys):
    data = np.zeros(256, np.uint16)
    strided(data, data, 256, batch_lanes=64)
    assert not capsys.readouterr().err
    strided(data, data, 256, batch_lanes=64, progress_seconds=0)
    assert "emulated 3 of 4 workgroups" in capsys.readouterr().err


def test_memory_follows_the_batch_and_not_the_grid():
    def peak(groups):
        out = poisoned(64 * groups, np.int32)
        tracemalloc.start()
        launch(hip(SOURCE, "gfx942"), "words", (groups, 1, 1), (64, 1, 1), [out, np.int32(1)], batch_lanes=4096)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(1)  # decodes
    assert peak(1024) < 1.2 * peak(64)
