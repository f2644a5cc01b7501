"""Attention with other scores and masks, beside compiled FlexAttention."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

import ckdsl
from ckdsl.bench.attention import MaskMod, Reference, ScoreMod, Shape, causal
from ckdsl.bench.case import Goal, Limit, Tensor, Trial, Work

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
    def capped(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return SOFT_CAP * torch.tanh(s * (1 / SOFT_CAP))

    return _Form({"softcap": SOFT_CAP, **shape.options}, shape.mask, capped)


def _alibi(shape: Shape, device: str) -> _Form:
    slopes = torch.as_tensor(ckdsl.alibi_slopes(shape.heads), device=device)

    def sloped(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return s + slopes[h] * (j - i)

    return _Form({"alibi": slopes, "mask": "top_left"}, causal, sloped)


def _window(shape: Shape, device: str) -> _Form:
    left = shape.length // 4

    def near(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j <= left)

    return _Form({"window": (left, 0)}, near)


def _documents(shape: Shape, device: str) -> _Form:
    cuts = torch.randint(shape.length, (shape.batch, DOCUMENTS - 1), generator=torch.Generator().manual_seed(0))
    marks = torch.zeros(shape.batch, shape.length, dtype=torch.int64).scatter(1, cuts, cuts)
    begin = marks.cummax(1).values.int().to(device)

    def same_document(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (begin[b, i] <= j)

    mask_fn, keys_fn = (functions()[name].bind(begin=begin) for name in ("same_document", "document_keys"))
    return _Form({"mask": "top_left", "mask_fn": mask_fn, "keys_fn": keys_fn}, same_document)


KINDS = {"softcap": _softcap, "window": _window, "alibi": _alibi, "documents": _documents}


@dataclass(frozen=True)
class Variant:
    kind: str
    shape: Shape
    goals: ClassVar[tuple[Goal, ...]] = (VARIANTS,)
    limit: ClassVar[Limit] = "compute"

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.shape}"

    def trial(self, device: str) -> Trial:
        shape, form = self.shape, KINDS[self.kind](self.shape, device)
        q, k, v, o = shape.tensors(4, device)

        def make_baseline() -> Work:
            from torch.nn.attention.flex_attention import create_block_mask, flex_attention

            torch.compiler.reset()  # or after a few cases it would give up compiling, and run eagerly
            blocks = form.mask and create_block_mask(form.mask, shape.batch, None, shape.length, shape.length, device)
            compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
            return partial(compiled, q, k, v, score_mod=form.score, block_mask=blocks)

        call = partial(ckdsl.attention, q, k, v, out=o, **form.options)
        operations = 4 * shape.heads * shape.size * self._visible_pairs(form.mask, device)
        return Trial(call, [o], Reference(q, k, v, form.mask, form.score).check, operations, "Flex", make_baseline)

    def _visible_pairs(self, mask: MaskMod | None, device: str) -> int:
        if mask is None:
            return self.shape.batch * self.shape.length**2
        tokens = torch.arange(self.shape.length, device=device)
        return sum(int(mask(b, 0, tokens[:, None], tokens[None]).sum()) for b in range(self.shape.batch))
