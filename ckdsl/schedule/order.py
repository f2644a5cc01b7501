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

from ckdsl.ir.nodes import Block, Op, View, look_through
from ckdsl.ir.ops import AnyLane, Broadcast, Clip, Copy, Dot, DotWait, Elementwise, If, Load, Release, Wait, Write
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.schedule.assign_stages import Overlap, Stages, Step, staging_of
from ckdsl.schedule.async_dots import is_independent, storage
from ckdsl.targets import Target


def order(stages: Stages, target: Target, overlap: Overlap) -> list[Step]:
    steps = _preferred_order(stages, target)
    needs = _needs(stages, steps)
    steps = _list_schedule(_hoisted(stages.body, steps, needs) if overlap >= Overlap.HOISTED else steps, needs)
    return [Step(op, stage + stages.shift) for op, stage in steps]


def _preferred_order(stages: Stages, target: Target) -> list[Step]:
    ops, dependences = stages.body.ops, stages.dependences

    def with_inputs(stream: Op) -> list[Step]:
        moved = [op for op in dependences.inputs(stream) if op in stages.pinned and op not in stages.streams]
        moved = [op for op in moved if op not in waits and (stages.stage[op] < 0 or not stages.streams[stream])]
        return [step for op in [*sorted(moved, key=ops.index), stream] for step in stages.steps(op)]

    # One counter covers all of a wave's direct copies, so it waits for them before any younger load has started.
    copies = [op for op in stages.streams if isinstance(op, Copy) and op.engine == "direct"]
    waits = [op for copy in copies for op in dependences.flow.succ[copy] if isinstance(op, Wait)]
    fetches = [op for op in stages.streams if isinstance(op, Load | Write | Copy)]
    body = [Step(op, stages.stage[op]) for op in ops if stages.stage[op] <= 0]
    for tile in (op for op in stages.streams if op not in fetches and op not in waits):
        moved, start = with_inputs(tile), _start_of_computing(tile, [step.op for step in body])
        body = [*(x for x in body[:start] if x not in moved), *moved, *(x for x in body[start:] if x not in moved)]

    starts: dict[int, list[Step]] = defaultdict(list)
    for fetch in fetches:
        steps = with_inputs(fetch)
        # A tile that passes through registers is loaded early, and written to its buffer last.
        loads = [x for x in steps if isinstance(x.op, Load)] if isinstance(fetch, Write) else steps[-1:]
        early = steps.index(loads[-1]) + 1 if loads else 0
        starts[_start_of_fetching(fetch, [step.op for step in body], stages, target)] += steps[:early]
        starts[len(body)] += steps[early:]
    moved = [step for steps in starts.values() for step in steps if step.op in stages.pinned]
    found = [step for op in [*(op for op in ops if stages.stage[op] > 0), *waits] for step in stages.steps(op)]
    for position, step in enumerate(body):
        found += [*starts[position], *[step] * (step not in moved)]
    return list(dict.fromkeys(found + starts[len(body)]))


def _start_of_computing(tile: Op, ops: list[Op]) -> int:
    """After the masks' branches that come before the next dot, so that it shares a basic block with what follows."""
    start = 0
    for position in range(ops.index(tile) + 1, len(ops)):
        if isinstance(op := ops[position], Dot):
            return start
        if isinstance(op, If) and not isinstance(op.operands[0].op, AnyLane):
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
    fills = list(phases)
    written = [
        op for op in fills if staging and isinstance(op, Write) and buffer_of(op.operands[0]).name == staging.name
    ]
    if written:
        # Where registers are scarce, it takes over those of the last tile to do so.
        return phases[fills[-1] if isinstance(fills[-1], Write) and not target.async_dots else written[0]]
    # After its last use, if a dot follows to hide it. Any sooner, it would need a second set of registers.
    uses = [
        position
        for position, op in enumerate(ops)
        if any(look_through(value, "broadcast", "permute", "cast") is fetch.result for value in op.inputs())
    ]
    after = max(uses, default=len(ops)) + 1
    is_hidden = any(isinstance(op, Dot) for op in ops[after:])
    return after if is_hidden and stages.streams[fetch] == 1 else 0


def _needs(stages: Stages, steps: list[Step]) -> dict[Step, set[Step]]:
    """An edge orders two steps if the difference of their stages cancels its distance."""
    dependences, present = stages.dependences, set(steps)
    needs: dict[Step, set[Step]] = {}
    for step in steps:
        edges = [
            *dependences.flow.in_edges(step.op, data="distance"),
            *dependences.reuse.in_edges(step.op, data="distance"),
        ]
        needs[step] = {Step(op, step.stage + distance) for op, _, distance in edges} & present
    for position, wait in enumerate(steps):
        if isinstance(wait.op, DotWait) and wait.op.results:
            for step in steps[position + 1 :]:
                needs[step] |= {wait} if _crowds(step, wait, stages) else set()
    return needs


def _crowds(step: Step, wait: Step, stages: Stages) -> bool:
    """Whether a later step is better not done while this dot is in flight."""
    dot, following = wait.op.operands[0].made_by(Dot), stages.dependences.following
    # The next iteration's operand would need registers of its own.
    operand = storage(dot.factors[0])
    if step.op is storage(following.get(operand, operand)).op and (operand in following or step.stage < wait.stage):
        return True
    if not isinstance(step.op, Elementwise) or not is_independent(dot, stages.body):
        return False
    # So would a tile that is spread out of small ones, until the product that it will meet is there. And ptxas would
    # wait for this dot before any work on the sum that another one left on the iteration before.
    sources = [storage(operand) for operand in step.op.operands]
    is_spread = all(x.type.elements < step.op.result.type.elements for x in sources)
    return is_spread or any(isinstance(storage(following[x]).op, DotWait) for x in sources if x in following)


def _hoisted(body: Block, steps: list[Step], needs: dict[Step, set[Step]]) -> list[Step]:
    """With the dots that need only their buffers ahead of all others."""
    graph: nx.DiGraph[Step] = nx.DiGraph()
    graph.add_nodes_from(steps)
    graph.add_edges_from((step, other) for step in steps for other in needs[step])
    first = []
    for step in steps:
        if isinstance(step.op, Dot) and step.op.in_flight and is_independent(step.op, body):
            inputs = nx.descendants(graph, step)
            if all(isinstance(op, Wait | Clip | View | Broadcast) or _is_scalar(op) for op, _ in inputs):
                first += [other for other in steps if other in inputs or other == step]
    return list(dict.fromkeys(first + steps))


def _is_scalar(op: Op) -> bool:
    return bool(op.results) and not op.blocks and not op.result.shape and not views_of(op)


def _list_schedule(steps: list[Step], needs: dict[Step, set[Step]]) -> list[Step]:
    placed: dict[Step, int] = {}
    waits = [step for step in steps if isinstance(step.op, DotWait)]
    others = [step for step in steps if step not in waits]
    while waits or others:
        oldest_first = sorted(waits, key=lambda wait: placed.get(Step(wait.op.operands[0].op, wait.stage), -1))
        step = next(x for x in itertools.chain(_next_phase(others), oldest_first, others) if placed.keys() >= needs[x])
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
