"""Hopper's own passes. `ckdsl.lowering` says where they run."""

from __future__ import annotations

from ckdsl.analysis.context import Pass

AFTER_LAYOUT: tuple[Pass, ...] = ()
FINAL: tuple[Pass, ...] = ()
