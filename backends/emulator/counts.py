"""What a binary did in the emulator, as counts. None of them is a time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, fields, replace

from ckdsl.backends.emulator.launcher import Launch
from ckdsl.backends.emulator.program import program_of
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
    )


def main_launches(launches: list[Launch]) -> list[Launch]:
    """Those with a real share of the matrix work, the largest first."""
    work = [count(launch).multiply_adds for launch in launches]
    ranked = sorted(zip(work, launches, strict=True), key=lambda pair: -pair[0])
    return [launch for own, launch in ranked if 10 * own >= max(work)]


def count_together(launches: list[Launch]) -> Counts:
    """Their sum, with the first one's resources."""
    first, *others = map(count, launches)
    events = [x.name for x in fields(Counts) if x.name not in ("registers", "scratch_bytes", "waves_per_simd")]
    return replace(first, **{name: sum(getattr(x, name) for x in (first, *others)) for name in events})
