"""The AMD targets' own passes. `ckdsl.lowering` says where they run."""

from __future__ import annotations

from ckdsl.analysis.context import Pass
from ckdsl.transforms.conditional_updates import skip_idle_updates

AFTER_LAYOUT: tuple[Pass, ...] = (
    skip_idle_updates,  # a wave skips the rescalings that change none of its lanes
)
FINAL: tuple[Pass, ...] = ()
