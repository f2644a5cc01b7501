"""Where a scale is rounded in a new way, the largest score still equals its row's maximum."""

import ckdsl
from support import F32, normal, on, poisoned


def rows_of(body, x, arch):
    kernel = ckdsl.loads(f"kernel f(x: f32[64, 128], k: f32) -> (y: f32[64]):{body}")["f"]
    return kernel(x, 0.3, y=poisoned(64, F32), arch=arch)


@on("gfx942")
def test_two_factors_become_one_for_every_reader(arch):
    body = """
    s = x[:] * k * 1.442695
    m = max(s, 1)[:, None]
    y[:] = sum(where(s == m, exp2(s - m), 0.0), 1)
"""
    assert (abs(rows_of(body, normal(0, F32, (64, 128)), arch) - 1) < 1e-5).all()


@on("gfx942")
def test_a_maximum_with_a_division_of_its_own_still_cancels_a_huge_score(arch):
    body = """
    s = x[:]
    m = maximum(max(s, 1) / k, -1e30)[:, None]
    y[:] = sum(exp(s / k - m), 1)
"""
    assert (rows_of(body, normal(0, F32, (64, 128)) * 1e12, arch) == 1).all()
