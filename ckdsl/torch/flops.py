"""Tells torch's `FlopCounterMode` what attention costs. As for torch's own, a mask is not taken off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from ckdsl.torch.dispatch import Operator


def count_flops(operator: Operator, products: tuple[int, int]) -> None:
    """`products` counts the operator's matrix products that run over the keys' channels, and over the values'."""

    def formula(*tensors: Tensor | None, out_val: object = None, **options: Any) -> int:
        given = operator.by_name(tensors, options)
        q, v = given["q"], given["v" if "v" in given else "v_pool"]
        channels = products[0] * q.shape[-1] + products[1] * v.shape[-2 if v.ndim == 5 else -1]
        return int(2 * q.shape[1] * _pairs(given) * channels)

    register_flop_formula(operator.overload.overloadpacket, get_raw=True)(formula)


def _pairs(given: Mapping[str, Any]) -> int:
    """Of a query and a key in one sequence. Where lengths cannot be read, all are taken to be equal."""
    q, is_packed = given["q"], "cu_seqlens_q" in given
    batch = len(given["cu_seqlens_q"]) - 1 if is_packed else len(q)
    rows = len(q) // max(batch, 1) if is_packed else q.shape[2] if q.ndim == 4 else 1
    if "k" in given:
        keys = len(given["k"]) // max(batch, 1) if is_packed else given["k"].shape[2]
    else:
        page = given["k_pool"].shape[3 if given["k_pool"].ndim == 5 else 1]
        keys = page * given["block_table"].numel() // max(batch, 1)
    queries, lengths = (_lengths(given, side, batch, usual) for side, usual in (("q", rows), ("k", keys)))
    if (last := given.get("kv_last_page_lens")) is not None and _has_data(last):
        lengths = ((given["kv_indptr"].diff() - 1) * page + last).clamp(min=0).tolist()
    return sum(a * b for a, b in zip(queries, lengths, strict=True))


def _lengths(given: Mapping[str, Any], side: str, batch: int, usual: int) -> list[int]:
    source = given.get(f"seqlens_{side}", given.get(f"cu_seqlens_{side}"))
    if source is None or not _has_data(source):
        return [usual] * batch
    return list((source if len(source) == batch else torch.diff(source)).tolist())


def _has_data(x: Tensor) -> bool:
    return not x.is_meta and not is_fake(x)
