"""What a run found, as a table and as JSON."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ckdsl.bench.case import Goal, Limit

FORMAT = 1
UNITS = {"compute": "TFLOP/s", "memory": "TB/s", "host": "us"}
HEADING = f"{'case':44} {'error':>7} {'us':>9} {'ours':>7} {'baseline':>7} {'':7} {'ratio':>5}"


@dataclass
class Entry:
    """One implementation in one case."""

    error: float | None = None
    failure: str | None = None
    samples: list[float] = field(default_factory=list)  # seconds for one call, in each round

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


@dataclass
class Result:
    name: str
    limit: Limit
    goals: tuple[Goal, ...]
    ours: dict[str, Entry]
    amount: float = 0.0
    baseline_name: str = ""
    baseline: Entry = field(default_factory=Entry)

    @property
    def is_right(self) -> bool:
        return not any(entry.failure for entry in self.ours.values())

    def rate(self, entry: Entry) -> float | None:
        if entry.seconds is None:
            return None
        return entry.seconds * 1e6 if self.limit == "host" else self.amount / entry.seconds / 1e12

    def ratio(self, label: str) -> float | None:
        """Above 1, ours is the faster."""
        ours, theirs = self.ours[label].seconds, self.baseline.seconds
        return theirs / ours if ours and theirs else None


@dataclass(frozen=True)
class Score:
    goal: Goal
    label: str
    cases: int
    failed: int
    mean: float | None
    lowest: float | None

    @property
    def is_met(self) -> bool:
        if self.failed or self.mean is None or self.lowest is None:
            return False
        return self.mean >= self.goal.mean and self.lowest >= self.goal.lowest


def scores(results: Sequence[Result]) -> Iterator[Score]:
    for goal in dict.fromkeys(goal for result in results for goal in result.goals):
        members = [result for result in results if goal in result.goals]
        for label in members[0].ours:
            ratios = [ratio for result in members if (ratio := result.ratio(label))]
            failed = sum(bool(result.ours[label].failure) for result in members)
            mean = statistics.geometric_mean(ratios) if ratios else None
            yield Score(goal, label, len(ratios), failed, mean, min(ratios, default=None))


def _figure(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]


def rows(result: Result) -> Iterator[str]:
    baseline, form = result.baseline_name, ".3f" if result.limit == "memory" else ".4g"
    if result.baseline.failure:
        baseline += f" failed: {_first_line(result.baseline.failure)}"
    for label, entry in result.ours.items():
        tag = f"  [{label}]" if len(result.ours) > 1 else ""
        if entry.failure:
            yield f"{result.name:44} FAILED{tag}: {_first_line(entry.failure)}"
            continue
        microseconds = _figure(entry.seconds and entry.seconds * 1e6, ".1f")
        ours, theirs = (_figure(result.rate(each), form) for each in (entry, result.baseline))
        yield (
            f"{result.name:44} {_figure(entry.error, '.1e'):>7} {microseconds:>9} {ours:>7} {theirs:>7} "
            f"{UNITS[result.limit]:7} {_figure(result.ratio(label), '.2f'):>5}  {baseline}{tag}"
        )


def summary(results: Sequence[Result]) -> Iterator[str]:
    yield f"{'goal':28} {'cases':>5} {'mean':>5} {'lowest':>6}  target"
    for score in scores(results):
        goal = score.goal
        target = f"{goal.mean:.2f}" + (f", none under {goal.lowest:.2f}" if goal.lowest else "")
        verdict = f"{score.failed} FAILED" if score.failed else "met" if score.is_met else "short"
        tag = f"  [{score.label}]" if len(results[0].ours) > 1 else ""
        figures = f"{score.cases:5} {_figure(score.mean, '.2f'):>5} {_figure(score.lowest, '.2f'):>6}"
        yield f"{goal.name:28} {figures}  {target}: {verdict if score.cases or score.failed else 'not timed'}{tag}"


def as_json(results: Sequence[Result], machine: dict[str, str]) -> dict[str, Any]:
    def described(result: Result, entry: Entry) -> dict[str, Any]:
        return {**asdict(entry), "seconds": entry.seconds, "rate": result.rate(entry)}

    cases = [
        {
            "name": result.name,
            "unit": UNITS[result.limit],
            "goals": [goal.name for goal in result.goals],
            "rival": {"name": result.baseline_name, **described(result, result.baseline)},
            "ours": {x: {**described(result, entry), "ratio": result.ratio(x)} for x, entry in result.ours.items()},
        }
        for result in results
    ]
    goals = [{**asdict(score), "met": score.is_met} for score in scores(results)]
    return {"format": FORMAT, **machine, "cases": cases, "goals": goals}
