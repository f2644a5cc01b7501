"""Calls that leave a choice to the library get the right result, or a refusal that names the choice."""

import numpy as np
import pytest

import ckdsl
from ckdsl.runtime import arrays
from support import F16, F32, assert_close, normal, on, reference_attention, slow, wide

from . import reference
from .reference import E4M3, E4M3FNUZ, E5M2
from .scenarios import integers, prefix_sums

everywhere = on("cpu", "gfx942", "sm_90")


# "causal".


@on("cpu", "gfx950", "sm_90")
@pytest.mark.parametrize("right", [-1, None, 0, 3])
def test_causal_sees_no_later_key_whatever_the_window(arch, right):
    q, v = np.zeros((1, 1, 64, 64), F16), np.eye(64, dtype=F16)[None, None]
    o = ckdsl.attention(q, q, v, mask="causal", window=(3, right), arch=arch)
    np.testing.assert_array_equal(o[0, 0] > 0, reference.band(64, 64, 0, 3, 0))


def test_causal_is_taken_where_both_sides_have_one_source_of_lengths():
    q, k, v = normal(0, F32, *[(1, 2, 9, 16)] * 3)
    expected, length = reference_attention(q[:, :, :7], k[:, :, :7], v[:, :, :7], offset=0), integers([7])
    o = ckdsl.attention(q, k, v, mask="causal", window=(-1, -1), seqlens_q=length, seqlens_k=length, arch="cpu")
    assert_close(o[:, :, :7], expected)
    starts = prefix_sums([7, 2])
    o = ckdsl.attention_varlen(*(x[0].swapaxes(0, 1) for x in (q, k, v)), starts, starts, mask="causal", arch="cpu")
    assert_close(o[:7].swapaxes(0, 1)[None], expected)


