"""flash-attn 2's functions. Tensors are [B, S, H, D], or [total, H, D] if they are packed.

Each also takes FlashAttention-3's `q_descale`, `k_descale` and `v_descale`, and ckdsl's `arch`, by keyword.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ckdsl.errors import ArgumentError
from ckdsl.flash_attn.extras import extra_options
from ckdsl.flash_attn.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from ckdsl.flash_attn.passes import _flash_attn_backward as _flash_attn_backward
from ckdsl.flash_attn.passes import _flash_attn_forward as _flash_attn_forward
from ckdsl.flash_attn.passes import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from ckdsl.flash_attn.passes import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from ckdsl.torch import flash
from ckdsl.torch.functions import dropout_options

_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """Gives `out`, or with `return_attn_probs` also the log-sum-exp and the weights that dropout signs."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs, extras)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`qkv` is [B, S, 3, H, D]."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unpacked("qkv", qkv, 5)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs, extras)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`kv` is [B, Sk, 2, Hk, D]."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unpacked("kv", kv, 5)
    return _attend(q, k, v, None, scores, dropout_p, deterministic, return_attn_probs, extras)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **extras: Any,
) -> Any:
    """With `block_table`, `k` and `v` are pools of pages, [pages, page, Hk, D]."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    packing = flash.Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=block_table)
    return _attend(q, k, v, packing, scores, dropout_p, deterministic, return_attn_probs, extras)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`qkv` is [total, 3, H, D]."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unpacked("qkv", qkv, 4)
    packing = flash.Packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(q, k, v, packing, scores, dropout_p, deterministic, return_attn_probs, extras)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`kv` is [total_k, 2, Hk, D]."""
    scores = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unpacked("kv", kv, 4)
    packing = flash.Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, packing, scores, dropout_p, deterministic, return_attn_probs, extras)


def _unpacked(name: str, x: Tensor, rank: int) -> Any:
    if not isinstance(x, Tensor) or x.ndim != rank or x.shape[-3] != len(name):
        raise ArgumentError(
            f"'{name}' must be a tensor with the axes [{'B, S' if rank == 5 else 'total'}, {len(name)}, H, D]"
        )
    return x.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: flash.Packing | None,
    options: dict[str, Any],
    dropout_p: float,
    deterministic: bool,
    gives_more: bool,
    extras: dict[str, Any],
) -> Any:
    is_paged = packing is not None and packing.block_table is not None
    options = {**options, **extra_options(extras, is_paged), **dropout_options(dropout_p, None, q)}
    out, lse = flash.forward(q, k, v, packing, deterministic=deterministic, **options)
    if not gives_more:
        return out
    return out, flash.public_lse(lse), flash.signed_weights(q, k, packing, **options) if dropout_p else q.new_empty(0)
