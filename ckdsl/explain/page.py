"""An explanation as one HTML page, which loads nothing."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from ckdsl.explain import graph, lanes, memory, summary, timeline, waves
from ckdsl.explain.estimate import Estimate
from ckdsl.explain.explanation import Explanation
from ckdsl.explain.markup import add, line_key
from ckdsl.explain.profile import Profile
from ckdsl.explain.trace import trace
from ckdsl.targets import LATENCY_CYCLES

_MOST_FIGURES = 12
_LEAST_SHARE = 0.005  # any less would show as 0%


def to_html(explanation: Explanation, sources: Mapping[str, str] = {}) -> str:
    """`sources` has the text of .ckd files by their paths. Of any other, the lines that became code are shown."""
    html, own = Element("html", lang="en"), resources.files(__package__)
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", summary.title(explanation))
    add(head, "style", (own / "page.css").read_text(encoding="utf-8"))
    add(body, "h1", summary.title(explanation))
    table = add(body, "table")
    for heading, lines in summary.sections(explanation).items():
        row = add(table, "tr")
        add(row, "th", heading)
        add(row, "td", "\n".join(lines))
    _schedule(body, explanation)
    _memory(body, explanation)
    _layouts(body, explanation)
    _code(body, explanation, sources)
    add(body, "script", (own / "page.js").read_text(encoding="utf-8"))
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def _section(body: Element, name: str, heading: str, caption: str) -> Element:
    section = add(body, "section", id=name)
    add(section, "h2", heading)
    add(section, "p", caption)
    return section


def _schedule(body: Element, explanation: Explanation) -> None:
    cycles, events = explanation.cycles, trace(explanation.function)
    if isinstance(cycles, Profile):
        caption = (
            "The waves of a full compute unit in the cycle model, through a few iterations of their main loop. A tall "
            "mark is an instruction's issue. A thin one is a stall, coloured by its commonest cause at that place."
        )
        waves.draw(_section(body, "timeline", "Timeline", caption), cycles)
    if not events:
        return
    if isinstance(cycles, Estimate):
        caption = (
            "One workgroup alone, through a few iterations. A curve leads from a load to its use. This is a model: "
            f"each unit works at its peak rate, a load takes {LATENCY_CYCLES} cycles to arrive, and all waves keep in "
            "step. On a GPU they drift apart, and other workgroups fill the gaps."
        )
        cycles.time(events)
        timeline.draw(add(_section(body, "timeline", "Timeline", caption), "div", kind="wide"), events)
    region = explanation.regions[0]
    caption = (
        f"The steps of {region.title}, in order. On the left is what each takes from the same iteration. "
        "On the right is data from an earlier iteration (solid), and a stage that must be read before it is refilled "
        "(dashed). Those span one iteration unless they say otherwise."
    )
    graph.draw(add(_section(body, "dependences", "Dependences", caption), "div", kind="wide"), events, region)


def _memory(body: Element, explanation: Explanation) -> None:
    if not explanation.buffers:
        return
    caption = (
        "Stages are numbered, and buffers that overlap are never in use together. Under the map is the first bank of "
        "each 16 bytes in a buffer's first rows: lanes can read down a column of many colours without conflicts."
    )
    section = _section(body, "memory", "Shared memory", caption)
    memory.draw_map(add(section, "div", kind="wide"), explanation)
    figures = add(section, "div", kind="figures")
    for use in [
        use for use in explanation.buffers if len(use.buffer.shape) == 2 and (use.converts or use.buffer.staging)
    ][:_MOST_FIGURES]:
        figure = add(figures, "figure", data_line=line_key(use.buffer.span))
        add(figure, "figcaption", f"{use.buffer.name}; conflicts: {use.conflicts}")
        memory.draw_banks(figure, use.buffer, explanation.target.banks)


def _layouts(body: Element, explanation: Explanation) -> None:
    if not (layouts := list(lanes.notable(explanation.function).values())):
        return
    caption = "The wave that holds each part of a tile, and the lane that holds each element. Of replicas, the first."
    figures = add(_section(body, "layouts", "Lane layouts", caption), "div", kind="figures")
    for tile, names in layouts[:_MOST_FIGURES]:
        figure = add(figures, "figure", data_line=line_key(tile.op.span))
        label = add(
            figure, "figcaption", f"{', '.join(names[:6])}: {list(tile.shape)}, {tile.distribution.size} in a lane"
        )
        add(label, "small", tile.distribution)
        lanes.draw(figure, tile)


def _code(body: Element, explanation: Explanation, sources: Mapping[str, str]) -> None:
    caption = "Click a line, or a shape above, to mark all that comes from the same line of source."
    by_line = explanation.cycles.stalls_by_line if isinstance(explanation.cycles, Profile) else {}
    stalls, total = {line_key(span): own for span, own in by_line.items()}, sum(x.total() for x in by_line.values())
    caption += " Beside a line is its share of the stall cycles, in the colour of their main cause." * bool(total)
    panes = add(_section(body, "code", "Source and C++", caption), "div", kind="panes")
    files: dict[str, dict[int, str]] = defaultdict(dict)
    for span in [explanation.function.span, *(op.span for op in explanation.function.body.walk())]:
        if span is not None:
            files[span.path][span.line] = span.text
    left, right = add(panes, "div", kind="pane profiled" if total else "pane"), add(panes, "div", kind="pane")
    for path, lines in files.items():
        add(left, "h3", path.rpartition("/")[2])
        for number, text in enumerate(sources[path].split("\n"), 1) if path in sources else sorted(lines.items()):
            line = _line(left, number, text, "#", key := f"{path}:{number}")
            if key in stalls and stalls[key].total() >= _LEAST_SHARE * total:
                tip = "\n".join(f"{cause}: {cycles / total:.1%}" for cause, cycles in stalls[key].most_common())
                kind = waves.STALL_KINDS[stalls[key].most_common(1)[0][0]]
                add(line, "span", f"{stalls[key].total() / total:.0%}", kind=f"share {kind}", title=tip)
    add(right, "h3", explanation.build.config.symbol)
    origins = explanation.build.config.lines
    for number, text in enumerate(explanation.build.source.split("\n"), 1):
        before = bisect.bisect_right(origins, number, key=lambda origin: origin[0])
        _line(right, number, text, "//", line_key(origins[before - 1][1]) if before else None)


def _line(pane: Element, number: int, text: str, comment_mark: str, key: str | None) -> Element:
    code, mark, comment = text.partition(comment_mark)
    line = add(pane, "div", code, data_number=number, data_line=key)
    if mark:
        add(line, "i", mark + comment)
    return line