X, STARTS = np.zeros((2, 1, 4, 16), F16), prefix_sums([1, 1])
AMBIGUOUS = {
    "fewer queries": (ckdsl.attention, (X[:, :, :3], X, X), {}),
    "shortened keys": (ckdsl.attention, (X, X, X), {"seqlens_k": integers([4, 2])}),
    "shortened queries": (ckdsl.attention, (X, X, X), {"seqlens_q": integers([4, 2])}),
    "two prefix sums": (ckdsl.attention_varlen, (X[:, 0],) * 3 + (STARTS, prefix_sums([2, 0])), {}),
    "pages": (ckdsl.attention_paged, (X[:, 0], X, X, integers([[0], [1]]), integers([1, 1])), {}),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_causal_is_refused_where_the_diagonals_may_differ(case):
    function, arguments, options = AMBIGUOUS[case]
    with pytest.raises(ckdsl.ArgumentError, match=r"'bottom_right' .* or 'top_left'"):
        function(*arguments, **options, mask="causal", arch="cpu")


# New results.


@pytest.fixture
def dirty_memory(monkeypatch):
    """Each new host array starts as 0x77 in every byte."""

    def allocator(_, dtype):
        def make(shape, _):
            array = np.empty(shape, dtype)
            array.reshape(-1).view(np.uint8)[...] = 0x77
            return array, array.ctypes.data

        return make

    monkeypatch.setattr(arrays, "_own_allocator", allocator)


@everywhere
@pytest.mark.parametrize("form", ["varlen", "splits", "paged"])
@pytest.mark.usefixtures("dirty_memory")
def test_rows_outside_every_sequence_see_nothing(arch, form):
    if arch == "gfx942" and form != "varlen":
        arch = "cpu"  # the fill is the host's, and the same for all three
    q, starts, options = np.ones((64, 1, 64), F16), integers([3, 23, 43]), {"return_lse": True, "arch": arch}
    if form == "paged":
        pool, table = np.ones((4, 16, 1, 64), F16), integers([[0, 1], [2, 3]])
        o, lse = ckdsl.attention_paged(q, pool, pool, table, integers([20, 20]), cu_seqlens_q=starts, **options)
    else:
        o, lse = ckdsl.attention_varlen(q, q, q, starts, starts, num_splits=1 + (form == "splits"), **options)
    inside = (np.arange(64) >= 3) & (np.arange(64) < 43)
    np.testing.assert_array_equal(o, q * inside[:, None, None])
    np.testing.assert_allclose(lse[0], np.where(inside, 8 + np.log(20), -np.inf), rtol=1e-6)


@pytest.mark.usefixtures("dirty_memory")
def test_shortened_and_skipped_rows_see_nothing():
    q, k, v = normal(5, F16, *[(12, 2, 16)] * 3)
    starts = prefix_sums([5, 2, 5])
    o, lse = ckdsl.attention_varlen(
        q, k, v, starts, starts, seqlens_q=prefix_sums([3, 2, 5]), skip_min_seqlen_q=2, return_lse=True, arch="cpu"
    )
    assert np.flatnonzero(~o.any((1, 2))).tolist() == np.flatnonzero(np.isneginf(lse[1])).tolist() == [3, 4, 5, 6]


@pytest.mark.usefixtures("dirty_memory")
def test_no_other_new_result_keeps_a_byte_of_its_memory():
    q, starts, bias = np.ones((300, 2, 16), F16), integers([3, 23, 243]), np.zeros((2, 300, 256), F16)
    options = {"bias": bias, "dropout": 0.5, "seed": 1, "mask": "top_left", "arch": "cpu"}
    o, lse, randval = ckdsl.attention_varlen(q, q, q, starts, starts, return_lse=True, store_randval=True, **options)
    gradients = ckdsl.attention_varlen_backward(q, q, q, q, o, lse, starts, starts, dbias=True, **options)
    rounded, descales, block_starts = ckdsl.quantize(q, per="block", cu_seqlens=starts, arch="cpu")
    for result in (randval, *gradients, rounded, descales, block_starts):
        assert b"\x77" * 4 not in result.tobytes()


# Narrow weights.


def attend_to(scores, values, dtype, arch, shift=0.0):
    """One query whose scores are given, through a bias."""
    q, k = np.zeros((1, 1, 1, 64), dtype), np.zeros((1, 1, len(scores), 64), dtype)
    v = np.broadcast_to(values[:, None], k.shape).astype(dtype)
    bias = (scores + shift).astype(F32)
    o, lse = ckdsl.attention(q, k, v, bias=bias, out_dtype="f32", num_splits=1, return_lse=True, arch=arch)
    weights, expected_lse = reference.softmax(wide(bias)[None, None])
    np.testing.assert_allclose(lse[0], expected_lse, rtol=1e-6, atol=1e-4)
    return o.flat[0], (weights @ wide(v[0])).flat[0]


SPREADS = {
    "one far above": np.r_[8.0, np.zeros(4095)],
    "one further above": np.r_[14.0, np.zeros(8191)],
    "all round down": np.r_[0.0, np.full(511, np.log(0.53))],
    "falling": np.linspace(0, -300, 1024),
    "rising": np.linspace(-300, 0, 1024),
    "normal": 4 * normal(0, F32, (512,)),
}


@everywhere
@pytest.mark.parametrize("shift", [1024.0, *slow(0.0, -3e5, 3e7)])
def test_fp8_weights_add_up_to_one(arch, shift):
    for dtype in (E4M3, E5M2) if arch == "cpu" else [E4M3FNUZ if arch == "gfx942" else E4M3]:
        for name, scores in SPREADS.items():
            assert attend_to(scores, np.ones(len(scores)), dtype, arch, shift)[0] == pytest.approx(1, abs=2e-3), name


@on("cpu", "sm_90")
def test_small_fp8_weights_keep_their_share(arch):
    check_small_weights(arch, E4M3, 14.0, 3e-2)


@on("cpu", "gfx90a", "sm_90")
def test_small_f16_weights_keep_their_share(arch):
    check_small_weights(arch, F16, 12.0, 2e-3)


def check_small_weights(arch, dtype, lead, bound):
    """One key leads, as an attention sink does, and only the others have a value."""
    got, expected = attend_to(np.r_[lead, np.zeros(16383)], np.r_[0.0, np.ones(16383)], dtype, arch, 2000.0)
    assert got == pytest.approx(expected, rel=bound)


@on("cpu", "sm_90")
def test_a_page_keeps_its_weights_beside_one_with_a_far_larger_descale(arch):
    q, pool = np.zeros((1, 1, 64), E4M3), np.ones((2, 16, 1, 64), E4M3)
    options = {"v_descale": np.array([[1.0], [1e7]], F32), "bias": np.repeat([0, -np.inf], 16).astype(F32)}
    o = ckdsl.attention_paged(q, pool, pool, integers([[0, 1]]), integers([32]), **options, out_dtype="f32", arch=arch)
    np.testing.assert_allclose(o, 1, rtol=5e-3)


# Dropout.


@on("cpu", "sm_90")
@pytest.mark.parametrize("rate", [0.001, 0.1, 0.37, 0.99, 0.9999])
def test_dropout_keeps_the_mean(arch, rate):
    q, v = np.zeros((1, 1, 64, 64), F32), np.eye(64, dtype=F32)[None, None]
    o, drawn = ckdsl.attention(q, q, v, dropout=rate, seed=5, store_randval=True, arch=arch)
    factors = np.array([64 * o[drawn == byte].mean() for byte in range(256)])
    assert factors.mean() == pytest.approx(1, rel=1e-5)
    assert np.mean(factors == 0) == pytest.approx(rate, abs=1 / 256)


def test_the_documented_step_of_offset_draws_new_bytes():
    q = np.zeros((2, 3, 32, 16), F32)
    first, second = (
        ckdsl.attention(q, q, q, dropout=0.5, seed=5, offset=offset, store_randval=True, arch="cpu")[1]
        for offset in (0, 64 * 2 * 3)
    )
    columns = [{column[:8].tobytes() for head in x.reshape(6, 32, 32) for column in head.T} for x in (first, second)]
    assert not columns[0] & columns[1]
