"""A discrete-event simulation of one compute unit, through which workgroups stream.

Waves are taken in the order in which they are ready. Among those that are ready together, the highest `s_setprio` goes
first, then a matrix instruction, then the oldest wave. One that finds its unit busy tries again when that is free.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ckdsl.backends.emulator.core.operation import Event, Queue
from ckdsl.backends.emulator.timing.chips import Chip
from ckdsl.backends.emulator.timing.memory import Lds, Memory
from ckdsl.backends.emulator.timing.recorder import Access, Trace
from ckdsl.backends.emulator.timing.steps import Step, Unit
from ckdsl.targets import SIMDS


class Stall(StrEnum):
    """Why a wave did not issue."""

    MATRIX = "matrix unit busy"
    VECTOR = "vector unit busy"
    ISSUE = "issue slot taken"
    OPERAND = "operand not ready"
    NOP = "nop"
    FETCH = "branch or fetch"
    LDS_QUEUE = "LDS queue full"
    LDS = "waiting for LDS"
    MEMORY_QUEUE = "memory queue full"
    MEMORY = "waiting for memory"
    BARRIER = "barrier"


# Looking up an enum's member is slow, and the loop below runs for each instruction.
_VECTOR, _MATRIX, _SCALAR, _BRANCH, _LDS, _MEMORY, _SCALAR_MEMORY, _SEQUENCER = Unit


@dataclass(eq=False)
class Workgroup:
    slot: int
    running: int
    arrivals: int = 0  # at the barrier that has yet to open
    opened: list[int] = field(default_factory=list)  # when each earlier barrier did
    parked: list[Wave] = field(default_factory=list)
    fetched: set[int] = field(default_factory=set)  # lines of global memory
    end: int = 0


class Wave:
    def __init__(self, trace: Trace, workgroup: Workgroup, simd: int, age: int, ready: int) -> None:
        self.steps, self.workgroup, self.simd, self.age, self.ready = trace.steps, workgroup, simd, age, ready
        self.accesses = {address: iter(accesses) for address, accesses in trace.accesses.items()}
        self.issued: list[int] = []  # the cycle of each step so far
        self.priority = 0
        self.barriers = 0  # that it has passed
        self.ends: dict[Queue, list[float]] = {queue: [0.0] for queue in Queue}  # of its memory instructions
        self.drained = 0.0  # when the last of them is done

    def access(self, step: Step) -> Access | None:
        accesses = self.accesses.get(step.operation.address)
        return next(accesses, None) if accesses else None


class ComputeUnit:
    def __init__(self, chip: Chip, lds: Lds, memory: Memory) -> None:
        self.chip, self.lds, self.memory = chip, lds, memory
        self.waves: list[Wave] = []
        self.stalls: dict[tuple[Stall, int], int] = defaultdict(int)  # cycles, by cause and address
        self.matrix_cycles = self.vector_cycles = 0  # summed over the SIMDs
        self._free = [[0] * len(Unit) for _ in range(SIMDS)]
        self._ready: list[tuple[int, int, int]] = []  # a heap of each wave's cycle, its rank and its age

    def run(self, workgroups: Iterator[Sequence[Trace]], resident: int) -> Iterator[int]:
        """Gives the cycle at which each workgroup ends, as it does. The next one then takes its place."""
        for slot, traces in zip(range(resident), workgroups, strict=False):
            self._start(traces, slot, 0)
        while self._ready:
            wave = self.waves[heapq.heappop(self._ready)[2]]
            step = wave.steps[len(wave.issued)]
            if not self._issue(wave, step):
                self._enqueue(wave, step)
            elif len(wave.issued) == len(wave.steps):
                if self._end(wave):
                    self.memory.release(wave.workgroup.fetched)
                    yield wave.workgroup.end
                    if successor := next(workgroups, None):
                        self._start(successor, wave.workgroup.slot, wave.workgroup.end)
            elif step.unit is not _SEQUENCER or self._sequence(wave, step):
                self._advance(wave, step)

    def _start(self, traces: Sequence[Trace], slot: int, now: int) -> None:
        workgroup, now = Workgroup(slot, len(traces)), self._in_slots(now + self.chip.dispatch)
        for number, trace in enumerate(traces, slot * len(traces)):
            self.waves.append(Wave(trace, workgroup, number % SIMDS, len(self.waves), now))
            self._enqueue(self.waves[-1], trace.steps[0])

    def _enqueue(self, wave: Wave, step: Step) -> None:
        heapq.heappush(self._ready, (wave.ready, -2 * wave.priority - (step.unit is _MATRIX), wave.age))

    def _in_slots(self, cycle: float) -> int:
        return math.ceil(cycle / self.chip.slot) * self.chip.slot

    def _holds(self, wave: Wave, step: Step, until: float, cause: Stall) -> bool:
        if until <= wave.ready:
            return False
        until = self._in_slots(until)
        self.stalls[cause, step.operation.address] += until - wave.ready
        wave.ready = until
        return True

    def _issue(self, wave: Wave, step: Step) -> bool:
        """Or else holds the wave until it is worth trying again."""
        now, unit, free, holds = wave.ready, step.unit, self._free[wave.simd], self._holds
        if unit is _VECTOR:
            if step.is_barred and holds(wave, step, free[_MATRIX] + self.chip.barred_gap, Stall.MATRIX):
                return False
            if free[_VECTOR] > now:
                return not holds(wave, step, free[_VECTOR], Stall.VECTOR)
            self.vector_cycles += step.cycles
        elif unit is _MATRIX:
            if holds(wave, step, free[_MATRIX], Stall.MATRIX) or holds(wave, step, free[_VECTOR], Stall.VECTOR):
                return False
            free[_VECTOR] = now + step.closes
            self.matrix_cycles += step.cycles
            self.vector_cycles += step.closes
        elif unit is not _SEQUENCER and (
            holds(wave, step, free[unit], Stall.ISSUE) or (unit >= _LDS and not self._request(wave, step))
        ):
            return False
        free[unit], wave.ready = now + step.cycles, now + self.chip.slot
        wave.issued.append(now)
        return True

    def _request(self, wave: Wave, step: Step) -> bool:
        now, pair = wave.ready, wave.simd // 2
        if step.unit is _LDS:
            if self._holds(wave, step, self.lds.opens(pair), Stall.LDS_QUEUE):
                return False
            end = self.lds.request(now, pair, step, wave.access(step))
        elif step.unit is _MEMORY:
            if self._holds(wave, step, self.memory.opens(), Stall.MEMORY_QUEUE):
                return False
            end = self.memory.request(now, step, access := wave.access(step), wave.workgroup.fetched)
            if access and access.bank_cycles:  # a direct load
                end = max(end, self.lds.hold_banks(now, access.bank_cycles))
        else:
            end = self.memory.scalar_request(now, wave.access(step) or Access())
        for queue in step.operation.queues:  # a counter falls in order
            wave.ends[queue].append(max(end, wave.ends[queue][-1]))
        wave.drained = max(wave.drained, end)
        return True

    def _advance(self, wave: Wave, done: Step) -> None:
        step = wave.steps[len(wave.issued)]
        if done.unit is _BRANCH and step.operation.address != done.operation.next_address:
            self._holds(wave, done, wave.issued[-1] + self.chip.taken_branch, Stall.FETCH)
        elif step.fetch:
            self._holds(wave, step, wave.issued[-1] + self.chip.slot + step.fetch, Stall.FETCH)
        if 0 < step.producer <= len(wave.issued):
            self._holds(wave, step, wave.issued[-step.producer] + step.latency, Stall.OPERAND)
        self._enqueue(wave, step)

    def _sequence(self, wave: Wave, step: Step) -> bool:
        """Does a wait, a barrier or a hint. Gives whether the wave goes on, as opposed to being parked."""
        self._holds(wave, step, wave.issued[-1] + step.cycles, Stall.NOP)
        for queue, left in (step.operation.waits or {}).items():
            if left < len(ends := wave.ends[queue]):
                self._holds(wave, step, ends[-1 - left], Stall.LDS if queue is Queue.LDS else Stall.MEMORY)
        if step.priority is not None:
            wave.priority = step.priority
        if step.name in (Event.BARRIER, Event.BARRIER_SIGNAL):
            wave.workgroup.arrivals += 1
            self._open_barrier(wave.workgroup, wave.ready)
        if step.name in (Event.BARRIER, Event.BARRIER_WAIT):
            return self._passes(wave, step)
        return True

    def _passes(self, wave: Wave, barrier: Step) -> bool:
        if wave.barriers == len(wave.workgroup.opened):
            wave.workgroup.parked.append(wave)
            return False
        self._holds(wave, barrier, wave.workgroup.opened[wave.barriers], Stall.BARRIER)
        wave.barriers += 1
        return True

    def _open_barrier(self, workgroup: Workgroup, now: int) -> None:
        if workgroup.arrivals >= workgroup.running:
            workgroup.opened.append(now + self.chip.barrier)
            parked, workgroup.parked, workgroup.arrivals = workgroup.parked, [], 0
            for wave in parked:
                self._passes(wave, barrier := wave.steps[len(wave.issued) - 1])
                self._advance(wave, barrier)

    def _end(self, wave: Wave) -> bool:
        """A wave keeps its registers until its stores are done. Gives whether it was its workgroup's last."""
        workgroup = wave.workgroup
        workgroup.running -= 1
        self._open_barrier(workgroup, wave.ready)
        self._holds(wave, wave.steps[-1], wave.drained, Stall.MEMORY)
        workgroup.end = max(workgroup.end, wave.ready)
        return not workgroup.running
