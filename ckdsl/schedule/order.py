"""Orders the steps of a pipelined loop. Each starts where it hides the most and holds the fewest registers, and a list
scheduler keeps that order as far as the dependences allow. It waits for a dot only when nothing else can go on.

    s = dot(q, @kt); dot_wait s; p = softmax(s)             s = dot(q, @kt); acc = dot(p', @vt', acc)
    acc = dot(p, @vt, acc); dot_wait acc            ->      dot_wait s; p = softmax(s); dot_wait acc
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import networkx as nx

from ckdsl.analysis.liveness import registers_of
from ckdsl.ir.nodes import Block, Op, View, look_through
from ckdsl.ir.ops import Broadcast, Clip, Copy, Dot, DotWait, Elementwise, If, Load, Release, Wait, Write
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.schedule.assign_stages import Overlap, Stages, Step, staging_of
from ckdsl.schedule.async_dots import is_independent, storage
from ckdsl.targets import LATENCY_CYCLES, Target

SMALL_TILE_REGISTERS = 8


def order(stages: Stages, target: Target, overlap: Overlap) -> list[Step]:
    steps = _preferred_order(stages, target)
    graph = _constraints(stages, steps)
    steps = _list_schedule(_hoisted(stages.body, steps, graph) if overlap >= Overlap.HOISTED else steps, graph)
    return [Step(op, stage + stages.shift) for op, stage in steps]


def _preferred_order(stages: Stages, target: Target) -> list[Step]:
    """The delayed steps, and then the source's order, with each stream moved to its start."""
    body: list[Step] = []
    for op in (op for op, stage in stages.stage.items() if stage <= 0):
        # A release follows its readers to their stage, and no stream brings its operands there.
        body += stages.steps(op) if isinstance(op, Release) else [Step(op, stages.stage[op])]
    for tile in (op for op in stages.streams if not isinstance(op, Load | Write | Copy | Wait)):
        moved, start = stages.with_inputs(tile), _start_of_computing(tile, [step.op for step in body])
        body = [*(x for x in body[:start] if x not in moved), *moved, *(x for x in body[start:] if x not in moved)]

    # One counter covers all of a wave's direct copies, so it waits for them before any younger load has started.
    first = [op for op in stages.stage if stages.stage[op] > 0] + [op for op in stages.streams if isinstance(op, Wait)]
    found = [step for op in first for step in stages.steps(op)]
    starts: dict[int, list[Step]] = defaultdict(list)
    for fetch in (op for op in stages.streams if isinstance(op, Load | Write | Copy)):
        steps = stages.with_inputs(fetch)
        # A tile that passes through registers is loaded early, and written to its buffer last.
        early = max((n + 1 for n, step in enumerate(steps) if isinstance(step.op, Load | Copy)), default=0)
        starts[_start_of_fetching(fetch, [step.op for step in body], stages, target)] += steps[:early]
        starts[len(body)] += steps[early:]
    moved = [step for steps in starts.values() for step in steps if step.op in stages.pinned]
    for position, step in enumerate(body):
        found += starts[position] if step in moved else [*starts[position], step]
    return list(dict.fromkeys(found + starts[len(body)]))


def _start_of_computing(tile: Op, ops: list[Op]) -> int:
    """After the masks' branches that come before the next dot, so that it shares a basic block with what follows."""
    start = 0
    for position in range(ops.index(tile) + 1, len(ops)):
        if isinstance(op := ops[position], Dot):
            return start
        if isinstance(op, If) and not any(x.shape for x in op.operands[0].op.operands):  # its test is of scalars
            start = position + 1
    return 0


def _start_of_fetching(fetch: Op, ops: list[Op], stages: Stages, target: Target) -> int:
    dependences, staging = stages.dependences, staging_of(fetch)
    phases = {op: dependences.needed_at(op, ops) for op in ops if isinstance(op, Write | Copy) and staging_of(op)}
    if isinstance(fetch, Copy) and staging and staging.stages == 1:
        # Its only buffer is free after its last reader. The barrier of the next phase, if there is one, says so.
        free = max(map(ops.index, dependences.readers(fetch))) + 1
        return min((phase for phase in phases.values() if phase >= free), default=free)
    if isinstance(fetch, Copy) and fetch.engine == "direct":
        # After this iteration's loads into registers, which can then be waited for while the copy stays in flight.
        return min(phases.values())
    if not isinstance(fetch, Load) or not stages.streams[fetch]:
        return 0
    # A tile that waits in registers makes room for the next by moving to its buffer.
    *_, last = None, *phases
    for write in phases:
        if staging and isinstance(write, Write) and buffer_of(write.operands[0]).name == staging.name:
            # Where registers are scarce, it takes over those of the last tile to do so, unless it is small and the
            # dots that are left would not hide it.
            if not isinstance(last, Write) or target.async_dots:
                return phases[write]
            hiding_cycles = sum(target.rates.dot_cycles(op) for op in ops[phases[last] :] if isinstance(op, Dot))
            is_exposed = hiding_cycles < LATENCY_CYCLES and registers_of(fetch.result) <= SMALL_TILE_REGISTERS
            return phases[write if is_exposed else last]
    # After its last use, if a dot follows to hide it. Any sooner, it would need a second set of registers.
    is_used = [fetch.result in (look_through(x, "broadcast", "permute", "cast") for x in op.inputs()) for op in ops]
    after = max(itertools.compress(itertools.count(1), is_used), default=len(ops))
    # Likewise if that use is a dot that frees it: the second set would be copied, and so waited for, at once.
    hiding = ops[after - (not target.async_dots and any(is_used)) :]
    return after if stages.streams[fetch] == 1 and any(isinstance(op, Dot) for op in hiding) else 0


