"""Rotary embedding under flash-attn's names, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ckdsl.torch.flash import sequence_positions


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,  # only sizes flash-attn's grid
) -> Tensor:
    """Rotates the first channels of [B, S, H, D] or [total, H, D], by tables [positions, rotary_dim / 2]."""
    if cu_seqlens is None:
        sequences, positions = torch.arange(len(x), device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)
    else:
        sequences, positions = sequence_positions(cu_seqlens, len(x))
    positions = positions + (seqlen_offsets[sequences] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    cos, sin, pairs = cos[positions].unsqueeze(-2).float(), sin[positions].unsqueeze(-2).float(), cos.shape[-1]
    axis = -1 if interleaved else -2
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(-2)
    result = x if inplace else x.clone()
    result[..., : 2 * pairs] = rotated
    return result


apply_rotary_emb_func = apply_rotary_emb
