"""The counts as text, and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckdsl.backends.emulator.counts import COLUMNS
from ckdsl.bench.counts import implementations
from ckdsl.bench.counts.implementations import Entry
from ckdsl.bench.counts.problems import Forward, Problem

FORMAT_VERSION = 1
LEGEND = """\
These are counts from the emulator, and not times. Instructions and cycles are in thousands, over all waves of the main
kernel, without waits and nops. `others` is all but the matrix instructions, and `ratio` is ours over the best
baseline's. `lead` is the matrix instructions between a load's issue and its wait, for the loop's least hidden load."""
HEADINGS = (
    *("matrix", "vector", "scalar", "LDS", "memory", "barriers", "others", "ratio", "multiply-adds/M", "LDS cycles"),
    *("conflicts", "global MB", "registers", "scratch", "waves/SIMD", "lead"),
)
_NAME_WIDTH = 44


@dataclass(frozen=True)
class Comparison:
    ours: list[Entry]
    baselines: list[Entry]
    ceiling: Mapping[str, int] | None

    @property
    def better_baseline(self) -> Entry | None:
        return min(self.baselines, key=lambda entry: entry.counts.non_matrix, default=None)

    def as_json(self) -> dict[str, Any]:
        entries = [
            {"contender": entry.implementation, "setting": entry.setting, **dataclasses.asdict(entry.counts)}
            for entry in (*self.ours, *self.baselines)
        ]
        return {"entries": entries, "aiter main loop": self.ceiling}


def compare(problem: Problem, arch: str, pipelines: Sequence[str] = (), with_baselines: bool = True) -> Comparison:
    """`pipelines` are counted beside the default one, in forward attention."""
    names = [None, *pipelines] if isinstance(problem, Forward) else [None]
    ours = [implementations.ours(problem, arch, name) for name in names]
    if not with_baselines:
        return Comparison(ours, [], None)
    return Comparison(ours, implementations.baselines(problem, arch), implementations.assembly(problem, arch))


def rows(comparison: Comparison) -> Iterator[str]:
    for entry in (*comparison.ours, *comparison.baselines):
        counts, baseline = entry.counts, comparison.better_baseline if entry in comparison.ours else None
        cells = [
            *(_thousands(getattr(counts, column)) for column in (*COLUMNS, "non_matrix")),
            f"{counts.non_matrix / baseline.counts.non_matrix:.2f}" if baseline else "",
            f"{counts.multiply_adds / 1e6:.0f}",
            *map(_thousands, (counts.lds_cycles, counts.conflicts)),
            f"{counts.global_bytes / 1e6:.1f}",
            *(f"{number:g}" for number in (counts.registers, counts.scratch_bytes, counts.waves_per_simd)),
            "" if counts.lead is None else str(counts.lead),
        ]
        yield line(f"  {entry.implementation}: {entry.setting}", cells)
    if loop := comparison.ceiling:
        others = sum(loop.values()) - loop["matrix"]
        yield line("  aiter's assembly", [*map(_thousands, (*loop.values(), others))])


def _thousands(number: int) -> str:
    return f"{number / 1000:.1f}"


def line(name: str, cells: Sequence[str]) -> str:
    padded = (cell.rjust(max(len(title), 6) + 2) for cell, title in zip(cells, HEADINGS, strict=False))
    return f"{name:{_NAME_WIDTH}}{''.join(padded)}".rstrip()
