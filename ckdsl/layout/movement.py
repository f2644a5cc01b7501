"""Builds the operations that move the elements of laid-out tiles between registers, lanes and waves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ckdsl.ir import ops, views
from ckdsl.ir.builder import Builder
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Buffer, Value
from ckdsl.ir.opcodes import OPCODES, identity
from ckdsl.ir.registers import Digit, Layout, count, with_places
from ckdsl.ir.shared import row_major
from ckdsl.ir.types import BOOL, I32, UNSIGNED, Data, DType, Shape, Type
from ckdsl.layout.permutes import in_registers, numbered
from ckdsl.targets import Target


class Mover:
    def __init__(self, builder: Builder, target: Target) -> None:
        self.b, self.target = builder, target
        self.threads = Layout(0, (Digit(builder.function.waves),), (Digit(target.lanes),))  # a scalar's layout

    def apply(self, code: str, *arguments: Value | Number, to: DType | None = None) -> Value:
        """As the builder's, but on tiles of one layout."""
        values = [x for x in arguments if isinstance(x, Value)]
        if (tile := next((x for x in values if x.shape), None)) is None:
            return self.b.apply(code, *arguments, to=to)
        dtype = values[code == "where"].dtype
        operands = [x if isinstance(x, Value) else self.b.const(x, dtype) for x in arguments]
        result = Type(to or (BOOL if OPCODES[code].compares else dtype), tile.shape)
        return self.b.value(ops.Elementwise(operands, code), result, tile.layout)

    def by_position(self, shape: Shape, layout: Layout, dim: int, test: Callable[[Value], Value]) -> Value:
        """A mask that depends only on the position along one axis."""
        positions = self.b.value(ops.Arange([]), Type(I32, (shape[dim],)), layout.projected((dim,)))
        return self.b.value(ops.Broadcast([test(positions)], dims=(dim,)), Type(BOOL, shape), layout)

    def is_below(self, end: int, positions: Value) -> Value:
        return self.apply("lt", positions, end)

    def masked(self, tile: Value, shape: Shape, filler: Number) -> Value:
        """The tile, extended with `filler` to a shape that its layout covers."""
        layout = tile.distribution
        for dim, extent in [(dim, extent) for dim, extent in enumerate(tile.shape) if extent < shape[dim]]:
            inside = self.by_position(shape, layout, dim, partial(self.is_below, extent))
            whole = self.b.value(ops.Pad([tile]), Type(tile.dtype, shape), layout)
            tile = self.apply("where", inside, whole, filler)
        return tile

    # Changes of layout.

    def buffer(self, name: str | None, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(name or "scratch", dtype, shape, self.b.span, row_major(shape, dtype))

    def read(self, view: Value, layout: Layout) -> Value:
        return self.b.value(ops.Read([view]), Type(view.dtype, view.shape), layout)

    def spill(self, tile: Value) -> Value:
        view = views.whole(self.b, self.buffer(tile.name, tile.dtype, tile.shape))
        self.b.emit(ops.Write([view, tile]))
        return view

    def gathered(self, tiles: list[Value], numbers: Data, layout: Layout, may_shuffle: bool = False) -> Value | None:
        """These elements of the tiles, if they can be had without shared memory. See permutes.py."""
        op = in_registers(tiles, numbers, layout, may_shuffle)
        return None if op is None else self.b.value(op, Type(tiles[0].dtype, numbers.shape), layout)

    def permuted(self, tile: Value, layout: Layout) -> Value | None:
        return self.gathered([tile], numbered([tile])[0], layout)

    def converted(self, tile: Value, layout: Layout) -> Value:
        joined, units = tile.distribution.joined_halves(), self.target.instructions
        in_pairs = tile.dtype.size == 2 and tile.distribution.size % 2 == 0
        if joined and in_pairs and joined.same_threads(layout) and any(unit.kind == "wmma" for unit in units):
            tile = self.b.value(ops.JoinHalves([tile]), tile.type, joined)
        return self.permuted(tile, layout) or self.read(self.spill(tile), layout)

    def replicated(self, value: Value) -> Value:
        """Hands what the first replica holds to all the others."""
        b, zero = self.b, self.b.const(0)
        if value.shape:
            has_replicas = any(digit.dim is None for digit in value.distribution.digits)
            return self.read(self.spill(value), value.distribution) if has_replicas else value
        tile = b.value(ops.Broadcast([value], dims=()), Type(value.dtype, (1,)), self.threads.projected((None,)))
        return b.value(ops.Extract([self.spill(tile), zero, zero, b.const(1)], axes=((None, 0),)), value.type)

    # Reductions.

    def reduced(self, tile: Value, axis: int, combine: str) -> Value:
        b, layout = self.b, tile.distribution
        padded = (*tile.shape[:axis], layout.extents[axis], *tile.shape[axis + 1 :])
        tile = self.masked(tile, padded, identity(combine, tile.dtype))
        kept = tuple(dim for dim in range(len(tile.shape)) if dim != axis)
        shape = tuple(tile.shape[dim] for dim in kept)
        across = [digit for digit in layout.waves if digit.dim == axis]
        if not across:
            final = layout.projected(kept) if kept else None
            return b.value(ops.Reduce([tile], axis, combine), Type(tile.dtype, shape), final)
        # Each wave reduces its own share, and then every wave reduces all the shares.
        places = {digit: place for place, digit in with_places(across)}
        waves = tuple(Digit(d.size, layout.rank, places[d]) if d in places else d for d in layout.waves)
        own = replace(layout, rank=layout.rank + 1, waves=waves).projected((layout.rank, *kept))
        shares = Type(tile.dtype, (count(across), *shape))
        per_wave = b.value(ops.Reduce([tile], axis, combine, per_wave=True), shares, own)
        return self._across_waves(per_wave, combine, layout.projected(kept))

    def _across_waves(self, shares: Value, combine: str, layout: Layout) -> Value:
        """Reduces their first axis, into this layout."""
        everywhere = layout.projected((None, *range(layout.rank)))
        gathered = replace(everywhere, registers=(Digit(shares.shape[0], 0, 1), *everywhere.registers))
        return self.reduced(self.read(self.spill(shares), gathered), 0, combine)

    def picked(self, tile: Value, axis: int, index: ops.Index) -> Value:
        """One position along an axis. All the others are cleared, and the bits are then reduced."""
        is_inside = self.b.is_inside([index], ())
        position = self.b.apply("where", is_inside, index.offset, -1)
        chosen = self.by_position(tile.shape, tile.distribution, axis, lambda at: self.apply("eq", at, position))
        if not tile.dtype.is_float:
            return self.reduced(self.apply("where", chosen, tile, 0), axis, "or")
        bits = self.apply("where", chosen, self.apply("bitcast", tile, to=UNSIGNED[tile.dtype.size]), 0)
        return self.apply("bitcast", self.reduced(bits, axis, "or"), to=tile.dtype)

    def element(self, tile: Value, at: Data) -> Value:
        """At constant coordinates. Only the register that has it passes through shared memory."""
        b, layout = self.b, tile.distribution
        coordinates = layout.thread_coordinates()[:, None] + layout.register_coordinates()
        thread, register = np.argwhere((coordinates == at).all(-1))[0].tolist()
        lanes, threads = count(layout.lanes), len(coordinates)
        in_order = Layout(1, (Digit(threads // lanes, 0, lanes),), (Digit(lanes, 0, 1),))
        each = b.value(ops.Permute([tile], ((0, register),)), Type(tile.dtype, (threads,)), in_order)
        bounds = map(b.const, (thread, 0, threads))
        return b.value(ops.Extract([self.spill(each), *bounds], axes=((None, 0),)), Type(tile.dtype))

    def histogram(self, tile: Value, bins: int, layout: Layout) -> Value:
        """Each wave counts its own elements, and the waves then add up their counts."""
        waves, counts = self.b.function.waves, histogram_layout(bins, self.threads)
        if waves == 1:
            return self.b.value(ops.Histogram([tile]), Type(I32, (bins,)), counts)
        own = replace(counts.projected((None, 0)), waves=(Digit(waves, 0, 1),))
        return self._across_waves(self.b.value(ops.Histogram([tile]), Type(I32, (waves, bins)), own), "add", layout)


def histogram_layout(bins: int, threads: Layout) -> Layout:
    """A lane counts every bin whose low bits are its own number."""
    return Layout(1, threads.waves, (Digit(count(threads.lanes), 0, 1),)).resized((bins,))
