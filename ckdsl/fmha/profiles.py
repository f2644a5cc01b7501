"""The dispatcher's profiles: named filters for the kernels that one of CK's users takes. A receipt is one's number."""

from __future__ import annotations

from collections.abc import Callable

from ckdsl.errors import one_of
from ckdsl.fmha.features import Features

Filter = Callable[[Features], bool]


def _is_plain(f: Features, bias: str) -> bool:
    """Of 16 bits, with V by rows, no descales, no skipping, and at most this kind of bias."""
    is_16_bit = f.data_type in ("fp16", "bf16")
    return is_16_bit and f.bias in ("no", bias) and (f.vlayout, f.qscale, f.skip) == ("r", "no", 0)


def _is_backward(f: Features) -> bool:
    return f.api == "bwd" and f.data_type in ("fp16", "bf16")


def _is_for_aiter(f: Features, any_size: bool = False) -> bool:
    takes_fp8 = f.data_type == "fp8bf16" and (any_size or f.hdim_q in (128, 192))
    return f.vlayout == "r" and (f.data_type in ("fp16", "bf16") or takes_fp8)


def _is_least_fp32(f: Features) -> bool:
    is_bare = (f.bias, f.qscale) == ("no", "no") and not (f.is_group or f.lse or f.dropout)
    return f.data_type == "fp32" and {f.hdim_q, f.hdim_v} <= {48, 128} and is_bare


_PROFILES: dict[str, tuple[int | None, Filter]] = {
    "all": (None, lambda f: True),
    "ck_default": (0, lambda f: f.data_type != "fp32"),
    "ck_extended": (1, lambda f: f.data_type != "fp32"),
    "flash_fwd": (2, lambda f: f.api not in ("bwd", "batch_prefill") and _is_plain(f, "alibi")),
    "flash_bwd": (3, _is_backward),
    "pytorch": (4, lambda f: _is_plain(f, "bias") and not (f.logits or f.sink)),
    "aiter_batch": (100, lambda f: _is_for_aiter(f) and not f.is_group),
    "aiter_group": (200, lambda f: _is_for_aiter(f, any_size=True) and f.is_group),
    "aiter_bwd_batch": (300, lambda f: _is_backward(f) and not f.is_group),
    "aiter_bwd_group": (400, lambda f: _is_backward(f) and f.is_group),
    "aiter_cpp": (600, _is_for_aiter),
    "fp32_all": (800, lambda f: f.data_type == "fp32" and not (f.skip or f.logits)),
    "fp32_min": (801, _is_least_fp32),
    "fp8_test": (888, lambda f: f.data_type in ("fp8bf16", "fp8fp32") and f.hdim_q in (128, 192) and f.vlayout == "r"),
}
_RECEIPTS = {str(receipt): name for name, (receipt, _) in _PROFILES.items() if receipt is not None}


def find_profile(given: object) -> tuple[str, Filter]:
    """The name and the filter of a profile or a receipt. None allows everything."""
    name = "all" if given is None else one_of("profile or receipt", _RECEIPTS.get(str(given), str(given)), _PROFILES)
    return name, _PROFILES[name][1]
