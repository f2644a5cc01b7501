"""Fused multiply-adds never turn finite exponents into infinities, or into other weights."""

import numpy as np
import pytest

import ckdsl
from support import F32, assert_close, normal, on, poisoned, wide

SOURCE = """
kernel weights[ROWS = 32](x: f32[ROWS, 64], k: f32) -> (y: f32[ROWS, 64]):
    s = x * k
    p = exp(s - max(s, 1)[:, None])
    y[:] = p / sum(p, 1)[:, None]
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


def test_a_tile_too_large_for_registers_is_refused():
    with pytest.raises(ckdsl.CompileError, match="each lane would hold"):
        ckdsl.loads(SOURCE + "schedule default for weights:\n    waves 1\n")["weights"].compile(ROWS=4096, arch="sm_90")
