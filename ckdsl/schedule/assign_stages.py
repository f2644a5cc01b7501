"""Gives each operation of a loop a stage, from the latencies that the schedule and the target ask for.

Each edge u -> v of the dependence graph is a difference constraint, which longest paths solve:

    stage(v) - stage(u) >= latency - distance

    page = table[j] --1--> copy @kt, k[page] --2--> dot(q, @kt)        stages -3, -2 and 0

An operation with a latency on its outgoing edges is a *stream*: it runs ahead, and so does all that it needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import networkx as nx

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import Dependences, line_of
from ckdsl.analysis.liveness import registers_of
from ckdsl.errors import CompileError
from ckdsl.ir import ops
from ckdsl.ir.directives import Staging
from ckdsl.ir.nodes import Function, Op, look_through, parents
from ckdsl.ir.rewrite import varying
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.schedule.async_dots import is_independent
from ckdsl.schedule.pingpong import shifts_phases
from ckdsl.targets import LATENCY_CYCLES, SIMDS
from ckdsl.transforms.reload import can_reload


class Overlap(IntEnum):
    """How far a loop's other work runs under its asynchronous dots. Each level takes more registers."""

    NONE = 0
    IN_ORDER = 1  # each dot is waited for as late as can be
    HOISTED = 2  # those that need only their buffers are issued first
    DELAYED = 3  # the last dot is a stage behind, and runs beside the next iteration's first


class Step(NamedTuple):
    """On iteration j of the pipelined loop, `op` runs for iteration j - `stage`."""

    op: Op
    stage: int


def check_stages(function: Function) -> None:
    for op, outer in parents(function.body).items():
        if _asked_latency(op) and not isinstance(op, ops.Copy) and not (outer and isinstance(outer[-1], ops.For)):
            _allows(op, "it is not made on every iteration of a loop")


def unplaced_loads(loop: ops.For) -> list[ops.Load]:
    """Those that no staging runs ahead, such as scales or index lists."""
    computes = any(isinstance(op, ops.Dot | ops.Write | ops.Reduce) for op in loop.body.ops)
    only_copies = bool(loop.body.find(ops.Copy)) and not loop.body.find(ops.Store)  # as a producer's loop does
    if not computes and (only_copies or loop.body.find(ops.For)):
        return []
    changing = varying(loop)
    loads = [op for op in loop.body.ops if can_reload(op) and not changing.isdisjoint(op.operands)]
    return [op for op in loads if not (x := op.staging) or (x.stages == x.slices == 1 and not x.prefetch)]


def staging_of(op: Op) -> Staging | None:
    return buffer_of(op.operands[0]).staging if isinstance(op, ops.Write | ops.Copy) else op.staging


