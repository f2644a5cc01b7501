"""The library's functions for torch. They are plain Python around an operator, which `torch.compile` traces through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ckdsl.errors import ArgumentError
from ckdsl.library.blocks import BlockMask
from ckdsl.runtime.helper import Helper
from ckdsl.torch.dispatch import Operator
from ckdsl.torch.gemm_operator import GEMM
from ckdsl.torch.operators import APPEND, BATCH, DESCALES, MERGE, PAGED, VARLEN, AttentionOperators


class Attention:
    """The attention functions, with your own `score_fn`, `mask_fn` and `keys_fn` built into their operators.

    Make one outside any compiled code. Its methods also take the functions' keyword-only parameters.
    """

    def __init__(
        self, *, score_fn: Helper | None = None, mask_fn: Helper | None = None, keys_fn: Helper | None = None
    ) -> None:
        given = {"score_fn": score_fn, "mask_fn": mask_fn, "keys_fn": keys_fn}
        functions = {option: function for option, function in given.items() if function is not None}
        for option, function in functions.items():
            if not isinstance(function, Helper):
                raise ArgumentError(f"'{option}' must be a fn written in .ckd, not {type(function).__name__}")
        self._batch, self._varlen, self._paged = (
            AttentionOperators(form, functions).forward for form in (BATCH, VARLEN, PAGED)
        )

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """`ckdsl.attention`, with autograd. `visible` is a boolean mask, which broadcasts to the scores."""
        return _call(self._batch, {"q": autocast(q), "k": autocast(k), "v": autocast(v), **options})

    def attention_varlen(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
    ) -> Any:
        """`ckdsl.attention_varlen`, with autograd."""
        starts = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return _call(self._varlen, {"q": autocast(q), "k": autocast(k), "v": autocast(v), **starts, **options})

    def attention_paged(
        self,
        q: Tensor,
        k_pool: Tensor,
        v_pool: Tensor,
        block_table: Tensor,
        seqlens_k: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`ckdsl.attention_paged`. It has no gradient."""
        cache = {"k_pool": k_pool, "v_pool": v_pool, "block_table": block_table, "seqlens_k": seqlens_k}
        return _call(self._paged, {"q": autocast(q, k_pool), **cache, **options})


def append_kv(
    k_new: Tensor,
    v_new: Tensor | None,
    k_pool: Tensor,
    v_pool: Tensor | None,
    block_table: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    **options: Any,
) -> None:
    """`ckdsl.append_kv`, which writes the pools and rotates `q` in place."""
    new = {"k_new": autocast(k_new, k_pool), "v_new": autocast(v_new, k_pool)}
    given = {**new, "k_pool": k_pool, "v_pool": v_pool, "block_table": block_table, "seqlens_k": seqlens_k, **options}
    APPEND.call({**given, **_as_tensors(given, DESCALES, k_pool)})


def gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, arch: str | None = None, **options: Any) -> Any:
    """`ckdsl.gemm`, with autograd for a product of floats and its bias."""
    given = {"a": autocast(a), "b": autocast(b), "out_dtype": out_dtype, "arch": arch, **options}
    return GEMM.call({**given, **_as_tensors(given, ("a_scale", "b_scale"), a)})


def merge_attention(o1: Tensor, lse1: Tensor, o2: Tensor, lse2: Tensor, **options: Any) -> Any:
    """`ckdsl.merge_attention`, with autograd."""
    return MERGE.call({"o1": o1, "lse1": lse1, "o2": o2, "lse2": lse2, **options})


def autocast(x: Any, pool: Any = None) -> Any:
    """`x` in the type that autocast asks for. A pool is too large to convert, so `x` takes its type instead."""
    if not isinstance(x, Tensor) or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return x
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return x
    return x.to(pool.dtype if isinstance(pool, Tensor) and pool.itemsize > 1 else torch.get_autocast_dtype(device))


def _call(operator: Operator, given: dict[str, Any]) -> Any:
    q, return_lse = given["q"], given.pop("return_lse", False)
    if (blocks := given.pop("block_mask", None)) is not None and isinstance(q, Tensor):
        if not isinstance(blocks, BlockMask):
            raise ArgumentError(f"'block_mask' must come from ckdsl.block_mask, not be a {type(blocks).__name__}")
        if not (isinstance(blocks.by_rows, Tensor) and blocks.by_rows.device == q.device):
            blocks = blocks.to(q)
        given.update(blocks_by_rows=blocks.by_rows, blocks_by_keys=blocks.by_keys, block_size=list(blocks.block))
    if isinstance(q, Tensor):
        given.update(_as_tensors(given, DESCALES, q))
        given.update(dropout_options(given.get("dropout"), given.get("seed"), q))
    if isinstance(given.get("sink_logits"), Tensor):
        given["sink_logits"] = given["sink_logits"].float()
    if isinstance(given.get("window"), (tuple, list)):
        given["window"] = [-1 if side is None else side for side in given["window"]]
    o, lse = operator.call(given)
    return (o, lse) if return_lse else o


def _as_tensors(given: Mapping[str, Any], names: Sequence[str], example: Tensor) -> dict[str, Tensor]:
    numbers = [name for name in names if isinstance(given.get(name), (int, float))]
    return {name: torch.full((), given[name], dtype=torch.float32, device=example.device) for name in numbers}


def dropout_options(rate: float | None, seed: Tensor | int | None, q: Tensor) -> dict[str, Any]:
    if not rate:
        return {"dropout": None, "seed": None}
    if not 0 < rate < 1:
        raise ArgumentError(f"'dropout' is the chance of dropping a weight, from 0 to below 1, not {rate}")
    if seed is None:
        # Drawn on the device, a seed is new at each replay of a graph, and the same when a checkpoint runs again.
        seed = torch.randint(2**62, (), device=q.device)
    elif isinstance(seed, int):
        seed = torch.full((), seed, dtype=torch.int64, device=q.device)
    return {"dropout": rate, "seed": seed}


PLAIN = Attention()
attention, attention_varlen, attention_paged = PLAIN.attention, PLAIN.attention_varlen, PLAIN.attention_paged
