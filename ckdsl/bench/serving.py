"""One step of a serving engine: prefill, speculative tokens and decode together, over a paged cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

import ckdsl
from ckdsl.bench.attention import Reference
from ckdsl.bench.case import Case, Goal, Tensor, Trial, Work, native_fp8, normal, sample
from ckdsl.bench.models import Model

SERVING, LATENT, INVARIANT = Goal("serving", 1.05, 0.9), Goal("MLA", 1.0, 0.9), Goal("batch invariance", 1 / 1.2)
SAMPLED_SEQUENCES = 4
TABLE_TOKENS = 65536  # the model's limit, which is what an engine sizes its table by


def lognormal(count: int, median: int, sigma: float) -> list[int]:
    lengths = np.random.default_rng(count).lognormal(math.log(median), sigma, count)
    return [int(length) for length in lengths.clip(16, TABLE_TOKENS)]


@dataclass(frozen=True)
class Step:
    name: str
    model: Model
    queries: Sequence[int]  # of each sequence
    keys: Sequence[int]  # the queries' own among them
    page: int = 16

    @property
    def is_latent(self) -> bool:
        return self.model.size > 256


@dataclass(frozen=True)
class Batch:
    """A step's arrays. Its pages are shuffled through the pools."""

    step: Step
    q: Tensor
    k_pool: Tensor
    v_pool: Tensor
    table: Tensor
    lengths: Tensor
    starts: Tensor

    @staticmethod
    def of(step: Step, is_fp8: bool, device: str) -> Batch:
        model, counts = step.model, [-(-length // step.page) for length in step.keys]
        shape, dtype = (sum(counts), step.page, model.kv_heads), native_fp8(device) if is_fp8 else torch.bfloat16
        k_pool = normal((*shape, model.size), device, dtype)
        v_pool = (
            k_pool[..., : model.value_size] if step.is_latent else normal((*shape, model.value_size), device, dtype)
        )
        table = torch.zeros(len(counts), TABLE_TOKENS // step.page, dtype=torch.int32)
        for row, pages in zip(table, torch.randperm(sum(counts)).split(counts), strict=True):
            row[: len(pages)] = pages
        integers = partial(torch.tensor, dtype=torch.int32, device=device)
        q, starts = normal((sum(step.queries), model.heads, model.size), device), [0, *np.cumsum(step.queries)]
        return Batch(step, q, k_pool, v_pool, table.to(device), integers(step.keys), integers(starts))

    def check(self, o: Tensor) -> float:
        sequences = sample(len(self.lengths), SAMPLED_SEQUENCES, "cpu").tolist()
        return max(self._check_sequence(b, o) for b in sequences)

    def _check_sequence(self, b: int, o: Tensor) -> float:
        queries, keys, start = self.step.queries[b], self.step.keys[b], int(self.starts[b])
        pages = self.table[b, : -(-keys // self.step.page)].long()
        k, v = (x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1)[:keys] for x in (self.k_pool, self.v_pool))
        q, o, k, v = (x.transpose(0, 1)[None] for x in (self.q[start:][:queries], o[start:][:queries], k, v))
        return Reference(q, k, v, lambda _, h, i, j: j <= i + keys - queries).check(o)


# A name, and what makes its work.
Rival = tuple[str, Callable[[Batch], Work]]


def case(step: Step, is_fp8: bool, rival: Rival | None) -> Case:
    def trial(device: str) -> Trial:
        batch = Batch.of(step, is_fp8, device)
        name, make = rival or ("", None)
        return replace(_trial(batch), baseline_name=name, make_baseline=make and partial(make, batch))

    return Case(_name(step, is_fp8), (LATENT if step.is_latent else SERVING,), trial, "memory")


def invariant_case(step: Step, is_fp8: bool) -> Case:
    def trial(device: str) -> Trial:
        usual = _trial(Batch.of(step, is_fp8, device))
        call = partial(usual.call, batch_invariant=True)
        return replace(usual, call=call, baseline_name="ckdsl", make_baseline=lambda: usual.call, before=[usual.call])

    return Case(_name(step, is_fp8), (INVARIANT,), trial, "memory")


def _name(step: Step, is_fp8: bool) -> str:
    return f"{step.model.name}-{step.name}{'-fp8' * is_fp8}"


def _trial(batch: Batch) -> Trial:
    """An engine knows its longest query on the host, and nothing of the keys' lengths that a graph could keep."""
    step, q, pools = batch.step, batch.q, (batch.k_pool, batch.v_pool)
    o = q.new_empty(*q.shape[:2], step.model.value_size)
    options = {"cu_seqlens_q": batch.starts, "max_seqlen_q": max(step.queries), "mask": "bottom_right", "out": o}
    call = partial(ckdsl.attention_paged, q, *pools, batch.table, batch.lengths, **options)
    moved = sum(x.nbytes for x in (q, o, *pools[: 1 if step.is_latent else 2]))
    return Trial(call, [o], batch.check, moved, "", None)
