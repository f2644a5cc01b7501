"""ckdsl as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError
from ckdsl.torch.functions import attention


def register_with_transformers(name: str = "ckdsl", *, arch: str | None = None) -> str:
    """Lets models take `attn_implementation=name`, and gives that name."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    if arch is not None and arch not in ckdsl.ARCHS:
        raise ArgumentError(f"there is no arch {arch!r}; there are {', '.join(ckdsl.ARCHS)}")

    def make_mask(*, q_length: int, kv_length: int, allow_is_causal_skip: bool = True, **given: Any) -> Tensor | None:
        # No mask stands for a diagonal that ends at the last key, which that of a half-empty static cache does not.
        may_skip = allow_is_causal_skip and (q_length == kv_length or _is_last(q_length, kv_length, given))
        return sdpa_mask(q_length=q_length, kv_length=kv_length, allow_is_causal_skip=may_skip, **given)

    AttentionInterface.register(name, functools.partial(_attend, arch))
    AttentionMaskInterface.register(name, make_mask)
    return name


def _is_last(q_length: int, kv_length: int, given: dict[str, Any]) -> bool:
    """Whether the one query is the last of the keys. A static cache keeps its length in a tensor."""
    position = given.get("q_offset", 0)
    return q_length == 1 and isinstance(position, int) and position + 1 == given.get("kv_offset", 0) + kv_length


def _attend(
    arch: str | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Padding, windows, chunks and packed sequences all come in the mask. `s_aux` is a sink for each head."""
    if others.get("block_indices") is not None:
        raise ArgumentError("this model's block-sparse attention needs attn_implementation='sdpa' or 'eager'")
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "bias": position_bias, "sink_logits": s_aux}
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options["mask"] = "bottom_right" if is_causal else None
    elif attention_mask.dtype == torch.bool:
        options["visible"] = attention_mask
    else:
        options["bias"] = attention_mask if position_bias is None else position_bias + attention_mask
    if query.shape[0] == 1:  # learned queries serve a whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    o, lse = attention(query, key, value, return_lse=True, arch=arch, **options)
    if sinks is not None:  # one for each row
        o = (o * torch.sigmoid(lse[..., None] - sinks)).to(o.dtype)
    return o.transpose(1, 2).contiguous(), None
