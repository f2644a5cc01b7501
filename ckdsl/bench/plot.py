"""A run's ratios as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ckdsl.bench.results import Result, scores

_MARKS = [("a case", "o", 24, "#4c78a880"), ("geometric mean", "D", 50, "#1b3a5c"), ("target", "|", 320, "#d1495b")]


def save(results: Sequence[Result], title: str, path: Path) -> None:
    """A row for each goal: a dot for each case, a diamond at their geometric mean, and a bar at the target."""
    rows = [score for score in scores(results) if score.mean]
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = []
    for y, score in enumerate(rows):
        members = [result for result in results if score.goal in result.goals and result.ratio(score.label)]
        ratios = [result.ratio(score.label) for result in members]
        groups: list[list[float | None]] = [ratios, [score.mean], [score.goal.mean]]
        for xs, (label, marker, size, colour) in zip(groups, _MARKS, strict=True):
            axes.scatter(xs, [y] * len(xs), size, colour, marker=marker, label=None if y else label)
        tag = f" [{score.label}]" if len(members[0].ours) > 1 else ""
        names.append(f"{score.goal.name} / {members[0].baseline_name}{tag}: {score.mean:.2f}")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set(title=title, xlabel="the baseline's time over ours", xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    if rows:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)
