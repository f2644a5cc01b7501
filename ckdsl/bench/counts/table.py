"""The modelled cycles and the counts as text, and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckdsl.backends.emulator.counts import COLUMNS
from ckdsl.bench.counts import implementations
from ckdsl.bench.counts.implementations import Entry
from ckdsl.bench.counts.problems import Forward, Problem

FORMAT_VERSION = 2
LEGEND = """\
These are modelled cycles and counts from the emulator, and not times. Both are in thousands, for the main kernels.
`cycles` is what one full compute unit takes for all the work, and `ratio` is ours over the best baseline's.
`busy` is the share of them in which the matrix units work. Instructions are summed over all waves."""
HEADINGS = (
    *("cycles", "ratio", "busy", "matrix", "vector", "scalar", "LDS", "memory", "barriers", "conflicts"),
    *("registers", "scratch", "waves/SIMD", "most stalls"),
)
_NAME_WIDTH = 44


@dataclass(frozen=True)
class Comparison:
    ours: list[Entry]
    baselines: list[Entry]

    @property
    def best_baseline(self) -> Entry | None:
        return min(self.baselines, key=lambda entry: entry.cycles, default=None)

    def as_json(self) -> dict[str, Any]:
        entries = [
            {
                "contender": x.implementation,
                "setting": x.setting,
                "cycles": x.cycles,
                "busy": x.busy,
                "stalls": x.stalls,
            }
            | dataclasses.asdict(x.counts)
            for x in (*self.ours, *self.baselines)
        ]
        return {"entries": entries}


def compare(problem: Problem, arch: str, pipelines: Sequence[str] = (), with_baselines: bool = True) -> Comparison:
    """In forward attention `pipelines` run beside the default one, and so do stock CK's of those names."""
    names = [None, *pipelines] if isinstance(problem, Forward) else [None]
    ours = [implementations.ours(problem, arch, name) for name in names]
    if not with_baselines:
        return Comparison(ours, [])
    stock = {entry.setting: entry for name in names for entry in implementations.stock(problem, arch, name)}
    others = [*implementations.triton(problem, arch), *implementations.assembly(problem, arch)]
    return Comparison(ours, [*stock.values(), *others])


def rows(comparison: Comparison) -> Iterator[str]:
    for entry in (*comparison.ours, *comparison.baselines):
        counts, baseline = entry.counts, comparison.best_baseline if entry in comparison.ours else None
        cells = [
            _thousands(entry.cycles),
            f"{entry.cycles / baseline.cycles:.2f}" if baseline else "",
            f"{entry.busy['matrix']:.0%}",
            *(_thousands(getattr(counts, column)) for column in (*COLUMNS, "conflicts")),
            *(f"{number:g}" for number in (counts.registers, counts.scratch_bytes, counts.waves_per_simd)),
            f"  {next(iter(entry.stalls))}",
        ]
        yield line(f"  {entry.implementation}: {entry.setting}", cells)


def _thousands(number: int) -> str:
    return f"{number / 1000:.1f}"


def line(name: str, cells: Sequence[str]) -> str:
    padded = (cell.rjust(max(len(title), 6) + 2) for cell, title in zip(cells, HEADINGS, strict=False))
    return f"{name:{_NAME_WIDTH}}{''.join(padded)}".rstrip()
