"""What a config means: checked, with its aliases resolved."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError, one_of
from ckdsl.fmha.config import FmhaKernelConfig
from ckdsl.library.pipelines import PIPELINES
from ckdsl.library.planner import flag, integer
from ckdsl.runtime.devices import ARCHS

LARGEST_HEAD = 256
USUAL_PAGE = 64

# The API family that runs each kernel family. A library holds every kernel of its API family.
APIS = {
    "fwd": "fwd",
    "fwd_pagedkv": "pagedkv",
    "fwd_splitkv": "splitkv",
    "fwd_splitkv_combine": "splitkv",
    "fwd_appendkv": "appendkv",
    "batch_prefill": "batch_prefill",
    "bwd_dot_do_o": "bwd",
    "bwd_dq_dk_dv": "bwd",
    "bwd_convert_dq": "bwd",
}
# The types of the inputs and of the output.
DATA_TYPES = {
    "fp32": ("f32", "f32"),
    "fp16": ("f16", "f16"),
    "bf16": ("bf16", "bf16"),
    "fp8": ("e4m3", "e4m3"),
    "bf8": ("e5m2", "e5m2"),
    "fp8fp16": ("e4m3", "f16"),
    "fp8bf16": ("e4m3", "bf16"),
    "fp8fp32": ("e4m3", "f32"),
}
# The values of each field in the order of their codes, and their aliases.
_CHOICES: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "mask": {
        "no": ("no_mask",),
        "top_left": ("causal", "t"),
        "bottom_right": ("b",),
        "generic": ("window_generic", "g"),
    },
    "bias": {"no": ("no_bias",), "bias": ("elementwise", "elementwise_bias"), "alibi": ()},
    "qscale": {"no": ("no_scale",), "pertensor": (), "blockscale": (), "kv_blockscale": ()},
    "rope": {"none": ("no",), "inter": ("interleaved",), "half": ("half_rotated",)},
    "vlayout": {"r": ("row", "row_major"), "c": ("col", "col_major")},
    "kv_memory_layout": {"vectorized": (), "linear": ()},
    "kv_lookup_table": {"vllm": (), "sglang": ()},
}
_DROPOUT_VARIANTS = ("no", "dropout_wg16", "dropout_wg16_storerandval", "dropout_wg32", "dropout_wg32_storerandval")
_PIPELINES = {
    **{name: name for name in (*PIPELINES, "appendkv", "splitkv_combine")},
    "qr_async_trload_v3": "v3",
    "batch_prefill_gfx11": "batch_prefill_async",
}
# The defaults of a config and of its JSON. They are forward tiles, with which backward would spill registers.
_UNSET_TILES = ((128, 128, 32, 128, 32, 128), (128, 64, 32, 128, 32, 128))

Tile = tuple[int, int]


class Features:
    def __init__(self, config: FmhaKernelConfig) -> None:
        self.api = APIS[one_of("family", config.family, APIS)]
        variant = one_of("dropout_variant", config.dropout_variant or "no", _DROPOUT_VARIANTS)
        self.pipeline, self.tile = _algorithm(config)  # None leaves either to the library
        self.arch = one_of("arch", config.gfx_arch, ARCHS)
        self.data_type = one_of("data_type", config.data_type, DATA_TYPES)
        self.hdim_q = integer("hdim_q", config.hdim_q, 1, LARGEST_HEAD)
        self.hdim_v = integer("hdim_v", config.hdim_v, 1, LARGEST_HEAD)
        self.is_group = one_of("mode", config.mode, ("batch", "group")) == "group"
        self.vlayout = canonical("vlayout", config.vlayout)
        self.mask = canonical("mask", config.mask)
        self.bias = canonical("bias", config.bias)
        self.qscale = canonical("qscale", config.qscale)
        self.rope = canonical("rope", config.rope)
        self.lse = switch("lse", config.lse)
        self.dropout = switch("dropout", config.dropout) or variant != "no"
        self.store_randval = variant.endswith("storerandval")
        self.logits = switch("logits", config.logits)
        self.sink = switch("sink", config.sink)
        self.skip = switch("skip_min_seqlen_q", config.skip_min_seqlen_q)
        self.paged_kv = switch("paged_kv", config.paged_kv)
        self.page_size = integer("page_size", config.page_size, 1)
        self.kv_memory_layout = canonical("kv_memory_layout", config.kv_memory_layout)
        self.kv_lookup_table = canonical("kv_lookup_table", config.kv_lookup_table)
        self.deterministic = switch("deterministic", config.deterministic)
        self.dbias = switch("dbias", config.dbias)

    def changed(self, **changes: Any) -> Features:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    @property
    def is_paged(self) -> bool:
        return self.api in ("pagedkv", "batch_prefill") or (self.paged_kv and self.api != "bwd")

    @property
    def page(self) -> int:
        """A config's `page_size` defaults to 1, which is a real size only for batch prefill's linear pools."""
        is_meant = self.page_size > 1 or (self.api, self.kv_memory_layout) == ("batch_prefill", "linear")
        return self.page_size if is_meant else USUAL_PAGE


def canonical(field: str, value: object) -> str:
    """The value that a name, an alias or a code stands for."""
    choices = _CHOICES[field]
    if isinstance(value, int | np.integer) and field != "vlayout":
        return list(choices)[integer(field, int(value), 0, len(choices) - 1)]
    meanings = {spelling: name for name, aliases in choices.items() for spelling in (name, *aliases)}
    return meanings[one_of(field, value, meanings)]


def switch(name: str, value: object) -> bool:
    """A flag, which CK's generators also write as 't' and 'f'."""
    return value == "t" if isinstance(value, str) and value in ("t", "f") else flag(name, value)


def _algorithm(config: FmhaKernelConfig) -> tuple[str | None, Tile | None]:
    pipeline = _PIPELINES[one_of("pipeline", config.pipeline, _PIPELINES)]
    tile = integer("tile_m0", config.tile_m0), integer("tile_n0", config.tile_n0)
    match config.family:
        case "bwd_dq_dk_dv":
            return None, None if config.tile in _UNSET_TILES else tile
        case "fwd_appendkv" | "bwd_dot_do_o" | "bwd_convert_dq":
            return None, None
        case "fwd_splitkv_combine":  # its tile is not the attention kernel's
            return "qr", None
        case "batch_prefill" if pipeline == "qr_async":
            return "batch_prefill_async", tile
    if pipeline not in PIPELINES:
        raise ArgumentError(f"the pipeline '{pipeline}' computes no attention, so it is not for '{config.family}'")
    return pipeline, tile
