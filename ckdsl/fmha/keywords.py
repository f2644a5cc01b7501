"""The keywords that carry a run's data, and the features that they switch on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from ckdsl.errors import ArgumentError, did_you_mean, one_of
from ckdsl.fmha.features import APIS, DATA_TYPES, LARGEST_HEAD, Features, canonical, switch
from ckdsl.fmha.records import FmhaProblem
from ckdsl.library.planner import integer

# The dispatcher's switches, by the feature that each sets.
_FLAGS = {
    "has_lse": "lse",
    "has_dropout": "dropout",
    "has_logits": "logits",
    "has_sink": "sink",
    "has_dbias": "dbias",
    "has_skip": "skip",
    "is_group_mode": "is_group",
    "is_deterministic": "deterministic",
    "paged_kv": "paged_kv",
    "is_store_randval": "store_randval",
    "store_randval": "store_randval",
    "return_lse": "lse",
}
_CODES = {
    "mask_type": "mask",
    "bias_type": "bias",
    "rope_type": "rope",
    "qscale": "qscale",
    "kv_layout": "kv_memory_layout",
    "kv_lookup": "kv_lookup_table",
}
# Its other keywords. A family that has no use for one passes over it.
_SETTINGS = (
    *("data_type", "page_size", "skip_min_seqlen_q", "perm", "is_v_rowmajor", "num_splits"),
    *("window_left", "window_right", "seqlen_knew", "traits_hdim_q", "traits_hdim_v"),
)
# Data, under the library's names, with the names that CK's argument structures give it.
_DATA = {
    **dict.fromkeys(("bias", "sink_logits", "q_descale", "k_descale", "v_descale", "block_table", "kv_indptr"), ()),
    **dict.fromkeys(("kv_last_page_lens", "k_cache", "v_cache", "cache_batch_idx", "min_seqlen_q"), ()),
    "scale": ("scale_s",),
    "out_scale": ("scale_o",),
    "softcap": ("logits_soft_cap",),
    "alibi": ("alibi_slopes",),
    "sink_tokens": ("sink_size",),
    "dropout": ("p_drop",),
    "seed": ("drop_seed",),
    "offset": ("drop_offset",),
    "cu_seqlens_q": ("seqstart_q",),
    "seqlens_q": ("seqlen_q", "cu_seqlen_q"),
    "cos": ("rotary_cos",),
    "cu_seqlens_k": ("seqstart_k",),
    "seqlens_k": ("seqlen_k", "cu_seqlen_k"),
    "sin": ("rotary_sin",),
}
_MEANINGS = {alias: name for name, aliases in _DATA.items() for alias in aliases} | {"kv_page_indices": "block_table"}
_KNOWN = frozenset({*_FLAGS, *_CODES, *_SETTINGS, *_DATA, *_MEANINGS})
# Data switches its feature on.
_IMPLIES = {
    "softcap": "logits",
    "sink_logits": "sink",
    "dropout": "dropout",
    "min_seqlen_q": "skip",
    "cu_seqlens_q": "is_group",
    "cu_seqlens_k": "is_group",
    "block_table": "paged_kv",
}


class Keywords:
    """Remembers which were read, so that no data is dropped in silence."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values: dict[str, Any] = {}
        self._read: set[str] = set()
        for spelling, value in given.items():
            name = _MEANINGS.get(spelling, spelling)
            if name not in _KNOWN:
                warnings.warn(f"the keyword '{name}' is ignored{did_you_mean(name, _KNOWN)}", stacklevel=4)
            elif value is not None:
                if name in self._values:
                    raise ArgumentError(f"'{name}' is given twice, under two of its names")
                self._values[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values.get(name, default)

    def check_all_read(self, features: Features) -> None:
        if unread := (self._values.keys() & _DATA.keys()) - self._read:
            mode = "group" if features.is_group else "batch"
            raise ArgumentError(f"'{min(unread)}' has no use in this run of '{features.api}' in {mode} mode")

    def applied_to(self, built: Features, api: str, problem: FmhaProblem) -> Features:
        """The features of a run: those that it names, and otherwise those that the library was built with."""
        changes: dict[str, Any] = {}
        changes |= {field: switch(name, self.get(name)) for name, field in _FLAGS.items() if name in self}
        changes |= {field: canonical(field, self.get(name)) for name, field in _CODES.items() if name in self}
        changes |= {field: True for name, field in _IMPLIES.items() if name in self}
        if (skip := self.get("skip_min_seqlen_q", 0)) not in (0, 1):
            raise ArgumentError(f"'skip_min_seqlen_q' is a flag; the length is min_seqlen_q={skip!r:.60}")
        if skip:
            changes["skip"] = True
        if "is_v_rowmajor" in self:
            changes["vlayout"] = "r" if switch("is_v_rowmajor", self.get("is_v_rowmajor")) else "c"
        if "mask_type" not in self and built.mask == "no" and self.window is not None:
            changes["mask"] = "generic"
        if api != built.api:
            changes |= {"api": api, "pipeline": None, "tile": None}
        return built.changed(
            data_type=one_of("data_type", self.get("data_type", built.data_type), DATA_TYPES),
            page_size=integer("page_size", self.get("page_size", built.page_size), 1),
            hdim_q=integer("hdim_q", problem.hdim_q, 1, LARGEST_HEAD),
            hdim_v=integer("hdim_v", problem.hdim_v, 1, LARGEST_HEAD),
            **changes,
        )

    @property
    def window(self) -> tuple[int, int] | None:
        left, right = (integer(side, self.get(side, -1), -(2**31)) for side in ("window_left", "window_right"))
        return None if left < 0 and right < 0 else (left, right)


def forward_api(api_family: object, built: Features) -> str:
    """As in the dispatcher, a name that is not a forward family's means 'fwd'."""
    name = built.api if api_family is None else APIS.get(str(api_family), str(api_family))
    return name if name in APIS.values() and name != "bwd" else "fwd"
