"""Inputs of the kinds that have broken other attention libraries, and the rules that hold for every input."""

import mmap

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, ROOT, assert_close, needs_hopper, normal, on, poisoned, reference_attention, wide

from . import reference
from .scenarios import Scenario, integers

everywhere = on("cpu", "gfx942", "sm_90")
LOWEST = np.finfo(F32).min


def attend(q, k, v, **options):
    out, lse = poisoned((*q.shape[:3], v.shape[3]), q.dtype), poisoned(q.shape[:3], F32)
    return ckdsl.attention(q, k, v, out=out, lse=lse, **options)


def ramp(rows, keys):
    """Each output row is then the mean index of the keys that it sees."""
    v = np.tile(np.arange(keys, dtype=F16)[:, None], (1, 1, 1, 64))
    return np.zeros((1, 1, rows, 64), F16), normal(0, F16, v.shape), v


def assert_rows(o, expected):
    np.testing.assert_allclose(wide(o).reshape(-1, 64), np.tile(np.array(expected, float)[:, None], 64), rtol=1e-3)


@everywhere
@pytest.mark.parametrize("mask", [None, "bottom_right"])
def test_any_lengths_with_grouped_heads(arch, mask):
    for rows, keys in [(1, 1), (17, 300), (200, 65), (128, 257), (5, 0), (0, 5)]:
        q, k, v = normal(rows, F16, (2, 4, rows, 64), (2, 2, keys, 64), (2, 2, keys, 64))
        expected = reference_attention(q, k, v, offset=keys - rows if mask else None)
        assert_close(attend(q, k, v, mask=mask, pack_heads=False, arch=arch)[0], expected)


@everywhere
def test_real_activations(arch):
    data = np.load(ROOT / "examples/data/smollm2_layer12.npz")
    assert_close(attend(data["q"], data["k"], data["v"], mask="top_left", arch=arch)[0], data["o"])


@everywhere
def test_rows_that_see_nothing(arch):
    bias = np.full((6, 6), -np.inf, F16)
    bias[:3, :3] = 0
    o, lse = attend(*ramp(6, 6), bias=bias, arch=arch)
    assert_rows(o, [1, 1, 1, 0, 0, 0])
    np.testing.assert_allclose(lse[0, 0], [np.log(3)] * 3 + [-np.inf] * 3, rtol=1e-6)


@on("cpu", "gfx1201", "sm_90")
@pytest.mark.parametrize("keys", [(4, 0, 5), (0, 0, 0)])
def test_packed_sequences_with_no_keys(arch, keys):
    Scenario((2, 3, 1), keys, heads=1, kv_heads=1, packed=True).check(arch)


@on("cpu", "gfx90a", "sm_90")
@pytest.mark.parametrize(("keys", "mean"), [(3, 1), (512, 510)])
def test_empty_splits(arch, keys, mean):
    # A bias hides the keys, as a window's tiles would be skipped before they were shared out.
    bias = np.where(np.arange(keys) < 3, 0, -np.inf).astype(F32)[::-1]
    o, lse = attend(*ramp(1, keys), bias=bias, num_splits=8, arch=arch)
    assert_rows(o, [mean])
    np.testing.assert_allclose(lse, np.log(3), rtol=1e-6)


@on("cpu", "gfx90a", "sm_90")
@pytest.mark.parametrize("splits", [1, 8])
def test_a_bias_of_the_lowest_float(arch, splits):
    """The splits differ in length, so their weights cannot be told from their log-sum-exps, which are equal."""
    o, lse = attend(*ramp(1, 150), bias=np.full(150, LOWEST)[::-1], num_splits=splits, arch=arch)
    assert_rows(o, [74.5])
    assert lse == LOWEST


@everywhere
@pytest.mark.parametrize(
    ("rows", "keys", "mask", "expected"),
    [(3, 7, "b", [2, 2.5, 3]), (4, 2, "b", [0, 0, 0, 0.5]), (3, 7, "t", [0, 0.5, 1]), (4, 2, "t", [0, 0.5, 0.5, 0.5])],
)
def test_causal_alignment(arch, rows, keys, mask, expected):
    o, lse = attend(*ramp(rows, keys), mask=mask, arch=arch)
    assert_rows(o, expected)
    assert np.isneginf(lse).sum() == (max(rows - keys, 0) if mask == "b" else 0)


