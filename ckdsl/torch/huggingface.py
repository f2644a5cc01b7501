"""ckdsl as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError, one_of
from ckdsl.torch.functions import attention, attention_varlen


def register_with_transformers(name: str = "ckdsl", *, arch: str | None = None) -> str:
    """Lets models take `attn_implementation=name`, and gives that name."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask, sdpa_mask

    if arch is not None:
        one_of("arch", arch, ckdsl.ARCHS)

    def make_mask(**given: Any) -> Tensor | None:
        contract = _contract(type(given.get("config")))
        if contract == "eager":
            return eager_mask(**given)
        may_skip = contract == "sdpa" and _is_aligned(**given)
        return sdpa_mask(**given | ({} if may_skip else {"allow_is_causal_skip": False}))

    AttentionInterface.register(name, functools.partial(_attend, arch))
    AttentionMaskInterface.register(name, make_mask)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _contract(config_class: type) -> str:
    """What the models of a config were written for, which settles the masks that they can be given.

    "sdpa": boolean masks, or none where a layer's `is_causal` says it all. "flex": boolean masks, but `is_causal` may
    be wrong. "eager": they may compute with their masks, so those must be eager's own.
    """
    from transformers import PreTrainedModel

    models, pending = [], [PreTrainedModel]
    while pending:
        model = pending.pop()
        pending += model.__subclasses__()
        if model.config_class is config_class:
            models.append(model)
    if any(model._supports_sdpa for model in models):
        return "sdpa"
    return "flex" if any(model._supports_flex_attn for model in models) else "eager"


def _is_aligned(q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **_: Any) -> bool:
    """Whether the last query is the last key, as it is taken to be with no mask. In a static cache it may not be."""
    return q_length == kv_length or (not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length)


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
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Padding, windows and chunks come in the mask. `s_aux` is a sink for each head.

    As in flash attention, `cu_seq_lens_q` and `cu_seq_lens_k` divide the batch's tokens, end to end, into documents.
    """
    if others.get("block_indices") is not None:
        raise ArgumentError("this model's block-sparse attention needs attn_implementation='sdpa' or 'eager'")
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "bias": position_bias, "sink_logits": s_aux}
    options |= {"return_lse": True, "arch": arch}
    if attention_mask is None:
        options["mask"] = "bottom_right" if _is_causal(module, is_causal) else None
    elif attention_mask.dtype == torch.bool:
        options["visible"] = attention_mask
    else:
        options["bias"] = attention_mask if position_bias is None else position_bias + attention_mask
    if query.shape[0] == 1:  # learned queries serve a whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        o, lse = attention(query, key, value, **options)
    elif attention_mask is None and position_bias is None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        o, lse = attention_varlen(q, k, v, cu_seq_lens_q.int(), cu_seq_lens_k.int(), **options)
        tokens = query.shape[0], query.shape[2]
        o, lse = o.unflatten(0, tokens).transpose(1, 2), lse.unflatten(1, tokens).transpose(0, 1)
    else:
        together = _documents(query, cu_seq_lens_q)[:, None, :, None] == _documents(key, cu_seq_lens_k)[:, None, None]
        options["visible"] = together & options["visible"] if "visible" in options else together
        o, lse = attention(query, key, value, **options)
    if sinks is not None:  # one for each row
        o = (o * torch.sigmoid(lse[..., None] - sinks)).to(o.dtype)
    return o.transpose(1, 2).contiguous(), None


def _is_causal(module: Any, is_causal: bool | None) -> bool:
    """For a layer that is given no mask. Only sdpa's causal masks are ever left out."""
    if hasattr(module, "config") and _contract(type(module.config)) != "sdpa":
        return False
    return bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal


def _documents(x: Tensor, starts: Tensor) -> Tensor:
    """For [B, H, S, D], each token's document, as [B, S]."""
    tokens = torch.arange(x.shape[0] * x.shape[2], device=x.device).view(x.shape[0], -1)
    return torch.bucketize(tokens, starts.to(tokens), right=True)
