"""Software pipelining, by modulo scheduling: one iteration of the new loop does work for several of the old one's.

Each operation gets a *stage* (`assign_stages`) and a place in the new body (`order`), and `expand` writes the loop.
On iteration j, an operation of stage s does the work of iteration j - s. Three techniques are three such assignments:

    prefetch                        a dot left in flight            the vector work under the next dot
    stage                           stage                           stage
      0  wait @kt[j]                  0  acc = dot(@a[j], @b[j])      0  s = dot(q, @kt[j])
     -1  copy @kt[j + 1]              1  dot_wait for j - 1           1  acc = dot(p, @vt[j - 1], acc)
      0  dot(q, @kt[j])               1  release @a, @b[j - 1]        0  dot_wait s; p = softmax(s)
                                                                      1  dot_wait acc

`warp_specialize` has already given each operation its *partition*, and each partition's loops are scheduled apart.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers, registers_of_dots
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Dot, For
from ckdsl.schedule.allocate import planned_bytes
from ckdsl.schedule.assign_stages import Overlap, Stages, check_stages, staging_of, unplaced_loads
from ckdsl.schedule.async_dots import issue_dots, overlapping_loops
from ckdsl.schedule.expand import expand
from ckdsl.schedule.order import order
from ckdsl.schedule.warp_specialize import SPARE_REGISTERS, register_limit

BARRED = 32  # ptxas keeps wgmma out of a lane's first 24 registers, and serialises it if it needs all the others
FEW_REGISTERS = 4


def pipeline_loops(function: Function, context: Context) -> Function:
    """Takes the most overlap that fits in registers, and spends those that are left on loads that nobody placed."""
    check_stages(function)
    setting, limit = context.schedule.overlap, register_limit(function, context.target)
    may_overlap = overlapping_loops(function) and (setting is None or setting.value)
    for overlap in reversed(Overlap) if may_overlap else [Overlap.NONE]:
        source = issue_dots(function, overlaps=overlap > Overlap.NONE)
        result = _pipelined(source, context, overlap, spare_registers=0)
        peeled = [registers_of_dots(loop.body) + BARRED for loop in result.body.find(For) if loop.start]
        if setting or max([peak_registers(result, only_at_dots=True) + SPARE_REGISTERS, *peeled]) <= limit:
            break
    if not any(map(unplaced_loads, source.body.find(For))):
        return result
    # Other workgroups hide a load too, so none of them is given up for more than a few scalars.
    peak = peak_registers(result)
    workgroups = max(1, context.target.resident(peak, planned_bytes(result), function.waves))
    within_occupancy = max(context.target.most_registers(workgroups * function.waves) - peak, FEW_REGISTERS)
    # With no dots it is the bytes in flight that count, and a prefetch doubles them.
    affordable = within_occupancy if function.body.find(Dot) else peak
    return _pipelined(source, context, overlap, min(affordable, limit - peak - 3 * SPARE_REGISTERS))


def _pipelined(function: Function, context: Context, overlap: Overlap, spare_registers: int) -> Function:
    assignments = [Stages(loop, context, overlap, spare_registers) for loop in function.body.find(For)]
    schedules = {x.loop: order(x, context.target, overlap) for x in assignments if x.is_pipelined}
    result = expand(function, context, schedules)
    result.notes += [note for assignment in assignments for note in assignment.notes]
    for op, obstacle in (pair for assignment in assignments for pair in assignment.obstacles.items()):
        if obstacle and (staging := staging_of(op)):
            result.lose(op.span, f"'{staging.name}' is not fetched ahead", obstacle)
    if overlap is Overlap.NONE and not context.schedule.overlap:
        for loop in overlapping_loops(function):
            result.lose(loop.span, "no vector work runs under the dots", "there are too few registers for that")
    return result
