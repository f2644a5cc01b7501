"""Spends the shared memory that is left on more stages, for the producer's buffers whose count the schedule leaves
open.

@qt: 1 stage, @kt and @vt: 2    ->    @qt: 2 stages, @kt and @vt: 3
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Buffer, Function, parents
from ckdsl.ir.ops import For, TmaStore
from ckdsl.ir.views import buffer_of
from ckdsl.schedule.allocate import planned_bytes
from ckdsl.schedule.warp_specialize import produced_buffers

MOST_STAGES = 8


def choose_stage_counts(function: Function, context: Context) -> Function:
    enclosing = parents(function.body)
    streamed: list[Buffer] = []
    single: list[Buffer] = []  # with a second stage, the next program's tile arrives during this program
    for buffer, advance in produced_buffers(function.body).items():
        if buffer.staging and not buffer.staging.demanded:
            (streamed if any(isinstance(outer, For) for outer in enclosing[advance]) else single).append(buffer)
    stores = function.body.find(TmaStore)
    epilogue_buffer = [buffer_of(op.operands[1]) for op in stores[:1]]
    # With one stage, each subtile waits until the last has left. In a loop that costs more than anything else can gain.
    is_busy = any(isinstance(outer, For) for op in stores for outer in enclosing[op])
    groups = [epilogue_buffer, single, streamed] if is_busy else [single, streamed, epilogue_buffer]

    budget = context.shared_budget(function.waves)
    limit = budget if planned_bytes(function) <= budget else context.target.shared_bytes
    for group in [*groups, *[streamed] * (MOST_STAGES - 3)]:
        _deepen(group, 1)
        if group and planned_bytes(function) > limit:
            _deepen(group, -1)
    return function


def _deepen(buffers: list[Buffer], by: int) -> None:
    for buffer in buffers:
        buffer.stages += by
