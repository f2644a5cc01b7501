"""The shared passes, in order, with what each guarantees. Each backend's `passes.py` adds its targets' own."""

from __future__ import annotations

import importlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from ckdsl.analysis.context import Context, Pass
from ckdsl.analysis.races import check_races
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant, size_divisors
from ckdsl.ir.verifier import verify
from ckdsl.layout.buffers import lay_out_buffers
from ckdsl.layout.dots import plan_dots, widen_dots
from ckdsl.layout.materialize import assign_layouts
from ckdsl.layout.nibbles import fuse_nibbles
from ckdsl.schedule.allocate import SharedMemoryOverflow, allocate_buffers
from ckdsl.schedule.pingpong import ping_pong
from ckdsl.schedule.pipeline import pipeline_loops
from ckdsl.schedule.rolling import roll_dots
from ckdsl.schedule.slices import split_dots
from ckdsl.schedule.staging import choose_staging
from ckdsl.schedule.sync import count_waits, insert_barriers
from ckdsl.schedule.waits import sink_waits
from ckdsl.schedule.warp_specialize import choose_producer, warp_specialize
from ckdsl.targets import Target
from ckdsl.transforms.canonicalize import canonicalize
from ckdsl.transforms.debugging import drop_prints, lower_asserts
from ckdsl.transforms.divisions import share_reciprocals
from ckdsl.transforms.exponentials import fuse_exponentials
from ckdsl.transforms.grid_order import order_grid
from ckdsl.transforms.invariants import hoist_loads
from ckdsl.transforms.masks import guard_masks, sink_into_branches
from ckdsl.transforms.packed_bits import expand_bitcasts
from ckdsl.transforms.pairs import pair_halves
from ckdsl.transforms.placements import attach_placements
from ckdsl.transforms.reductions import defer_reductions

log = logging.getLogger(__name__)

# These need no layouts, and run once.
PREPARE: tuple[Pass, ...] = (
    attach_placements,  # the schedule's lines sit on the operations that they name
    drop_prints,  # no `print` is left
    lower_asserts,  # no `assert` is left
    canonicalize,  # equal spellings have one form; dots accumulate in place; no dead code
    order_grid,  # long programs do not start last
    fuse_exponentials,  # a scale and a shift before an exponential cost one multiply-add
    guard_masks,  # interior tiles skip their masks
    widen_dots,  # the target has an instruction for each dot's type
    expand_bitcasts,  # no bitcast changes a shape
    pair_halves,  # f16 and bf16 are made two at a time, where that is exact
    plan_dots,  # the waves are counted, and each dot has an instruction and a k that it divides
)
# If shared memory overflows, all the rest run again at the next `Context.fallback` level.
SCHEDULE: tuple[Pass, ...] = (
    choose_staging,  # it is settled which tiles go through shared memory, and how
    split_dots,  # sliced tiles are separate loads, and a dot's fragments fit in registers
    assign_layouts,  # every tile has a layout, and shared memory is explicit
    fuse_nibbles,  # the halves of a byte are widened together
    sink_into_branches,  # work that one side of a branch needs is done there
    hoist_loads,  # a small load that a loop does not change comes before it
    defer_reductions,  # lanes add up their partial sums after the loop
    share_reciprocals,  # elements with the same divisor multiply by its reciprocal, and are then corrected
    sink_waits,  # every copy has a wait, just before its first reader
    lay_out_buffers,  # every buffer has its padding or swizzle
    choose_producer,  # the copies that a producer wave will issue are marked
    warp_specialize,  # the producer and the consumers are separate partitions
    pipeline_loops,  # loads run iterations ahead, and vector work runs under asynchronous dots
    ping_pong,  # if asked, two groups of waves alternate on the matrix unit
    allocate_buffers,  # every buffer has its offset, and they fit
    insert_barriers,  # waves cannot race
    count_waits,  # waits leave younger copies in flight
    check_races,  # an independent check of all that
    roll_dots,  # a long dot by multiply-adds is a loop
)
LAST_FALLBACK = 4
_GIVEN_UP = {1: "the buffers have no extra stages and no padding", 2: "the dots' operands are staged in slices"}

Observer = Callable[[str, Function], None]  # takes a pass's name and its result, which later passes may change


def passes(target: Target) -> tuple[Pass, ...]:
    own = importlib.import_module(f"{target.backend}.passes").BEFORE
    return (*PREPARE, *(step for shared in SCHEDULE for step in (*own.get(shared, ()), shared)))


def run_passes(
    function: Function, schedule: Schedule, target: Target, variant: Variant, observe: Observer | None = None
) -> Function:
    def run(steps: tuple[Pass, ...], function: Function, context: Context) -> Function:
        for step in steps:
            start = time.perf_counter()
            function = step(function, context)
            verify(function, after=step.__name__)
            log.debug("%s took %.1f ms", step.__name__, 1000 * (time.perf_counter() - start))
            if observe:
                observe(step.__name__, function)
        return function

    context = Context(target, schedule, variant, size_divisors(function.signature, variant))
    prepared, overflows = run(PREPARE, function, context), []
    for attempt in [context, *(replace(context, fallback=n, is_roomy=False) for n in range(LAST_FALLBACK + 1))]:
        if attempt.fallback:
            prepared.lose(function.span, _GIVEN_UP[min(attempt.fallback, 2)], "shared memory overflowed")
        try:
            return run(passes(target)[len(PREPARE) :], prepared, attempt)
        except SharedMemoryOverflow as overflow:
            overflows.append(overflow)
    raise overflows[2]  # it lists whole tiles without padding, which a user can follow
