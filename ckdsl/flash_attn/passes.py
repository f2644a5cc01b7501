"""The forward and the backward apart, with no autograd. flash-attn calls these private, but ring and context-parallel
packages import them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ckdsl.errors import ArgumentError
from ckdsl.torch import flash


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Any:
    options = flash.score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(q, k, v, None, options, dropout_p, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,  # rows outside every sequence are always 0
) -> Any:
    if leftpad_k is not None:
        raise ArgumentError("'leftpad_k' is not taken; add it to the starts in 'cu_seqlens_k', and pass 'seqused_k'")
    options = flash.score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    packing = flash.Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, block_table)
    return _forward(q, k, v, packing, options, dropout_p, return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    options = flash.score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= flash.same_dropout(dropout_p, rng_state) | {"deterministic": deterministic}
    return _backward((dout, q, k, v, out, softmax_lse), (dq, dk, dv), None, options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = flash.score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= flash.same_dropout(dropout_p, rng_state) | {"deterministic": deterministic}
    return _backward(
        (dout, q, k, v, out, softmax_lse), (dq, dk, dv), flash.Packing(cu_seqlens_q, cu_seqlens_k), options
    )


@torch.no_grad()  # type: ignore[untyped-decorator]
def _forward(
    q: Tensor, k: Tensor, v: Tensor, packing: flash.Packing | None, options: dict[str, Any], rate: float, shows: bool
) -> tuple[Tensor, ...]:
    dropout, rng_state = flash.draw_dropout(rate, q)
    out, lse = flash.forward(q, k, v, packing, **options, **dropout)
    weights = flash.signed_weights(q, k, packing, **options, **dropout) if shows else q.new_empty(0)
    return out, flash.public_lse(lse), weights, rng_state


@torch.no_grad()  # type: ignore[untyped-decorator]
def _backward(
    tensors: tuple[Tensor, ...], into: tuple[Any, ...], packing: flash.Packing | None, options: dict[str, Any]
) -> Tensor:
    """Gives sum(dout * out) for each row, laid out as the log-sum-exp is."""
    dout, q, k, v, out, lse = tensors
    for destination, gradient in zip(into, flash.backward(dout, q, k, v, out, lse, packing, **options), strict=True):
        if destination is not None:
            destination.copy_(gradient)
    return (dout.float() * out).sum(-1).mT
