"""A layout in CK's notation."""

from __future__ import annotations

from collections.abc import Iterable

from ckdsl.ir.registers import Digit, Layout


def one_vector(layout: Layout, width: int) -> Layout:
    """What the lanes of one wave hold in their first vector along axis 1.

    A window costs the C++ compiler a template for each vector that it moves, so ours move one, and are then moved on.
    The wave's place goes into the window's origin: CK would read the wave's number again on every iteration of a loop.
    CK's distributions have no gaps: other digits that lie below a lane's become lane digits, too high to be anything
    but zero.
    """
    rest = [Digit(d.size // width, 1, width) if (d.dim, d.stride) == (1, 1) else d for d in layout.registers]
    gaps = [d for d in (*layout.waves, *rest) if any(x.dim == d.dim and x.stride > d.stride for x in layout.lanes)]
    return Layout(2, (), (*layout.lanes, *gaps), (Digit(width, 1, 1),))


def encoding(layout: Layout) -> str:
    """CK lists each axis's digits from the most significant down, and numbers the axes from 1: 0 is for replicas."""
    # No list may be empty, so a digit of size 1 stands in.
    parts = [layout.waves, layout.lanes or (Digit(1),), layout.registers or (Digit(1, 0, 0),)]
    sizes: list[list[int]] = [[] for _ in range(layout.rank + 1)]
    places: dict[tuple[int, int], tuple[int, int]] = {}
    numbered = [((part, position), digit) for part, digits in enumerate(parts) for position, digit in enumerate(digits)]
    for key, digit in sorted(numbered, key=lambda item: -item[1].stride):
        axis = 0 if digit.dim is None else digit.dim + 1
        places[key] = axis, len(sizes[axis])
        sizes[axis].append(digit.size)

    def listed(side: int, *chosen: int) -> str:
        lists = ([places[part, position][side] for position in reversed(range(len(parts[part])))] for part in chosen)
        return ", ".join(map(_sequence, filter(None, lists)))

    return f"""tile_distribution_encoding<
    {_sequence(sizes[0])}, tuple<{", ".join(_sequence(axis or [1]) for axis in sizes[1:])}>,
    tuple<{listed(0, 0, 1)}>, tuple<{listed(1, 0, 1)}>,
    {listed(0, 2)}, {listed(1, 2)}>"""


def _sequence(numbers: Iterable[int]) -> str:
    return f"sequence<{', '.join(map(str, numbers))}>"
