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
    from transformers.masking_utils import eager_mask, sdpa_mask

    if arch is not None and arch not in ckdsl.ARCHS:
        raise ArgumentError(f"there is no arch {arch!r}; there are {', '.join(ckdsl.ARCHS)}")

    def make_mask(**given: Any) -> Tensor | None:
        if not _allows_other_masks(type(given.get("config"))):
            return eager_mask(**given | {"allow_is_bidirectional_skip": False})
        return sdpa_mask(**given | ({} if _is_aligned(**given) else {"allow_is_causal_skip": False}))

    AttentionInterface.register(name, functools.partial(_attend, arch))
    AttentionMaskInterface.register(name, make_mask)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_other_masks(config_class: type) -> bool:
    """Models written for eager attention alone compute with their mask, so it must be additive, and never left out."""
    from transformers import PreTrainedModel

    models, pending = [], [PreTrainedModel]
    while pending:
        model = pending.pop()
        pending += model.__subclasses__()
        if model.config_class is config_class:
            models.append(model)
    return any(model._supports_sdpa or model._supports_flex_attn for model in models)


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
