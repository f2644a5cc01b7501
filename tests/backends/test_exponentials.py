"""Functions made of exponentials keep their accuracy. Fusing never turns a finite exponent into an infinity."""

import math

import numpy as np
import pytest

import ckdsl
from support import F32, assert_close, normal, on, poisoned, wide

SOURCE = """
kernel weights[ROWS = 32](x: f32[ROWS, 64], k: f32) -> (y: f32[ROWS, 64]):
    s = x * k
    p = exp(s - max(s, 1)[:, None])
    y[:] = p / sum(p, 1)[:, None]

kernel elementwise[F = erf](x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, 2048)
    y[i:i + 2048] = F(x[i:i + 2048])

fn decay(x):
    return exp(x * -1.7)
"""


@on("gfx942", "sm_90")
@pytest.mark.parametrize("rows", [4, 32], ids=["as written", "fused"])
def test_any_scale_and_size(arch, rows):
    kernel = ckdsl.loads(SOURCE)["weights"]
    x = normal(0, F32, (rows, 64))
    x[1::2] *= np.float32(5e9)
    for k in np.float32([0.3, -0.3, 0, 7, 1e-30, 1e28]):
        s = wide(x * k)
        p = np.exp(s - s.max(1, keepdims=True))
        assert_close(kernel(x, k, y=poisoned(x.shape, F32), arch=arch), p / p.sum(1, keepdims=True))


@on("gfx942", "gfx1100", "sm_90")
def test_erf_is_within_two_ulps(arch):
    sizes = [*np.linspace(0, 5, 20000), *np.geomspace(1e-44, 3e38, 4000), 0.875, 0.8749999, np.inf]
    x = np.float32([*sizes, *np.negative(sizes), np.nan])
    y = ckdsl.loads(SOURCE)["elementwise"](x, y=np.full_like(x, 7), arch=arch)
    expected = np.vectorize(math.erf)(wide(x[:-1]))
    assert (abs(y[:-1] - expected) <= 2 * np.spacing(np.float32(abs(expected)))).all()
    assert (np.signbit(y) == np.signbit(x))[:-1].all() and np.isnan(y[-1])


@on("gfx942", "sm_90")
def test_a_constant_scale_joins_its_exponential(arch):
    module, x = ckdsl.loads(SOURCE), np.float32([*normal(0, F32, (3000,)), 3e38, np.inf])
    y = module["elementwise"](x, y=poisoned(x.shape, F32), F=module["decay"], arch=arch)
    assert_close(y, np.exp(wide(x) * -1.7))


def test_a_tile_too_large_for_registers_is_refused():
    with pytest.raises(ckdsl.CompileError, match="each lane would hold"):
        ckdsl.loads(SOURCE + "schedule default for weights:\n    waves 1\n")["weights"].compile(ROWS=4096, arch="sm_90")