def _constraints(stages: Stages, steps: list[Step]) -> nx.DiGraph[Step]:
    """A dependence orders two steps if the difference of their stages cancels its distance."""
    graph: nx.DiGraph[Step] = nx.DiGraph()
    graph.add_nodes_from(steps)
    for position, step in enumerate(steps):
        for edges in (stages.dependences.flow, stages.dependences.reuse):
            needed = (Step(op, step.stage + x["distance"]) for op, _, x in edges.in_edges(step.op, data=True))
            graph.add_edges_from((other, step) for other in needed if other in graph)
        if isinstance(step.op, DotWait) and step.op.results:
            graph.add_edges_from((step, later) for later in steps[position + 1 :] if _crowds(later, step, stages))
            issue = Step(step.op.operands[0].op, step.stage)
            earlier = [x for x in steps[: steps.index(issue)] if x.stage == step.stage] if issue in graph else []
            graph.add_edges_from((x, issue) for x in earlier if _reads_a_carried_sum(x.op, stages))
    return graph


def _crowds(step: Step, wait: Step, stages: Stages) -> bool:
    """Whether a later step is better not done while this dot is in flight."""
    dot, following = wait.op.operands[0].made_by(Dot), stages.dependences.following
    # The next iteration's operand would need registers of its own.
    operand = storage(dot.factors[0])
    if step.op is storage(following.get(operand, operand)).op and (operand in following or step.stage < wait.stage):
        return True
    if isinstance(step.op, Write) and step.op in stages.streams:  # its load has had no time to land
        return True
    if not isinstance(step.op, Elementwise) or not is_independent(dot, stages.body):
        return False
    # So would a tile that is spread out of small ones, until the product that it will meet is there.
    is_spread = all(storage(x).type.elements < step.op.result.type.elements for x in step.op.operands)
    return is_spread or _reads_a_carried_sum(step.op, stages)


def _reads_a_carried_sum(op: Op, stages: Stages) -> bool:
    """Before any work on a sum that a dot left on the iteration before, ptxas waits for the dots in flight."""
    following = stages.dependences.following
    sums = [storage(following[x]) for x in map(storage, op.operands) if x in following]
    return isinstance(op, Elementwise) and any(isinstance(x.op, DotWait) for x in sums)


def _hoisted(body: Block, steps: list[Step], graph: nx.DiGraph[Step]) -> list[Step]:
    """With the dots that need only their buffers ahead of all others."""

    def is_light(op: Op) -> bool:
        is_scalar = len(op.results) == 1 and not (op.blocks or op.result.shape or views_of(op))
        return is_scalar or isinstance(op, Wait | Clip | View | Broadcast)

    first = []
    for step in (x for x in steps if isinstance(x.op, Dot) and x.op.in_flight and is_independent(x.op, body)):
        inputs = nx.ancestors(graph, step)
        if all(is_light(op) for op, _ in inputs):
            first += [*filter(inputs.__contains__, steps), step]
    return list(dict.fromkeys(first + steps))


def _list_schedule(steps: list[Step], graph: nx.DiGraph[Step]) -> list[Step]:
    placed: dict[Step, int] = {}
    waits = [step for step in steps if isinstance(step.op, DotWait)]
    others = [step for step in steps if step not in waits]
    while waits or others:
        oldest_first = sorted(waits, key=lambda wait: placed.get(Step(wait.op.operands[0].op, wait.stage), -1))
        candidates = itertools.chain(_next_phase(others), oldest_first, others)
        step = next(x for x in candidates if placed.keys() >= graph.pred[x].keys())
        (waits if step in waits else others).remove(step)
        placed[step] = len(placed)
    return list(placed)


def _next_phase(steps: list[Step]) -> Iterator[Step]:
    """Those that may go next. A dot or a wait overtakes only releases, and nothing overtakes a dot."""
    for position, step in enumerate(steps):
        if not isinstance(step.op, Dot | Wait) or all(isinstance(op, Release) for op, _ in steps[:position]):
            yield step
        if isinstance(step.op, Dot):
            return
