"""Random arguments for the library's functions, made from a few sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import ckdsl
from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.ir.types import Data, DType, cdiv

_ATTENTION: dict[str, int | str] = {"B": 1, "H": 2, "Hk": "H", "S": 256, "Sq": "S", "Sk": "S", "D": 128, "Dv": "D"}
# Each function's sizes, with their defaults. A backward takes those of its forward.
FUNCTIONS: dict[str, Mapping[str, int | str]] = {
    "attention": _ATTENTION,
    "attention_backward": _ATTENTION,
    "attention_varlen": _ATTENTION,
    "attention_varlen_backward": _ATTENTION,
    "attention_paged": {**_ATTENTION, "Sq": 1, "page": 16},
    "gemm": {"M": 256, "N": 256, "K": 256},
}


def arguments_for(name: str, given: Mapping[str, object], dtype: DType, options: Mapping[str, Any]) -> list[Data]:
    defaults = FUNCTIONS[name]
    for size, extent in given.items():
        if size not in defaults:
            hint = did_you_mean(size, defaults) or f"; it has {', '.join(defaults)}"
            raise ArgumentError(f"{name} has no size '{size}'{hint}")
        if type(extent) is not int or not 0 < extent < 2**31:
            raise ArgumentError(f"the size '{size}' takes a positive integer, not {extent!r:.60}")
    sizes: dict[str, Any] = {}
    for size, default in defaults.items():
        sizes[size] = given.get(size, sizes[default] if isinstance(default, str) else default)
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Data:
        try:
            return random.standard_normal(shape, np.float32).astype(dtype.numpy)
        except (MemoryError, ValueError):
            raise ArgumentError(f"there is no memory for an array of shape {shape}") from None

    arrays = _arrays(name.removesuffix("_backward"), sizes, normal)
    if not name.endswith("_backward"):
        return arrays
    shared = {key: value for key, value in options.items() if key not in ("deterministic", "dbias", "dsink", "tile")}
    o, lse = getattr(ckdsl, name.removesuffix("_backward"))(*arrays, return_lse=True, **shared)
    return [normal(*o.shape), *arrays[:3], o, lse, *arrays[3:]]


def _arrays(name: str, sizes: Mapping[str, int], normal: Callable[..., Data]) -> list[Data]:
    if name == "gemm":
        return [normal(sizes["M"], sizes["K"]), normal(sizes["N"], sizes["K"]).T]
    B, H, Hk, Sq, Sk, D, Dv = (sizes[size] for size in ("B", "H", "Hk", "Sq", "Sk", "D", "Dv"))
    if name == "attention":
        return [normal(B, H, Sq, D), normal(B, Hk, Sk, D), normal(B, Hk, Sk, Dv)]
    if name == "attention_varlen":
        starts = [np.arange(B + 1, dtype=np.int32) * length for length in (Sq, Sk)]
        return [normal(B * Sq, H, D), normal(B * Sk, Hk, D), normal(B * Sk, Hk, Dv), *starts]
    table = np.random.default_rng(0).permutation(B * cdiv(Sk, sizes["page"])).astype(np.int32).reshape(B, -1)
    pools = [normal(table.size, sizes["page"], Hk, size) for size in (D, Dv)]
    return [normal(B, H, Sq, D), *pools, table, np.full(B, Sk, np.int32)]