class Stages:
    def __init__(self, loop: ops.For, context: Context, overlap: Overlap, spare_registers: int) -> None:
        self.loop, self.body, self.context = loop, loop.body, context
        self.dependences = Dependences(loop.body)
        self.notes: list[str] = []
        self.obstacles = {op: self._obstacle(op) for op in self.body.ops if _asked_latency(op)}
        self.streams = {op: _asked_latency(op) for op, obstacle in self.obstacles.items() if _allows(op, obstacle)}
        self._limit_waits()
        self._add_unplaced_loads(spare_registers)
        # These run once, at their own stage. Any other operation is made again for each stage that needs it.
        self.pinned = {op for op in self.body.ops if op in self.streams or not all(map(_is_cheap, op.walk()))}
        self.stage = self._solve(self._delayed(overlap))
        # Nothing may wait for a tile past the last iteration, so the rest of the loop goes a stage behind instead.
        self.shift = -min((self.stage[op] for op in self.body.ops if _blocks(op) and self.stage[op] < 0), default=0)
        # Likewise for a prefetch that no dot hides. The last iteration then loads nothing.
        is_plain = not any(isinstance(op, ops.Dot | ops.For) for op in self.body.walk())
        if is_plain and min(self.stage.values(), default=0) == -1:
            self.shift = 1
        self.is_pipelined = bool(self.streams or self.body.find(ops.DotWait)) and not loop.breaks
        if self.is_pipelined:
            self._size_buffers()
            self.dependences = Dependences(self.body)  # the distance at which a buffer is reused is its stages

    def steps(self, op: Op) -> list[Step]:
        """The operation, after those that are rematerialized for it."""
        stage, order = self.stage[op], self.dependences.order
        is_ahead = stage < 0 or op in self.streams

        def is_remade(other: Op) -> bool:
            is_free = isinstance(other, ops.Free) and other.result not in self.body.yields
            return other is op or (other not in self.pinned and (is_ahead or is_free))

        inputs = nx.subgraph_view(self.dependences.flow.reverse(copy=False), filter_node=is_remade)
        distances = nx.single_source_dijkstra_path_length(inputs, op, cutoff=max(-stage, 0), weight="distance")
        found = [Step(other, stage + int(distance)) for other, distance in distances.items()]
        return sorted(found, key=lambda step: (-step.stage, order[step.op]))

    def with_inputs(self, stream: Op) -> list[Step]:
        """A stream's steps, after those of whatever must run ahead with it."""
        moved = self.pinned.intersection(self.dependences.inputs(stream)) - self.streams.keys()
        return [step for op in self.body.ops if op in moved or op is stream for step in self.steps(op)]

    # Latencies.

    def _obstacle(self, op: Op) -> str | None:
        if exits := self.body.find(ops.Return):
            return f"the loop may be left early, on {line_of(exits[0])}"
        if self.loop.breaks:
            return f"the loop on {line_of(self.loop)} is a 'while', or has a 'break'"
        is_refill = isinstance(op, ops.Copy) and (staging := staging_of(op)) and staging.stages == 1
        if is_refill and self.body.ops[-1] in self.dependences.readers(op):
            return "nothing follows its last reader"
        inputs, is_fetch = self.dependences.inputs(op), isinstance(op, ops.Load | ops.Write | ops.Copy)
        for other in inputs:
            for inner in other.walk():
                if isinstance(inner, ops.Store | ops.TmaStore):
                    return f"it depends on the store to '{inner.tensor.name}' on {line_of(inner)}"
                if is_fetch and isinstance(inner, ops.Dot):
                    return f"it depends on the dot on {line_of(inner)}"
                if (is_fetch and _blocks(inner)) or (inner is not other and views_of(inner)):
                    return f"it depends on {line_of(inner)}, which passes through shared memory"
        return "each iteration's tile depends on the last one" if op in inputs else None

    def _limit_waits(self) -> None:
        """The expander peels one iteration at most, so only one tile that waits for TMA runs ahead, by one."""
        waiting = [op for op in self.streams if any(map(_blocks, self.dependences.inputs(op)))]
        for number, op in enumerate(waiting):
            if self.streams[op] > (most := int(number == 0)) and op.staging:
                self.notes.append(f"'{op.staging.name}' is computed {most} iterations ahead: it waits for TMA")
            self.streams[op] = most
        for copy in [op for op in self.streams if isinstance(op, ops.Copy) and op.engine == "direct"]:
            # Groups out of phase need two barriers between a wait and a read, so they wait an iteration before.
            early = int(shifts_phases(self.context) and self.streams[copy] > 1)
            self.streams[copy] -= early
            self.streams |= {op: early for op in self.dependences.flow.succ[copy] if isinstance(op, ops.Wait)}

    def _add_unplaced_loads(self, spare_registers: int) -> None:
        """The smallest first. An exposed one starts its iteration, or the one before if that would not hide it."""
        rates, order, flow = self.context.target.rates, self.dependences.order, self.dependences.flow
        loads = sorted(unplaced_loads(self.loop), key=lambda load: registers_of(load.result))
        for load in loads:
            first_use = min((order[op] for op in flow.succ[load]), default=0)
            dots = [op for op in self.body.ops[:first_use] if isinstance(op, ops.Dot)]
            feeds_a_stream = not nx.descendants(flow, load).isdisjoint(self.streams)
            is_exposed = feeds_a_stream or all(order[dot] < order[load] for dot in dots)
            # Until it has landed, each vector has a register of its own, however short it is.
            vectors = load.result.distribution.size // self.context.vector_width(load) if load.result.shape else 1
            registers = max(registers_of(load.result), vectors)
            if is_exposed and registers <= spare_registers and not self._obstacle(load):
                spare_registers -= registers
                cycles = sum(rates.dot_cycles(dot) for dot in dots)
                self.streams[load] = int(not load.staging and (feeds_a_stream or cycles < LATENCY_CYCLES))
        if not self.body.find(ops.Dot) and not all(load in self.streams for load in loads):
            # Each iteration then waits for memory anyway. Only an index list still gains by running ahead.
            for load in loads:
                if not any(isinstance(op, ops.Load | ops.Copy) for op in nx.descendants(flow, load)):
                    self.streams.pop(load, None)

    def _delayed(self, overlap: Overlap) -> list[Op]:
        """The operations whose operands have a latency: the waits of a chain, or a last dot that only feeds sums."""
        body, dots = self.body, [op for op in self.body.ops if isinstance(op, ops.Dot) and op.in_flight]
        if chained := [op for op in body.ops if isinstance(op, ops.DotWait) and not op.results]:
            return [*chained]
        if not self.context.target.async_dots:
            return self._last_slice()
        if overlap < Overlap.DELAYED or not dots or is_independent(dots[-1], body) or not is_independent(dots[0], body):
            return []
        filled = {buffer_of(op.operands[0]): op for op in body.walk() if isinstance(op, ops.Write | ops.Copy)}
        if any(op in self.streams for op in filled.values()) or filled.keys() & map(buffer_of, views_of(dots[-1])):
            return []
        users = nx.descendants(self.dependences.within, dots[-1])
        later = [inner for op in users if not isinstance(op, ops.DotWait) for inner in op.walk()]
        return [] if any(op.effect != "none" or views_of(op) for op in later) else [dots[-1]]

    def _last_slice(self) -> list[Op]:
        """Of a dot that is all the loop's work, in a workgroup that fills its SIMDs. Its operands are in registers by
        then, so it can run over the next iteration's barrier and first reads, for which all the waves wait at once."""
        dots = [op for op in self.body.ops if isinstance(op, ops.Dot)]
        is_one_dot = len(dots) > 1 and all(b.acc is a.result for a, b in itertools.pairwise(dots))
        if not (is_one_dot and dots[-1].result in (look_through(x, "broadcast") for x in self.body.yields)):
            return []
        plan = dots[0].planned
        is_alone = math.prod(plan.wave_grid) > SIMDS and not shifts_phases(self.context)
        return [dots[-1]] if is_alone and plan.instruction.kind != "fma" and self.context.target.risks_spills else []

    # Stages.

    def _solve(self, delayed: list[Op]) -> dict[Op, int]:
        """Delays push their successors later, as soon as possible. Then streams pull their inputs earlier."""
        flow, body = self.dependences.flow, self.body
        for op in delayed:
            for maker, _, edge in flow.in_edges(op, data=True):
                edge["latency"] = int(not isinstance(maker, ops.Wait | ops.Clip))
        stage = _longest_paths(flow, dict.fromkeys(body.ops, 0))
        for op in reversed(body.ops):
            # A wait sinks to its reader. So does the scaling of a sum, which then fuses with the addition.
            scales = isinstance(op, ops.Elementwise) and not set(op.operands).isdisjoint(body.args[1:])
            if scales or isinstance(op, ops.Wait | ops.Clip):
                stage[op] = min((stage[user] for user in self.dependences.within.succ[op]), default=stage[op])
        for op, latency in self.streams.items():
            for _, _, edge in flow.out_edges(op, data=True):
                edge["latency"] = max(edge["latency"], latency)
        leads = _longest_paths(flow.reverse(copy=False), {op: -stage[op] for op in body.ops})
        stage = {op: -lead if op in self.pinned else max(-lead, 0) for op, lead in leads.items()}
        for release in (op for op in body.ops if isinstance(op, ops.Release)):
            stage[release] = max(stage[reader] for reader in self.dependences.reuse.pred[release])
        return stage

    def _size_buffers(self) -> None:
        """A buffer whose readers are in different stages holds each tile for that much longer."""
        for fill in (op for op in self.body.ops if isinstance(op, ops.Write | ops.Copy | ops.Wait)):
            buffer, stages = buffer_of(fill.operands[0]), [self.stage[op] for op in self.dependences.readers(fill)]
            asked = buffer.staging.stages if buffer.staging and fill in self.streams else 1
            buffer.stages = max(buffer.stages, asked + max(stages, default=0) - min(stages, default=0))