@on("cpu", "gfx950", "sm_90")
@pytest.mark.parametrize(("left", "last"), [(2, 6), (0, 7), (2**31 - 1, 3.5)])
def test_a_window_includes_its_ends(arch, left, last):
    assert_rows(attend(*ramp(8, 8), mask="causal", window=(left, 0), arch=arch)[0][:, :, 7], [last])


@pytest.mark.parametrize(
    ("mask", "window", "shift", "left", "right", "sinks"),
    [
        ("no", (-1, -1), 0, -1, -1, 0),
        (None, (-1, -1), 0, -1, -1, 0),
        ("top_left", (-1, None), 0, -1, 0, 0),
        ("bottom_right", (-1, -1), 7, -1, 0, 0),
        ("t:-1,-1", None, 0, -1, -1, 0),
        ("b:2,0", (-1, -1), 7, 2, 0, 0),
        (1, None, 0, -1, 0, 0),
        (2, (3, -1), 7, 3, -1, 0),
        (3, (3, 1), 7, 3, 1, 0),
        (None, (3, 1), 7, 3, 1, 0),
        ("t:2,1", None, 0, 2, 1, 0),
        ("b:2,0,3", None, 7, 2, 0, 3),
        ("g:4,2", None, 7, 4, 2, 0),
        ("xt:4", None, 0, 2, 1, 0),
        ("xb:0", None, 7, -1, 0, 0),
    ],
)
def test_the_spellings_of_masks(mask, window, shift, left, right, sinks):
    q, k, _ = ramp(9, 16)
    o = ckdsl.attention(q, k, np.eye(16, dtype=F16)[None, None], mask=mask, window=window, arch="cpu")
    np.testing.assert_array_equal(o[0, 0] > 0, reference.band(9, 16, shift, left, right, sinks))


def test_sink_tokens_stay_visible_past_the_last_key():
    Scenario((300,), (70,), mask="top_left", window=(5, 0), sink_tokens=3).check("cpu")


def test_sink_tokens_reach_no_descale_past_the_last_key():
    fields = {"mask": "top_left", "window": (5, 0), "sink_tokens": 200, "key_room": (256,)}
    Scenario((400,), (70,), dtype=reference.E4M3, descales="block", **fields).check("cpu")


def test_a_functions_defaults_are_its_own():
    """Though the library's kernel has arguments of the same names."""
    scaled = ckdsl.loads("""
fn scaled(s, b, h, i, j, *, scale: f32 = 3.0, left: i32 = None):
    return s * scale if left is None else 0.0 * s
""")["scaled"]
    q, k, v = normal(6, F16, *[(1, 1, 20, 64)] * 3)
    o = attend(q, k, v, scale=0.1, window=(50, None), score_fn=scaled, arch="cpu")[0]
    assert_close(o, reference_attention(q, k, v, 0.3))


@pytest.mark.parametrize("shape", [(0, 2, 5, 16), (2, 0, 5, 16), (2, 2, 0, 16)])
@pytest.mark.parametrize("splits", [None, 2])
def test_no_rows(shape, splits):
    q, k = np.ones(shape, F16), np.ones((shape[0], 1, 5, 16), F16)
    assert ckdsl.attention(q, k, k, num_splits=splits, arch="cpu").shape == shape


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("options", "hidden"),
    [({"mask": "t"}, slice(64, None)), ({"window": (30, 0), "sink_tokens": 4}, slice(64, 384))],
    ids=["causal", "sinks and window"],
)
def test_hidden_tiles_are_never_read(options, hidden, splits):
    q, k, v = normal(3, F16, (1, 1, 40, 64), (1, 1, 500, 64), (1, 1, 500, 64))
    expected = attend(q, k, v, **options, arch="cpu")[0]
    v[:, :, hidden] = np.nan
    assert_close(attend(q, k, v, **options, num_splits=splits, tile=(64, 64), arch="cpu")[0], wide(expected))


def test_tiles_outside_a_users_key_range_are_never_read():
    middle = ckdsl.loads("fn middle(b, h, first, last):\n    return 140, 250")["middle"]
    q, k, v = normal(3, F16, (1, 1, 40, 64), (1, 1, 500, 64), (1, 1, 500, 64))
    v[:, :, :128] = v[:, :, 256:] = np.nan
    o = attend(q, k, v, keys_fn=middle, tile=(64, 64), arch="cpu")[0]
    assert_close(o, reference_attention(q, k[:, :, 140:250], v[:, :, 140:250]))


