"""Expands a scan of laid-out tiles, as Brent and Kung's: neighbours are combined, their totals are scanned, and each
neighbour then takes in what came before its group.

    a b c d     ->      ab cd       ->      ab abcd     ->      a ab abc abcd

The groups follow the digits of the layout, so a step moves registers or shuffles lanes. Only the totals of whole waves
pass through shared memory. The combiner needs no identity, and its arguments keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Broadcast, Permute, Scan, Shuffle
from ckdsl.ir.registers import Digit, Layout, prime_factors, with_places
from ckdsl.ir.types import Shape, Type, cdiv
from ckdsl.layout.movement import Mover

Tiles = list[Value]  # those that are scanned together


class Scanner:
    def __init__(self, mover: Mover, op: Scan, scalars: list[Value]) -> None:
        self.mover, self.op, self.scalars = mover, op, scalars

    def scan(self, tiles: Tiles) -> tuple[Tiles, Tiles | None]:
        """The inclusive and the exclusive scan. The latter's first element is junk, and if that is all, it is None."""
        op, extent = self.op, tiles[0].shape[self.op.axis]
        if extent == 1:
            return tiles, None
        groups = _Groups(self.mover, tiles[0], op.axis)
        parts = [list(part) for part in zip(*map(groups.split, tiles), strict=True)]
        first, *middle, last = range(groups.size)[:: -1 if op.reverse else 1]

        def follows(position: int) -> Value | None:
            """Where that part has an element before it in the scan; None if it always has."""
            if position != first and not (op.reverse and extent % groups.size):
                return None
            if op.reverse:
                return groups.where_group(partial(self.mover.is_below, cdiv(extent - position - 1, groups.size)))
            return groups.where_group(lambda group: self.mover.apply("ne", group, 0))

        total = parts[first]
        for position in (*middle, last):
            total = self._combined(total, parts[position], follows(position))
        inclusive, exclusive = {}, {}
        inclusive[last], before = self.scan(total)
        for position in (first, *middle):
            own = parts[position]
            exclusive[position] = before or own
            inclusive[position] = before = self._combined(before, own, follows(position)) if before else own
        exclusive[last] = before or parts[last]
        return groups.join(inclusive), groups.join(exclusive)

    def _combined(self, earlier: Tiles, later: Tiles, has_earlier: Value | None) -> Tiles:
        apply, values = self.mover.apply, [*earlier, *later, *self.scalars]
        for code, dtype, sources in self.op.steps:
            values.append(apply(code, *(values[source] for source in sources), to=dtype))
        results = []
        for output, own in zip(self.op.outputs, later, strict=True):
            value = values[output]
            value = value if value.shape else self.mover.b.value(Broadcast([value], ()), own.type, own.layout)
            results.append(value if has_earlier is None else apply("where", has_earlier, value, own))
        return results


class _Groups:
    """Neighbours along an axis, by its lowest digit. Part j is the tile of each group's element j."""

    def __init__(self, mover: Mover, tile: Value, axis: int) -> None:
        self.mover, self.axis, self.shape, self.layout = mover, axis, tile.shape, tile.distribution
        self.kind, self.place, self.digit = next(
            (kind, place, digit)
            for kind in ("registers", "lanes", "waves")
            for place, digit in with_places(getattr(self.layout, kind))
            if (digit.dim, digit.stride) == (axis, 1)
        )
        self.size = self.digit.size if self.kind == "waves" else prime_factors(self.digit.size)[0]
        self.part_shape = (*tile.shape[:axis], cdiv(tile.shape[axis], self.size), *tile.shape[axis + 1 :])
        part_layout = self.layout.thinned(axis, self.size)
        assert part_layout is not None
        self.part_layout = part_layout

    def where_group(self, test: Callable[[Value], Value]) -> Value:
        return self.mover.by_position(self.part_shape, self.part_layout, self.axis, test)

    def split(self, tile: Value) -> list[Value]:
        mover, layout, place = self.mover, self.layout, self.place
        if self.kind == "lanes":
            own = tuple((0, r) for r in range(layout.size))
            other = mover.b.value(Shuffle([tile], own, mover.target.lanes - 1, place), tile.type, layout)
            is_second = self._is_part(1)
            sides = (mover.apply("where", is_second, a, b) for a, b in ((other, tile), (tile, other)))
            return [self._renamed(side, range(layout.size), self.part_shape, self.part_layout) for side in sides]
        if self.kind == "waves":
            waves = tuple(Digit(d.size) if d == self.digit else d for d in layout.waves)
            layout = replace(layout, waves=waves, registers=(self.digit, *layout.registers))
            tile, place = mover.read(mover.spill(tile), layout), 1
        parts = np.arange(layout.size).reshape(-1, self.size, place).swapaxes(0, 1).reshape(self.size, -1)
        return [self._renamed(tile, registers, self.part_shape, self.part_layout) for registers in parts.tolist()]

    def join(self, parts: dict[int, Tiles]) -> Tiles:
        return [self._joined(list(each)) for each in zip(*(parts[j] for j in range(self.size)), strict=True)]

    def _joined(self, parts: list[Value]) -> Value:
        place, size, own = self.place, self.size, range(self.layout.size)
        if self.kind == "registers":
            sources = tuple((r // place % size, r // (place * size) * place + r % place) for r in own)
            return self.mover.b.value(Permute(parts, sources), Type(parts[0].dtype, self.shape), self.layout)
        tile, *others = (self._renamed(part, own, self.shape, self.layout) for part in parts)
        for position, other in enumerate(others, 1):
            tile = self.mover.apply("where", self._is_part(position), other, tile)
        return tile

    def _is_part(self, position: int) -> Value:
        def test(positions: Value) -> Value:
            return self.mover.apply("eq", self.mover.apply("mod", positions, self.size), position)

        return self.mover.by_position(self.shape, self.layout, self.axis, test)

    def _renamed(self, tile: Value, registers: Iterable[int], shape: Shape, layout: Layout) -> Value:
        sources = tuple((0, int(r)) for r in registers)
        return self.mover.b.value(Permute([tile], sources), Type(tile.dtype, shape), layout)
