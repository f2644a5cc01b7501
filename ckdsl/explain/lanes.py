"""Which wave holds each part of a tile, and which lane each element."""

from __future__ import annotations

import itertools
from xml.etree.ElementTree import Element

from ckdsl.explain.markup import add, box, colour, picture
from ckdsl.explain.timeline import name_of
from ckdsl.explain.work import unit_of
from ckdsl.ir.nodes import Function, Value
from ckdsl.ir.ops import Dot
from ckdsl.ir.registers import Digits, Layout, with_places

_CORNER = 16  # rows whose lanes are shown
_CELL, _WHOLE, _LANES_WIDTH, _MOST_RUNS = 14, 128, 400, 32


def notable(function: Function) -> dict[tuple[Layout, tuple[int, ...]], tuple[Value, list[str]]]:
    """Each layout of a tile that has a name, or that memory touches, with those names. Vectors come last."""
    found: dict[tuple[Layout, tuple[int, ...]], tuple[Value, list[str]]] = {}
    for op in function.body.walk():
        moves = unit_of(op) in ("global", "shared")
        for value in (value for value in [*op.results, *(op.operands[:2] if moves else ())] if value.layout):
            # A dot may be computed transposed, so its result is shown as its users see it.
            if not isinstance(op, Dot) and (name := value.name or (f"{op.code} {name_of(op)}" if moves else "")):
                _, names = found.setdefault((value.distribution, value.shape), (value, []))
                names += [] if name in names else [name]
    return dict(sorted(found.items(), key=lambda item: len(item[0][1]) < 2))


def holder(digits: Digits, coordinates: dict[int, int]) -> int:
    """The lowest wave or lane that holds an element."""
    placed = [
        (place, digit, coordinates.get(digit.dim, 0)) for place, digit in with_places(digits) if digit.dim is not None
    ]
    return sum(place * (coordinate // digit.stride % digit.size) for place, digit, coordinate in placed)


def draw(parent: Element, tile: Value) -> None:
    """Along the tile's two longest axes."""
    layout, shape = tile.distribution, tile.shape
    *others, across = sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:])
    down = others[0] if others else -1
    height, width = shape[down] if others else 1, shape[across]

    def runs(digits: Digits, dim: int, extent: int) -> list[tuple[int, int]]:
        """The stretches of an axis that have one holder, as far as there is room."""
        step = min((digit.stride for digit in digits if digit.dim == dim), default=extent)
        return [(start, min(step, extent - start)) for start in range(0, extent, step)[:_MOST_RUNS]]

    def grid(digits: Digits, size: tuple[int, int], left: float, scale: tuple[float, float]) -> None:
        for (row, rows), (column, columns) in itertools.product(
            runs(digits, down, size[0]), runs(digits, across, size[1])
        ):
            number = holder(digits, {down: row, across: column})
            place = (left + column * scale[1], 18 + row * scale[0], columns * scale[1], rows * scale[0])
            box(svg, place, colour(number), str(number) if place[3] >= 11 else "")

    def seen(digits: Digits, dim: int, extent: int) -> int:
        return sum(runs(digits, dim, extent)[-1])

    rows, columns = min(height, _CORNER), runs(layout.lanes, across, width)[:16]
    corner = rows, min(sum(columns[-1]), width)
    svg = picture(parent, _WHOLE + 20 + _LANES_WIDTH, 20 + rows * _CELL, "lane layout")
    shown = seen(layout.waves, down, height), seen(layout.waves, across, width)
    add(svg, "text", f"waves, {shown[0]} x {shown[1]}", x=0, y=8, kind="faint")
    grid(layout.waves, shown, 0, (min(_WHOLE, rows * _CELL) / shown[0], _WHOLE / shown[1]))
    add(svg, "text", f"lanes, in the first {corner[0]} x {corner[1]}", x=_WHOLE + 18, y=8, kind="faint")
    grid(layout.lanes, corner, _WHOLE + 18, (_CELL, _LANES_WIDTH / corner[1]))
