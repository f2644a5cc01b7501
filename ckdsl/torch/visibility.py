"""Turns a boolean mask into the library's `mask_fn` and `keys_fn`."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from torch import Tensor

import ckdsl
from ckdsl.errors import ArgumentError


@functools.cache
def visibility_module() -> ckdsl.Module:
    return ckdsl.load(str(resources.files(__package__) / "visibility.ckd"))


def check_broadcast(name: str, mask: Tensor, scores: tuple[int, ...]) -> None:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(have != 1 and have != want for have, want in pairs):
        raise ArgumentError(f"'{name}' has the shape {tuple(mask.shape)}, which does not broadcast to {scores}")


def mask_functions(visible: Tensor, shape: tuple[int, ...], arch: str | None) -> dict[str, Any]:
    """`visible` must broadcast to `shape`, that of the scores."""
    check_broadcast("visible", visible, shape)
    if 0 in shape:
        return {}
    # An axis that only repeats is surveyed once.
    strides = visible.expand(shape).stride()
    extents = [extent if stride else 1 for extent, stride in zip(shape[:3], strides, strict=False)]
    visible = visible.as_strided((*extents, shape[3]), strides)
    module = visibility_module()
    runs, ranges, holes = module["survey"](visible, arch=arch, **({"ROWS": 1} if extents[2] == 1 else {}))
    return {
        "mask_fn": module["is_visible"].bind(visible=visible, runs=runs, holes=holes),
        "keys_fn": module["visible_keys"].bind(ranges=ranges),
    }
