"""Block-sparse attention, forward and backward, beside compiled FlexAttention with its own block mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

import ckdsl
from ckdsl.bench.attention import MaskMod, Reference, Shape, through_autograd
from ckdsl.bench.case import Case, Goal, Trial
from ckdsl.bench.variants import compiled_flex, document_starts, functions
from ckdsl.runtime.helper import Helper

FORWARD, BACKWARD = Goal("block-sparse forward", 1.3, 1.0), Goal("block-sparse backward", 1.1, 1.0)
BLOCK = 128  # as in functions.ckd


class Pattern(NamedTuple):
    name: str
    shape: Shape
    make: Callable[[Shape, str], tuple[Helper, MaskMod]]  # one mask in both forms. No closure, as it goes to a worker


def random_blocks(shape: Shape, percent: int) -> Pattern:
    """Causal, with the diagonal and random others: so many percent of all the blocks."""
    return Pattern(f"random{percent}", shape, partial(_random_blocks, percent))


def _random_blocks(percent: int, shape: Shape, device: str) -> tuple[Helper, MaskMod]:
    count = -(-shape.length // BLOCK)
    draws = torch.rand(shape.batch, count, count, generator=torch.Generator().manual_seed(percent))
    chosen = ((draws < percent / 50) | torch.eye(count, dtype=torch.bool)).to(device)
    return functions()["chosen_blocks"].bind(
        chosen=chosen
    ), lambda b, h, i, j: chosen[b, i // BLOCK, j // BLOCK] & (j <= i)


def documents(shape: Shape, count: int) -> Pattern:
    return Pattern("documents", shape, partial(_documents, count))


def _documents(count: int, shape: Shape, device: str) -> tuple[Helper, MaskMod]:
    begin = document_starts(shape, count, device)
    return functions()["causal_document"].bind(begin=begin), lambda b, h, i, j: (begin[b, i] <= j) & (j <= i)


def near_frames(shape: Shape, frame: int, reach: int) -> Pattern:
    """A video's tokens see the first frame, and those within `reach` of their own."""
    return Pattern("frames", shape, partial(_near_frames, frame, reach))


def _near_frames(frame: int, reach: int, shape: Shape, device: str) -> tuple[Helper, MaskMod]:
    ours = functions()["near_frames"].bind(frame=frame, reach=reach)
    return ours, lambda b, h, i, j: ((i // frame - j // frame).abs() <= reach) | (j < frame)


def case(pattern: Pattern, is_backward: bool) -> Case:
    name = f"{pattern.name}-{pattern.shape}{'-backward' * is_backward}"
    return Case(
        name, (BACKWARD if is_backward else FORWARD,), partial(_trial, pattern, is_backward), compiles_baseline=True
    )


def _trial(pattern: Pattern, is_backward: bool, device: str) -> Trial:
    shape = pattern.shape
    mask_fn, mask = pattern.make(shape, device)
    options = {"mask_fn": mask_fn, "block_mask": ckdsl.block_mask(mask_fn, shape.batch, 1, shape.length, shape.length)}
    do, q, k, v, o, dq, dk, dv = shape.tensors("oqkvoqkv", device)
    tokens, lse = torch.arange(shape.length, device=device), torch.empty(q.shape[:3], device=device)
    bands = [(b, rows[:, None]) for b in range(shape.batch) for rows in tokens.split(4096)]
    operations = shape.operations(sum(int(mask(b, 0, rows, tokens[None]).sum()) for b, rows in bands), is_backward)
    forward, reference = partial(ckdsl.attention, q, k, v, out=o, lse=lse, **options), Reference(q, k, v, mask)
    flex = cache(partial(compiled_flex, shape, mask, device))
    if not is_backward:
        return Trial(forward, [o], reference.check, operations, "Flex", lambda: partial(flex(), q, k, v))
    return Trial(
        partial(ckdsl.attention_backward, do, q, k, v, o, lse, dq=dq, dk=dk, dv=dv, **options),
        [dq, dk, dv],
        reference.gradient_check(do, lambda: o),
        operations,
        "Flex",
        lambda: through_autograd(flex(), do, q, k, v),
        [forward],
        reference.gradient_check(do, lambda: flex()(*(x.detach().requires_grad_() for x in (q, k, v)))),
    )