def _longest_paths(graph: nx.MultiDiGraph[Op], least: Mapping[Op, int]) -> dict[Op, int]:
    """The smallest numbers from `least` up that rise along each edge by at least its latency less its distance."""
    shortest: nx.MultiDiGraph[Op | str] = nx.MultiDiGraph()
    shortest.add_weighted_edges_from(("start", op, -number) for op, number in least.items())
    shortest.add_weighted_edges_from((u, v, x["distance"] - x["latency"]) for u, v, x in graph.edges(data=True))
    lengths = nx.single_source_bellman_ford_path_length(shortest, "start")
    return {op: -int(lengths[op]) for op in least}


def _asked_latency(op: Op) -> int:
    if (staging := staging_of(op)) is None or (isinstance(op, ops.Copy) and op.producer):
        return 0
    if isinstance(op, ops.Write | ops.Copy):
        return max(staging.stages - 1, staging.prefetch if isinstance(op, ops.Copy) else 0)
    return staging.prefetch


def _allows(op: Op, obstacle: str | None) -> bool:
    """Only what the schedule asked for is an error to give up."""
    if obstacle and (staging := staging_of(op)) and staging.demanded:
        verb = "fetched" if isinstance(op, ops.Load | ops.Write | ops.Copy) else "computed"
        raise CompileError(f"'{staging.name}' cannot be {verb} iterations ahead: {obstacle}", staging.demanded)
    return not obstacle


def _is_cheap(op: Op) -> bool:
    return op.effect != "writes" and not (isinstance(op, ops.Dot) or views_of(op))


def _blocks(op: Op) -> bool:
    """Whether it would wait for ever on an iteration that does not exist."""
    return isinstance(op, ops.Wait) and op.engine != "direct"
