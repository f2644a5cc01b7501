"""The family appendkv, as a call of the library."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.fmha import arrays
from ckdsl.fmha.request import Job, Request
from ckdsl.library.append import append_kv
from ckdsl.library.planner import integer

ROPE_BASE = 10000.0


def append_job(request: Request) -> Job:
    features, given, batch = request.features, request.keywords, request.problem.batch
    if request.q.is_packed:
        raise ArgumentError("'appendkv' takes a batch, so 'cu_seqlens_q' must be left out")
    k, v = request.keys_and_values(any_length=True)
    new = integer("seqlen_knew", given.get("seqlen_knew", k.view.shape[2]), 0, k.view.shape[2])
    lengths = arrays.lengths("seqlens_k", given.get("seqlens_k", np.zeros(batch, np.int32)), batch)
    longest = int(lengths.max(initial=0))
    options: dict[str, Any] = request.indices("block_table", "kv_indptr", "cache_batch_idx")
    if ("k_cache" in given) != ("v_cache" in given) or (options and "k_cache" not in given):
        raise ArgumentError("'k_cache' and 'v_cache' go together, and a table or 'cache_batch_idx' needs them")

    caches, is_paged_here = [], features.is_paged and not options
    if "block_table" in options:
        pools = [arrays.cast(name, given.get(name), request.dtype) for name in ("k_cache", "v_cache")]
    else:
        caches = [_cache(request, name, x.view.shape[3], longest + new) for name, x in (("k_cache", k), ("v_cache", v))]
        entries, _, room, _ = caches[0].view.shape
        if longest + new > room:
            raise ArgumentError(f"the cache has room for {room} tokens, not for {longest} and {new} new ones")
        pools = [arrays.to_pages(x.view, features.page) if is_paged_here else x.view.swapaxes(1, 2) for x in caches]
        if is_paged_here:
            options["block_table"] = arrays.page_table(entries, room, features.page)[:batch]

    if features.rope != "none":
        angles = _angles(request, longest + max(new, request.problem.seqlen_q))
        options |= {"rope": features.rope, "q": request.q.view, "mask": features.mask, **angles}
    elif "cos" in given or "sin" in given:
        raise ArgumentError("'cos' and 'sin' need rope_type=1 (interleaved) or rope_type=2 (half)")

    def collect(_: Mapping[str, np.ndarray]) -> dict[str, Any]:
        for cache, pool in zip(caches, pools, strict=True) if is_paged_here else ():
            cache.view[...] = arrays.from_pages(pool, entries, room)
        k_cache, v_cache = [cache.alike(cache.view) for cache in caches] or map(arrays.widened, pools)
        return {"output": request.q.alike(request.q.view), "k_cache": k_cache, "v_cache": v_cache}

    operands = k.view[:, :, :new], v.view[:, :, :new], *pools
    return Job((partial(append_kv, *operands, seqlens_k=lengths, arch=features.arch, debug=True, **options),), collect)


def _cache(request: Request, name: str, size: int, needed: int) -> arrays.Tensor:
    batch, heads = request.problem.batch, request.problem.nhead_k
    if name not in request.keywords:
        return arrays.Tensor(np.zeros((batch, heads, needed, size), request.dtype), request.q.axes)
    return request.tensor(name, request.keywords.get(name), (None, heads, None, size))


def _angles(request: Request, positions: int) -> dict[str, np.ndarray]:
    """The caller's tables, or the standard ones over the whole head."""
    given, half = request.keywords, request.problem.hdim_q // 2
    if ("cos" in given) != ("sin" in given):
        raise ArgumentError("'cos' and 'sin' go together")
    angles = np.outer(np.arange(positions), ROPE_BASE ** -np.linspace(0, 1, half, endpoint=False))
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    return {name: arrays.cast(name, given.get(name, table), request.dtype) for name, table in tables.items()}
