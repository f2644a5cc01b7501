"""`ckdsl bench`, with FlashInfer's fastest kernel as the baseline of the suites `serving` and `mla`.

    pip install flashinfer-python==0.5.3 apache-tvm-ffi==0.1.3
    python benchmarks/beside_flashinfer.py -s serving,mla

FlashInfer builds with nvcc on first use, for some minutes. It plans on the host, and that is not timed.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import flashinfer
import torch

from ckdsl.bench import suites
from ckdsl.bench.case import Work
from ckdsl.bench.clock import Clock
from ckdsl.bench.serving import Batch
from ckdsl.cli import main

WORKSPACE_BYTES = 1 << 29


def kernels(batch: Batch) -> Iterator[tuple[str, Work]]:
    """Each of FlashInfer's kernels that takes the batch, planned."""
    step, q, pools = batch.step, batch.q, (batch.k_pool, batch.v_pool)
    _, heads, kv_heads, size, value_size, *_ = step.model
    counts = (batch.lengths + step.page - 1) // step.page
    page_starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    pages = batch.table[torch.arange(batch.table.shape[1], device=q.device) < counts[:, None]]
    lists, last_lengths = (batch.starts, page_starts, pages), (batch.lengths - 1) % step.page + 1
    workspace = partial(torch.zeros, WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    types = {"q_data_type": q.dtype, "kv_data_type": batch.k_pool.dtype}

    if step.is_latent:
        mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
        mla.plan(*lists, batch.lengths, heads, value_size, size - value_size, step.page, True, size**-0.5, **types)
        halves = [half for x in (q, batch.k_pool[:, :, 0]) for half in (x[..., :value_size], x[..., value_size:])]
        yield "fa3 MLA", partial(mla.run, *halves)
        return
    persistent = flashinfer.BatchAttention()
    persistent.plan(*lists, batch.lengths, heads, kv_heads, size, size, step.page, causal=True, **types)
    yield "BatchAttention", lambda: persistent.run(q, pools)[0]
    is_decode = max(step.queries) == 1
    # Its fa3 kernels take no fp8 cache under bf16 queries, and give each head of a decode a whole tile.
    for backend in ["fa2", *["fa3"] * (batch.k_pool.dtype == q.dtype and not is_decode)]:
        prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend=backend)
        prefill.plan(*lists, last_lengths, heads, kv_heads, size, step.page, causal=True, **types)
        yield f"{backend} prefill", partial(prefill.run, q, pools)
    if is_decode:
        decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=True)
        decode.plan(page_starts, pages, last_lengths, heads, kv_heads, size, step.page, **types)
        yield "decode", partial(decode.run, q, pools)


def fastest(batch: Batch) -> Work:
    works = dict(kernels(batch))
    samples = Clock(batch.q.device).race(works, "memory", rounds=3, budget=0.05)
    name = min(works, key=lambda name: statistics.median(samples[name]))
    work: Any = partial(works[name])
    work.variant = f" {name}"
    return work


if __name__ == "__main__":
    suites.SUITES |= suites.serving_suites(("FlashInfer", fastest))
    main(["bench", *sys.argv[1:]])