@on("cpu", "sm_90")
@pytest.mark.parametrize(("dtype", "values"), [(reference.E4M3, [1, 448]), (reference.E4M3FNUZ, [0.5, 224])])
def test_fp8_bytes_keep_the_meaning_of_their_family(arch, dtype, values):
    v = np.tile(np.array([0x38, 0x7E], np.uint8), (1, 1, 1, 32)).view(dtype)
    o = ckdsl.attention(np.zeros_like(v), v, v, out_dtype="f32", arch=arch)
    assert o.ravel().tolist() == values * 32


def paged_ramp(arch, pool, table, length):
    q, out = np.zeros((1, 1, 64), F16), poisoned((1, 1, 64), F16)
    return ckdsl.attention_paged(q, pool, pool, integers([table]), integers([length]), out=out, num_splits=1, arch=arch)


@on("cpu", "sm_90")
@pytest.mark.parametrize("page", [1, 16, 48, 96])
def test_pages_that_do_not_match_the_tile(arch, page):
    pages = -(-200 // page)
    tokens = np.where(np.arange(pages * page) < 200, np.arange(pages * page), np.nan).astype(F16)
    pool = np.tile(tokens.reshape(pages, page, 1, 1)[::-1], 64)
    assert_rows(paged_ramp(arch, pool, range(pages)[::-1], 200), [99.5])


def untouched(nbytes):
    """Memory that costs nothing until it is written."""
    return np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)), F16)


@on("cpu", "gfx942")
@pytest.mark.parametrize("stride", [2**30, 2**31])
def test_a_pool_beyond_4_gib(arch, stride):
    pool = np.lib.stride_tricks.as_strided(untouched(4 * stride + 2048), (3, 16, 1, 64), (2 * stride, 128, 128, 2))
    pool[2] = 7
    assert_rows(paged_ramp(arch, pool, [2], 16), [7])


@on("cpu", "gfx942")
def test_a_pool_that_straddles_a_multiple_of_4_gib(arch):
    memory, elsewhere = untouched(2**32 + 2**21), normal(4, F16, (8192, 1, 1, 64))
    start = (-(memory.ctypes.data + 2**19) % 2**32) // 2
    pool = memory[start : start + elsewhere.size].reshape(elsewhere.shape)
    pool[...] = elsewhere
    table = [0, 4095, 4096, 8191, 4094, 4097]
    o = paged_ramp(arch, pool, table, 6)
    np.testing.assert_array_equal(o, paged_ramp(arch, elsewhere, table, 6))
    assert_close(o[0], wide(elsewhere[table]).mean(0)[0])


@needs_hopper
def test_more_batches_than_one_grid_axis_holds():
    q, k, v = normal(2, F16, *[(65537, 1, 1, 16)] * 3)
    np.testing.assert_array_equal(attend(q, k, v, arch="sm_90")[0], v)


@everywhere
@pytest.mark.parametrize("keys", [5, 12, 13])
def test_a_misaligned_bias(arch, keys):
    Scenario((3,), (keys,), heads=1, kv_heads=1, bias=0).check(arch)


@on("cpu", "gfx1100", "sm_90")
def test_any_strides(arch):
    storage, k, v = normal(0, F16, (2 * 70 * 3 * 64 + 1,), (2, 90, 3, 64), (2, 3, 64, 96))
    q = storage[1:].reshape(2, 3, 70, 64)[:, :, ::-1]
    k, v = k.swapaxes(1, 2), v.swapaxes(2, 3)[:, :, :90]
    assert_close(attend(q, k, v, mask="top_left", arch=arch)[0], reference_attention(q, k, v, offset=0))


