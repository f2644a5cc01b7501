"""A small load leaves a loop that cannot change it."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import For, Load
from support import F32, assert_close, normal, on, poisoned, wide

MODULE = ckdsl.loads("""
kernel distances[ROWS = 32](points: f32[P], others: f32[N]) -> (y: f32[P]):
    grid i in range(0, P, ROWS)
    total = zeros([ROWS])
    for j in range(0, N, 32):
        gaps = abs(points[i:i + ROWS][:, None] - others[j:j + 32][None, :])
        total += sum(where(j + arange(32)[None, :] < N, gaps, 0.0), 1)
    y[i:i + ROWS] = total

kernel doubles(times: i32, inout points: f32[128]):
    for _ in range(times):
        points[:] = points[:] * 2.0

kernel weighs(points: f32[64, 512], others: f32[N]) -> (y: f32[64, 512]):
    total = zeros([64, 512])
    for j in range(N):
        total += points[:] * others[j]
    y[:] = total
""")


@pytest.mark.parametrize("arch", ["gfx90a", "sm_90"])
@pytest.mark.parametrize(("name", "leaves"), [("distances", True), ("doubles", False), ("weighs", False)])
def test_only_a_small_load_of_an_input_leaves_its_loop(name, leaves, arch):
    (loop,) = compiler.lower(*MODULE[name].specialize(arch=arch).compiler_inputs).body.find(For)
    assert any(op.tensor.name == "points" for op in loop.body.find(Load)) != leaves


@on("gfx90a", "sm_90")
@pytest.mark.parametrize("length", [0, 100])
def test_a_hoisted_load_is_right_for_a_loop_of_any_length(arch, length):
    points, others = normal(0, F32, (40,)), normal(1, F32, (length,))
    got = MODULE["distances"](points, others, y=poisoned((40,), F32), arch=arch)
    assert_close(got, np.abs(wide(points)[:, None] - wide(others)).sum(1))
