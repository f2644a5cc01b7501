"""Notes what the waves do as the emulator runs them: their paths, their LDS conflicts and their cache lines."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer
from ckdsl.backends.emulator.core.faults import Reporter
from ckdsl.backends.emulator.core.tally import Tally
from ckdsl.backends.emulator.core.waves import Space
from ckdsl.backends.emulator.timing.steps import Program, Step, Steps

LINE_BYTES = 128
MOST_TRACED = 64  # workgroups
_IDLE = -1  # the line of a lane that is off
_SLOT_BITS = 14  # of a workgroup's place in its batch


@dataclass(slots=True)
class Access:
    """One wave's part in one memory instruction."""

    bank_cycles: int = 0
    lines: list[int] = field(default_factory=list)
    nbytes: int = 0  # of global memory
    size: int = 0  # for each lane


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    accesses: dict[int, list[Access]] = field(default_factory=lambda: defaultdict(list))  # by address, in order


class Recorder:
    """Keeps the traces of a sample of the workgroups, and of the others only their lengths and their lines."""

    def __init__(
        self, program: Program, reporter: Reporter, report: Tally, workgroups: int, waves: int, skip: Collection[int]
    ) -> None:
        self._program, self._reporter, self._report, self._waves, self._skip = program, reporter, report, waves, skip
        self.lengths = np.zeros(workgroups, np.int64)  # in instructions
        self.traces = {number: [Trace() for _ in range(waves)] for number in _spread(workgroups)}
        self._first = 0  # workgroup of the running batch
        self._touched: list[Array] = []  # in this batch: lines, each with its workgroup
        self._lines: list[Array] = []  # once for each workgroup that touches them
        self._execution = (-1, 0)
        self._open: dict[int, Access] = {}  # those of the running instruction, by wave

    def watching(self, memory: Space, normalized: Callable[[Array], Array]) -> Space:
        def access(rows: Array, address: Array, active: Array | None, transfer: Transfer) -> Array:
            found = memory(rows, address, active, transfer)
            lines = np.where(True if active is None else active, normalized(address) // LINE_BYTES, _IDLE)
            is_new = (np.diff(lines, prepend=_IDLE) != 0) & (lines != _IDLE)
            self._touched.append((lines << _SLOT_BITS | (rows // self._waves)[:, None])[is_new])
            for place, noted in self._accesses(rows):
                noted.lines = list(dict.fromkeys([*noted.lines, *lines[place][is_new[place]].tolist()]))
                noted.nbytes += transfer.size * (address.shape[1] if active is None else int(active[place].sum()))
                noted.size += transfer.size
            return found

        return access

    def note_banks(self, rows: Array, cycles: Array) -> None:
        for place, noted in self._accesses(rows):
            noted.bank_cycles += int(cycles[place])

    def end_batch(self, workgroups: int) -> None:
        steps, lengths = Steps(self._program, self._skip), np.zeros(workgroups * self._waves, np.int64)
        for rows, start, end in self._report.runs:
            run = steps.run(start, end)
            lengths[rows] += len(run)
            for _, trace in self._traced(rows):
                trace.steps += run
        self.lengths[self._first : self._first + workgroups] = lengths.reshape(workgroups, -1).sum(1)
        self._lines.append(np.unique(np.concatenate([np.zeros(0, np.int64), *self._touched])) >> _SLOT_BITS)
        self._first, self._touched, self._report.runs = self._first + workgroups, [], []

    def sharers(self) -> dict[int, int]:
        """How many workgroups touch each line."""
        lines, counts = np.unique(np.concatenate(self._lines), return_counts=True)
        return dict(zip(lines.tolist(), counts.tolist(), strict=True))

    def _traced(self, rows: Array) -> list[tuple[int, Trace]]:
        places = (divmod(row, self._waves) for row in rows.tolist())
        return [
            (place, self.traces[self._first + slot][wave])
            for place, (slot, wave) in enumerate(places)
            if self._first + slot in self.traces
        ]

    def _accesses(self, rows: Array) -> list[tuple[int, Access]]:
        """One instruction may reach memory several times. Its count of executions rises only after it."""
        address = self._reporter.address
        if self._execution != (execution := (address, self._report.executed[address])):
            self._execution, self._open = execution, {place: Access() for place, _ in self._traced(rows)}
            for place, trace in self._traced(rows):
                trace.accesses[address].append(self._open[place])
        return list(self._open.items())


def _spread(workgroups: int) -> list[int]:
    """By a stride that is coprime with the grid, so that the sample does not fall in step with one of its axes."""
    stride = next(n for n in range(round(0.618 * workgroups), workgroups + 2) if math.gcd(n, workgroups) == 1)
    return sorted(n * stride % workgroups for n in range(min(workgroups, MOST_TRACED)))
