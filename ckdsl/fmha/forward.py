"""The families fwd, splitkv, pagedkv and batch_prefill, as calls of the library."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.fmha import arrays
from ckdsl.fmha.arrays import Tensor, cast
from ckdsl.fmha.features import DATA_TYPES
from ckdsl.fmha.request import Job, Request
from ckdsl.ir.types import cdiv
from ckdsl.library.attention import attention, attention_paged, attention_varlen
from ckdsl.library.pipelines import MOST_SPLITS
from ckdsl.library.planner import integer
from ckdsl.library.quantization import SCALE_BLOCK

USUAL_SPLITS = 4  # the dispatcher's


def forward_job(request: Request) -> Job:
    features, given = request.features, request.keywords
    splits = given.get("num_splits", USUAL_SPLITS) if features.api == "splitkv" else 1
    options = request.options() | {
        "pipeline": features.pipeline,
        "pack_heads": False if features.pipeline else None,  # or the lengths would choose among builds
        "num_splits": max(integer("num_splits", splits, -1, MOST_SPLITS), 0),
        "out_dtype": arrays.element_type(DATA_TYPES[features.data_type][1], features.arch),
        "out_scale": given.get("out_scale"),
        "return_lse": features.lse,
        "store_randval": features.store_randval,
        "max_seqlen_k": request.problem.seqlen_k,
    }
    if features.skip and features.is_group:
        options["skip_min_seqlen_q"] = given.get("min_seqlen_q", 0)
    options |= _descales(request, "q", request.q)

    def collect(results: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {
            "output": request.q.alike(results["out"]),
            "lse": request.rows_to_caller(results.get("lse")),
            "randval": request.rows_to_caller(results.get("store_randval")),
        }

    call = _paged_call(request, options) if features.is_paged else _dense_call(request, options)
    return Job((call,), collect)


def _dense_call(request: Request, options: dict[str, Any]) -> partial[Any]:
    features, q = request.features, request.q
    if features.qscale == "kv_blockscale":
        raise ArgumentError("qscale 'kv_blockscale' has a descale for each page, so it needs a paged family")
    k, v = request.keys_and_values("cu_seqlens_k" if features.is_group else "")
    values = request.operand(v)
    if features.vlayout == "c":
        values = _by_columns(values, 0 if features.is_group else 2)
    options |= request.indices("seqlens_k") | _descales(request, "k", k) | _descales(request, "v", k)
    if not features.is_group:
        return partial(attention, q.view, k.view, values, **options)
    starts = request.starts("cu_seqlens_q", q), request.starts("cu_seqlens_k", k)
    return partial(attention_varlen, q.packed, k.packed, values, *starts, **options)


def _by_columns(values: np.ndarray, token_axis: int) -> np.ndarray:
    """The same values, with their tokens innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, token_axis, -1)), -1, token_axis)


def _paged_call(request: Request, options: dict[str, Any]) -> partial[Any]:
    if "block_table" in request.keywords:
        k_pool, v_pool = cast("K", request.K, request.dtype), cast("V", request.V, request.dtype)
        table = request.indices("block_table", "seqlens_k", "kv_indptr", "kv_last_page_lens")
        if not table.keys() & {"seqlens_k", "kv_last_page_lens"}:
            table["seqlens_k"] = np.full(request.problem.batch, request.problem.seqlen_k, np.int32)
    else:
        k_pool, v_pool, table = _paged(request)
    if request.features.is_group:
        table["cu_seqlens_q"] = request.starts("cu_seqlens_q", request.q)
    for name in ("k_descale", "v_descale"):
        by_page = request.features.qscale in ("blockscale", "kv_blockscale")
        options |= _descale(request, name, (*k_pool.shape[:1], request.problem.nhead_k) if by_page else (1,))
    return partial(attention_paged, request.operand(request.q), k_pool, v_pool, **table, **options)


def _paged(request: Request) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Pools and a table, made of dense keys and values. Only batch prefill has a choice of their forms."""
    features, page = request.features, request.features.page
    batch, tokens = request.problem.batch, request.problem.seqlen_k
    k_pool, v_pool = (arrays.to_pages(tensor.view, page) for tensor in request.keys_and_values())
    lengths = arrays.lengths("seqlens_k", request.keywords.get("seqlens_k", np.full(batch, tokens)), batch)
    if ((lengths < 0) | (lengths > tokens)).any():
        raise ArgumentError(f"each of 'seqlens_k' must be from 0 to seqlen_k = {tokens}")
    table = arrays.page_table(batch, tokens, page)
    if features.api == "batch_prefill" and features.kv_memory_layout == "vectorized":
        k_pool, v_pool = arrays.vectorized(k_pool, v_pool)
    if features.api != "batch_prefill" or features.kv_lookup_table == "vllm":
        return k_pool, v_pool, {"block_table": table, "seqlens_k": lengths}
    counts = -(-lengths // page)
    listed = table[np.arange(table.shape[1]) < counts[:, None]]
    last = lengths - (counts - 1) * page
    return k_pool, v_pool, {"block_table": listed, "kv_indptr": arrays.prefix_sums(counts), "kv_last_page_lens": last}


def _descales(request: Request, operand: str, tokens: Tensor) -> dict[str, np.ndarray]:
    """For one of q, k and v, which has the tokens of this tensor."""
    name, side = f"{operand}_descale", "q" if operand == "q" else "k"
    entries, heads, length, _ = tokens.view.shape
    if request.features.qscale != "blockscale":
        return _descale(request, name, (1,))
    if not request.features.is_group:
        return _descale(request, name, (entries, heads, cdiv(length, SCALE_BLOCK)))
    blocks = arrays.prefix_sums(-(-np.diff(request.starts(f"cu_seqlens_{side}", tokens)) // SCALE_BLOCK))
    if tokens.is_packed:
        descale = _descale(request, name, (heads, int(blocks[-1])))[name]
    else:
        descale = arrays.pack_rows(_descale(request, name, (entries, heads, cdiv(length, SCALE_BLOCK)))[name])
    return {name: descale, f"block_starts_{side}": blocks}


def _descale(request: Request, name: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    if request.features.qscale == "no" and name not in request.keywords:
        return {}
    descale = cast(name, request.keywords.get(name, 1.0), np.float32)
    if descale.size != 1 and descale.shape != shape:
        wanted = "one number" if shape == (1,) else f"one number or an array {shape}"
        raise ArgumentError(f"with qscale '{request.features.qscale}', '{name}' is {wanted}, not {descale.shape}")
    return {name: np.full(shape, descale.item(), np.float32) if descale.size == 1 else descale}
