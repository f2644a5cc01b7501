"""The cycle model's timeline: a row for each wave, under one for the matrix unit of its SIMD."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ckdsl.backends.emulator import Stall
from ckdsl.backends.emulator.timing.compute_unit import Wave
from ckdsl.backends.emulator.timing.steps import Step, Unit
from ckdsl.errors import Span
from ckdsl.explain.markup import add, cycle_axis, line_key, picture
from ckdsl.explain.profile import Profile

ITERATIONS = 3
_LEFT, _ROW, _GAP = 130, 17, 12
_LEAST_WIDTH, _MOST_WIDTH, _WIDTH_FOR_EACH_STEP = 1040, 8000, 0.45

# The style sheet's classes. A stall has the colour of what it waits for.
_ISSUE_KINDS = {Unit.MATRIX: "matrix", Unit.VECTOR: "vector", Unit.LDS: "shared", Unit.MEMORY: "global"}
_ISSUE_NAMES = {"matrix": "matrix", "vector": "vector", "shared": "LDS", "global": "memory", "plain": "scalar, control"}
STALL_KINDS = dict.fromkeys(Stall, "plain") | {
    Stall.MATRIX: "matrix",
    Stall.VECTOR: "vector",
    Stall.OPERAND: "vector",
    Stall.LDS_QUEUE: "shared",
    Stall.LDS: "shared",
    Stall.MEMORY_QUEUE: "global",
    Stall.MEMORY: "global",
    Stall.BARRIER: "barrier",
}
# The model charges these to the instruction that has just issued, and the rest to the one that cannot.
_AFTER_ISSUE = (Stall.NOP, Stall.LDS, Stall.MEMORY, Stall.BARRIER)


class Mark(NamedTuple):
    start: int
    end: int
    step: Step
    stall: Stall | None = None  # or else the step issues


def draw(parent: Element, profile: Profile) -> None:
    _legend(parent)
    start, end = window(profile.timing.waves)
    rows = _rows(profile, start, end)
    steps = max(len(marks) for simd in rows.values() for marks in simd.values())
    width = min(max(_LEAST_WIDTH, steps * _WIDTH_FOR_EACH_STEP), _MOST_WIDTH)
    bottom = sum((len(simd) + 1) * _ROW + _GAP for simd in rows.values())
    svg = picture(add(parent, "div", kind="wide"), _LEFT + width + 25, bottom + 24, "timeline of the waves")
    cycle_axis(svg, (_LEFT, 0, width, bottom), end - start)

    def row(y: float, label: str, marks: Sequence[Mark]) -> None:
        """Marks that look and read the same are one path, or the page would take megabytes."""
        add(svg, "text", label, x=0, y=y, kind="faint" if label.startswith(" ") else None)
        paths: dict[tuple[str, str, Span | None], list[str]] = defaultdict(list)
        for mark in marks:
            unit, span = _ISSUE_KINDS.get(mark.step.unit, "plain"), profile.spans[mark.step.operation.address]
            kind = f"held {STALL_KINDS[mark.stall]}" if mark.stall else f"issue {unit}"
            left, right = (_LEFT + (min(max(x, start), end) - start) * width / (end - start) for x in mark[:2])
            paths[kind, mark.stall or _ISSUE_NAMES[unit], span].append(f"M{left:.1f} {y:g}H{right:.1f}")
        for (kind, name, span), pieces in paths.items():
            path = add(svg, "path", d="".join(pieces), kind=kind, data_line=line_key(span))
            add(path, "title", f"{name}, line {span.line}: {span.text.strip()}" if span else name)

    y = _ROW / 2
    for simd, own in sorted(rows.items()):
        issues = (mark for marks in own.values() for mark in marks if not mark.stall and mark.step.unit is Unit.MATRIX)
        row(y, f"SIMD {simd} matrix unit", [mark._replace(end=mark.start + mark.step.cycles) for mark in issues])
        for (slot, number), marks in sorted(own.items()):
            row(y := y + _ROW, f" group {slot}, wave {number}", marks)
        y += _ROW + _GAP


def window(waves: Sequence[Wave]) -> tuple[int, int]:
    """The latest iterations during which the most workgroups are in their main loop. The first still move in step."""
    leaders = {wave.workgroup: wave for wave in waves}
    loops = [heads for heads in map(_iterations, leaders.values()) if len(heads) > ITERATIONS]
    spans = [span for heads in loops for span in zip(heads, heads[ITERATIONS:], strict=False)]
    if spans:
        return max(spans, key=lambda span: (sum(x[0] <= span[0] and span[1] <= x[-1] for x in loops), span))
    # With no such loop, a workgroup's life. Only those that ended are known, so it should not outlast any slot's.
    known = min({workgroup.slot: workgroup.end for workgroup in leaders}.values())
    return max((wave.issued[0], workgroup.end) for workgroup, wave in leaders.items() if workgroup.end <= known)


def _iterations(wave: Wave) -> list[int]:
    """When it came back to the head of the loop that goes round most often."""
    heads: dict[int, list[int]] = defaultdict(list)
    for (before, step), cycle in zip(itertools.pairwise(wave.steps), wave.issued[1:], strict=True):
        if step.operation.address <= before.operation.address:
            heads[step.operation.address].append(cycle)
    return max(heads.values(), key=lambda cycles: (len(cycles), cycles[-1] - cycles[0]), default=[])


def marks_of(wave: Wave, start: int, end: int, slot: int, stalls: Mapping[int, Counter[Stall]]) -> Iterator[Mark]:
    """The model sums stalls by instruction, so a gap between two issues takes the commonest cause there."""
    for index in range(max(bisect.bisect_right(wave.issued, start) - 1, 0), bisect.bisect_left(wave.issued, end)):
        step, cycle = wave.steps[index], wave.issued[index]
        yield Mark(cycle, cycle + slot, step)
        is_last = index + 1 == len(wave.steps)
        if (until := wave.ready if is_last else wave.issued[index + 1]) > cycle + slot:
            after = (*_AFTER_ISSUE, Stall.FETCH) if step.unit is Unit.BRANCH else _AFTER_ISSUE
            suspects = [(step, cause) for cause in after]
            suspects += [(wave.steps[index + 1], x) for x in Stall if x not in _AFTER_ISSUE and not is_last]
            blamed = max(suspects, key=lambda each: stalls.get(each[0].operation.address, Counter())[each[1]])
            yield Mark(cycle + slot, until, *blamed)


def _rows(profile: Profile, start: int, end: int) -> dict[int, dict[tuple[int, int], list[Mark]]]:
    """By SIMD, and then by the workgroup's place on the unit and the wave's in the workgroup."""
    rows: dict[int, dict[tuple[int, int], list[Mark]]] = defaultdict(lambda: defaultdict(list))
    for workgroup, waves in itertools.groupby(profile.timing.waves, lambda wave: wave.workgroup):
        for number, wave in enumerate(waves):
            marks = marks_of(wave, start, end, profile.slot, profile.timing.stalls_by_address)
            rows[wave.simd][workgroup.slot, number] += [mark for mark in marks if mark.end > start]
    return rows


def _legend(parent: Element) -> None:
    issues, stalls = add(parent, "div", kind="legend issues"), add(parent, "div", kind="legend")
    add(issues, "b", "issues")
    for kind, name in _ISSUE_NAMES.items():
        add(issues, "span", name, kind=kind)
    add(stalls, "b", "stalls")
    for kind in dict.fromkeys(STALL_KINDS.values()):
        add(stalls, "span", ", ".join(cause for cause in Stall if STALL_KINDS[cause] == kind), kind=kind)
