"""Triton's binaries give the right answers on every target, and raise no alarm."""

import ml_dtypes
import numpy as np
import pytest

from . import triton_kernels as kernels
from .building import ARCHES, arches, poisoned


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def byte_floats(arch):
    if arch == "gfx942":
        return {"e4m3": ml_dtypes.float8_e4m3fnuz, "e5m2": ml_dtypes.float8_e5m2fnuz}
    return {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def check_attention(arch, dtype, length, causal):
    q, k, v = normal((3, 3, length, 128), dtype)
    o = poisoned(q.shape, dtype)
    _, report = kernels.run_attention(arch, q, k, v, o, causal)
    # The weights and the result are each rounded once, by half an epsilon at most.
    bound = float(ml_dtypes.finfo(dtype).eps) * kernels.reference_attention(q, k, abs(v), causal)
    assert (abs(o.astype(np.float64) - kernels.reference_attention(q, k, v, causal)) <= bound).all()
    assert report.instructions["matrix"] > 0


@pytest.mark.parametrize("arch", ARCHES)
def test_attention(arch):
    check_attention(arch, np.float16, 256, causal=False)


@pytest.mark.parametrize("arch", arches("gfx942"))
def test_ragged_causal_attention(arch):
    check_attention(arch, ml_dtypes.bfloat16, 333, causal=True)


def check_gemm(arch, dtype, shape, depth, aligned=True):
    m, n, k = shape
    a, b = normal((m, k), dtype, seed=1), normal((k, n), dtype, seed=2)
    c = poisoned((m, n), np.float32)
    args = [a, b, c, *np.int32(shape)]
    kernels.run(kernels.gemm, arch, (-(-m // 64), -(-n // 64), 1), args, {"BK": depth}, aligned=aligned)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("arch", arches("gfx90a"))
def test_gemm(arch, dtype):
    check_gemm(arch, dtype, (100, 80, 176), depth=32)


@pytest.mark.parametrize("arch", arches("gfx1100"))
def test_unaligned_gemm(arch):
    check_gemm(arch, np.float16, (67, 75, 51), depth=32, aligned=False)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize("depth", [32, 128])
@pytest.mark.parametrize("arch", arches("gfx950"))
def test_fp8_gemm(arch, depth, name):
    check_gemm(arch, byte_floats(arch)[name], (100, 80, 272), depth)


@pytest.mark.parametrize("wide", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize("arch", arches("gfx942"))
def test_fp8_conversions(arch, name, wide):
    narrow = byte_floats(arch)[name]
    values = normal(2048, wide)
    rounded, widened = poisoned(2048, narrow), poisoned(2048, wide)
    kernels.run(kernels.convert, arch, (2, 1, 1), [values, rounded], {})
    kernels.run(kernels.convert, arch, (2, 1, 1), [values.astype(narrow), widened], {})
    expected = values.astype(narrow).astype(np.float64)
    np.testing.assert_array_equal(rounded.astype(np.float64), expected)
    np.testing.assert_array_equal(widened.astype(np.float64), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("arch", arches("gfx942"))
def test_atomics(arch, dtype):
    count, bins = 1500, 96
    rng = np.random.default_rng(0)
    keys = rng.integers(0, bins, count, np.int32)
    values = (rng.integers(-8, 9, count) / 4).astype(dtype)  # their sums are exact in any order
    sums, peaks, counts = np.zeros(bins, dtype), np.full(bins, -np.inf, np.float32), np.zeros(bins, np.int32)
    tickets = poisoned(count, np.int32)
    kernels.run(kernels.scatter, arch, (3, 1, 1), [keys, values, sums, peaks, counts, tickets, np.int32(count)], {})
    for key in range(bins):
        mine = values[keys == key].astype(np.float64)
        assert (sums[key], peaks[key], counts[key]) == (mine.sum(), mine.max(), len(mine))
        assert sorted(tickets[keys == key]) == list(range(len(mine)))


@pytest.mark.parametrize("arch", arches("gfx942", "gfx1201"))
def test_reductions(arch):
    x = normal((24, 400), np.float32)
    softmax, running = poisoned((2, *x.shape), np.float32)
    argmax, columns = poisoned(24, np.int32), poisoned((3, 400), np.float32)
    kernels.run(kernels.reductions, arch, (3, 1, 1), [x, softmax, running, argmax, columns, np.int32(400)], {})
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(softmax, weights / weights.sum(axis=1, keepdims=True), rtol=2e-6)
    np.testing.assert_allclose(running, x.astype(np.float64).cumsum(axis=1), rtol=0, atol=2e-5)
    np.testing.assert_array_equal(argmax, x.argmax(axis=1))
    np.testing.assert_array_equal(columns, x.reshape(3, 8, 400).min(axis=1))


@pytest.mark.parametrize(("side", "kind"), [(64, "e2m1"), (16, "e2m1"), (64, "e4m3"), (16, "e4m3")])
def test_scaled_products(side, kind):
    def widened(array, exponents):
        halves = np.stack([array & 15, array >> 4], -1).view(ml_dtypes.float4_e2m1fn) if array.dtype == "u1" else array
        return halves.astype(np.float64).reshape(side, 256) * np.exp2(exponents - 127.0).repeat(32, 1)

    rng, c = np.random.default_rng(0), poisoned((side, side), np.float32)
    (a, b), scales = rng.integers(0, 256, (2, side, 128), np.uint8), rng.integers(124, 130, (2, side, 8), np.uint8)
    a = a if kind == "e2m1" else normal((side, 256), ml_dtypes.float8_e4m3fn)
    arguments = [a, scales[0], b, scales[1], c]
    code, _ = kernels.run(kernels.scaled_product, "gfx950", (1, 1, 1), arguments, {"SIDE": side, "A": kind})
    assert "v_mfma_scale" in code.disassembly()
    np.testing.assert_allclose(c, widened(a, scales[0]) @ widened(b, scales[1]).T, rtol=0, atol=1e-3)
