"""Attention forward, over a batch, over packed sequences, and over a paged cache."""

from __future__ import annotations

from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import cdiv
from ckdsl.library.forward import plan_forward
from ckdsl.library.function import LibraryFunction
from ckdsl.library.layouts import BATCH, GROUP, ONE_TOKEN, Keys, take_lengths, take_pools, take_starts, take_table
from ckdsl.library.options import Options
from ckdsl.library.planner import FLOATS, Arguments, Planner, rank
from ckdsl.runtime.execute import PlannedCall

_BATCH, _GROUP, _ONE_TOKEN = BATCH.renamed("H", "Sq"), GROUP.renamed("H", "total_q"), ONE_TOKEN.renamed("H", "")
_LONGEST = 2**31 - 1


@LibraryFunction
def attention(
    q: Any, k: Any, v: Any, *, seqlens_k: Any = None, cache_batch_idx: Any = None, **given: Any
) -> PlannedCall:
    """softmax(scale * q @ k.T) @ v over [B, H, S, D] arrays of any strides.

    `seqlens_k` shortens each entry's keys, and `cache_batch_idx` picks its row of k and v.
    """
    options = Options.of("attention", given)
    planner = Planner([q, k, v], options.arch, options.device, options.debug)
    queries = planner.take("q", q, "B H Sq D", FLOATS)
    entries = "B" if cache_batch_idx is None else "cache_rows"
    keys = planner.take("k", k, f"{entries} Hk Sk D", FLOATS)
    values = planner.take("v", v, f"{entries} Hk Sk Dv", [keys.dtype])
    arguments: Arguments = {
        "lengths_k": take_lengths(planner, "seqlens_k", seqlens_k),
        "entries_k": planner.optional_indices("cache_batch_idx", cache_batch_idx, "B"),
    }
    length = planner.sizes["Sk"]
    return plan_forward(planner, options, queries, _BATCH, None, Keys(keys, values, length, length, None, arguments))


@LibraryFunction
def attention_varlen(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, *, seqlens_k: Any = None, **given: Any
) -> PlannedCall:
    """Attention over sequences that lie end to end in [total, H, D] arrays.

    The prefix sums say where each starts. If there are gaps, `seqlens_q` and `seqlens_k` give the true lengths.
    """
    options = Options.of("attention_varlen", given)
    planner = Planner([q, k, v], options.arch, options.device, options.debug)
    queries = planner.take("q", q, "total_q H D", FLOATS)
    keys = GROUP.rows(planner.take("k", k, "total_k Hk D", FLOATS))
    values = GROUP.rows(planner.take("v", v, "total_k Hk Dv", [keys.dtype]))
    starts_q = take_starts(planner, "cu_seqlens_q", cu_seqlens_q)
    arguments: Arguments = {
        "starts_k": take_starts(planner, "cu_seqlens_k", cu_seqlens_k),
        "lengths_k": take_lengths(planner, "seqlens_k", seqlens_k),
    }
    total = planner.sizes["total_k"]
    mean = cdiv(total, max(planner.sizes["B"], 1))
    return plan_forward(planner, options, queries, _GROUP, starts_q, Keys(keys, values, total, mean, None, arguments))


@LibraryFunction
def attention_paged(
    q: Any,
    k_pool: Any,
    v_pool: Any,
    block_table: Any,
    seqlens_k: Any = None,
    *,
    cu_seqlens_q: Any = None,
    kv_indptr: Any = None,
    kv_last_page_lens: Any = None,
    **given: Any,
) -> PlannedCall:
    """Attention over pools of pages, [pages, page, Hk, D] or vectorized.

    `q` is [B, H, Sq, D], or [B, H, D] for one token each, or [total, H, D] with `cu_seqlens_q`. `block_table` is
    [B, max_pages], or with `kv_indptr` one list of every sequence's pages.
    """
    options = Options.of("attention_paged", given)
    planner = Planner([q, k_pool, v_pool], options.arch, options.device, options.debug)
    layout = _GROUP if cu_seqlens_q is not None else _ONE_TOKEN if rank(q) == 3 else _BATCH
    queries = planner.take("q", q, f"{layout.axes} D", FLOATS)
    starts_q = None if cu_seqlens_q is None else take_starts(planner, "cu_seqlens_q", cu_seqlens_q)
    keys, values = take_pools(planner, k_pool, v_pool)
    if values is None:
        raise ArgumentError("'v_pool' is missing; if the values are the keys' first channels, pass k_pool[..., :Dv]")
    if (seqlens_k is None) == (kv_last_page_lens is None) or (seqlens_k is None and kv_indptr is None):
        raise ArgumentError("the lengths come either from 'seqlens_k', or from 'kv_indptr' and 'kv_last_page_lens'")
    arguments = take_table(planner, block_table, kv_indptr) | {
        "lengths_k": take_lengths(planner, "seqlens_k", seqlens_k),
        "last_page_lengths": planner.optional_indices("kv_last_page_lens", kv_last_page_lens, "B"),
    }
    sizes = planner.sizes
    capacity = sizes["page"] * sizes["max_pages" if kv_indptr is None else "listed_pages"]
    typical = capacity if kv_indptr is None else cdiv(capacity, max(sizes["B"], 1))
    cache = Keys(keys, values, min(capacity, _LONGEST), typical, sizes["page"], arguments)
    return plan_forward(planner, options, queries, layout, starts_q, cache)