@on("cpu", "sm_90")
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(("size", "value_size"), [(40, 40), (59, 59), (72, 72), (104, 104), (1, 3), (256, 256)])
def test_odd_head_sizes_leave_padding_alone(arch, size, value_size, splits):
    def padded(array):
        whole = poisoned((*array.shape[:3], 264), BF16)
        whole[..., : array.shape[3]] = array
        return whole[..., : array.shape[3]]

    q, k, v = normal(size, BF16, (1, 2, 33, size), (1, 2, 33, size), (1, 2, 33, value_size))
    out, workspace = poisoned((1, 2, 33, 264), BF16), poisoned(2**16, F32)
    ckdsl.attention(
        *map(padded, (q, k, v)), out=out[..., :value_size], num_splits=splits, workspace=workspace, arch=arch
    )
    assert_close(out[..., :value_size], reference_attention(q, k, v))
    assert np.isnan(wide(out[..., value_size:])).all()


@everywhere
def test_each_query_head_finds_its_kv_head(arch):
    q, k = normal(0, F16, (1, 6, 20, 64), (1, 2, 4, 64))
    v = np.zeros_like(k) + np.arange(2, dtype=F16)[:, None, None]
    assert_rows(attend(q, k, v, arch=arch)[0][:, :, 0], [0, 0, 0, 1, 1, 1])


@on("cpu", "gfx950", "sm_90")
def test_dropout_depends_on_its_seed_and_not_on_the_tile(arch):
    q, v = np.zeros((1, 2, 64, 64), F16), np.tile(np.eye(64, dtype=F16), (1, 2, 1, 1))
    first, again, other = (
        attend(q, q, v, dropout=0.5, seed=seed, tile=tile, arch=arch)[0]
        for seed, tile in [(1, (64, 32)), (1, (16, 64)), (2, (64, 32))]
    )
    assert set(np.unique(first)) == {0, 1 / 32} and 0.47 < np.mean(first > 0) < 0.53
    np.testing.assert_array_equal(first, again)
    assert 0.45 < np.mean(first != other) < 0.55 and 0.45 < np.mean(first[0, 0] != first[0, 1]) < 0.55


@pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_90", marks=needs_hopper)])
def test_random_bytes_equal_composable_kernels(arch):
    drawn = ckdsl.attention(*ramp(50, 80), dropout=0.2, seed=1, store_randval=True, arch=arch)[1][0, 0]
    assert drawn[0, :4].tolist() == [123, 195, 157, 43]
    assert drawn[:4, 0].tolist() == [123, 181, 34, 244]
    assert drawn[40, 70:74].tolist() == [177, 158, 219, 105]


@on("cpu", "sm_90")
@pytest.mark.parametrize("size", [32, 64, 96, 128, 256])
def test_runs_are_bit_equal(arch, size):
    """Only a GPU can differ from run to run. The emulator looks for the races themselves."""
    q, k, v = normal(size, F16, (1, 1, 128, size), (1, 1, 257, size), (1, 1, 257, size))
    results = [attend(q, k, v, arch=arch)[0] for _ in range(200 if arch == "sm_90" else 2)]
    assert len({o.tobytes() for o in results}) == 1
    assert_close(results[0], reference_attention(q, k, v))


@everywhere
@pytest.mark.parametrize(("spread", "scale"), [(9000, 1.0), (9000, 3e28), (1, -0.3), (1, 0.0)])
def test_any_finite_scores(arch, spread, scale):
    q, k, v = normal(1, np.float32, (1, 1, 9, 64), (1, 1, 150, 64), (1, 1, 150, 64))
    q, k, v = (q * spread).astype(F16), (k * spread).astype(F16), v.astype(F16)
    assert_close(attend(q, k, v, scale=scale, mask="b", arch=arch)[0], reference_attention(q, k, v, scale, 141))


def test_a_sink_logit_is_all_that_an_empty_row_has():
    o, lse = attend(*ramp(2, 0), sink_logits=np.array([1.5], F32), arch="cpu")
    assert not o.any() and (lse == 1.5).all()


def test_the_standard_alibi_slopes():
    np.testing.assert_allclose(ckdsl.alibi_slopes(6), 2.0 ** -np.array([2, 4, 6, 8, 1, 3]))


@pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_90", marks=needs_hopper)])
@pytest.mark.parametrize("options", [{"max_seqlen_q": 1}, {"max_seqlen_q": 999, "num_splits": 2}, {"tile": (16, 32)}])
def test_many_packed_sequences_whatever_the_hint(arch, options):
    queries = (0, 0, 130, 1, 0, 16, 15, 17, 1, 1, 64, 0)
    Scenario(queries, tuple(n + 3 for n in queries), size=16, packed=True, mask="bottom_right").check(arch, **options)
