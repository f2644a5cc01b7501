"""The passes, in order, with what each guarantees."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.variants import Variant, size_divisors
from ckdsl.ir.verifier import verify
from ckdsl.layout.buffers import lay_out_buffers
from ckdsl.layout.dots import plan_dots, widen_dots
from ckdsl.layout.materialize import assign_layouts
from ckdsl.passes.asserts import lower_asserts
from ckdsl.passes.context import Context
from ckdsl.passes.exponentials import fuse_exponentials
from ckdsl.passes.masks import guard_masks, sink_into_branches
from ckdsl.passes.order import order_cells
from ckdsl.passes.orientations import load_each_way
from ckdsl.passes.placements import attach_placements
from ckdsl.passes.prints import drop_prints
from ckdsl.passes.simplify import simplify
from ckdsl.passes.sums import defer_sums
from ckdsl.passes.updates import skip_idle_updates
from ckdsl.schedule.ahead import compute_ahead
from ckdsl.schedule.batons import pass_batons
from ckdsl.schedule.chains import chain_dots
from ckdsl.schedule.depths import deepen_buffers
from ckdsl.schedule.groups import stagger_groups
from ckdsl.schedule.overlap import overlap_dots
from ckdsl.schedule.packing import SharedMemoryOverflow, pack_buffers
from ckdsl.schedule.pipeline import pipeline_loops
from ckdsl.schedule.races import check_races
from ckdsl.schedule.roles import choose_producer, split_roles
from ckdsl.schedule.sends import send_tiles
from ckdsl.schedule.slices import split_dots
from ckdsl.schedule.staging import choose_staging
from ckdsl.schedule.sync import count_waits, insert_barriers
from ckdsl.schedule.transfers import land_late
from ckdsl.targets import Target

log = logging.getLogger(__name__)

Pass = Callable[[Function, Context], Function]

PREPARE: tuple[Pass, ...] = (
    attach_placements,  # the schedule's lines sit on the operations that they name
    drop_prints,  # no `print` is left
    lower_asserts,  # no `assert` is left
    simplify,  # dots accumulate in place; no dead code
    order_cells,  # long cells do not start last
    fuse_exponentials,  # a scale and a shift before an exponential cost one multiply-add
    guard_masks,  # interior tiles skip their masks
    compute_ahead,  # computed tiles with stages are made trips ahead
    widen_dots,  # the target has an instruction for each dot's type
    plan_dots,  # the waves are counted, and each dot has a plan and a k that it divides
)
SCHEDULE: tuple[Pass, ...] = (
    load_each_way,  # where reads cannot turn a tile, each contraction of it has its own copy
    choose_staging,  # it is settled which tiles go through shared memory, and how
    split_dots,  # sliced tiles are separate loads, and a dot's fragments fit in registers
    assign_layouts,  # every tile has a layout, and shared memory is explicit
    sink_into_branches,  # work that one side of a branch needs is done there
    defer_sums,  # lanes add up their shares of a running sum after its loop
    skip_idle_updates,  # on AMD, a wave skips the updates that change nothing in its lanes
    land_late,  # every copy has a wait, and writes stand where their tiles are needed
    lay_out_buffers,  # every buffer has its layout
    choose_producer,  # the copies that a producer wave will make are marked
    send_tiles,  # stores that can leave through TMA do
    deepen_buffers,  # the producer's buffers have as many stages as fit
    chain_dots,  # a loop that only accumulates leaves its dot in flight
    pipeline_loops,  # all other stages are filled trips ahead
    split_roles,  # the producer has a program of its own
    overlap_dots,  # a loop's vector work runs under its dots
    stagger_groups,  # on AMD, if asked, half the waves run a phase behind
    pass_batons,  # on Hopper, if asked, two teams take turns at a loop's exponentials
    pack_buffers,  # every buffer has its offset, and they fit
    insert_barriers,  # waves cannot race
    count_waits,  # waits leave younger copies in flight
    check_races,  # an independent check of all that
)
MOST_THRIFT = 4


def run_passes(function: Function, schedule: Schedule, target: Target, variant: Variant) -> Function:
    context = Context(target, schedule, variant, size_divisors(function.signature, variant))
    prepared = _run(PREPARE, function, context)
    overflows = []
    for thrift in range(MOST_THRIFT + 1):
        try:
            return _run(SCHEDULE, prepared, replace(context, thrift=thrift))
        except SharedMemoryOverflow as overflow:
            overflows.append(overflow)
    raise overflows[1]  # the account of whole tiles without padding is the one that a user can follow


def _run(passes: tuple[Pass, ...], function: Function, context: Context) -> Function:
    for step in passes:
        start = time.perf_counter()
        function = step(function, context)
        verify(function, after=step.__name__)
        log.debug("%s took %.1f ms", step.__name__, 1000 * (time.perf_counter() - start))
    return function
