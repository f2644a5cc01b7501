"""Attention with other scores and masks, beside compiled FlexAttention."""

from __future__ import annotations

import functools
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ckdsl
from ckdsl.bench.attention import MaskMod, Reference, ScoreMod, Shape, causal
from ckdsl.bench.case import Case, Goal, Tensor, Trial, Work

VARIANTS = Goal("variants", 1.25)
SOFT_CAP = 30.0
DOCUMENTS = 4  # in each row


class _Form(NamedTuple):
    """One variant, as ckdsl's options and as FlexAttention's functions."""

    options: dict[str, Any]
    mask: MaskMod | None
    score: ScoreMod | None = None


@functools.cache
def functions() -> ckdsl.Module:
    return ckdsl.load(Path(__file__).with_name("functions.ckd"))


def _softcap(shape: Shape, device: str) -> _Form:
    options = {"softcap": SOFT_CAP, **shape.options}
    return _Form(options, shape.mask, lambda s, b, h, i, j: SOFT_CAP * torch.tanh(s * (1 / SOFT_CAP)))


def _alibi(shape: Shape, device: str) -> _Form:
    slopes = torch.as_tensor(ckdsl.alibi_slopes(shape.model.heads), device=device)
    return _Form({"alibi": slopes, "mask": "top_left"}, causal, lambda s, b, h, i, j: s + slopes[h] * (j - i))


def _window(shape: Shape, device: str) -> _Form:
    left = shape.length // 4
    return _Form({"window": (left, 0)}, lambda b, h, i, j: (j <= i) & (i - j <= left))


def document_starts(shape: Shape, count: int, device: str) -> Tensor:
    """For each token, with so many documents in each entry."""
    cuts = torch.randint(shape.length, (shape.batch, count - 1), generator=torch.Generator().manual_seed(0))
    marks = torch.zeros(shape.batch, shape.length, dtype=torch.int64).scatter(1, cuts, cuts)
    return marks.cummax(1).values.int().to(device)


def _documents(shape: Shape, device: str) -> _Form:
    begin = document_starts(shape, DOCUMENTS, device)
    mask_fn, keys_fn = (functions()[name].bind(begin=begin) for name in ("same_document", "document_keys"))
    options = {"mask": "top_left", "mask_fn": mask_fn, "keys_fn": keys_fn}
    return _Form(options, lambda b, h, i, j: (j <= i) & (begin[b, i] <= j))


KINDS = {"softcap": _softcap, "window": _window, "alibi": _alibi, "documents": _documents}


def variant(kind: str, shape: Shape) -> Case:
    """Its trial is no closure, as it goes to a worker."""
    return Case(f"{kind}-{shape}", (VARIANTS,), partial(_trial, kind, shape), compiles_baseline=True)


def compiled_flex(shape: Shape, mask: MaskMod | None, device: str) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or after a few cases it would give up compiling, and run eagerly
    blocks = mask and create_block_mask(mask, shape.batch, None, shape.length, shape.length, device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return partial(compiled, block_mask=blocks, enable_gqa=shape.model.heads > shape.model.kv_heads)


def _trial(kind: str, shape: Shape, device: str) -> Trial:
    options, mask, score = KINDS[kind](shape, device)
    q, k, v, o = shape.tensors("qkvo", device)

    def make_baseline() -> Work:
        return partial(compiled_flex(shape, mask, device), q, k, v, score_mod=score)

    tokens, pairs = torch.arange(shape.length, device=device), shape.batch * shape.length**2
    if mask:
        pairs = sum(int(mask(b, 0, tokens[:, None], tokens[None]).sum()) for b in range(shape.batch))
    call, operations = partial(ckdsl.attention, q, k, v, out=o, **options), shape.operations(pairs)
    return Trial(call, [o], Reference(q, k, v, mask, score).check, operations, "Flex", make_baseline)
