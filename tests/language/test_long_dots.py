"""A long dot of f32 with no matrix instruction stays a loop."""

import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Dot
from support import F32, assert_close, normal, on, poisoned, wide

CHAIN = ckdsl.loads("""
kernel f[N = 64](a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N]):
    t, u = a[:], b[:]
    y[:] = dot(dot(t, u.T) / N, t.T * 2.0) + dot(t.T, u)
""")["f"]


@on("gfx1100", "sm_90")
@pytest.mark.parametrize("size", [64, 72])
def test_the_product(arch, size):
    a, b = normal(0, F32, (size, size), (size, size))
    y, a, b = CHAIN(a, b, y=poisoned(a.shape, F32), arch=arch), wide(a), wide(b)
    assert_close(y, a @ b.T / size @ a.T * 2 + a.T @ b)


@pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])
@pytest.mark.parametrize("size", [64, 72])
def test_few_multiply_adds_are_written_out(arch, size):
    dots = compiler.lower(*CHAIN.specialize(N=size, arch=arch).compiler_inputs).body.find(Dot)
    assert sum(dot.planned.c.size * dot.depth for dot in dots) <= 3 * 1024
