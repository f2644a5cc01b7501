"""Attention over one sequence in float64, written from the definitions and with no tiles."""

import ml_dtypes
import numpy as np

from support import BOUNDS, wide

E4M3, E4M3FNUZ = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e4m3fnuz)
E5M2, E5M2FNUZ = np.dtype(ml_dtypes.float8_e5m2), np.dtype(ml_dtypes.float8_e5m2fnuz)
RMS_BOUNDS = {**BOUNDS, E4M3: 6e-2, E4M3FNUZ: 6e-2, E5M2: 0.12, E5M2FNUZ: 0.12}


def assert_near(got, expected, *dtypes):
    """Bounds the relative RMS error and each element's error, by the coarsest of the types that rounded it."""
    bound = max(RMS_BOUNDS[np.dtype(dtype)] for dtype in dtypes or [got.dtype])
    assert got.shape == expected.shape
    if expected.size:
        error = np.abs(wide(got) - expected)
        assert np.sqrt(np.mean(error**2)) <= bound * np.sqrt(np.mean(expected**2))
        # A row that sees few keys is larger than the others, and so are its errors.
        scale = np.maximum(np.sqrt(np.mean(expected**2, -1, keepdims=True)), np.sqrt(np.mean(expected**2)))
        assert (error <= 6 * bound * (np.abs(expected) + scale)).all()


def random_bytes(seed, offset, head, rows, keys):
    """One Philox draw for each position."""
    i, j = np.indices((rows, keys), np.uint64)
    n = np.uint64((offset + 64 * head) % 2**64) + j % 32 + 32 * (i // 8 % 2)
    c = [n % 2**32, n >> 32, i // 32, j // 32]
    k0, k1 = seed % 2**32, seed >> 32
    for _ in range(7):
        u, w = 0xD2511F53 * c[0], 0xCD9E8D57 * c[2]
        c = [w >> 32 ^ c[1] ^ k0, w % 2**32, u >> 32 ^ c[3] ^ k1, u % 2**32]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    draws = np.stack(c, -1).astype("<u4").view(np.uint8)
    return np.take_along_axis(draws, (8 * (i // 16 % 2) + i % 8).astype(int)[..., None], -1)[..., 0]


def dropout_factors(draws, rate):
    """CK's rule for which bytes are kept, and the factor that makes the mean over all bytes 1."""
    is_kept = np.arange(256) <= np.floor(np.float32(255) * (1 - np.float32(rate)))
    return (is_kept / is_kept.mean())[draws]


def band(rows, keys, shift, left, right, sinks=0):
    i, j = np.indices((rows, keys))
    return ((left < 0) | (j >= i + shift - left) | (j < sinks)) & ((right < 0) | (j <= i + shift + right))


def softmax(scores, sink_logits=None):
    """The weights and the log-sum-exp of scores [H, Sq, Sk]."""
    sinks = np.full(len(scores), -np.inf) if sink_logits is None else wide(sink_logits)
    scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], -1)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights[..., :-1] / np.where(total == 0, 1, total), (peak + np.log(total))[..., 0]


def seen_product(weights, x, seen):
    """weights @ x over the pairs that are seen, so that a NaN spreads through those alone."""
    weights = np.where(seen, weights, 0)
    return np.where(seen @ np.isnan(x).astype(float), np.nan, weights @ np.nan_to_num(x))


def rope(x, cos, sin, positions, interleaved):
    """Rotates [..., S, D] as complex numbers."""
    x, half = wide(x), cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    turned = (x[..., first] + 1j * x[..., second]) * (wide(cos) + 1j * wide(sin))[positions]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def vectorized(k_pool, v_pool):
    """Copies of pools [pages, page, Hk, D] in the vectorized layout."""
    pages, page, heads, _ = k_pool.shape
    x = 16 // k_pool.itemsize
    k = k_pool.reshape(pages, page, heads, -1, x).transpose(0, 2, 3, 1, 4)
    v = v_pool.reshape(pages, page // x, x, heads, -1).transpose(0, 3, 1, 4, 2)
    return k.copy(), v.copy()
