"""Turns a boolean mask into the library's `mask_fn` and `keys_fn`."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from torch import Tensor

import ckdsl


@functools.cache
def _module() -> ckdsl.Module:
    return ckdsl.load(str(resources.files(__package__) / "visibility.ckd"))


def mask_functions(visible: Tensor, shape: tuple[int, ...], arch: str | None) -> dict[str, Any]:
    """`visible` must broadcast to `shape`, that of the scores."""
    given = tuple(visible.shape)
    if len(given) > len(shape) or any(
        have not in (1, want) for have, want in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ckdsl.ArgumentError(f"'visible' has the shape {given}, which does not broadcast to {shape}")
    if 0 in shape:
        return {}
    # An axis that only repeats is surveyed once.
    strides = visible.expand(shape).stride()
    extents = [extent if stride else 1 for extent, stride in zip(shape[:3], strides, strict=False)]
    visible = visible.as_strided((*extents, shape[3]), strides)
    module = _module()
    runs, ranges, holes = module["survey"](visible, arch=arch, **({"ROWS": 1} if extents[2] == 1 else {}))
    return {
        "mask_fn": module["is_visible"].bind(visible=visible, runs=runs, holes=holes),
        "keys_fn": module["visible_keys"].bind(ranges=ranges),
    }
