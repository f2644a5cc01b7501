"""Reads the spellings of a mask."""

from __future__ import annotations

import re
from collections.abc import Callable
from numbers import Integral
from typing import Any

from ckdsl.errors import ArgumentError, one_of
from ckdsl.library.planner import Arguments, Planner, integer
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import minimum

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


def band(mask: object, window: object, sink_tokens: object, is_square: Callable[[], bool]) -> Arguments:
    """The arguments of masks.ckd. `is_square` says that each sequence surely has as many keys as queries."""
    sinks = integer("sink_tokens", sink_tokens)
    left, right = (None, None) if window is None else _bounds(window)
    has_window = left is not None or right is not None
    if isinstance(mask, str) and ":" in mask:
        if has_window:
            raise ArgumentError(f"the mask {mask!r} has a window of its own, so 'window' must be left out")
        name, written, written_sinks = _parse(mask)
        (left, right), sinks = _bounds(written), written_sinks or sinks
    else:
        if isinstance(mask, Integral):
            mask = _CODES[integer("mask", mask, 0, len(_CODES) - 1)]
        name = one_of("mask", ("generic" if has_window else "no") if mask is None else mask, _ANCHORS)
        if has_window and _ANCHORS[name] is None:
            raise ArgumentError("a window needs the mask 'top_left' or 'bottom_right', to say where its diagonal lies")
        if name == "causal" and not is_square():
            raise ArgumentError(
                "mask='causal' is ambiguous where a sequence may have more or fewer keys than queries: "
                "pass 'bottom_right' if its last query sees its last key, as with a KV cache and in flash-attn, "
                "or 'top_left' if its first query sees only its first key, as in torch"
            )
        if name == "causal" or (_ANCHORS[name] and not has_window):
            right = 0
    return {
        "top_left": _ANCHORS[name] == "top_left",
        "left": left,
        "right": right,
        "sink_tokens": min(sinks, _FARTHEST) if sinks and left is not None else None,
    }


def is_square(planner: Planner, arguments: Arguments, queries: int, keys: int | None) -> bool:
    """Whether both sides take their lengths from one array, or else from equal shapes. `keys` is None for pages."""
    of_q, of_k = (arguments.get(f"lengths_{side}") or arguments.get(f"starts_{side}") for side in "qk")
    if isinstance(of_q, View) and isinstance(of_k, View):
        a, b = planner.arrays[of_q.name], planner.arrays[of_k.name]
        return (a.address, a.gpu, a.shape, a.strides) == (b.address, b.gpu, b.shape, b.strides)
    return of_q is None and of_k is None and keys is not None and queries == keys


def keys_seen(arguments: dict[str, Any], queries: int, keys: int) -> tuple[int, int]:
    """The range of a whole entry's keys that lie in some row's band."""
    shift, left, right = 0 if arguments["top_left"] else keys - queries, arguments["left"], arguments["right"]
    start = 0 if left is None else -minimum(left - shift, 0)
    return start, minimum(queries + right, keys) if arguments["top_left"] and right is not None else keys


def is_a_mask(mask: object) -> bool:
    arguments = band(mask, None, 0, is_square=lambda: True)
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
