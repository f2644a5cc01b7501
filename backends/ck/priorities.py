"""Wave priorities. On CDNA, the workgroups that share a compute unit ping-pong by `s_setprio`, with no barrier.

    x = dot a, b                priority 2; x = dot a, b
    y = exp x           ->      priority 0; y = exp x
    acc = dot y, c, acc         priority 1; acc = dot y, c, acc

A wave's matrix phase here runs from one iteration's second dot through the next one's first. Its priority rises along
the way, so a wave that has begun the phase ends it before its neighbour on the SIMD can begin. The two then alternate,
and each one's vector work runs under the other's matrix instructions. Left alone, the older wave always goes first, and
the younger one soon does its vector work at the same time.

On RDNA nothing runs under a WMMA, so there the dots have the lower priority.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby

from ckdsl.analysis.context import Context
from ckdsl.backends.ck.ops import Priority
from ckdsl.backends.ck.streams import before_renaming, is_bound_by_loads, is_matrix
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.ops import Barrier, Copy, Dot, Elementwise, For, PhaseShift, Read, Reduce, ScaledExp, Write
from ckdsl.ir.views import views_of
from ckdsl.schedule.pingpong import LEAST_SHARE, is_main_loop
from ckdsl.targets import SIMDS, Rates


def prioritize(function: Function, context: Context) -> Function:
    target = context.target
    has_neighbour = function.occupancy[0] > 1 and target.resident(0, function.shared_bytes, function.waves) > 1
    for loop in filter(is_main_loop, function.body.find(For)):
        if function.body.find(PhaseShift):
            break
        if not target.overlaps_vector_work and target.risks_spills:
            _hasten_barriers(loop.body)
        elif target.overlaps_vector_work and function.waves > SIMDS:
            _hasten_copies(loop.body)
        elif target.alternates_waves and has_neighbour and not is_bound_by_loads(loop, target.rates):
            _alternate(loop.body, target.rates)
    return function


def _hasten_barriers(body: Block) -> None:
    """A wave's few vector instructions would wait for another's whole dot, and keep its workgroup at a barrier."""
    dots = [op for op in body.ops if isinstance(op, Dot) and is_matrix(op)]
    # A dot that was put off from the last iteration runs among the barriers, so it keeps their priority.
    dots = [dot for dot in dots if not all(before_renaming(x) in body.args for x in dot.factors)]
    if not dots or not any(isinstance(op, Barrier) for op in body.ops):
        return
    reads = {op for dot in dots for x in dot.factors if isinstance(op := before_renaming(x).op, Read)}
    deciding = [op for op in body.ops if op in dots or op in reads or isinstance(op, Barrier | Write | Reduce)]
    for is_urgent, (first, *_) in groupby(deciding, lambda op: not isinstance(op, Dot | Read)):
        # Nothing else would keep a reduction's priority from being scheduled ahead of the dot that it follows.
        body.ops.insert(body.ops.index(first), Priority([], int(is_urgent), isinstance(first, Reduce), span=first.span))


def _hasten_copies(body: Block) -> None:
    """Two waves of one workgroup share a SIMD. The younger's copies would start only when the older had multiplied."""
    if copies := [op for op in body.ops if isinstance(op, Copy)]:
        body.ops.insert(body.ops.index(copies[0]), Priority([], 1, span=copies[0].span))
        body.ops.insert(body.ops.index(copies[-1]) + 1, Priority([], 0, span=copies[-1].span))


def _alternate(body: Block, rates: Rates) -> None:
    dots = [op for op in body.ops if isinstance(op, Dot) and is_matrix(op)]
    least = LEAST_SHARE * sum(rates.dot_cycles(dot) for dot in dots)
    follows: dict[Op, int] = {}  # for each operation that needs a dot's result, the last such dot
    gaps: dict[int, list[Op]] = defaultdict(list)
    for op in body.ops:
        if op in dots:
            follows[op] = dots.index(op)
        elif earlier := [follows[x.op] for x in op.inputs() if x.op in follows]:
            follows[op] = max(earlier)
            gaps[max(earlier)].append(op)
    phases = [gap for gap in gaps.values() if sum(map(_elements, gap)) / rates.vector_lanes > least > 0]
    # With several, a dot can run over the wave's own vector work, and `interleave` sees to that.
    if len(phases) == 1:
        (phase,), span = phases, phases[0][0].span
        start, end = body.ops.index(phase[0]), body.ops.index(phase[-1]) + 1
        inside, after = _apart(body.ops[start:end], phase)
        body.ops[start:end] = [Priority([], 0, True, span=span), *inside, Priority([], 1, True, span=span), *after]
        body.ops.insert(0, Priority([], 2, True, span=dots[0].span))


def _apart(stretch: list[Op], phase: list[Op]) -> tuple[list[Op], list[Op]]:
    """The phase with what it needs, and the copies, barriers and reads among it that can go under the next dot."""
    needed = set(phase)
    for op in reversed(stretch):
        if op in needed:
            needed.update(x.op for x in op.inputs())
    inside = [op for op in stretch if op in needed]
    if any(inner.effect != "none" or views_of(inner) for op in inside for inner in op.walk()):
        return stretch, []
    return inside, [op for op in stretch if op not in needed]


def _elements(op: Op) -> int:
    if isinstance(op, Reduce):
        return op.operands[0].type.elements
    return op.result.type.elements if isinstance(op, Elementwise | ScaledExp) else 0
