"""Choosing a device, and launching: in the emulator, and on a stand-in GPU whose memory is the host's."""

import struct

import numpy as np
import pytest

import ckdsl
from ckdsl.runtime import dlpack
from ckdsl.runtime.arrays import DeviceArray, describe

TEXT = """
kernel scale(x: f32[M, N], by: f16, count: i64) -> (y: f32[M, N] = 0.5):
    grid i in range(0, M, 8), j in range(0, N, 32)
    assert count >= 0, "a negative count"
    atomic_add(y[i:i + 8, j:j + 32], x[i:i + 8, j:j + 32] * f32(by) + f32(count))

kernel product(a: f16[64, K], b: f16[K, 64]) -> (c: f32[64, 64]):
    acc = zeros([64, 64], f32)
    for k in range(0, K, 64):
        at, bt = a[:, k:k + 64], b[k:k + 64]
        acc += dot(at, bt)
    c[...] = acc

kernel many(n: i32) -> (y: i32[1] = 0):
    grid i in range(n)
    y[i] = i

schedule default for product:
    at, bt in shared, async, stages 2
"""


def on_device(gpu, array):
    result = DeviceArray(gpu, array.shape, array.dtype)
    gpu.upload(describe(result).address, array)
    return result


@pytest.mark.parametrize(
    ("gpu", "arch", "device", "outcome", "announced"),
    [
        (None, None, "auto", "interpreter", "no GPU was found"),
        ("sm_80", None, "auto", "interpreter", "no target for Stand-in (sm_80)"),
        ("gfx950", None, "auto", "Stand-in (gfx950)", None),
        (None, "gfx90a", "auto", "gfx90a emulator", "run in the emulator"),
        ("sm_90", "gfx942", "auto", "gfx942 emulator", "run in the emulator"),
        ("gfx942", "gfx942", "emulator", "gfx942 emulator", None),
        (None, None, "emulator", "gfx942 emulator", None),
        ("sm_90", "cpu", "auto", "interpreter", None),
    ],
)
def test_choosing_a_device(machine, capsys, gpu, arch, device, outcome, announced):
    machine(gpu)
    for _ in range(2):
        assert outcome in ckdsl.loads(TEXT)["scale"].specialize(arch=arch, device=device).device
    assert [announced in line for line in capsys.readouterr().err.splitlines()] == ([True] if announced else [])


@pytest.mark.parametrize(
    ("gpu", "arch", "device", "message"),
    [
        (None, None, "gpu", "no GPU was found"),
        (None, "gfx942", "gpu", "needs a gfx942 GPU"),
        (None, "sm_90", "auto", "needs a sm_90 GPU"),
        ("gfx950", "gfx942", "auto", "this machine has Stand-in"),
        ("sm_90", "sm_90", "emulator", "AMD targets only"),
    ],
)
def test_insisting_through_the_environment(machine, monkeypatch, gpu, arch, device, message):
    machine(gpu)
    monkeypatch.setenv("CKDSL_DEVICE", device)
    with pytest.raises(ckdsl.DeviceError, match=message):
        ckdsl.loads(TEXT)["many"](1, arch=arch)


@pytest.mark.parametrize("gpu", [None, "gfx942"])
def test_numpy_arrays_keep_their_strides_and_gaps(machine, gpu):
    machine(gpu)
    kernel = ckdsl.loads(TEXT)["scale"].compile(arch="gfx942")
    x = np.random.default_rng(0).standard_normal((11, 41), np.float32)
    assert np.allclose(kernel(x[:, :40].copy(), 1.5, 2), x[:, :40] * 1.5 + 2.5, atol=1e-6)
    storage = np.full((11, 80), -7, np.float32)
    kernel(x[::-1, 1:], 2, 0, y=storage[::-1, 1::2])
    assert np.allclose(storage[:, 1::2], x[:, 1:] * 2 + 0.5, atol=1e-6) and (storage[:, ::2] == -7).all()
    assert kernel(x[:0], 1, 1).shape == (0, 41)


