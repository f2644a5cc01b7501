"""Attention in numpy, to check results against. Sums are in float64, and results in float32 or wider."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ckdsl.errors import ArgumentError
from ckdsl.fmha.features import canonical


def cpu_attention_fwd(Q: ArrayLike, K: ArrayLike, V: ArrayLike, scale: float, mask_type: int = 0) -> np.ndarray:
    """O. A row that sees no key is 0, as it is from the kernels."""
    q, k, v = (np.asarray(x) for x in (Q, K, V))
    out = np.empty((*q.shape[:3], v.shape[3]), _result_type(q))
    for b, h in np.ndindex(*q.shape[:2]):  # a head at a time, as a benchmark's scores do not all fit in memory
        g = h // _group(q, k)
        out[b, h] = _weights(_wide(q[b, h]), _wide(k[b, g]), scale, mask_type) @ _wide(v[b, g])
    return out


def cpu_attention_fwd_with_intermediates(
    Q: ArrayLike, K: ArrayLike, V: ArrayLike, scale: float, mask_type: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """O, and the weights P."""
    q = _wide(Q)
    weights = _weights(q, _for_each_head(K, q), scale, mask_type)
    return (weights @ _for_each_head(V, q)).astype(_result_type(Q)), weights.astype(_result_type(Q))


def cpu_attention_bwd(
    Q: ArrayLike, K: ArrayLike, V: ArrayLike, out: ArrayLike, dO: ArrayLike, P: ArrayLike, scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """dQ, dK and dV, shaped like Q, K and V."""
    q, do, weights = _wide(Q), _wide(dO), _wide(P)
    d_dots = scale * weights * (do @ _for_each_head(V, q).mT - np.vecdot(do, _wide(out))[..., None])
    group, dtype = _group(q, np.asarray(K)), _result_type(Q)
    dk, dv = (
        x.reshape(len(x), x.shape[1] // group, group, *x.shape[2:]).sum(2) for x in (d_dots.mT @ q, weights.mT @ do)
    )
    return (d_dots @ _for_each_head(K, q)).astype(dtype), dk.astype(dtype), dv.astype(dtype)


class FmhaValidator:
    def __init__(self, rtol: float = 1e-2, atol: float = 1e-2) -> None:
        self.rtol, self.atol = rtol, atol

    def check(self, output: ArrayLike, reference: ArrayLike) -> tuple[bool, float, float]:
        """Whether they are close, and the largest absolute and relative errors. Equal infinities have no error."""
        got, expected = np.broadcast_arrays(np.asarray(output, np.float32), np.asarray(reference, np.float32))
        with np.errstate(invalid="ignore"):
            error = np.where(got == expected, 0, np.abs(got - expected))
            relative = error / (np.abs(expected) + 1e-6)
        is_close = np.allclose(got, expected, self.rtol, self.atol)
        return bool(is_close), float(error.max(initial=0)), float(relative.max(initial=0))


def _float32_to_bf16(a: ArrayLike) -> np.ndarray:
    """The bits of each number, truncated. The runner rounds to nearest instead."""
    return (np.asarray(a, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _bf16_to_float32(a: ArrayLike) -> np.ndarray:
    return (np.asarray(a, np.uint32) << 16).view(np.float32)


def _weights(q: np.ndarray, k: np.ndarray, scale: float, mask_type: int) -> np.ndarray:
    scores = scale * q @ k.mT
    rows, keys = scores.shape[-2:]
    if (mask := canonical("mask", mask_type)) != "no":
        scores = np.where(np.tri(rows, keys, 0 if mask == "top_left" else keys - rows, bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return np.asarray(weights / np.where(total == 0, 1, total))


def _group(q: np.ndarray, k: np.ndarray) -> int:
    if q.shape[1] % k.shape[1]:
        raise ArgumentError(f"query heads must be a multiple of KV heads, but there are {q.shape[1]} and {k.shape[1]}")
    return int(q.shape[1] // k.shape[1])


def _for_each_head(keys: ArrayLike, q: np.ndarray) -> np.ndarray:
    return np.repeat(_wide(keys), _group(q, np.asarray(keys)), 1)


def _wide(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, np.float64)


def _result_type(q: ArrayLike) -> type[np.floating[Any]]:
    return np.float64 if np.asarray(q).dtype == np.float64 else np.float32
