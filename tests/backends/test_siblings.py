"""The chips that share another's matrix instructions and schedules."""

import numpy as np
import pytest

import ckdsl
from ckdsl.backends.emulator import CodeObject
from ckdsl.targets import TARGETS
from support import BF16, F16, F32, SIBLINGS, assert_close, normal, poisoned, reference_attention, slow, wide


@pytest.mark.parametrize("arch", ["gfx1150", *slow("gfx1200", "gfx1101", "gfx1102", "gfx1151")])
def test_attention(arch):
    q, k, v = normal(0, F16, (1, 2, 70, 32), (1, 2, 90, 32), (1, 2, 90, 32))
    out = poisoned(q.shape, F16)
    ckdsl.attention(q, k, v, mask="top_left", out=out, arch=arch)
    assert_close(out, reference_attention(q, k, v, offset=0))


@pytest.mark.parametrize("arch", SIBLINGS)
def test_the_library_plans_as_for_the_family(arch):
    def plan(arch):
        q = np.empty((1, 8, 1024, 128), BF16)
        kernels = ckdsl.attention.plan(q, q, q, mask="top_left", arch=arch).kernels()
        return [(kernel.schedule, kernel.constants) for kernel in kernels]

    assert plan(arch) == plan(TARGETS[arch].family) != plan("gfx942")


def test_floats_on_the_scalar_unit():
    source = """
kernel f(x: f32[64], a: f32, b: f32, n: i32) -> (y: f32[64]):
    y[:] = x[:] * (maximum(a * b + 0.3, f32(n)) - a if a < b else b)
"""
    kernel = ckdsl.loads(source)["f"].compile(arch="gfx1150")
    assert "s_cvt_f32_i32" in CodeObject(kernel.binary).disassembly()
    x = normal(0, F32, (64,))
    for a, b, n, factor in [(1.5, 2.0, 1, 1.8), (1.5, 2.0, 7, 5.5), (2.5, 2.0, 1, 2.0)]:
        assert_close(kernel(x, a, b, n), wide(x) * factor)
