"""Reads the spellings of a mask."""

from __future__ import annotations

import re

from ckdsl.errors import ArgumentError
from ckdsl.library.planner import Arguments, integer, one_of

_CODES = ("no", "top_left", "bottom_right", "generic")
_ANCHORS = {
    **dict.fromkeys(("no", "no_mask")),
    **dict.fromkeys(("top_left", "causal", "t"), "top_left"),
    **dict.fromkeys(("bottom_right", "b", "generic", "window_generic", "g"), "bottom_right"),
}
_BAND = re.compile(r"([tbg]):(-?\d{1,18}),(-?\d{1,18})(?:,(\d{1,9}))?")
_CENTRED = re.compile(r"x([tb]):(-?\d{1,18})")
_CAUSAL = (-1, 0)
# A bound is cut to this, so that adding a position to it cannot overflow.
_FARTHEST = 2**30


def band(mask: object, window: object, sink_tokens: object) -> Arguments:
    """The arguments of masks.ckd."""
    sinks = integer("sink_tokens", sink_tokens)
    if isinstance(mask, str) and ":" in mask:
        if window is not None:
            raise ArgumentError(f"the mask {mask!r} has a window of its own, so 'window' must be left out")
        mask, window, written_sinks = _parse(mask)
        sinks = written_sinks or sinks
    elif isinstance(mask, int):
        mask = _CODES[integer("mask", mask, 0, len(_CODES) - 1)]
    elif mask is None:
        mask = "no" if window is None else "generic"
    anchor = _ANCHORS[one_of("mask", mask, _ANCHORS)]
    left, right = _bounds((_CAUSAL if anchor else (None, None)) if window is None else window)
    if anchor is None and (left, right) != (None, None):
        raise ArgumentError("a window needs the mask 'top_left' or 'bottom_right', to say where its diagonal lies")
    return {
        "top_left": anchor == "top_left",
        "left": left,
        "right": right,
        "sink_tokens": min(sinks, _FARTHEST) if sinks and left is not None else None,
    }


def is_a_mask(mask: object) -> bool:
    arguments = band(mask, None, 0)
    return arguments["left"] is not None or arguments["right"] is not None


def _parse(text: str) -> tuple[str, tuple[int, int], int]:
    if found := _BAND.fullmatch(text):
        return found[1], (int(found[2]), int(found[3])), int(found[4] or 0)
    if found := _CENTRED.fullmatch(text):
        width = int(found[2])
        return found[1], (width // 2, width - 1 - width // 2) if width > 0 else _CAUSAL, 0
    raise ArgumentError(f"cannot read the mask {text!r}; the forms are t:L,R[,sinks], b:L,R[,sinks], g:L,R, xt:W, xb:W")


def _bounds(window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentError(f"'window' must be a pair (left, right), not {window!r:.60}")
    left, right = (-1 if side is None else integer("window", side, -(2**63), 2**63 - 1) for side in window)
    return None if left < 0 else min(left, _FARTHEST), None if right < 0 else min(right, _FARTHEST)
