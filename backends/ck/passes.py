"""The AMD targets' own passes. Each group runs just before a shared pass of `ckdsl.lowering`."""

from __future__ import annotations

from ckdsl.analysis.context import Pass
from ckdsl.analysis.races import check_races
from ckdsl.backends.ck.conditional_updates import skip_idle_updates
from ckdsl.backends.ck.divisions import select_divisions
from ckdsl.backends.ck.duplicate_loads import duplicate_loads
from ckdsl.backends.ck.early_loads import start_loads_early
from ckdsl.backends.ck.exponentials import expand_exponentials
from ckdsl.backends.ck.interleave import interleave
from ckdsl.backends.ck.load_fences import fence_loads
from ckdsl.backends.ck.occupancy import choose_occupancy
from ckdsl.backends.ck.packing import pack_pairs
from ckdsl.backends.ck.priorities import prioritize
from ckdsl.backends.ck.rescaling import branch_on_rescalings
from ckdsl.schedule.allocate import allocate_buffers
from ckdsl.schedule.staging import choose_staging
from ckdsl.schedule.waits import sink_waits

BEFORE: dict[Pass, tuple[Pass, ...]] = {
    choose_staging: (
        duplicate_loads,  # with no transposing read, each contraction of a tile has its own copy
    ),
    sink_waits: (
        skip_idle_updates,  # a wave skips the rescalings that change none of its lanes
    ),
    allocate_buffers: (
        start_loads_early,  # outside loops, a barrier does not part two loads
    ),
    check_races: (
        choose_occupancy,  # LLVM is told how many waves to leave registers for
        select_divisions,  # scalars are divided through f32, and the grid's axes share their divisions
        expand_exponentials,  # a `scaled_exp` with few shifts is a multiply-add and an `exp2`
        pack_pairs,  # long tiles are narrowed and summed two registers at a time
        branch_on_rescalings,  # no `skips_ones` is left
        fence_loads,  # loads that start together are waited for once
        prioritize,  # the waves of a SIMD take its matrix unit in a useful order
        interleave,  # in a loop, other instructions run under the matrix ones
    ),
}
