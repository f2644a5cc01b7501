"""The built-ins that are made of others, against numpy."""

import numpy as np
import pytest

import ckdsl
from support import F32, assert_close, normal, on, poisoned, wide

TEXT = """
kernel k(x: f32[R, C], ties: i32[R, C]) -> (
    floats: f32[5, R, C], means: f32[R], rows: i32[2, R], columns: i32[C], flat: i32[], counts: i32[R, C],
):
    for n, t in ((0, cumsum(x)), (1, cumsum(x, 0)), (2, sigmoid(30 * x)), (3, round(4 * x)), (4, f32(round(ties / 2)))):
        floats[n] = t
    means[:] = mean(x, 1)
    rows[0], rows[1] = argmax(x, 1), argmin(ties, -1)
    columns[:] = argmax(ties, 0)
    flat[] = argmin(x)
    counts[:] = cumsum(x > 0)
"""


def check(arch, shape):
    x, ties = normal(0, F32, shape), np.random.default_rng(1).integers(-3, 4, shape, np.int32)
    kernel = ckdsl.loads(f"R = {shape[0]}\nC = {shape[1]}\n{TEXT}")["k"]
    floats, means, rows, columns, flat, counts = kernel(x, ties, floats=poisoned((5, *shape), F32), arch=arch)
    exact = wide(x)
    expected = [exact.cumsum(1), exact.cumsum(0), 1 / (1 + np.exp(-30 * exact)), np.rint(4 * exact), np.rint(ties / 2)]
    for got, wanted in zip([*floats, means], [*expected, exact.mean(1)], strict=True):
        assert_close(got, wanted)
    assert rows.tolist() == [x.argmax(1).tolist(), ties.argmin(1).tolist()]
    assert (columns == ties.argmax(0)).all() and flat == x.argmin() and (counts == (x > 0).cumsum(1)).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 64), (5, 37)])
def test_in_the_interpreter(shape):
    check("cpu", shape)


@on("gfx942", "sm_90")
def test_compiled(arch):
    check(arch, (5, 37))


def test_what_is_not_finite():
    text = """
kernel k(x: f32[2, 4]) -> (y: f32[4, 2, 4], best: i32[2]):
    y[0], y[1], y[2], y[3] = round(x), f32(isnan(x)), sigmoid(x), differentiate(sigmoid, x)[1]
    best[:] = argmax(x, 1)
"""
    x = np.array([[np.nan, -1e30, np.inf, 0], [np.nan] * 4], np.float32)
    y, best = ckdsl.loads(text)["k"](x, arch="cpu")
    np.testing.assert_array_equal(y[:, 0], [x[0], [1, 0, 0, 0], [np.nan, 0, 1, 0.5], [np.nan, 0, 0, 0.25]])
    assert best.tolist() == [2, 0]
