"""Attention in flash attention's terms, which flash-attn and torch's own operators share.

Tensors are [B, S, H, D] or packed, a causal diagonal ends at the bottom right, and a row that sees nothing has a
log-sum-exp of +inf.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckdsl.errors import ArgumentError
from ckdsl.torch.functions import attention, attention_paged, attention_varlen, dropout_options

WEIGHTS_AT_ONCE = 128  # keys; flash-attn also pads the weights that it gives to a multiple of this


class Packing(NamedTuple):
    starts_q: Tensor
    starts_k: Tensor | None
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None
    used_k: Tensor | None = None
    block_table: Tensor | None = None


def score_options(
    scale: float | None, causal: bool, window: Sequence[int | None], softcap: float = 0.0, alibi: Tensor | None = None
) -> dict[str, Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ArgumentError(f"'window_size' must be a pair (left, right), not {window!r:.60}")
    left, right = [-1 if side is None else side for side in window]
    right = 0 if causal else right
    return {
        "scale": scale,
        "window": (left, right) if left >= 0 or right >= 0 else None,
        "softcap": softcap if softcap > 0 else None,
        "alibi": None if alibi is None else alibi.detach(),
    }


def draw_dropout(rate: float, q: Tensor) -> tuple[dict[str, Any], Tensor]:
    """The options, and the two words that flash attention calls its `rng_state`."""
    options = dropout_options(rate, None, q)
    return options, options["seed"].repeat(2) if rate else q.new_empty(2, dtype=torch.int64)


def same_dropout(rate: float, rng_state: Tensor | None) -> dict[str, Any]:
    if rate and rng_state is None:
        raise ArgumentError("with dropout, the backward needs the forward's 'rng_state'")
    return {"dropout": rate, "seed": rng_state.view(torch.int64)[0]} if rate and rng_state is not None else {}


def forward(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, **options: Any) -> tuple[Tensor, Tensor]:
    """`o`, and the library's own log-sum-exp."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        is_packed = packing is not None and (name == "q" or packing.block_table is None)
        if not isinstance(x, Tensor) or x.ndim != (3 if is_packed else 4):
            axes = "[total, H, D]" if is_packed else "[B, S, H, D]" if packing is None else "[pages, page, H, D]"
            raise ArgumentError(f"'{name}' must be a tensor with the axes {axes}")
    if packing is None:
        out = options.get("out")
        options["out"] = None if out is None else out.transpose(1, 2)
        o, lse = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), return_lse=True, **options)
        return o.transpose(1, 2).contiguous() if out is None else out, lse
    # These are only hints, and to read one from a tensor would wait for the GPU.
    for name, hint in (("max_seqlen_q", packing.max_seqlen_q), ("max_seqlen_k", packing.max_seqlen_k)):
        options[name] = None if isinstance(hint, Tensor) else hint
    if packing.block_table is None:
        options["seqlens_k"] = packing.used_k
        o, lse = attention_varlen(q, k, v, packing.starts_q, packing.starts_k, return_lse=True, **options)
    else:
        lengths, options["cu_seqlens_q"] = (
            packing.starts_k if packing.used_k is None else packing.used_k,
            packing.starts_q,
        )
        o, lse = attention_paged(q, k, v, packing.block_table, lengths, return_lse=True, **options)
    return o, lse


def backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, packing: Packing | None, **options: Any
) -> tuple[Tensor, ...]:
    """(dq, dk, dv), from flash attention's log-sum-exp."""
    given = {"do": do, "q": q, "k": k, "v": v, "o": o}
    options["lse"] = lse.masked_fill(lse == math.inf, -math.inf)
    if packing is not None:
        options |= {"cu_seqlens_q": packing.starts_q, "cu_seqlens_k": packing.starts_k}
        return tuple(torch.ops.ckdsl.attention_varlen_backward(**given, **options)[:3])
    found = torch.ops.ckdsl.attention_backward(**{name: x.transpose(1, 2) for name, x in given.items()}, **options)
    return tuple(x.transpose(1, 2) for x in found[:3])


def public_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)


@torch.no_grad()  # type: ignore[untyped-decorator]
def signed_weights(q: Tensor, k: Tensor, packing: Packing | None, **options: Any) -> Tensor:
    """[B, H, Sq, Sk], padded: the weights, with those that dropout drops negated. One-hot values pick them out."""
    if packing is None:
        queries, keys, positions = q.shape[1], k.shape[1], torch.arange(k.shape[1], device=k.device).expand(k.shape[:2])
    elif packing.block_table is not None or packing.starts_k is None:
        raise ArgumentError("the weights are not given for a paged cache")
    else:
        queries, keys = int(packing.max_seqlen_q), int(packing.max_seqlen_k)
        positions = sequence_positions(packing.starts_k, len(k))[1]
    columns = []
    for first in range(0, max(keys, 1), WEIGHTS_AT_ONCE):
        picked = positions[..., None, None] == torch.arange(first, first + WEIGHTS_AT_ONCE, device=k.device)
        v = picked.expand(*k.shape[:-1], -1).to(k.dtype).contiguous()
        kept, every = (forward(q, k, v, packing, **options | rate)[0] for rate in ({}, {"dropout": None}))
        columns.append(torch.where(kept == 0, -every, every))
    weights, batch = torch.cat(columns, -1), len(q) if packing is None else len(packing.starts_q) - 1
    padded = weights.new_zeros(batch, -(-queries // WEIGHTS_AT_ONCE) * WEIGHTS_AT_ONCE, *weights.shape[-2:])
    if packing is None:
        padded[:, :queries] = weights
    else:
        count = int(packing.starts_q[-1])
        padded[sequence_positions(packing.starts_q, count)] = weights[:count]
    return padded.transpose(1, 2).contiguous()


def sequence_positions(starts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each packed token, its sequence and its position there."""
    tokens = torch.arange(total, device=starts.device)
    sequences = torch.bucketize(tokens, starts[1:-1].long(), right=True)
    return sequences, tokens - starts[sequences]
