"""Spends the shared memory that is left on more stages, for the buffers whose depth the schedule leaves open."""

from __future__ import annotations

from ckdsl.ir.nodes import Buffer, Function, parents
from ckdsl.ir.views import buffer_of
from ckdsl.passes.context import Context
from ckdsl.schedule.packing import planned_bytes
from ckdsl.schedule.roles import handed_buffers

MOST_STAGES = 6


def deepen_buffers(function: Function, context: Context) -> Function:
    enclosing = parents(function.body)
    streamed: list[Buffer] = []
    single: list[Buffer] = []  # with a second stage, the next cell's tile arrives during this cell
    for buffer, turn in handed_buffers(function.body).items():
        if buffer.staging and not buffer.staging.demanded:
            (streamed if any(outer.code == "for" for outer in enclosing[turn]) else single).append(buffer)
    sends = [op for op in function.body.walk() if op.code == "send"]
    outbox = [buffer_of(op.operands[1]) for op in sends[:1]]
    # With one stage, each slab waits until the last has left. In a loop that costs more than anything else can gain.
    is_busy = any(outer.code == "for" for op in sends for outer in enclosing[op])
    groups = [outbox, single, streamed] if is_busy else [single, streamed, outbox]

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
