"""`flash_attn_with_kvcache`: an append, and then attention over the cache."""

from __future__ import annotations

from importlib import resources
from typing import Any

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError
from ckdsl.flash_attn.extras import extra_options
from ckdsl.torch import Attention, append_kv, flash
from ckdsl.torch.functions import PLAIN

_PADDED = Attention(keys_fn=ckdsl.load(str(resources.files(__package__) / "padding.ckd"))["after_padding"])


@torch.no_grad()  # type: ignore[untyped-decorator]
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **extras: Any,
) -> Any:
    """Writes `k` and `v` into the cache after `cache_seqlens` tokens, a count that includes `cache_leftpad`."""
    _check(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens)
    if block_table is not None and cache_batch_idx is not None:
        raise ArgumentError("'cache_batch_idx' picks rows of a dense cache, so it does not go with 'block_table'")
    options = flash.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= extra_options(extras, block_table is not None) | {"num_splits": num_splits or None, "return_lse": True}
    if cache_seqlens is None and block_table is not None:
        cache_seqlens = block_table.shape[1] * k_cache.shape[1]
    lengths = cache_seqlens
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = torch.full((len(q),), lengths, dtype=torch.int32, device=q.device)
    if block_table is None and cache_batch_idx is None:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    q = q.transpose(1, 2)

    if k is not None and v is not None and lengths is not None:
        appending = {"cache_batch_idx": cache_batch_idx, "arch": options.get("arch")}
        if rotary_cos is not None:
            q = q.clone()  # it is rotated in place
            appending |= {"rope": "interleaved" if rotary_interleaved else "half", "cos": rotary_cos, "sin": rotary_sin}
            appending |= {"q": q, "mask": None if options["window"] is None else "bottom_right"}
        append_kv(k.transpose(1, 2), v.transpose(1, 2), k_cache, v_cache, block_table, lengths, **appending)
        lengths = lengths + k.shape[1]

    functions = PLAIN if cache_leftpad is None else _PADDED
    if cache_leftpad is not None:
        options["leftpad"] = cache_leftpad.int()
    if block_table is None:
        options |= {"seqlens_k": lengths, "cache_batch_idx": cache_batch_idx}
        o, lse = functions.attention(q, k_cache.transpose(1, 2), v_cache.transpose(1, 2), **options)
    else:
        o, lse = functions.attention_paged(q, k_cache, v_cache, block_table, lengths, **options)
    o = o.transpose(1, 2).contiguous()
    return (o, flash.public_lse(lse)) if return_softmax_lse else o


def _check(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, cos: Any, sin: Any, lengths: Any) -> None:
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if not (isinstance(x, Tensor) and x.ndim == 4) and not (x is None and name in ("k", "v")):
            raise ArgumentError(f"'{name}' must be a tensor with the axes [B, S, H, D]")
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ArgumentError("'k' and 'v' go together, and so do 'rotary_cos' and 'rotary_sin'")
    if k is None and cos is not None:
        raise ArgumentError("'rotary_cos' and 'rotary_sin' need new keys to append, in 'k'")
    if k is not None and lengths is None:
        raise ArgumentError("to append 'k' and 'v', pass 'cache_seqlens'")
    if k is not None and k.dtype != k_cache.dtype:
        raise ArgumentError(f"'k' is {k.dtype}, and must have the cache's type, {k_cache.dtype}")
