"""Skipping a mask on interior tiles changes no bit."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from support import F32, normal, on, poisoned


@on("gfx942")
@pytest.mark.parametrize("fill", ["0.0", "-0.0", "-inf"])
def test_a_factor_is_applied_once_where_two_terms_of_its_mask_fail(arch, fill):
    source = f"""
kernel f(x: f32[64, N], keep: f32[64, N]) -> (y: f32[64, N]):
    for j in range(0, N, 64):
        seen = ((j + arange(64))[None, :] < 70) & (0.0 < keep[:, j:j + 64])
        y[:, j:j + 64] = x[:, j:j + 64] * where(seen, 1.0, {fill})
"""
    x, keep = normal(0, F32, (64, 128), (64, 128))
    y = ckdsl.loads(source)["f"](x, keep, y=poisoned(x.shape, F32), arch=arch)
    expected = x * np.where((np.arange(128) < 70) & (keep > 0), 1, np.float32(fill))
    assert np.array_equal(y.view(np.uint32), expected.view(np.uint32))


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    "mask", ["(j + key) // size <= (row + 90) // size", "40 - maximum(j + key, 9) // size > 30 - row // 32"]
)
def test_a_mask_of_quotients_is_skipped_only_where_it_hides_nothing(arch, mask):
    source = f"""
kernel f(x: f32[64, N], block: f32[size]) -> (y: f32[64, N]):
    row, key = arange(64)[:, None], arange(64)[None, :]
    for j in range(0, N, 64):
        y[:, j:j + 64] = where({mask}, x[:, j:j + 64], -inf)
"""
    kernel, x = ckdsl.loads(source)["f"], normal(0, F32, (64, 256))
    special = kernel.specialize(arch=arch)
    assert " = if " in compiler.dumps(special.function, special.schedule, arch, special.variant)["guard_masks"]
    for size in (1, 7, 13, 64):
        names = {"j": 0, "key": np.arange(256), "row": np.arange(64)[:, None], "size": size, "maximum": np.maximum}
        expected = np.where(eval(mask, names), x, -np.inf)
        assert np.array_equal(kernel(x, x[0, :size], y=poisoned(x.shape, F32), arch=arch), expected)
