"""torch's `scaled_dot_product_attention`: brings its many shapes into the library's one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ckdsl.errors import ArgumentError
from ckdsl.torch.functions import attention, attention_varlen, autocast
from ckdsl.torch.visibility import check_broadcast

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    arch: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`. With an AMD `arch`, CPU tensors run in the emulator."""
    q, k, v = autocast(query), autocast(key), autocast(value)
    _check(q, k, v, dropout_p, enable_gqa)
    options: dict[str, Any] = {"scale": scale, "dropout": dropout_p, "arch": arch}
    if isinstance(attn_mask, CausalBias):
        if is_causal:
            raise ArgumentError("a CausalBias is a causal mask already, so 'is_causal' must be False")
        options["mask"] = "top_left" if attn_mask.variant == CausalVariant.UPPER_LEFT else "bottom_right"
        attn_mask = None
    elif is_causal:
        options["mask"] = "top_left"
    if q.is_nested or k.is_nested or v.is_nested:
        return _jagged(q, k, v, attn_mask, enable_gqa, options)

    leading = _leading_shape(q, k, v, enable_gqa)
    shape = (*leading, q.shape[-2], v.shape[-1])
    if attn_mask is not None:
        attn_mask = autocast(attn_mask)
        _check_mask(attn_mask, (*leading, q.shape[-2], k.shape[-2]))
    if dropout_p == 1 or math.prod(shape) == 0:
        # Empty sums give each input its gradient of zero.
        inputs = [x for x in (q, k, v, attn_mask) if x is not None]
        return q.new_zeros(shape) + sum([x.unsqueeze(0)[:0].sum(dtype=q.dtype) for x in inputs])
    if q.shape[-1] == 0:
        q, k = torch.nn.functional.pad(q, (0, 1)), torch.nn.functional.pad(k, (0, 1))

    batch, heads = leading[:-1], leading[-1] if leading else 1
    # Keys and values that are shared by heads stay shared, as a GQA group.
    kv_heads = _heads(k) if _heads(k) == _heads(v) else heads
    if attn_mask is not None:
        is_shared = all(extent == 1 for extent in attn_mask.shape[:-3])
        attn_mask = _four_axes(attn_mask, [1] * len(batch) if is_shared else batch, _heads(attn_mask))
        options["visible" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    k, v = _four_axes(k, batch, kv_heads), _four_axes(v, batch, kv_heads)
    o = attention(_four_axes(q, batch, heads), k, v, **options)
    return o if len(shape) == 4 else o.reshape(shape)


def _check(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, enable_gqa: bool) -> None:
    fewest = 3 if enable_gqa else 2
    for name, x in (("query", q), ("key", k), ("value", v)):
        if not isinstance(x, Tensor):
            raise ArgumentError(f"'{name}' must be a tensor, not {type(x).__name__}")
        if x.ndim < fewest:
            raise ArgumentError(f"'{name}' must have at least {fewest} axes, but its shape is {tuple(x.shape)}")
    if q.dtype not in _TYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        raise ArgumentError(
            f"query, key and value must all be float32, float16 or bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if k.device != q.device or v.device != q.device:
        raise ArgumentError(f"query, key and value must be on one device, not {q.device}, {k.device} and {v.device}")
    if q.shape[-1] != k.shape[-1]:
        raise ArgumentError(f"'query' has {q.shape[-1]} channels, and 'key' has {k.shape[-1]}")
    if not 0 <= dropout_p <= 1:
        raise ArgumentError(f"'dropout_p' must be from 0 to 1, not {dropout_p}")


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    if not isinstance(mask, Tensor) or (mask.dtype != torch.bool and mask.dtype not in _TYPES):
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ArgumentError(f"'attn_mask' must be a tensor of bool, float32, float16 or bfloat16, not {kind}")
    check_broadcast("attn_mask", mask, scores)


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's axes before its rows. The last of them counts as the heads."""
    shapes = [tuple(x.shape[:-2]) for x in (q, k, v)]
    if enable_gqa:
        heads = _heads(q)
        if any(other != heads and (other == 0 or heads % other != 0) for other in (_heads(k), _heads(v))):
            raise ArgumentError(
                f"the key's {_heads(k)} heads and the value's {_heads(v)} must divide the query's {heads}"
            )
        shapes = [(*shape[:-1], heads) for shape in shapes]
    if k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"'key' has {k.shape[-2]} tokens, and 'value' has {v.shape[-2]}")
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        hint = "" if enable_gqa else "; heads are shared only with enable_gqa=True"
        raise ArgumentError(f"the leading axes {', '.join(map(str, shapes))} do not broadcast{hint}") from None


def _four_axes(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """A view, unless several batch axes cannot be merged or groups of heads must be repeated."""
    if _heads(x) != 1 and _heads(x) != heads:
        x = x.repeat_interleave(heads // _heads(x), -3)
    matrix = (1, 1, *x.shape)[-2:]
    shape = (math.prod(batch), heads, *matrix)
    is_ready = len(batch) == 1 and x.ndim == 4 and x.shape == shape
    return x if is_ready else x.expand(*batch, heads, *matrix).reshape(shape)


def _jagged(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    """Nested tensors [B, H, tokens, D] are packed sequences."""
    if mask is not None or any(x.layout != torch.jagged or x.ndim != 4 for x in (q, k, v)):
        raise ArgumentError("nested tensors must all be jagged, with the axes [B, H, tokens, D], and take no mask")
    _leading_shape(q, k, v, enable_gqa)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    for name, x in (("seqlens_q", q), ("seqlens_k", k)):
        options[name] = None if x.lengths() is None else x.lengths().int()
    o = attention_varlen(q.values(), k.values(), v.values(), q.offsets().int(), k.offsets().int(), **options)
    return torch.nested.nested_tensor_from_jagged(o, q.offsets(), q.lengths()).transpose(1, 2)
