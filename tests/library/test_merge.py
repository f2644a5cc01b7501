import numpy as np
import pytest

import ckdsl
from support import AMD, BF16, F16, F32, assert_close, normal, on, poisoned, wide


def attend(q, k, v):
    scores = wide(q) @ wide(k).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    lse = np.logaddexp.reduce(scores, -1)
    return np.exp(scores - lse[..., None]) @ wide(v), lse


def halves(shape, size, dtype):
    """Two partial results, as they would be stored, and the whole one."""
    q, k, v = normal(0, F32, (*shape, 16), (*shape[:-1], 50, 16), (*shape[:-1], 50, size))
    (o1, lse1), (o2, lse2) = (attend(q, k[..., part, :], v[..., part, :]) for part in (slice(9), slice(9, None)))
    return [o1.astype(dtype), lse1.astype(F32), o2.astype(dtype), lse2.astype(F32)], attend(q, k, v)


@on("cpu", *AMD, "sm_90")
def test_two_halves_make_the_whole(arch):
    parts, (o, lse) = halves((2, 3, 37), 72, F16)
    outputs = {"out": poisoned(o.shape, F16), "lse": poisoned(lse.shape, F32)}
    ckdsl.merge_attention(*parts, **outputs, arch=arch)
    assert_close(outputs["out"], o)
    assert_close(outputs["lse"], lse)


@on("cpu", "sm_90")
@pytest.mark.parametrize(("rows", "heads"), [(21, 3), (1, 4), (5, 1), (1, 1), (4, 4)])
@pytest.mark.parametrize("packed", [False, True])
def test_results_of_three_axes(arch, rows, heads, packed):
    parts, (o, lse) = halves((heads, rows) if packed else (rows, heads), 64, BF16)
    if packed:
        parts[0], parts[2], o = (x.swapaxes(0, 1) for x in (parts[0], parts[2], o))
    if rows == heads > 1:
        with pytest.raises(ckdsl.ArgumentError, match="pass packed=True"):
            ckdsl.merge_attention(*parts, arch=arch)
    merged, log_sum = ckdsl.merge_attention(*parts, packed=packed if rows == heads > 1 else None, arch=arch)
    assert merged.dtype == BF16
    assert_close(merged, o)
    assert_close(log_sum, lse)


@on("cpu", "gfx942", "sm_90")
def test_empty_huge_and_nan_rows(arch):
    o1, o2 = normal(1, F32, (1, 1, 6, 8), (1, 1, 6, 8))
    lse1 = np.array([[[-np.inf, np.inf, -np.inf, 3e38, np.nan, 0]]], F32)
    lse2 = np.array([[[1, -200, -np.inf, 3e38, 0, np.nan]]], F32)
    o1[0, 0, :3] = o2[0, 0, 2] = np.nan
    o, lse = (x[0, 0] for x in ckdsl.merge_attention(o1, lse1, o2, lse2, arch=arch))
    assert_close(o[:4], np.stack([*o2[0, 0, :2], np.zeros(8), (o1 + o2)[0, 0, 3] / 2]))
    np.testing.assert_array_equal(lse, np.array([1, -200, -np.inf, 3e38, np.nan, np.nan], F32))
    assert np.isnan(o[4:]).all()


def test_a_running_sum_in_f32_takes_narrow_parts():
    (o1, lse1, o2, lse2), (o, _) = halves((1, 2, 5), 32, F32)
    merged, _ = ckdsl.merge_attention(o1, lse1, o2.astype(F16), lse2, arch="cpu")
    assert merged.dtype == F32
    assert_close(merged, o, F16)


def test_shapes_must_agree():
    (o1, lse1, o2, lse2), _ = halves((1, 2, 5), 32, F16)
    with pytest.raises(ckdsl.ArgumentError, match="S is 5 from 'o1'"):
        ckdsl.merge_attention(o1, lse1, o2[:, :, :4], lse2, arch="cpu")
