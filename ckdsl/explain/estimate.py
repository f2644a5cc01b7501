"""For a target with no emulator: the cycles for which the scheduled IR keeps each unit busy, at its peak rate."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import cache

from ckdsl.explain.trace import Event
from ckdsl.explain.work import UNITS, Region, Unit, bank_cycles, is_fetch, unit_of, usual_side
from ckdsl.ir.nodes import Block, Function, Op, Value, parents
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.ops import Dot, For, If, ProgramId, Read, TensorAccess, Write
from ckdsl.ir.registers import count
from ckdsl.ir.rewrite import ties
from ckdsl.ir.views import views_of
from ckdsl.targets import LATENCY_CYCLES, Target


@dataclass
class Work:
    cycles: Counter[Unit] = field(default_factory=Counter)  # global memory's are at the cache's rate
    traffic: Counter[str] = field(default_factory=Counter)  # bytes, by tensor

    def __add__(self, other: Work) -> Work:
        return Work(self.cycles + other.cycles, self.traffic + other.traffic)


class Estimate:
    """Counts the work of a whole workgroup."""

    def __init__(self, target: Target, written: Function, scheduled: Function) -> None:
        self.target, self._function, self._common_tensors = target, scheduled, _common_tensors(written)
        self.op = cache(self._op)

    def work(self, region: Region) -> Work:
        if region.loops:
            return sum((self._block(loop.blocks[0]) for loop in region.loops), Work())
        enclosing = parents(self._function.body)
        own = [op for op, outer in enclosing.items() if not any(isinstance(each, If | For) for each in outer)]
        return sum(map(self.op, own), Work())

    def verdict(self, work: Work) -> str:
        """What limits that work, if every unit could work at once."""
        cycles, traffic, rate = work.cycles, work.traffic, self.target.rates.memory_rate
        if not cycles.total():
            return "nothing: it has no work on tiles"
        unit = max(cycles, key=lambda unit: (cycles[unit], unit == "matrix"))
        longest = cycles[unit]
        own = sum(nbytes for name, nbytes in traffic.items() if name not in self._common_tensors)
        if own / rate >= longest:
            return f"memory bandwidth: {own} bytes that no other program shares take {own / rate:.0f} cycles"
        busiest = {"global": "the cache's bandwidth", "shared": UNITS["shared"]}.get(unit, f"the {UNITS[unit]}")
        if (uncached := traffic.total() / rate) <= longest:
            return busiest
        return f"{busiest}, if caches serve {1 - longest / uncached:.0%} of its bytes; otherwise memory bandwidth"

    def time(self, events: list[Event]) -> None:
        """Each partition issues its steps in order. It goes on past a transfer from or to global memory, and past a
        dot that is marked as left in flight; any other step holds it up."""
        queues: dict[int, deque[Event]] = defaultdict(deque)
        for event in events:
            queues[event.partition].append(event)
        clocks: dict[int, int] = defaultdict(int)
        free: dict[Unit, int] = defaultdict(int)

        def earliest(event: Event) -> tuple[bool, int]:
            blocked = any(needed.end is None for needed in event.needs)
            return blocked, max([clocks[event.partition], *(needed.arrives for needed in event.needs)])

        while heads := [queue[0] for queue in queues.values() if queue]:
            event = min(heads, key=earliest)
            queues[event.partition].popleft()
            issued = earliest(event)[1]
            if event.unit == "sync":
                event.start, event.end = clocks[event.partition], issued
            else:
                event.start = max(issued, free[event.unit])
                event.end = free[event.unit] = event.start + self.op(event.op).cycles[event.unit]
            event.arrives = event.end + (LATENCY_CYCLES if event.unit == "global" and is_fetch(event.op) else 0)
            in_flight = isinstance(event.op, Dot) and event.op.in_flight
            clocks[event.partition] = issued if event.unit == "global" or in_flight else event.end

    def _block(self, block: Block) -> Work:
        return sum(map(self.op, block.ops), Work())

    def _op(self, op: Op) -> Work:
        """A loop's is left out."""
        if isinstance(op, If):
            return self._block(usual_side(op))
        if isinstance(op, For) and op.is_rolled:
            return sum([self._block(op.body)] * op.operands[0].constant, Work())
        work, unit, rates = Work(), unit_of(op), self.target.rates
        tiles = [value for value in [*op.results, *op.operands] if value.shape]
        if unit is None or unit == "sync":
            return work
        if isinstance(op, Dot):
            plan, (a, b) = op.planned, op.operands[:2]
            work.cycles[unit] = rates.dot_cycles(op)
            # Each warpgroup reads its own part of `a`, and for each of its repeats its part of `b`.
            reads = {a: plan.wave_grid[1] * plan.repeats[1], b: plan.wave_grid[0] * plan.repeats[0]}
            nbytes = sum(reads.get(view, 1) * view.type.elements * view.dtype.size for view in views_of(op))
            work.cycles["shared"] = nbytes // rates.shared_rate
        elif isinstance(op, TensorAccess):
            nbytes = work.traffic[op.tensor.name] = tiles[0].type.elements * tiles[0].dtype.size
            work.cycles[unit] = math.ceil(nbytes / rates.cache_rate)
            work.cycles["shared"] = nbytes // rates.shared_rate if views_of(op) else 0
        elif isinstance(op, Read | Write):
            taken = self._function.waves * bank_cycles(op, self.target)[0]
            work.cycles[unit] = taken * 4 * self.target.banks // rates.shared_rate
        else:
            layout = max((tile.distribution for tile in tiles if tile.layout), key=lambda layout: layout.size)
            elements = layout.size * count(layout.waves) * self.target.lanes
            special = rates.special_lanes if op.code in OPCODES and OPCODES[op.code].is_special else rates.vector_lanes
            work.cycles[unit] = math.ceil(elements / (rates.shared_rate // 4 if unit == "shared" else special))
        return work


def _common_tensors(function: Function) -> set[str]:
    """The tensors with a load whose place does not follow every axis of the grid."""
    hides_axes = ("floordiv", "mod", "load", "lt", "le")  # several programs may get one quotient, or look up one index
    found = set()
    for op in function.body.walk():
        if isinstance(op, TensorAccess) and op.effect == "reads":
            pending, seen = list(op.operands), set[Value]()
            while pending:
                if (value := pending.pop()) not in seen and value.op.code not in hides_axes:
                    seen.add(value)
                    pending += ties(value) if value.op.blocks else value.op.operands
            if sum(isinstance(value.op, ProgramId) for value in seen) < len(function.signature.grid):
                found.add(op.tensor.name)
    return found
