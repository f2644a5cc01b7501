"""ckdsl as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError, one_of
from ckdsl.torch import continuous_batching
from ckdsl.torch.compact_masks import CompactMask, compact_mask, is_aligned, label_mask_functions
from ckdsl.torch.functions import Attention, attention, attention_varlen
from ckdsl.torch.visibility import visibility_module

Starts = tuple[Tensor, Tensor]  # of the documents' queries, and of their keys
_BY_RUNS: list[Attention] = []  # made on registering, which is outside compiled code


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
        # With no mask, the last query is taken to be the last key.
        may_skip = contract == "sdpa" and (given["q_length"] == given["kv_length"] or is_aligned(**given))
        given |= {} if may_skip else {"allow_is_causal_skip": False}
        if _needs_no_mask(**given):
            return None
        compact = compact_mask(**given) if "mask_function" in given else None
        return sdpa_mask(**given) if compact is None else compact

    if not _BY_RUNS:
        module = visibility_module()
        _BY_RUNS.append(Attention(mask_fn=module["in_run"], keys_fn=module["keys_in_runs"]))
    AttentionInterface.register(name, functools.partial(_attend, arch))
    AttentionMaskInterface.register(name, make_mask)
    label_mask_functions()
    continuous_batching.admit(name)
    return name


def _needs_no_mask(
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> bool:
    """As `sdpa_mask` decides."""
    from transformers.masking_utils import (
        _ignore_bidirectional_mask_sdpa,
        _ignore_causal_mask_sdpa,
        prepare_padding_mask,
    )

    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if allow_is_causal_skip and _ignore_causal_mask_sdpa(padding, q_length, kv_length, q_offset, kv_offset, local_size):
        return True
    return allow_is_bidirectional_skip and _ignore_bidirectional_mask_sdpa(padding, kv_length, local_size)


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
    if attention_mask is None and "write_index" in others:
        given = {**others, "cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
        return continuous_batching.attend(query, key, value, given, options), None
    if query.shape[0] == 1:  # learned queries serve a whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    starts = None if cu_seq_lens_q is None or cu_seq_lens_k is None else (cu_seq_lens_q, cu_seq_lens_k)
    if attention_mask is None:
        options["mask"] = "bottom_right" if _is_causal(module, is_causal) else None
        o, lse = _by_documents(query, key, value, starts, options)
    elif isinstance(attention_mask, CompactMask) and attention_mask.shape == (
        len(query),
        1,
        query.shape[2],
        key.shape[2],
    ):
        o, lse = _under_compact_mask(query, key, value, attention_mask, starts, options)
    else:
        attention_mask = attention_mask.square() if isinstance(attention_mask, CompactMask) else attention_mask
        if attention_mask.dtype == torch.bool:
            options["visible"] = attention_mask
        else:
            options["bias"] = attention_mask if position_bias is None else position_bias + attention_mask
        o, lse = _by_documents(query, key, value, starts, options)
    if sinks is not None:  # one for each row
        o = (o * torch.sigmoid(lse[..., None] - sinks)).to(o.dtype)
    return o.transpose(1, 2).contiguous(), None


def _under_compact_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: CompactMask, starts: Starts | None, options: dict[str, Any]
) -> Any:
    has_band, padding, runs = mask.left is not None or mask.right is not None, mask.padding, mask.runs
    options["window"] = (mask.left, mask.right) if has_band else None
    is_whole = mask.is_aligned and padding is None and q.shape[2] == k.shape[2] and options["bias"] is None
    if is_whole and runs is None:
        return _by_documents(q, k, v, starts, options)
    if is_whole and mask.starts is not None:
        # A boundary that both name makes an empty sequence.
        merged = mask.starts if starts is None else torch.cat([mask.starts, starts[0].int()]).msort()
        return _by_documents(q, k, v, (merged, merged), options)
    if has_band and not mask.is_aligned:
        options["seqlens_k"] = (mask.diagonal + q.shape[2]).clamp(max=k.shape[2]).int().expand(len(q))
    if starts is not None:
        runs = _within_documents(runs, q, k, starts)
    if runs is None:
        return attention(q, k, v, visible=None if padding is None else padding[:, None, None], **options)
    return _BY_RUNS[0].attention(q, k, v, runs=runs, padding=padding, **options)


def _by_documents(q: Tensor, k: Tensor, v: Tensor, starts: Starts | None, options: dict[str, Any]) -> Any:
    if starts is None:
        return attention(q, k, v, **options)
    if options["bias"] is not None or "visible" in options:
        runs, keys = _within_documents(None, q, k, starts)[:, None], torch.arange(k.shape[2], device=k.device)
        together = (runs[..., :1] <= keys) & (keys < runs[..., 1:])
        options["visible"] = together & options["visible"] if "visible" in options else together
        return attention(q, k, v, **options)
    tokens = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    o, lse = attention_varlen(q, k, v, starts[0].int(), starts[1].int(), **options)
    return o.unflatten(0, tokens).transpose(1, 2), lse.unflatten(1, tokens).transpose(0, 1)


def _within_documents(runs: Tensor | None, q: Tensor, k: Tensor, starts: Starts) -> Tensor:
    """[B, Sq, 2]: the part of each row's run that lies in its own document."""
    tokens = torch.arange(len(q) * q.shape[2], device=q.device).view(len(q), -1)
    documents = torch.bucketize(tokens, starts[0][1:-1].to(tokens), right=True)
    bounds = starts[1].to(tokens)[torch.stack([documents, documents + 1], -1)]
    bounds = (bounds - k.shape[2] * torch.arange(len(q), device=q.device)[:, None, None]).clamp(0, k.shape[2]).int()
    if runs is None:
        return bounds
    return torch.stack([runs[..., 0].maximum(bounds[..., 0]), runs[..., 1].minimum(bounds[..., 1])], -1)


def _is_causal(module: Any, is_causal: bool | None) -> bool:
    """For a layer that is given no mask. Only sdpa's causal masks are ever left out."""
    if hasattr(module, "config") and _contract(type(module.config)) != "sdpa":
        return False
    return bool(getattr(module, "is_causal", True)) if is_causal is None else is_causal
