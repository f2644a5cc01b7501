"""Positions are compared rightly, though neighbouring registers share a comparison."""

import numpy as np
import pytest

import ckdsl
from support import on


@on("gfx942", "sm_90")
@pytest.mark.parametrize("seed", range(2))
def test_linear_bounds(arch, seed):
    random = np.random.default_rng(seed)

    def comparison():
        rows, columns, scale = (random.choice(x) for x in ([0, 0, 4, -8, 1], [1, 1, -1, 2, -3], [0, 4, -16, 1]))
        bound = random.integers(-16, 16) * 4 + random.choice([0, 0, -1, 1])
        return f"(i * {rows} + j * {columns} {random.choice(['<', '<=', '>', '>='])} n * {scale} + {bound})"

    comparisons = [comparison() for _ in range(24)]
    kernel = ckdsl.loads(f"""
kernel bits(n: i32) -> (y: i32[64, 128]):
    i, j = arange(64)[:, None], arange(128)[None, :]
    y[:] = {" + ".join(f"where({x}, {1 << bit}, 0)" for bit, x in enumerate(comparisons))}
""")["bits"]
    assert "& -4" in kernel.compile(0, arch=arch).source
    for n in (-3, 0, 5):
        names = {"i": np.arange(64)[:, None], "j": np.arange(128), "n": n}
        expected = sum(eval(x, names) << bit for bit, x in enumerate(comparisons))
        np.testing.assert_array_equal(kernel(n, y=np.full((64, 128), -1, np.int32), arch=arch), expected)
