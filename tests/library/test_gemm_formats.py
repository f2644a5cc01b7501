"""`gemm` with integers, 4-bit operands, a bias and ragged groups."""

import ml_dtypes
import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, every, normal, on, poisoned, wide

E2M1, E4M3, E8M0 = map(np.dtype, (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu))
cheaply = on("cpu", "sm_90")


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def values(packed, form):
    """Of bytes that are packed along their last axis."""
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return wide({"u4": codes, "i4": (codes ^ 8).astype(int) - 8, "e2m1": codes.view(E2M1)}[form])


def exponents(*shape):
    return np.exp2(np.random.default_rng(shape).integers(-3, 2, shape)).astype(E8M0)


def flip(x):
    return x.swapaxes(-1, -2)


@cheaply
@pytest.mark.parametrize(("m", "n", "k", "split_k"), [(200, 136, 272, None), (3, 80, 4112, 3), (70, 5, 9, None)])
def test_integers_are_exact(arch, m, n, k, split_k):
    a, w = random_bytes(m, k).view(np.int8) | 96, random_bytes(n, k).view(np.int8) | 96
    c = ckdsl.gemm(a, w.T, arch=arch, split_k=split_k)
    assert c.dtype == np.int32 and (c == a.astype(np.int64) @ w.T).all()


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize("blocks", every(2, [1, 3]))
def test_integers_with_scales_and_a_bias(arch, blocks):
    a, w = random_bytes(70, 384).view(np.int8), random_bytes(100, 384).view(np.int8)
    a_scale, w_scale = (x / 64 for x in normal(0, F32, (70, blocks), (100, 1)))
    bias = normal(1, F16, 100)
    c = ckdsl.gemm(a, w.T, arch=arch, a_scale=a_scale, b_scale=w_scale.T, bias=bias)
    assert c.dtype == F16
    assert_close(c, (a * wide(a_scale).repeat(384 // blocks, 1)) @ (w * wide(w_scale)).T + wide(bias))


@cheaply
@pytest.mark.parametrize(("m", "split_k"), [(70, 1), (70, 3), (5, 1), (5, 2)])
def test_a_bias_is_added_once(arch, m, split_k):
    a, b, bias = normal(m, BF16, (2, m, 400), (400, 72), (2, 72))
    c = ckdsl.gemm(a / 8, b, arch=arch, bias=bias, split_k=split_k, out=poisoned((2, m, 72), F32))
    assert_close(c, wide(a / 8) @ wide(b) + wide(bias)[:, None])


def check_groups(arch, form, dtype, m, group, has_zeros=False, scales=None, k=384):
    a, w = normal(0, dtype, (m, k)), random_bytes(136, k // 2)
    scale, zero = normal(1, scales or dtype, (k // group, 136)), random_bytes(k // group, 136) & 15
    offsets = wide(zero).repeat(group, 0) if has_zeros else 8 * (form == "u4")
    weights = (values(w, form).T - offsets) * wide(scale).repeat(group, 0)
    options = {"b_format": form, "b_scale": scale, "b_zero": zero if has_zeros else None}
    c = ckdsl.gemm(a, w.T, arch=arch, out=poisoned((m, 136), F32), **options)
    # With many rows the weights are scaled, and rounded to a's type. With few, their products are scaled.
    assert_close(c, wide(a) @ (weights if m <= 16 and group >= 64 else wide(weights.astype(F32).astype(dtype))))


@cheaply
@pytest.mark.parametrize(
    "case",
    [
        ("u4", BF16, 16, 128),
        ("u4", F16, 150, 32, True),
        ("i4", F16, 1, 384, False, F32),
        ("i4", BF16, 40, 96),
        ("e2m1", BF16, 20, 16, False, E4M3),
    ],
    ids=str,
)
def test_weights_with_scales_for_groups(arch, case):
    check_groups(arch, *case)


@pytest.mark.parametrize("arch", every(9, ["gfx942", "gfx90a", "gfx950", "gfx1100", "gfx1201"]))
def test_weights_with_zero_points_on_amd(arch):
    check_groups(arch, "u4", F16, 16, 128, True)


@on("cpu", "gfx950", "sm_90")
@pytest.mark.parametrize("kind", every(2, ["e2m1", BF16, E4M3]), ids=str)
def test_microscaling(arch, kind):
    w, w_scale, a_scale = random_bytes(136, 160), exponents(136, 10), exponents(40, 10)
    a = random_bytes(40, 160) if kind == "e2m1" else normal(0, kind, (40, 320))
    left = wide(a) if kind == BF16 else (values(a, kind) if kind == "e2m1" else wide(a)) * wide(a_scale).repeat(32, 1)
    c = ckdsl.gemm(a, w.T, "f32", arch, a_scale=None if kind == BF16 else a_scale, b_scale=w_scale.T)
    assert_close(c, left @ (values(w, "e2m1") * wide(w_scale).repeat(32, 1)).T)


@cheaply
def test_two_kinds_of_fp8(arch):
    a, b = map(np.round, normal(0, F32, (70, 96), (96, 40)))
    a, b = a.astype(E4M3), b.astype(ml_dtypes.float8_e5m2)
    assert (ckdsl.gemm(a, b, arch=arch) == wide(a) @ wide(b)).all()


def by_group(a, weights, bias, starts):
    c = np.zeros((len(a), weights.shape[-1]))
    for g, rows in enumerate(map(slice, starts, starts[1:])):
        c[rows] = wide(a[rows]) @ wide(weights[g]) + wide(bias[g])
    return c


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize("starts", every(3, [[3, 3, 200, 201, 201, 330, 340], [0, 0, 0], [0, 350]]), ids=str)
def test_ragged_groups(arch, starts):
    a, w, bias = normal(0, BF16, (350, 96), (len(starts) - 1, 72, 96), (len(starts) - 1, 72))
    a[: starts[0]] = a[starts[-1] :] = np.nan
    c = ckdsl.gemm(a, flip(w), "f32", arch, bias=bias, cu_rows=np.array(starts))
    assert_close(c, by_group(a, flip(w), bias, starts))


@cheaply
@pytest.mark.parametrize("seed", range(6))
def test_random_groups_of_mxfp4_experts(arch, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.exponential(4**seed % 200, 7).astype(int) * rng.integers(0, 2, 7)
    starts = np.cumsum([0, *lengths, 1], dtype=np.int32)
    (a, bias), w, scale = normal(seed, BF16, (starts[-1], 128), (8, 48)), random_bytes(8, 48, 64), exponents(8, 48, 4)
    out = poisoned((len(a), 48), F32)
    ckdsl.gemm(a, flip(w), arch=arch, b_scale=flip(scale), bias=bias, cu_rows=starts, out=out)
    assert_close(out, by_group(a, flip(values(w, "e2m1") * wide(scale).repeat(32, -1)), bias, starts))


def test_groups_that_fall_are_reported():
    a, w = normal(0, F16, (40, 32), (2, 32, 24))
    with pytest.raises(ckdsl.KernelError, match="cu_rows must rise"):
        ckdsl.gemm(a, w, arch="cpu", cu_rows=np.int32([0, 30, 20]))


A, BYTES, W = np.zeros((4, 64), F16), np.zeros((32, 8), np.uint8), np.zeros((64, 8), F16)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, BYTES, {}, "'b_format' must say"),
        (A, BYTES, {"b_format": "int4"}, "no b_format 'int4'"),
        (A, W, {"b_format": "u4"}, "but 'b' is f16"),
        (A, BYTES[:16], {"b_format": "u4"}, "64 columns and 'b' has 32 rows, with two in each byte"),
        (A, BYTES, {"b_format": "i4", "b_zero": BYTES[:1]}, "'b_zero' is for b_format='u4'"),
        (A, BYTES, {"b_format": "u4", "b_scale": W[:8]}, "a multiple of 16 make a group"),
        (A, BYTES, {"b_format": "u4", "b_scale": W[:2], "b_zero": BYTES[:1]}, r"'b_zero' has the shape \(1, 8\)"),
        (A, BYTES, {"b_scale": exponents(1, 8)}, r"must end in \(2, 8\)"),
        (A.astype(E4M3), BYTES, {"b_format": "u4"}, "need an 'a' of f16 or bf16"),
        (A.astype(F32), W.astype(F32), {"a_scale": exponents(4, 2)}, "and not f32"),
        (A, W, {"b_scale": W[:1]}, "must be f32 or e8m0"),
        (A, W, {"bias": A[:, :1]}, "one element for each of the 8 columns"),
        (A, W, {"out_dtype": "i32"}, "'out_dtype' must be one of"),
        (A, W, {"cu_rows": np.int32([0, 4])}, r"'b' is \[G, K, N\]"),
        (A, W[None], {"cu_rows": np.int32([0, 4]), "split_k": 2}, "not split along K"),
    ],
)
def test_mistakes(a, b, options, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.gemm(a, b, arch="cpu", **options)
