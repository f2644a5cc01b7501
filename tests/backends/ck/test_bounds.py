"""On AMD, bounds are checked by a buffer's size and by a few scalars. They hold at every edge."""

import numpy as np
import pytest

import ckdsl
from support import F16, F32, assert_close, normal, on, poisoned, slow, wide

SHIFTED = """
kernel shifted(x: f32[M, N], inout y: f32[M, N], inout z: f32[M, N], top: i32, left: i32) -> (seen: f32[32, 64]):
    tile = x[top:top + 32, left * 4:left * 4 + 64]
    seen[:] = tile
    y[top:top + 32, left * 4:left * 4 + 64] = tile + 1.0
    atomic_add(z[top:top + 32, left * 4:left * 4 + 64], tile + 1.0)
"""
ONE_ROW = """
kernel one_row(x: f32[64, 64], v: f32[64], inout y: f32[64], first: i32) -> (z: f32[64, 64]):
    y[first:64][-first:64 - first] = sum(x[:], 0)
    z[:] = x[:] + v[first:64][-first:64 - first][None, :]
"""
SLIDING = """
kernel sliding[PACE = 32](a: f16[64, K], b: f16[K, 64], start: i32, iterations: i32) -> (c: f32[64, 64]):
    acc = zeros([64, 64])
    for t in range(iterations):
        k = start * 8 + t * PACE
        at, bt = a[:, k:k + 32], b[k:k + 32]
        acc += dot(at, bt)
    c[:] = acc

schedule default for sliding:
    at in shared, async, stages 3
    bt in shared, async, stages 2
"""
BANDED = """
kernel banded(x: f32[T, 64, 64], origin: i32, below: i32, up_to: i32, least: i32) -> (y: f32[64, 64]):
    acc = zeros([64, 64])
    for t in range(T):
        j = origin + t * 64 + arange(64)[None, :]
        acc += where((j < below) & (j <= up_to) & (arange(64)[:, None] >= least), x[t], 0.0)
    y[:] = acc
"""
DIVIDED = """
kernel divided(a: i32[N], b: i32[N]) -> (quotients: i32[N], remainders: i32[N]):
    grid i in range(N)
    x, y = a[i], b[i]
    remainders[i], quotients[i] = x % y, x // y
"""
LEAST, MOST = -(2**31), 2**31 - 1


@on("gfx942")
@pytest.mark.slow
def test_a_window_may_start_outside_on_any_side(arch):
    kernel, x = ckdsl.loads(SHIFTED)["shifted"].compile(arch=arch), normal(0, F32, (40, 24))
    assert all(f"{call}(window" in kernel.source for call in ("load_tile", "store_tile", "atomic_add_window"))
    for top in (-40, -5, 0, 17, 40):
        for left in (-17, -16, -12, -1, 0, 3, 6):
            y, z = np.zeros((2, 3, 40, 24), F32)
            seen = kernel(x, y[1], z[1], top, left, seen=poisoned((32, 64), F32))
            window, written = np.s_[80 + top : 112 + top, 80 + 4 * left : 144 + 4 * left], np.zeros((200, 184), bool)
            written[window] = True
            np.testing.assert_array_equal(seen, np.pad(x, 80)[window])
            for result in (y, z):
                np.testing.assert_array_equal(result[1], np.where(written[80:-80, 80:-80], x + 1, 0))
                assert not result[::2].any()


@on("gfx90a")
def test_a_row_may_start_inside_a_lanes_adjacent_words(arch):
    kernel = ckdsl.loads(ONE_ROW)["one_row"].compile(arch=arch)
    x, v = normal(0, F32, (64, 64), (64,))
    for first in (0, 1, 2, 3, 6):
        y, inside = np.zeros(64, F32), np.arange(64) >= first
        assert_close(kernel(x, v, y, first, z=poisoned((64, 64), F32)), wide(x) + v * inside)
        assert_close(y, wide(x).sum(0) * inside)


@on("gfx942")
@pytest.mark.parametrize("pace", [48, *slow(16, 32)])
def test_a_pipeline_reads_nothing_past_its_last_iteration(arch, pace):
    kernel = ckdsl.loads(SLIDING)["sliding"].compile(PACE=pace, arch=arch)
    a, b = normal(1, F16, (64, 256), (256, 64))
    for start, iterations in [(0, 0), (2, -1), (0, 1), (1, 3), (-5, 4), (25, 4), (40, 2)]:
        steps = [
            k for t in range(iterations) for k in range(start * 8 + t * pace, start * 8 + t * pace + 32) if 0 <= k < 256
        ]
        assert_close(kernel(a, b, start, iterations, c=poisoned((64, 64), F32)), wide(a[:, steps]) @ wide(b[steps]))
        assert kernel.report.global_bytes_read == 2 * 64 * 2 * len(steps)


@on("gfx942")
def test_masks_at_the_ends_of_the_integers(arch):
    kernel, x = ckdsl.loads(BANDED)["banded"].compile(arch=arch), normal(2, F32, (3, 64, 64))
    for origin in (LEAST, -100, MOST - 191):
        j, limits = origin + np.arange(192).reshape(3, 1, 64), (LEAST, origin + 63, origin + 64, origin + 127, MOST)
        for below in limits:
            for up_to in limits:
                for least in (LEAST, 5):
                    seen = (j < below) & (j <= up_to) & (np.arange(64)[:, None] >= least)
                    y = kernel(x, origin, below, up_to, least, y=poisoned((64, 64), F32))
                    assert_close(y, np.where(seen, wide(x), 0).sum(0))


@on("gfx942")
def test_a_remainder_comes_from_its_quotient(arch):
    numbers = [1, 2, 3, 7, 1023, 2**20 - 1, 2**20, 2**20 + 1, 2**24 + 1, MOST]
    numbers += [-n for n in numbers]
    a, b = (x.ravel().astype(np.int32) for x in np.meshgrid([0, *numbers], numbers))
    quotients, remainders = ckdsl.loads(DIVIDED)["divided"](a, b, arch=arch)
    np.testing.assert_array_equal([quotients, remainders], np.divmod(a, b))
