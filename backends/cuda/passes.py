"""Hopper's own passes. Each group runs just before a shared pass of `ckdsl.lowering`."""

from __future__ import annotations

from ckdsl.analysis.context import Pass
from ckdsl.analysis.races import check_races
from ckdsl.backends.cuda.boxes import cut_into_boxes
from ckdsl.backends.cuda.proxies import fence_proxies
from ckdsl.backends.cuda.resources import allocate_mbarriers, share_registers
from ckdsl.backends.cuda.stage_counts import choose_stage_counts
from ckdsl.backends.cuda.stmatrix import select_stmatrix
from ckdsl.backends.cuda.tma_stores import use_tma_stores
from ckdsl.schedule.slices import split_dots
from ckdsl.schedule.warp_specialize import warp_specialize

BEFORE: dict[Pass, tuple[Pass, ...]] = {
    split_dots: (
        cut_into_boxes,  # a gather that TMA makes is a few boxes
    ),
    warp_specialize: (
        use_tma_stores,  # stores that can go through TMA do
        choose_stage_counts,  # the producer's buffers have as many stages as fit
    ),
    check_races: (
        select_stmatrix,  # the writes that can go by stmatrix do
        fence_proxies,  # wgmma and TMA are ordered with the waves' own accesses
        allocate_mbarriers,  # every TMA copy and every release has its mbarrier
        share_registers,  # the producer and the consumers have their registers, and the occupancy is set
    ),
}
