import ml_dtypes
import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, normal, on, reference_attention, wide

from .reference import E4M3, E4M3FNUZ, E5M2, assert_near
from .scenarios import prefix_sums


def assert_quantized(x, rounded, descale):
    """One block: its largest magnitude fills the type's range, and the rest are within half a step."""
    facts = ml_dtypes.finfo(rounded.dtype)
    np.testing.assert_allclose(descale, np.abs(wide(x)).max() / float(facts.max), rtol=1e-6)
    step = float(facts.eps) * np.abs(wide(x)) + float(facts.smallest_subnormal) * descale
    assert (np.abs(wide(rounded) * descale - wide(x)) <= 0.5001 * step).all()


@on("cpu", "gfx942", "sm_90")
def test_per_tensor_in_the_targets_own_type(arch):
    x = normal(0, BF16, (2, 9, 140, 40))
    x[1, 8, 139, 39] = -11
    rounded, descale = ckdsl.quantize(x, arch=arch)
    assert rounded.dtype == (E4M3FNUZ if arch == "gfx942" else E4M3) and descale.shape == ()
    assert_quantized(x, rounded, descale)


@on("cpu", "sm_90")
def test_per_block(arch):
    x = normal(1, F32, (2, 3, 300, 24)) * np.linspace(0.01, 9, 300, dtype=F32)[:, None]
    rounded, descales = ckdsl.quantize(x, "e5m2", per="block", arch=arch)
    assert rounded.dtype == E5M2 and descales.shape == (2, 3, 3)
    for b, h, block in np.ndindex(descales.shape):
        tokens = b, h, slice(128 * block, 128 * block + 128)
        assert_quantized(x[tokens], rounded[tokens], descales[b, h, block])


@on("cpu", "sm_90")
def test_per_page(arch):
    pool = normal(2, F16, (5, 48, 2, 32))
    pool[4] = 0
    rounded, descales = ckdsl.quantize(pool, per="page", arch=arch)
    for page, h in np.ndindex(4, 2):
        assert_quantized(pool[page, :, h], rounded[page, :, h], descales[page, h])
    assert not wide(rounded[4]).any() and (descales > 0).all()


@on("cpu", "sm_90")
def test_packed_blocks_go_straight_to_attention(arch):
    starts = prefix_sums([130, 0, 7, 256])
    originals = normal(3, F16, *[(393, 2, 64)] * 3)
    originals[2][130:] *= 50
    (q, dq, first), (k, dk, _), (v, dv, _) = (
        ckdsl.quantize(x, per="block", cu_seqlens=starts, arch=arch) for x in originals
    )
    options = {"q_descale": dq, "k_descale": dk, "v_descale": dv, "block_starts_q": first, "block_starts_k": first}
    o = ckdsl.attention_varlen(q, k, v, starts, starts, **options, arch=arch)
    assert o.dtype == BF16
    for start, end in [(0, 130), (130, 137), (137, 393)]:
        expected = reference_attention(*(x[None, start:end].swapaxes(1, 2) for x in originals))
        assert_near(o[None, start:end].swapaxes(1, 2), expected, E4M3)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 2, 8), {"per": "block"}, "'cu_seqlens' goes with"),
        ((1, 1, 4, 8), {"per": "row"}, "no granularity 'row'"),
        ((1, 1, 4, 8), {"dtype": "f16"}, "'dtype' must be one of e4m3"),
        ((4, 8), {}, r"must have the axes \[B, H, S, D\]"),
    ],
)
def test_mistakes(shape, options, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.quantize(np.ones(shape, F16), **options, arch="cpu")
