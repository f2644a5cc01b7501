"""Hopper's own passes. `ckdsl.lowering` says where they run."""

from __future__ import annotations

from ckdsl.analysis.context import Pass
from ckdsl.backends.cuda.proxies import fence_proxies
from ckdsl.backends.cuda.resources import allocate_mbarriers, share_registers
from ckdsl.backends.cuda.stmatrix import select_stmatrix

AFTER_LAYOUT: tuple[Pass, ...] = ()
FINAL: tuple[Pass, ...] = (
    select_stmatrix,  # the writes that can go by stmatrix do
    fence_proxies,  # wgmma and TMA see what the waves wrote
    allocate_mbarriers,  # every TMA copy and every release has its mbarrier
    share_registers,  # the producer and the consumers have their registers, and the occupancy is set
)
