"""Attention forward."""

from __future__ import annotations

from typing import Any

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.library.sources import library_file

_ANCHORS = {
    **dict.fromkeys(("no", "no_mask")),
    **dict.fromkeys(("top_left", "causal", "t"), "top_left"),
    **dict.fromkeys(("bottom_right", "b"), "bottom_right"),
}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    mask: str | None = None,
    out: Any = None,
    pipeline: str | None = None,
    arch: str | None = None,
    device: str = "auto",
) -> Any:
    """softmax(scale * q @ k.T) @ v over [B, H, S, D] arrays of any strides. `scale` defaults to 1 / sqrt(D)."""
    if mask is not None and mask not in _ANCHORS:
        raise ArgumentError(
            f"there is no mask {mask!r}" + (did_you_mean(str(mask), _ANCHORS) or f"; there are {', '.join(_ANCHORS)}")
        )
    for name, array in (("q", q), ("k", k)):
        if len(getattr(array, "shape", ())) != 4:
            raise ArgumentError(f"'{name}' must be an array with the axes [B, H, S, D]")
    anchor = _ANCHORS[mask] if mask else None
    return library_file("attention")["attention"](
        q,
        k,
        v,
        scale=max(q.shape[3], 1) ** -0.5 if scale is None else scale,
        offset=k.shape[2] - q.shape[2] if anchor == "bottom_right" else 0,
        o=out,
        CAUSAL=anchor is not None,
        schedule=pipeline,
        arch=arch,
        device=device,
    )
