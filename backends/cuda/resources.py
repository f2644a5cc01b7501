"""Shares out a multiprocessor: shared memory to the mbarriers, and registers between the producer and the consumers.

warp_specialize: ...    ->    mbarriers role=full, buffer=@kt, offset=65536, arrivals=1
                              warp_specialize registers=(40, 232): ...
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.backends.cuda.ops import MBARRIER_BYTES, Mbarriers
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Copy, Dot, WarpSpecialize
from ckdsl.ir.types import round_up
from ckdsl.ir.views import buffer_of
from ckdsl.schedule.pipeline import BARRED
from ckdsl.schedule.warp_specialize import (
    MOST_CONSUMERS,
    SPARE_REGISTERS,
    WARPGROUP,
    produced_buffers,
    producer_gathers,
    producer_registers,
    register_shares,
)

SCHEDULER_MBARRIERS = 6  # as in prelude.cuh


def allocate_mbarriers(function: Function, context: Context) -> Function:
    copied = {buffer_of(op.tile): op.engine for op in function.body.find(Copy) if op.engine != "direct"}
    arrivals = {"tma": 1, "warpgroup": WARPGROUP * context.target.lanes}
    created = [Mbarriers([], "full", buffer, 0, arrivals[engine]) for buffer, engine in copied.items()]
    created += [Mbarriers([], "free", buffer, 0, function.waves) for buffer in produced_buffers(function.body)]
    receivers = function.waves + (WARPGROUP - 1) * producer_gathers(function)
    created += [Mbarriers([], "tile_scheduler", None, 0, receivers)] if function.persistent else []
    function.shared_bytes = round_up(function.shared_bytes, MBARRIER_BYTES)
    for op in created:
        op.offset = function.shared_bytes
        function.shared_bytes += MBARRIER_BYTES * (op.buffer.stages if op.buffer else SCHEDULER_MBARRIERS)
    function.body.ops[:0] = created
    return function


def share_registers(function: Function, context: Context) -> Function:
    """A few consumer warpgroups leave the units idle at times, so as many workgroups are resident as fit."""
    target, waves, needed = context.target, function.waves, peak_registers(function, only_at_dots=True)
    least, sums = producer_registers(function), [dot.planned.instruction.c.size for dot in function.body.find(Dot)]

    def has_room(count: int) -> bool:
        # Past two warpgroups, the share is small enough for vector work to overflow it.
        peak = needed if count * waves == 2 * WARPGROUP else peak_registers(function)
        # ptxas fits each wgmma into what a lane has before the producer gives any up.
        compiles = max(sums, default=0) + BARRED <= target.most_registers(count * (waves + WARPGROUP))
        return compiles and peak + SPARE_REGISTERS <= register_shares(target, waves, least, count)[1]

    for partitions in function.body.find(WarpSpecialize):
        most = min(target.room(1, function.shared_bytes, waves)["shared memory"], MOST_CONSUMERS // waves)
        workgroups = max(filter(has_room, range(2, most + 1)), default=1)
        # With the fewest, the producer spills what it needs only from program to program.
        roomy = register_shares(target, waves, least + SPARE_REGISTERS, workgroups)
        fits = needed + 3 * SPARE_REGISTERS <= roomy[1]
        partitions.registers = roomy if fits else register_shares(target, waves, least, workgroups)
        function.occupancy = (workgroups,)
    return function