def test_device_arrays_are_used_in_place(machine):
    gpu = machine("gfx942")
    x = np.random.default_rng(0).standard_normal((11, 40), np.float32)
    kernel, resident = ckdsl.loads(TEXT)["scale"], on_device(gpu, x)
    kernel(resident, 1, 1)
    gpu.calls.clear()
    y = kernel(resident, 2, 3)
    assert gpu.calls == []
    assert np.allclose(y.to_numpy(), 2 * x + 3.5, atol=1e-6)
    with pytest.raises(ckdsl.ArgumentError, match="needs arrays in host memory"):
        kernel(resident, 2, 3, arch="cpu")
    with pytest.raises(ckdsl.DeviceError, match="its arrays are on Stand-in"):
        kernel(resident, 2, 3, arch="gfx950")


class Columns:
    """Every other column of a device array."""

    def __init__(self, whole):
        self.whole, self.__dlpack_device__ = whole, whole.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.whole.__dlpack__(**options)
        tensor, _ = dlpack.read(capsule)
        tensor.shape[1], tensor.strides[1] = tensor.shape[1] // 2, 2
        return capsule


def test_a_strided_device_output_is_filled_without_its_gaps(machine):
    gpu = machine("gfx942")
    x, storage = np.ones((11, 40), np.float32), on_device(gpu, np.full((11, 80), -7, np.float32))
    ckdsl.loads(TEXT)["scale"](on_device(gpu, x), 2, 0, y=Columns(storage))
    assert storage.to_numpy().tolist() == [[2.5, -7] * 40] * 11


def test_asserts_are_checked_in_the_emulator_and_in_debug_launches(machine, monkeypatch):
    machine("gfx942")
    kernel, x = ckdsl.loads(TEXT, "k.ckd")["scale"], np.ones((8, 32), np.float32)
    assert (kernel(x, 1, -1) == 0.5).all()
    for options in ({"device": "emulator"}, {"debug": True}):
        with pytest.raises(ckdsl.KernelError, match=r"k.ckd:4:5: assertion failed: a negative count"):
            kernel(x, 1, -1, **options)
    monkeypatch.setenv("CKDSL_DEBUG", "1")
    with pytest.raises(ckdsl.KernelError):
        kernel(x, 1, -1)


def test_amd_limits_the_threads_of_a_grid(machine):
    machine(None)
    with pytest.raises(ckdsl.ArgumentError, match=r"limit of 2\*\*32 - 1"):
        ckdsl.loads(TEXT)["many"](2**26, arch="gfx942")


def test_tensor_maps_are_encoded_once_and_passed_first(machine):
    gpu = machine("sm_90")
    kernel = ckdsl.loads(TEXT)["product"]
    a, b = on_device(gpu, np.ones((64, 200), np.float16)), on_device(gpu, np.ones((200, 64), np.float16))
    c = on_device(gpu, np.ones((64, 64), np.float32))
    kernel(a, b, c=c)
    count = len(gpu.maps)
    kernel(a, b, c=c)
    described = {(address, size, tuple(dims), tuple(strides)) for address, size, dims, strides, *_ in gpu.maps}
    assert described >= {(describe(a).address, 2, (200, 64), (400,)), (describe(b).address, 2, (64, 200), (128,))}
    assert struct.unpack_from("<Q120xQ", gpu.params) == (1, 2) and len(gpu.maps) == count

    gpu.maps.clear()
    kernel(np.ones((64, 0), np.float16), np.ones((0, 64), np.float16))
    of_inputs = [description for description in gpu.maps if description[1] == 2]
    assert [dims for _, _, dims, *_ in of_inputs] == [(1, 1), (1, 1)]
    for address, size, dims, (stride,), *_ in of_inputs:
        assert address % 16 == stride % 16 == 0
        assert not gpu.bytes_at(address, (dims[1] - 1) * stride + dims[0] * size).any()
