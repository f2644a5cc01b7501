"""A config's tile is a request. This finds the nearest one that its pipeline and its target can hold."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from ckdsl.errors import CompileError
from ckdsl.fmha.features import Features, Tile
from ckdsl.library.quantization import SCALE_BLOCK

T = TypeVar("T")
_STEP, _LARGEST = 16, 256


def with_fitting_tile(features: Features, build: Callable[[Features], T]) -> T:
    """What `build` gives for the first tile with which it succeeds. The last resort is the library's own, None."""
    for tile in _candidates(features):
        with contextlib.suppress(CompileError):
            return build(features.changed(tile=tile))
    return build(features.changed(tile=None))


def _candidates(features: Features) -> list[Tile]:
    """The largest first. Rows are kept before keys, since fewer rows mean more passes over K and V."""
    if features.tile is None:
        return []
    rows, keys = (_halvings(extent) for extent in features.tile)
    if features.qscale == "blockscale":  # a tile must not straddle two blocks
        keys = [extent for extent in _halvings(SCALE_BLOCK) if extent <= keys[0]]
    return sorted(((m, n) for m in rows for n in keys), key=lambda tile: (-tile[0] * tile[1], -tile[0]))


def _halvings(extent: int) -> list[int]:
    steps = max(min(extent, _LARGEST) // _STEP, 1)
    return [_STEP * (steps >> shift) for shift in range(steps.bit_length())]
