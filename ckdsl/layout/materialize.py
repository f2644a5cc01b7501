"""Gives every tile one layout, and makes each layout conversion and each access to shared memory an operation.

    kt = load k[...], staging=shared          kt: L0 = load k[...]; write @kt, kt
    s = dot(q, kt.T)                   ->     s: L2 = dot(q, read @kt.T)

A cheap tile, such as a mask, is rematerialized in each layout that is wanted. Any other conversion is a `permute` of
registers if every element stays in its lane, and a round trip through shared memory if not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir import ops, views
from ckdsl.ir.builder import Position
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, View
from ckdsl.ir.opcodes import identity
from ckdsl.ir.registers import Digit, Layout, count, with_places
from ckdsl.ir.rewrite import Rewriter, ties
from ckdsl.ir.shared import NARROWEST_PANEL_BYTES, row_major
from ckdsl.ir.types import BOOL, I32, Data, Dims, DType, Shape, Type
from ckdsl.layout.inference import Inference, is_staged
from ckdsl.layout.permutes import register_sources
from ckdsl.transforms.reload import can_reload


def assign_layouts(function: Function, context: Context) -> Function:
    return _Materializer(function, context).run()


@dataclass(frozen=True)
class _Part:
    """Where a tile lies in a buffer."""

    buffer: Buffer
    dims: Dims
    origin: Shape


class _Materializer(Rewriter):
    """Free tiles, and other layouts of the rest, are made on demand: late in the block that defined the tile."""

    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.inference = Inference(source, context)
        self.anchor, self.free = self.inference.anchor, self.inference.graph.free
        self.versions: dict[tuple[Value, Layout], Value] = {}
        self.positions: dict[Value, Position] = {}
        self.parts: dict[Value, _Part] = {}
        self.cheap: set[Value] = set()  # better loaded again than sent through shared memory

    def visit(self, op: Op) -> None:
        self.positions.update(dict.fromkeys(op.results, self.b.position))
        if op.blocks:
            return self._control(op)
        if not any(value.shape for value in [*op.operands, *op.results]):
            return self.copy(op)
        if isinstance(op, ops.Store):
            return self._store(op)
        tile = op.result
        if tile not in self.free:
            self._keep(tile, self._compute(op, self._own_layout(op)))
            if op.staging and op.staging.prefetch and not isinstance(op, ops.Load) and not is_staged(op):
                self.get(tile).op.staging = op.staging  # it is computed ahead
        vector = can_reload(op) and max(tile.shape, default=1) == tile.type.elements
        if vector or ((isinstance(op, (ops.Elementwise, ops.Broadcast | ops.Arange))) and self._all_cheap(op.operands)):
            self.cheap.update([tile] if self._all_cheap(op.operands) and not op.staging else [])
        if tile in self.inference.in_shared:
            self.parts[tile] = self._stage(op) if is_staged(op) else self._part_of(op)
        return None

    def _all_cheap(self, values: Sequence[Value]) -> bool:
        return all(not value.shape or value in self.cheap for value in values)

    def _keep(self, old: Value, new: Value) -> None:
        self.define(old, new)
        self.positions[old] = self.b.position

    def _own_layout(self, op: Op) -> Layout | None:
        if not op.result.shape:
            return None
        return self.inference.for_access(op) if isinstance(op, ops.Load) else self.anchor[op.result]

    # Values in a wanted layout.

    def want(self, old: Value, layout: Layout | None) -> Value:
        if not old.shape:
            return self.get(old)
        assert layout is not None
        if old not in self.free and self.get(old).layout == layout:
            return self.get(old)
        if (old, layout) not in self.versions:
            with self.b.at(self.positions[old]), self.b.located(old.op.span):
                if old in self.inference.only_shared:
                    new = self._read(self._view(old), layout)
                elif old in self.free or (old in self.cheap and not self.get(old).distribution.same_threads(layout)):
                    new = self._compute(old.op, layout)
                else:
                    new = self._convert(self.get(old), layout)
            new.name = new.name or old.name
            self.versions[old, layout] = new
        return self.versions[old, layout]

    def _as_is(self, old: Value) -> Value:
        return self.want(old, self.anchor[old]) if old in self.free else self.get(old)

    def _compute(self, op: Op, layout: Layout | None) -> Value:
        """The operation's result: in this layout, unless the operation has one of its own."""
        result, first = op.result, op.operands[0] if op.operands else None
        if isinstance(op, ops.Dot):
            return self._dot(op)
        if isinstance(op, ops.Reduce):
            return self._reduce(self._as_is(op.operands[0]), op.axis, op.combine)
        if isinstance(op, ops.Reshape | ops.Concat | ops.Extract):
            return self._rearrange(op, layout)
        if isinstance(op, ops.Pad) and first is not None:
            return self._masked(self.want(first, layout), result.shape, 0)
        operand_layout = layout
        if isinstance(op, ops.Broadcast):
            threads = layout or Layout(0, (Digit(self.source.waves),), (Digit(self.inference.context.target.lanes),))
            operand_layout = threads.projected(op.dims)
        operands = [self.want(operand, operand_layout) for operand in op.operands]
        new = replace(op.with_operands(operands), staging=op.staging if isinstance(op, ops.Load) else None)
        return self.b.value(new, result.type, layout)

    def _store(self, op: ops.Store) -> None:
        layout = self.inference.for_access(op) if op.tile.shape else None
        self.b.emit(op.with_operands([self.want(operand, layout) for operand in op.operands]))

    def _control(self, op: Op) -> None:
        layouts = [self.anchor.get(ties(result)[1] if isinstance(op, ops.For) else result) for result in op.results]

        def fill(old: Block, new: Block) -> Block:
            with self.b.inside(new):
                for old_arg, new_arg in zip(old.args, new.args, strict=True):
                    new_arg.name = old_arg.name
                    self._keep(old_arg, new_arg)
                self.visit_all(old.ops)
                new.yields = [self.want(value, layout) for value, layout in zip(old.yields, layouts, strict=True)]
            return new

        new: Op
        if isinstance(op, ops.For):
            initial = [self.want(value, layout) for value, layout in zip(op.operands[1:], layouts, strict=True)]
            new = self.b.loop(ops.For([self.get(op.operands[0]), *initial], op.name))
            fill(op.blocks[0], new.blocks[0])
        else:
            blocks = [fill(block, Block()) for block in op.blocks]
            self.b.span = op.span
            new = self.b.branch(
                self.get(op.operands[0]), *blocks, is_shortcut=isinstance(op, ops.If) and op.is_shortcut
            )
        for old_result, new_result in zip(op.results, new.results, strict=True):
            self._keep(old_result, new_result)

    # Shared memory.

    def _buffer(self, name: str | None, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(name or "scratch", dtype, shape, self.b.span, row_major(shape, dtype))

    def _view(self, old: Value) -> Value:
        part = self.parts[old]
        return views.part(self.b, part.buffer, old.shape, part.dims, part.origin)

    def _read(self, view: Value, layout: Layout) -> Value:
        return self.b.value(ops.Read([view]), Type(view.dtype, view.shape), layout)

    def _spill(self, tile: Value) -> Value:
        view = views.whole(self.b, self._buffer(tile.name, tile.dtype, tile.shape))
        self.b.emit(ops.Write([view, tile]))
        return view

    def _stage(self, op: Op) -> _Part:
        staging, tile, b = op.staging, op.result, self.b
        assert staging is not None
        buffer = self._buffer(staging.name, tile.dtype, tile.shape)
        buffer.staging = staging
        view = views.whole(b, buffer)
        if isinstance(op, ops.Load) and staging.engine is not None:
            copy = ops.Copy([view, b.const(True, BOOL)], op.tensor, staging.engine, op.boxes, axes=op.axes)
            if staging.engine == "direct":
                copy.layout, target = self.inference.for_staging(op), self.inference.context.target
                # What its wait counts: each load, or on Hopper the group of them all.
                copy.instructions = 1 if target.has_tma else copy.layout.size * tile.dtype.size // target.direct_bytes
            copy.operands += [self.want(operand, copy.layout) for operand in op.operands[1:]]
            b.emit(copy)
        else:
            source = (
                self._compute(op, self.inference.for_staging(op)) if isinstance(op, ops.Load) else self._as_is(tile)
            )
            source.name = source.name or tile.name
            b.emit(ops.Write([view, source]))
        return _Part(buffer, views.dims_of(view), view.made_by(View).origin)

    def _part_of(self, op: Op) -> _Part:
        whole = self.parts[op.operands[0]]
        if (starts := views.slice_origin(op)) is None:
            dims = views.inverse(op.result.made_by(ops.Broadcast).dims, len(op.result.shape))
            return replace(whole, dims=tuple(None if dim is None else whole.dims[dim] for dim in dims))
        moved = dict(zip(whole.dims, starts, strict=True))
        return replace(whole, origin=tuple(start + moved.get(dim, 0) for dim, start in enumerate(whole.origin)))

    # Operations that move data between lanes.

    def _permuted(
        self, operands: Sequence[Value], rearrange: Callable[[list[Data]], Data], type_: Type, layout: Layout
    ) -> Value | None:
        sources = register_sources(operands, rearrange, layout)
        return None if sources is None else self.b.value(ops.Permute(list(operands), sources), type_, layout)

    def _convert(self, tile: Value, layout: Layout) -> Value:
        joined, units = tile.distribution.joined_halves(), self.inference.context.target.instructions
        in_pairs = tile.dtype.size == 2 and tile.distribution.size % 2 == 0
        if joined and in_pairs and joined.same_threads(layout) and any(unit.kind == "wmma" for unit in units):
            tile = self.b.value(ops.JoinHalves([tile]), tile.type, joined)
        permuted = self._permuted([tile], lambda arrays: arrays[0], tile.type, layout)
        return permuted or self._read(self._spill(tile), layout)

    def _rearrange(self, op: Op, layout: Layout | None) -> Value:
        b, result, first, origin = self.b, op.result, op.operands[0], views.slice_origin(op)
        if isinstance(op, ops.Extract) and (origin is None or layout is None):
            view = self._view(first) if first in self.parts else self._spill(self._as_is(first))
            indices = [self.want(value, layout) for value in op.operands[1:]]
            return b.value(ops.Extract([view, *indices], axes=op.axes), result.type, layout)
        assert layout is not None
        tiles = [self._as_is(operand) for operand in op.operands if operand.shape]
        if isinstance(op, ops.Reshape) and op.through_shared:
            return self._read(self._spill(tiles[0]), layout)
        if permuted := self._permuted(tiles, lambda arrays: _with_numpy(op, arrays), result.type, layout):
            return permuted
        if origin is not None:
            buffer = views.buffer_of(self._spill(tiles[0]))
            return self._read(views.part(b, buffer, result.shape, tuple(range(len(origin))), origin), layout)
        if not isinstance(op, ops.Concat):
            buffer = self._buffer(first.name, result.dtype, (result.type.elements,))
            b.emit(ops.Write([views.part(b, buffer, first.shape, None, (0,)), tiles[0]]))
            return self._read(views.part(b, buffer, result.shape, None, (0,)), layout)
        buffer, dims = self._buffer(result.name, result.dtype, result.shape), tuple(range(len(result.shape)))
        start = [0] * len(dims)
        for tile in tiles:
            b.emit(ops.Write([views.part(b, buffer, tile.shape, dims, tuple(start)), tile]))
            start[op.axis] += tile.shape[op.axis]
        return self._read(views.whole(b, buffer), layout)

    def _masked(self, tile: Value, shape: Shape, filler: Number, dims: Sequence[int] | None = None) -> Value:
        """The tile with `filler` in its padding along some axes, as a tile of a shape that the layout covers."""
        b, layout, extents = self.b, tile.distribution, tile.shape
        for dim in [d for d, n in enumerate(shape) if n > extents[d]] if dims is None else dims:
            line = layout.projected((dim,))
            positions = b.value(ops.Arange([]), Type(I32, shape[dim : dim + 1]), line)
            inside = b.value(
                ops.Elementwise([positions, b.const(extents[dim])], "lt"), Type(BOOL, positions.shape), line
            )
            mask = b.value(ops.Broadcast([inside], dims=(dim,)), Type(BOOL, shape), layout)
            whole = b.value(ops.Pad([tile]), Type(tile.dtype, shape), layout)
            tile = b.value(ops.Elementwise([mask, whole, b.const(filler, tile.dtype)], "where"), whole.type, layout)
        return tile

    def _reduce(self, tile: Value, axis: int, combine: str) -> Value:
        b, layout = self.b, tile.distribution
        if layout.extents[axis] > tile.shape[axis]:
            padded = (*tile.shape[:axis], layout.extents[axis], *tile.shape[axis + 1 :])
            tile = self._masked(tile, padded, identity(combine, tile.dtype), [axis])
        kept = tuple(dim for dim in range(len(tile.shape)) if dim != axis)
        shape = tuple(tile.shape[dim] for dim in kept)
        across = [digit for digit in layout.waves if digit.dim == axis]
        if not across:
            final = layout.projected(kept) if kept else None
            return b.value(ops.Reduce([tile], axis=axis, combine=combine), Type(tile.dtype, shape), final)
        # Each wave reduces its own share, and then every wave reduces all the shares.
        everywhere, shares = layout.projected((None, *kept)), count(across)
        places = {digit: place for place, digit in with_places(across)}
        others = {d: d.dim is not None and kept.index(d.dim) + 1 for d in layout.waves if d not in places}
        waves = tuple(
            Digit(d.size, 0, places[d]) if d in places else replace(d, dim=others[d] or None) for d in layout.waves
        )
        type_, own = Type(tile.dtype, (shares, *shape)), replace(everywhere, waves=waves)
        partial = b.value(ops.Reduce([tile], axis=axis, combine=combine, per_wave=True), type_, own)
        gathered = replace(everywhere, registers=(Digit(shares, 0, 1), *everywhere.registers))
        return self._reduce(self._read(self._spill(partial), gathered), 0, combine)

    def _dot(self, op: ops.Dot) -> Value:
        plan, depth = op.planned, op.operands[0].shape[1]
        operands = []
        for index, old in enumerate(op.operands[:2]):
            layout, in_place = plan.operand(index, depth), plan.instruction.reads_shared
            if in_place and index == 0 and (kept := self._still_in_registers(old, layout)):
                operands.append(kept)
            elif old in self.parts and (not in_place or _is_panel(self.parts[old], 1 - index)):
                operands.append(self._view(old) if in_place else self._read(self._view(old), layout))
            elif in_place and index == 1:
                operands.append(self._spill(self._as_is(old)))
            else:
                operands.append(self.want(old, layout))
        total = self.want(op.operands[2], plan.c)
        return self.b.value(ops.Dot([*operands, total], plan=plan), op.result.type, plan.c)

    def _still_in_registers(self, old: Value, layout: Layout) -> Value | None:
        """A computed tile that was staged for another dot, if its registers suit this one."""
        root = old.op.operands[0] if old in self.inference.only_shared and views.is_transpose(old.op) else old
        if old not in self.parts or root in self.free or (root.op.staging and root.op.staging.demanded):
            return None
        tile = self.get(root)
        if root is not old:
            dims = old.made_by(ops.Broadcast).dims
            transposed = tile.distribution.projected(views.inverse(dims, len(old.shape)))
            tile = self.b.value(ops.Broadcast([tile], dims=dims), old.type, transposed)
        return tile if tile.layout == layout else self._permuted([tile], lambda arrays: arrays[0], old.type, layout)


def _is_panel(part: _Part, along_k: int) -> bool:
    """Whether wgmma can read the tile where it lies."""
    buffer = part.buffer
    aligned = not any(start * buffer.dtype.size % NARROWEST_PANEL_BYTES for start in part.origin)
    k_major = buffer.staging is not None and buffer.staging.inner == part.dims[along_k]
    return len(buffer.shape) == 2 and None not in part.dims and aligned and (buffer.dtype.size == 2 or k_major)


def _with_numpy(op: Op, arrays: list[Data]) -> Data:
    if isinstance(op, ops.Concat):
        return np.concatenate(arrays, op.axis)
    if isinstance(op, ops.Reshape):
        return arrays[0].reshape(op.result.shape)
    box = zip(views.slice_origin(op) or (), op.result.shape, strict=True)
    return arrays[0][tuple(slice(start, start + extent) for start, extent in box)]
