"""What a binary did in the emulator, as counts. None of them is a time."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ckdsl.backends.emulator.core.operation import Operation, Queue
from ckdsl.backends.emulator.launcher import Launch, watch
from ckdsl.backends.emulator.program import program_of
from ckdsl.errors import ArgumentError
from ckdsl.ir.types import cdiv
from ckdsl.targets import SIMDS, TARGETS

# The emulator's classes of instruction, by column. Waits and hints, such as nops, are in none.
COLUMNS = {
    "matrix": ("matrix",),
    "vector": ("vector",),
    "scalar": ("scalar", "branch", "scalar load"),
    "lds": ("lds", "shuffle"),
    "memory": ("global", "scratch"),
    "barriers": ("barrier",),
}
_MATRIX_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")


@dataclass(frozen=True)
class Counts:
    """Of one launch. An instruction counts once for each wave that runs it."""

    matrix: int
    vector: int
    scalar: int
    lds: int
    memory: int
    barriers: int
    multiply_adds: int  # by matrix instructions
    lds_cycles: int  # conflicts included
    conflicts: int
    global_bytes: int
    registers: int
    scratch_bytes: int  # for each lane
    waves_per_simd: float
    # For the load in a loop that is waited for soonest: the matrix instructions between its issue and its wait, and
    # their share of those in one iteration.
    lead: int | None
    lead_in_iterations: float | None

    @property
    def non_matrix(self) -> int:
        return self.vector + self.scalar + self.lds + self.memory + self.barriers


def multiply_adds(text: str) -> int:
    """Of one matrix instruction."""
    shape = _MATRIX_SHAPE.search(text)
    return math.prod(map(int, shape.groups())) if shape else 0


def count(launch: Launch) -> Counts:
    report, program = launch.report, program_of(launch.code)
    columns = {name: sum(report.instructions[unit] for unit in units) for name, units in COLUMNS.items()}
    shuffles = report.instructions["shuffle"] * launch.kernel.wave_size // 32
    lead, iteration = min(_leads(launch), default=(None, 0))
    workgroups = TARGETS[launch.code.arch].resident(launch.kernel.vgprs, launch.shared_bytes, launch.waves)
    return Counts(
        **columns,
        multiply_adds=sum(multiply_adds(program.text(address)) * times for address, times in report.executed.items()),
        lds_cycles=report.lds_phases + report.lds_bank_conflicts + shuffles,
        conflicts=report.lds_bank_conflicts,
        global_bytes=report.global_bytes_read + report.global_bytes_written,
        registers=launch.kernel.vgprs,
        scratch_bytes=launch.kernel.scratch_bytes,
        waves_per_simd=workgroups * launch.waves / SIMDS,
        lead=lead,
        lead_in_iterations=None if lead is None else lead / iteration,
    )


def main_launch(launches: list[Launch]) -> Launch:
    return max(launches, key=lambda launch: (launch.report.instructions["matrix"], launch.report.executed.total()))


def path(launch: Launch, wave: int | None = None) -> Iterator[Operation]:
    """The instructions that one wave ran: by default, the wave that ran most."""
    runs, operations = launch.report.runs, program_of(launch.code).operations
    if wave is None:
        wave = int(np.bincount(np.concatenate([waves for waves, _, _ in runs])).argmax())
    for waves, address, end in runs:
        while address != end and wave in waves:
            yield operations[address]
            address = operations[address].next_address


def _leads(launch: Launch) -> Iterator[tuple[int, int]]:
    """For each global load in a loop of matrix work: the usual work before its wait, and between two of its issues."""
    program, done = program_of(launch.code), 0
    queue: list[tuple[int, int]] = []
    issues: dict[int, list[int]] = defaultdict(list)
    leads: dict[int, list[int]] = defaultdict(list)
    for operation in path(launch):
        done += operation.unit == "matrix"
        if Queue.VECTOR in operation.queues:
            queue.append((operation.address, done))
            issues[operation.address].append(done)
        while len(queue) > (operation.waits or {}).get(Queue.VECTOR, len(queue)):
            address, issued = queue.pop(0)
            leads[address].append(done - issued)
    for address, found in leads.items():
        is_load = program.operations[address].unit == "global" and "_load" in program.text(address)
        if is_load and len(found) > 2 and (iteration := statistics.median_low(np.diff(issues[address]).tolist())):
            yield statistics.median_low(found), iteration


def score(call: Callable[[], object]) -> float:
    """Ranks builds when there is no GPU: lower is better. `call` launches AMD binaries in the emulator.

    It is a sum of issue slots, with an instruction's matrix work and the LDS's cycles charged at the target's rates.
    A kernel pays half as much again if one wave has a SIMD to itself, as nothing then hides its waits.
    """
    with watch(check=False) as launches:
        call()
    if not launches:
        raise ArgumentError("nothing ran in the emulator, so there is nothing to count")
    return sum(map(cost, launches))


def cost(launch: Launch) -> float:
    counts, target = count(launch), TARGETS[launch.code.arch]
    rate = max(unit.rate for unit in target.instructions if unit.dtype.size == 2)
    slots = counts.non_matrix + cdiv(counts.multiply_adds, 4 * rate) + counts.lds_cycles
    slots += 16 * launch.report.instructions["scratch"]
    return slots * (1.5 if counts.waves_per_simd < 2 else 1.0)
