"""Stands in for the kernels of torch's flash attention, after `activate_flash_attention_impl("ckdsl")`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from ckdsl.torch import flash


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    options = flash.score_options(scale, is_causal, (window_size_left, window_size_right), alibi=alibi_slopes)
    packing = None if cum_seq_q is None else flash.Packing(cum_seq_q, cum_seq_k, max_q, max_k, seqused_k, block_table)
    if packing is None:
        options["seqlens_k"] = seqused_k
    dropout, state = flash.draw_dropout(dropout_p, query)
    # Compiled graphs expect the strides of torch's own result.
    out = torch.empty_like(query) if out is None else out
    with torch.no_grad():
        lse = flash.forward(query, key, value, packing, **options, **dropout, num_splits=num_splits, out=out)[1]
    weights = (
        flash.signed_weights(query, key, packing, **options, **dropout) if return_debug_mask else query.new_empty(0)
    )
    return out, flash.public_lse(lse), state.view(torch.uint64), state.new_empty((), dtype=torch.uint64), weights


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _forward(*arguments, **options, out=out)[1]


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    options = flash.score_options(scale, is_causal, (window_size_left, window_size_right))
    options |= flash.same_dropout(dropout_p, rng_state)
    packing = flash.Packing(cum_seq_q, cum_seq_k) if query.ndim == 3 else None
    with torch.no_grad():
        found = flash.backward(grad_out, query, key, value, out, logsumexp, packing, **options)
    return tuple(map(_with_strides_of, found, (query, key, value)))


def _with_strides_of(gradient: Tensor, x: Tensor) -> Tensor:
    wanted = torch.empty_like(x)
    return gradient if gradient.stride() == wanted.stride() else wanted.copy_(gradient)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    lengths = q.shape[1], k.shape[1]
    o, lse, *rest = _forward(q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return o.transpose(1, 2), lse, None, None, *lengths, *rest


def _sdpa_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    given = [x.transpose(1, 2) for x in arguments[:5]] + list(arguments[5:])
    return tuple(x.transpose(1, 2) for x in _backward(*given, scale=scale))


_KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


class _Activation:
    """torch has no kernels of these names for the CPU, so ours replace nothing there."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name in filter(lambda name: hasattr(torch.ops.aten, name), _KERNELS):
            for device in ("CUDA", "CPU"):
                self._library.impl(name, torch.compiler.disable(_KERNELS[name]), device)

    def remove(self) -> None:
        self._library._destroy()


def register() -> None:
    register_flash_attention_impl("ckdsl", register_fn=_Activation)
