"""The dependences of one iteration, as arcs between its steps: within the iteration on the left, across iterations on
the right."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from ckdsl.errors import Span
from ckdsl.explain.markup import add, box, picture
from ckdsl.explain.timeline import name_of
from ckdsl.explain.trace import Event
from ckdsl.explain.work import Region, Unit

_SIDE, _NODE, _ROW, _HEIGHT, _TEXT = 150, 190, 28, 20, 640
_TEXT_COLUMNS = 92
_MOST_NODES = 80


@dataclass(frozen=True)
class Node:
    label: str
    unit: Unit
    line: int


@dataclass(frozen=True)
class Edge:
    before: Node
    after: Node
    distance: int  # in iterations
    is_reuse: bool


def dependences(events: list[Event], region: Region) -> tuple[dict[Node, Span | None], list[Edge]]:
    """Vector work with no name is passed through, and the pieces of a step that was cut up are one node."""
    inside = {event for event in events if event.loop in region.loops or not region.loops}
    nodes = {event: node for event in events if event in inside and (node := _node(event))}
    spans = {node: event.op.span for event, node in nodes.items()}
    kept = dict(list(spans.items())[:_MOST_NODES])
    edges = set()
    for event, node in nodes.items():
        for is_reuse, earlier in ((False, _sources(event, inside, nodes)), (True, event.reuses & nodes.keys())):
            edges |= {Edge(nodes[other], node, event.iteration - other.iteration, is_reuse) for other in earlier}
    order = {node: number for number, node in enumerate(kept)}
    edges = {e for e in edges if e.before in kept and e.after in kept and (e.distance or e.before != e.after)}
    return kept, sorted(edges, key=lambda edge: (order[edge.before], order[edge.after], edge.distance, edge.is_reuse))


def draw(parent: Element, events: list[Event], region: Region) -> None:
    nodes, edges = dependences(events, region)
    svg = picture(parent, 2 * _SIDE + _NODE + _TEXT, len(nodes) * _ROW + 8, "dependence graph")
    middles = {node: 4 + (number + 0.5) * _ROW for number, node in enumerate(nodes)}
    for edge in edges:
        across = bool(edge.distance) or edge.is_reuse
        x, outward = (_SIDE + _NODE, 1) if across else (_SIDE, -1)
        y0, y1 = middles[edge.before] + 4, middles[edge.after] - 4
        reach = x + outward * min(30 + abs(y1 - y0) * 0.3 + 40 * edge.is_reuse, 1.15 * _SIDE)
        kind = "reuse" if edge.is_reuse else "carried" if across else "same"
        add(svg, "path", d=f"M{x} {y0}C{reach:.0f} {y0} {reach:.0f} {y1} {x + 6 * outward} {y1}", kind=f"arc {kind}")
        add(svg, "path", d=f"M{x} {y1}l{7 * outward} -3.5v7z", kind=f"head {kind}")
        if across and edge.distance != 1:
            add(svg, "text", f"+{edge.distance}", x=x + 0.75 * (reach - x) + 4, y=(y0 + y1) / 2, kind=f"head {kind}")
    for node, span in nodes.items():
        place = (_SIDE, middles[node] - _HEIGHT / 2, _NODE, _HEIGHT)
        box(svg, place, node.unit, node.label[:27], node.label, span)
        if span is not None:
            text = f"{span.line}: {span.text.strip()}"[:_TEXT_COLUMNS]
            add(svg, "text", text, x=2 * _SIDE + _NODE + 8, y=middles[node], kind="faint")


def _node(event: Event) -> Node | None:
    op, name = event.op, name_of(event.op)
    if event.unit == "sync" or (event.unit == "vector" and not name):
        return None
    label = name if event.unit in ("vector", "matrix") else f"{op.code} {name}"
    return Node(label, event.unit, op.span.line if op.span else 0)


def _sources(event: Event, inside: set[Event], nodes: dict[Event, Node]) -> Iterator[Event]:
    pending, seen = list(event.needs), set()
    while pending:
        if (other := pending.pop()) in inside and other not in seen:
            seen.add(other)
            if other in nodes:
                yield other
            else:
                pending += other.needs
