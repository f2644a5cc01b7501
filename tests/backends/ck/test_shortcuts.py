"""The AMD emitter's cheaper sequences give what the plain ones do."""

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, normal, on, poisoned, wide

NARROW = """
kernel narrow[T = f16](x: f32[N]) -> (y: T[N]):
    grid i in range(0, N, 4096)
    y[i:i + 4096] = T(x[i:i + 4096])
"""
RUNNING = """
kernel running(x: f32[T, 16, 1024]) -> (y: f32[16, 1024], peaks: f32[16]):
    peak, acc = zeros([16]), zeros([16, 1024])
    for t in range(T):
        top = max(x[t], 1)
        rises = top > peak
        acc = acc * where(rises, exp(peak - top), 1.0)[:, None] + x[t]
        peak = where(rises, top, peak)
    y[:], peaks[:] = acc, peak
"""
BOTH_WAYS = """
kernel both_ways(a: f16[T, 32, 64], b: f16[64, 64], c: f16[64, 32]) -> (y: f32[32, 64], z: f32[64, 64]):
    first, second = zeros([32, 64]), zeros([64, 64])
    for t in range(T):
        tile = a[t]
        first += dot(tile, b[:])
        second += dot(c[:], tile)
    y[:], z[:] = first, second
"""


@on("gfx942", "gfx1201")
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_pairs_are_rounded_to_nearest_even(arch, dtype):
    """Every sign, exponent and leading fraction, at and around the ties of both types."""
    lows = np.uint32([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).ravel().view(F32)
    kernel = ckdsl.loads(NARROW)["narrow"].compile(T=dtype, arch=arch)
    assert "pair_to_" in kernel.source
    y = kernel(x, y=np.ones(len(x), dtype))
    with np.errstate(all="ignore"):
        expected, is_nan = x.astype(dtype), np.isnan(x)
        assert np.isnan(y[is_nan]).all()
    np.testing.assert_array_equal(y[~is_nan].view(np.uint16), expected[~is_nan].view(np.uint16))


@on("gfx942")
def test_a_wave_skips_only_the_updates_that_change_nothing(arch):
    kernel = ckdsl.loads(RUNNING)["running"].compile(arch=arch)
    x, executed = normal(0, F32, (12, 16, 1024)), []
    x[0] += 5
    for rising in ([], [(3, 7), (4, 14), (9, 7)], [(t, row) for t in range(12) for row in range(16)]):
        data, peak, acc = x.copy(), np.zeros(16), np.zeros((16, 1024))
        for t, row in rising:
            data[t, row, t] = 10 + t
        for tile in wide(data):
            top = np.maximum(peak, tile.max(1))
            acc, peak = acc * np.exp(peak - top)[:, None] + tile, top
        y, peaks = kernel(data, y=poisoned((16, 1024), F32))
        assert_close(y, acc)
        np.testing.assert_array_equal(peaks, peak)
        executed.append(kernel.report.instructions["vector"])
    assert executed[0] < executed[1] < executed[2]


@on("gfx942", "gfx1100")
def test_a_tile_that_is_contracted_both_ways(arch):
    a, b, c = normal(1, F16, (3, 32, 64), (64, 64), (64, 32))
    y, z = ckdsl.loads(BOTH_WAYS)["both_ways"](a, b, c, y=poisoned((32, 64), F32), arch=arch)
    assert_close(y, wide(a).sum(0) @ wide(b))
    assert_close(z, wide(c) @ wide(a).sum(0))


@on("gfx942")
@pytest.mark.parametrize("step", [0.5, 4.9, 5.1, 30.0])
def test_scores_that_keep_rising(arch, step):
    """A peak that lags must catch up before the weights overflow, and change no result."""
    q, k, v = normal(2, F16, *[(1, 1, length, 64) for length in (128, 1024, 1024)])
    q[..., 0], k[..., 0] = 8, np.arange(1024) // 128 * step
    scores = wide(q) @ wide(k).swapaxes(2, 3) / 8
    weights = np.exp(scores - scores.max(3, keepdims=True))
    assert_close(ckdsl.attention(q, k, v, arch=arch), weights / weights.sum(3, keepdims=True) @ wide(v))


@on("gfx942")
@pytest.mark.parametrize(("fold", "test"), [("max", ">"), ("min", "<"), ("max", "<")])
def test_lanes_meet_only_when_a_row_may_change(arch, fold, test):
    """Under the last pair most lanes ask for a branch that their row does not need."""
    source = RUNNING.replace("max(", f"{fold}(").replace("top > peak", f"top {test} peak")
    kernel = ckdsl.loads(source.replace("zeros([16])", "full([16], 3.5)"))["running"]
    x, peak, acc = normal(3, F32, (9, 16, 1024)), np.full(16, 3.5), np.zeros((16, 1024))
    for tile in wide(x):
        top = getattr(tile, fold)(1)
        top = np.where(top > peak if test == ">" else top < peak, top, peak)
        acc, peak = acc * np.exp(peak - top)[:, None] + tile, top
    kernel = kernel.compile(arch=arch)
    y, peaks = kernel(x, y=poisoned((16, 1024), F32))
    assert_close(y, acc)
    np.testing.assert_array_equal(peaks, peak)
    assert kernel.source.index("= any_lane(") < kernel.source.index("(with_other_lane<")
