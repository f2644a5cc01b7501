"""The pipeline's timeline: what each unit does when, coloured by the iteration that the work is for."""

from __future__ import annotations

from dataclasses import replace
from xml.etree.ElementTree import Element

from ckdsl.explain.markup import add, box, colour, cycle_axis, picture
from ckdsl.explain.trace import Event
from ckdsl.explain.work import UNITS, Unit, is_fetch
from ckdsl.ir.nodes import Op
from ckdsl.ir.ops import Dot, TensorAccess
from ckdsl.ir.views import buffer_of, views_of

_LEFT, _WIDTH, _ROW, _GAP, _TOP = 150, 1000, 24, 7, 30
_CURVES = 22  # room under the first row
_WIDTH_FOR_EACH_BOX = 9


def name_of(op: Op) -> str:
    """The user's name for what an operation makes or moves."""
    if isinstance(op, Dot):
        return "dot"
    names = [value.name for value in op.results if value.name]
    names += [buffer_of(view).name for view in views_of(op) if is_fetch(op) or not isinstance(op, TensorAccess)]
    names += [op.tensor.name] if isinstance(op, TensorAccess) else []
    return names[0] if names else ""


def draw(parent: Element, events: list[Event]) -> None:
    boxes = _merged(events)
    partitions = sorted({event.partition for event in events})
    rows = [
        (unit, partition)
        for unit in UNITS
        for partition in {0, *partitions}
        if any(_row(e) == (unit, partition) for e in boxes)
    ]
    tops = {row: _TOP + number * (_ROW + _GAP) + _CURVES * bool(number) for number, row in enumerate(rows)}
    last, bottom = max(max(event.arrives for event in events), 1), _TOP + len(rows) * (_ROW + _GAP) + _CURVES
    width = max(_WIDTH, min(len(boxes) * _WIDTH_FOR_EACH_BOX // 2, 8 * _WIDTH))
    svg, scale = picture(parent, _LEFT + width + 30, bottom + 24, "timeline"), width / last

    for number, iteration in enumerate([None, *sorted({e.serves for e in events if e.serves is not None})]):
        box(
            svg,
            (_LEFT + 84 * number, 0, 80, 18),
            colour(iteration),
            "no iteration" if iteration is None else f"for iteration {iteration}",
        )
    cycle_axis(svg, (_LEFT, _TOP - 4, width, bottom), last)
    for (unit, partition), top in tops.items():
        producing = unit == "sync" and partition != partitions[-1]
        add(svg, "text", "the producer's waits" if producing else UNITS[unit], x=0, y=top + _ROW / 2)

    for event in boxes:
        x, top, op = _LEFT + event.start * scale, tops[_row(event)], event.op
        length, name = ((event.end or 0) - event.start) * scale, name_of(op)
        tip = " ".join(dict.fromkeys([op.code, name])).strip() + (f", line {op.span.line}" if op.span else "")
        if event.unit == "sync":
            kind, label = ("stall", f"{op.code} {name}") if length >= 1 else ("tick", "")
            box(svg, (x, top, max(length, 1.5), _ROW), kind, label, tip, op.span)
            continue
        box(svg, (x, top, max(length, 2.0), _ROW), colour(event.serves), name, tip, op.span)
    # From each load to the step that first takes what it brought.
    for event in (event for event in events if event.unit == "global" and is_fetch(event.op)):
        user = next((other for other in events if event in other.needs and other.unit != "sync"), None)
        if user is not None:
            x0, y0 = _LEFT + (event.end or 0) * scale, tops[_row(event)] + _ROW
            x1, y1 = _LEFT + user.start * scale, tops[_row(user)]
            path = f"M{x0:.1f} {y0}C{x0:.1f} {y0 + _CURVES} {x1:.1f} {y1 - _CURVES} {x1:.1f} {y1}"
            add(svg, "path", d=path, kind=f"flow {colour(event.serves)}")


def _row(event: Event) -> tuple[Unit, int]:
    return event.unit, event.partition if event.unit == "sync" else 0


def _merged(events: list[Event]) -> list[Event]:
    """A run of vector work from one line is one box, which bears the run's last name."""
    boxes: list[Event] = []
    for event in events:
        last = boxes[-1] if boxes else None
        if last and _run(last) == _run(event) and event.unit == "vector" and last.end == event.start:
            boxes[-1] = replace(event if name_of(event.op) else last, start=last.start, end=event.end)
        else:
            boxes.append(event)
    return boxes


def _run(event: Event) -> object:
    return event.unit, event.serves, event.op.span and event.op.span.line
