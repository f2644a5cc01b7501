"""Kernels that use the whole language, against float64."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fnuz

import ckdsl
from support import on, slow

pytestmark = on("cpu", "gfx942", "sm_90")
F16_BOUND, BF16_BOUND, E4M3_BOUND = 1e-3, 1e-2, 6e-2


def member(file, name):
    return ckdsl.load(Path(__file__).with_name(f"{file}.ckd"))[name]


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda dtype, *shape: random.standard_normal(shape, np.float32).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def poisoned(dtype, *shape):
    return np.full(shape, np.nan, dtype)


def error(got, expected):
    return np.linalg.norm(wide(got) - expected) / np.linalg.norm(expected)


def softmax(logits):
    """The weights and the log of their sum. A row that sees nothing has weights of 0."""
    total = np.exp(logits).sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return np.exp(logits) / np.where(total > 0, total, 1), np.log(total[..., 0])


def page_table(lengths, page_size):
    width = -(-max(lengths) // page_size)
    return np.random.default_rng(1).permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)


@pytest.mark.parametrize(
    ("page_size", "splits"),
    [(16, 3), pytest.param(1, 1, marks=pytest.mark.slow), pytest.param(48, 8, marks=pytest.mark.slow)],
)
def test_paged_decode_and_merge(arch, normal, page_size, splits):
    lengths = np.array([200, 3, 0], np.int32)
    table = page_table(lengths, page_size)
    q = normal(np.float16, 3, 6, 40)
    k, v = normal(float8_e4m3fnuz, 2, table.size, page_size, 2, 40)
    expected = np.zeros(q.shape)
    for b, length in enumerate(lengths):
        keys, values = (wide(x[table[b]]).reshape(-1, 2, 40)[:length].repeat(3, 1) for x in (k, v))
        weights, _ = softmax(np.einsum("hd,jhd->hj", wide(q[b]), keys) * 0.5 * 0.3)
        expected[b] = np.einsum("hj,jhd->hd", weights, values) * 2
        for pool in (k, v):  # what lies past a sequence's end must not matter
            dead = np.arange(length, table.shape[1] * page_size)
            pool[table[b, dead // page_size], dead % page_size] = np.nan
    scales = np.array(0.5, np.float32), np.array(2, np.float32)
    parts, lse = member("paged", "partial")(q, k, v, table, lengths, *scales, 0.3, splits, arch=arch)
    o = member("paged", "merge")(parts, lse, o=poisoned(np.float16, *q.shape), arch=arch)
    assert error(o, expected) < F16_BOUND
    assert (lse[2] == -np.inf).all()


def test_latent_decode(arch, normal):
    lengths = np.array([70, 33], np.int32)
    table = page_table(lengths, 16)
    q, kv = normal(bfloat16, 2, 20, 72), normal(bfloat16, table.size, 16, 72)
    o, lse = member("paged", "latent")(q, kv, table, lengths, 0.1, 1, DV=64, arch=arch)
    for b, length in enumerate(lengths):
        keys = wide(kv[table[b]]).reshape(-1, 72)[:length]
        weights, expected_lse = softmax(wide(q[b]) @ keys.T * 0.1)
        assert error(o[b, :, 0], weights @ keys[:, :64]) < BF16_BOUND
        assert error(lse[b, :, 0], expected_lse) < 1e-5


@pytest.mark.parametrize("extras", [True, *slow(False)])
def test_packed_sequences(arch, normal, extras):
    q_starts, k_starts = np.array([0, 70, 73, 73, 110], np.int32), np.array([0, 90, 90, 95, 120], np.int32)
    q, (k, v) = normal(np.float16, 110, 4, 24), normal(np.float16, 2, 120, 2, 24)
    bias, documents = normal(np.float16, 4, 110, 90), (np.arange(120) // 17 % 2).astype(np.int32)
    options = (
        {"bias": bias, "MASK": member("ragged", "one_document").bind(doc=documents, cu=k_starts)} if extras else {}
    )
    outputs = {"o": poisoned(np.float16, *q.shape), "lse": poisoned(np.float32, 4, 110)}
    o, lse = member("ragged", "packed")(q, k, v, q_starts, k_starts, 0.2, 70, LSE=True, arch=arch, **options, **outputs)
    expected, expected_lse = np.zeros(q.shape), np.zeros(lse.shape)
    for b in range(4):
        rows, keys = slice(*q_starts[b : b + 2]), slice(*k_starts[b : b + 2])
        logits = np.einsum("ihd,jhd->hij", wide(q[rows]), wide(k[keys]).repeat(2, 1)) * 0.2
        _, height, width = logits.shape
        allowed = np.tri(height, width, width - height, bool)
        if extras:
            ids = np.pad(documents[keys], (0, height))
            allowed &= ids[:height, None] == ids[:width]
            logits += wide(bias[:, rows, :width])
        weights, expected_lse[:, rows] = softmax(np.where(allowed, logits, -np.inf))
        expected[rows] = np.einsum("hij,jhd->ihd", weights, wide(v[keys]).repeat(2, 1))
    assert error(o, expected) < F16_BOUND
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


@pytest.mark.parametrize("causal", [True, *slow(False)])
def test_gradients(arch, normal, causal):
    (do, q), (k, v) = normal(np.float16, 2, 2, 4, 37, 24), normal(np.float16, 2, 2, 2, 150, 24)
    keys, values = wide(k).repeat(2, 1), wide(v).repeat(2, 1)
    allowed = np.tri(37, 150, 150 - 37 if causal else 150, bool)
    weights, lse = softmax(np.where(allowed, wide(q) @ keys.mT * 0.2, -np.inf))
    delta = (wide(do) * (weights @ values)).sum(-1)
    logit_grads = weights * (wide(do) @ values.mT - delta[..., None]) * 0.2
    outputs = {
        "dq": poisoned(np.float32, *q.shape),
        "dk": poisoned(k.dtype, *k.shape),
        "dv": poisoned(k.dtype, *k.shape),
    }
    statistics = lse.astype(np.float32), delta.astype(np.float32)
    dq, dk, dv = member("gradients", "gradients")(do, q, k, v, *statistics, 0.2, CAUSAL=causal, arch=arch, **outputs)
    assert error(dq, logit_grads @ keys) < F16_BOUND
    assert error(dk, (logit_grads.mT @ wide(q)).reshape(2, 2, 2, 150, 24).sum(2)) < F16_BOUND
    assert error(dv, (weights.mT @ wide(do)).reshape(2, 2, 2, 150, 24).sum(2)) < F16_BOUND


@pytest.mark.parametrize("half", [12, *slow(8)])
def test_rotary_append(arch, normal, half):
    lengths, table = np.array([5, 20], np.int32), page_table([48, 48], 8)
    q, (new_k, new_v) = normal(bfloat16, 2, 19, 4, 24), normal(bfloat16, 2, 2, 19, 2, 24)
    k, v = poisoned(float8_e4m3fnuz, 2, 12, 8, 2, 24)
    angles = normal(np.float32, 48, half)
    cosines, sines = np.cos(angles).astype(bfloat16), np.sin(angles).astype(bfloat16)
    positions = lengths[:, None] + np.arange(19)

    def rotate(x):
        x = wide(x)
        turned = x[..., : 2 * half].view(complex) * (wide(cosines) + 1j * wide(sines))[positions, None]
        return np.concatenate([turned.view(float), x[..., 2 * half :]], -1)

    expected_q, scales = rotate(q), (np.array(0.5, np.float32), np.array(2, np.float32))
    member("rotary_append", "extend")(q, k, v, new_k, new_v, cosines, sines, table, lengths, *scales, arch=arch)
    slots = np.take_along_axis(table, positions // 8, 1), positions % 8
    assert error(q, expected_q) < BF16_BOUND
    assert error(k[slots], rotate(new_k) / 0.5) < E4M3_BOUND
    assert error(v[slots], wide(new_v) / 2) < E4M3_BOUND
    assert np.isfinite(wide(k)).sum() == np.isfinite(wide(v)).sum() == new_k.size
