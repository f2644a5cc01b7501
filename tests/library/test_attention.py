import numpy as np
import pytest

import ckdsl
from support import BF16, F16, ROOT, assert_close, needs_hopper, normal, on, poisoned, reference_attention

everywhere = on("cpu", "gfx942", "sm_90")


def attend(q, k, v, **options):
    return ckdsl.attention(q, k, v, out=poisoned((*q.shape[:3], v.shape[3]), q.dtype), **options)


@everywhere
@pytest.mark.parametrize("pipeline", [None, "qr", "qr_async"])
@pytest.mark.parametrize(("dtype", "mask"), [(F16, None), (BF16, "bottom_right")])
def test_any_lengths_with_grouped_heads(arch, pipeline, dtype, mask):
    for rows, keys in [(1, 1), (17, 300), (200, 65), (128, 257), (5, 0), (0, 5)]:
        q, k, v = normal(rows, dtype, (2, 4, rows, 128), (2, 2, keys, 128), (2, 2, keys, 128))
        expected = reference_attention(q, k, v, offset=keys - rows if mask else None)
        assert_close(attend(q, k, v, mask=mask, pipeline=pipeline, arch=arch), expected)


@everywhere
def test_real_activations(arch):
    data = np.load(ROOT / "examples/data/smollm2_layer12.npz")
    assert_close(attend(data["q"], data["k"], data["v"], mask="top_left", arch=arch), data["o"])


@everywhere
@pytest.mark.parametrize(("size", "value_size"), [(40, 40), (59, 59), (104, 72), (256, 256)])
def test_odd_head_sizes_leave_padding_alone(arch, size, value_size):
    def padded(array):
        whole = poisoned((*array.shape[:3], 264), BF16)
        whole[..., : array.shape[3]] = array
        return whole

    q, k, v = normal(size, BF16, (1, 2, 33, size), (1, 2, 133, size), (1, 2, 133, value_size))
    out = poisoned((1, 2, 33, 264), BF16)
    views = [padded(x)[..., : x.shape[3]] for x in (q, k, v)]
    assert_close(ckdsl.attention(*views, out=out[..., :value_size], arch=arch), reference_attention(q, k, v))
    assert np.isnan(out[..., value_size:].astype(np.float32)).all()


@everywhere
def test_any_strides(arch):
    storage, k, v = normal(0, F16, (2 * 70 * 3 * 64 + 1,), (2, 90, 3, 64), (2, 3, 64, 96))
    q = storage[1:].reshape(2, 3, 70, 64)[:, :, ::-1]
    k, v = k.swapaxes(1, 2), v.swapaxes(2, 3)[:, :, :90]
    assert_close(attend(q, k, v, mask="top_left", arch=arch), reference_attention(q, k, v, offset=0))


@everywhere
@pytest.mark.parametrize(
    ("rows", "keys", "mask", "expected"),
    [(3, 7, "b", [2, 2.5, 3]), (4, 2, "b", [0, 0, 0, 0.5]), (3, 7, "t", [0, 0.5, 1]), (4, 2, "t", [0, 0.5, 0.5, 0.5])],
)
def test_causal_alignment(arch, rows, keys, mask, expected):
    v = np.tile(np.arange(keys, dtype=F16)[:, None], (1, 1, 1, 64))
    o = attend(np.zeros((1, 1, rows, 64), F16), np.ones_like(v), v, mask=mask, arch=arch)
    np.testing.assert_allclose(o[0, 0], np.tile(np.array(expected)[:, None], 64), atol=2e-3)


@everywhere
@pytest.mark.parametrize(("spread", "scale"), [(9000, 1.0), (9000, 3e28), (1, -0.3), (1, 0.0)])
def test_any_finite_scores(arch, spread, scale):
    q, k, v = normal(1, np.float32, (1, 1, 9, 64), (1, 1, 150, 64), (1, 1, 150, 64))
    q, k, v = (q * spread).astype(F16), (k * spread).astype(F16), v.astype(F16)
    assert_close(attend(q, k, v, scale=scale, mask="b", arch=arch), reference_attention(q, k, v, scale, 141))


@needs_hopper
def test_more_batches_than_one_grid_axis_holds():
    q, k, v = normal(2, F16, *[(65537, 1, 1, 16)] * 3)
    np.testing.assert_array_equal(attend(q, k, v, arch="sm_90"), v)


def test_heads_that_do_not_divide_are_named():
    q, k = normal(0, F16, (1, 5, 4, 64), (1, 2, 4, 64))
    with pytest.raises(ckdsl.ArgumentError, match=r"(?s)attention\.ckd:\d+.*multiple of KV heads.*5.*2"):
        ckdsl.attention(q, k, k, arch="cpu")


def test_an_unknown_mask_is_refused():
    q = normal(0, F16, (1, 1, 4, 64))
    with pytest.raises(ckdsl.ArgumentError, match="did you mean 'causal'"):
        ckdsl.attention(q, q, q, mask="casual", arch="cpu")
