"""Finds registers that are used before the load that fills them has been waited for.

A load's data lands at once, so a missing wait never changes the numbers. The load also joins a queue, and a wait for
N retires all but the newest N entries. Until then, its destination is off limits.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.operation import Operation, Queue
from ckdsl.backends.emulator.core.races import Access, RaceDetector

# A counter has six bits, and a wave stalls rather than overflow it. LLVM relies on that after any wait instruction.
COUNTER_LIMIT = 63


class _Entry(NamedTuple):
    address: int
    destination: int  # a set of half registers
    accesses: tuple[Access, ...]


class Outstanding:
    """The memory instructions that a group of waves has issued and not waited for."""

    def __init__(self, races: RaceDetector, reporter: Reporter) -> None:
        self.pending = 0  # every entry's destination
        self._queues: dict[Queue, list[_Entry]] = {queue: [] for queue in Queue}
        self._races = races
        self._reporter = reporter

    def issue(self, operation: Operation) -> None:
        entry = _Entry(operation.address, operation.writes, self._races.take_begun())
        self.pending |= entry.destination
        for queue in operation.queues:
            # A store matters only as a count behind something that can be waited for.
            if self._queues[queue] or entry.destination or entry.accesses:
                self._queues[queue].append(entry)

    def wait(self, limits: dict[Queue, int], rows: Array) -> None:
        for queue in Queue:
            limit = limits.get(queue, COUNTER_LIMIT)
            entries = self._queues[queue]
            if queue is Queue.SCALAR and limit > 0:
                continue  # scalar loads return in any order
            while entries and (len(entries) > limit or not (entries[0].destination or entries[0].accesses)):
                for access in entries.pop(0).accesses:
                    self._races.finish(access, rows)
        self.pending = 0
        for entries in self._queues.values():
            for entry in entries:
                self.pending |= entry.destination

    def check(self, operation: Operation, row: int) -> None:
        for queue, entries in self._queues.items():
            # Loads of one ordered queue land in turn, so a later one may take over an earlier one's register.
            in_turn = queue in operation.queues and queue is not Queue.SCALAR
            forbidden = operation.reads if in_turn else operation.reads | operation.writes
            for entry in entries:
                if clash := entry.destination & forbidden:
                    name = registers.first_name(registers.whole(clash))
                    verb = "read" if clash & operation.reads else "overwritten"
                    message = f"{name} is {verb} before the wait for the load that fills it"
                    self._reporter.hazard(Kind.MISSING_WAIT, message, row, entry.address)

    def outline(self) -> Hashable:
        """Groups with equal outlines can share their queues."""
        return tuple(tuple(entry.destination for entry in entries) for entries in self._queues.values())

    def copy(self) -> Outstanding:
        copied = Outstanding(self._races, self._reporter)
        copied.pending = self.pending
        copied._queues = {queue: list(entries) for queue, entries in self._queues.items()}
        return copied

    def absorb(self, other: Outstanding) -> None:
        for queue, entries in self._queues.items():
            for place, theirs in enumerate(other._queues[queue]):
                accesses = tuple(dict.fromkeys(entries[place].accesses + theirs.accesses))
                entries[place] = entries[place]._replace(accesses=accesses)
