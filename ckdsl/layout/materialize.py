"""Gives every tile one layout, and makes each layout conversion and each access to shared memory an operation.

    kt = load k[...], staging=shared          kt: L0 = load k[...]; write @kt, kt
    s = dot(q, kt.T)                   ->     s: L2 = dot(q, read @kt.T)

A cheap tile, such as a mask, is rematerialized in each layout that is wanted. Any other conversion is a `permute` of
registers if every element stays in its lane, and a round trip through shared memory if not.
"""

from __future__ import annotations

from dataclasses import replace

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
from ckdsl.ir.types import BOOL, I32, DType, Shape, Type
from ckdsl.layout.inference import Inference, is_staged
from ckdsl.layout.permutes import register_sources
from ckdsl.transforms.reload import can_reload


def assign_layouts(function: Function, context: Context) -> Function:
    return _Materializer(function, context).run()


class _Materializer(Rewriter):
    """Free tiles, and other layouts of the rest, are made on demand: late in the block that defined the tile."""

    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.inference, self.target = Inference(source, context), context.target
        self.anchor, self.free = self.inference.anchor, self.inference.graph.free
        self.versions: dict[tuple[Value, Layout], Value] = {}
        self.positions: dict[Value, Position] = {}
        self.parts: dict[Value, Value] = {}  # the view of each tile that lies in a buffer
        self.cheap: set[Value] = set()  # better loaded again than sent through shared memory

    def visit(self, op: Op) -> None:
        self.positions.update(dict.fromkeys(op.results, self.b.position))
        if op.blocks:
            self._control(op)
        elif not any(value.shape for value in [*op.operands, *op.results]):
            self.copy(op)
        elif isinstance(op, ops.Store):
            layout = self.inference.for_access(op)
            self.b.emit(op.with_operands(self.want(operand, layout) for operand in op.operands))
        else:
            self._make(op)

    def _make(self, op: Op) -> None:
        tile = op.result
        if tile not in self.free:
            layout = self.inference.for_access(op) if isinstance(op, ops.Load) else self.anchor.get(tile)
            self.define(tile, self._compute(op, layout))
            if op.staging and op.staging.prefetch and not isinstance(op, ops.Load) and not is_staged(op):
                self.get(tile).op.staging = op.staging  # it is computed ahead
        is_vector = can_reload(op) and max(tile.shape, default=1) == tile.type.elements
        is_cheap = (is_vector or isinstance(op, ops.Elementwise | ops.Broadcast | ops.Arange)) and not op.staging
        is_cheap &= tile not in self.inference.graph.costly
        if is_cheap and self.cheap.issuperset(operand for operand in op.operands if operand.shape):
            self.cheap.add(tile)
        if tile in self.inference.in_shared:
            self.parts[tile] = self._stage(op) if is_staged(op) else self._part_of(op)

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
        operand_layout = layout
        match op:
            case ops.Dot():
                return self._dot(op)
            case ops.Reduce():
                return self._reduce(self._as_is(op.operands[0]), op.axis, op.combine)
            case ops.Reshape() | ops.Concat() | ops.Extract():
                return self._rearrange(op, layout)
            case ops.Pad():
                return self._masked(self.want(op.operands[0], layout), op.result.shape, 0)
            case ops.Broadcast():
                threads = layout or Layout(0, (Digit(self.source.waves),), (Digit(self.target.lanes),))
                operand_layout = threads.projected(op.dims)
        operands = [self.want(operand, operand_layout) for operand in op.operands]
        new = replace(op.with_operands(operands), staging=op.staging if isinstance(op, ops.Load) else None)
        return self.b.value(new, op.result.type, layout)

    def _control(self, op: Op) -> None:
        layouts = [self.anchor.get(ties(result)[1] if isinstance(op, ops.For) else result) for result in op.results]

        def fill(old: Block, new: Block) -> Block:
            with self.b.inside(new):
                for old_arg, new_arg in zip(old.args, new.args, strict=True):
                    new_arg.name = old_arg.name
                    self.new[old_arg], self.positions[old_arg] = new_arg, self.b.position
                self.visit_all(old.ops)
                new.yields = list(map(self.want, old.yields, layouts))
            return new

        new = op.with_operands(map(self.want, op.operands, [None, *layouts]))
        if isinstance(new, ops.For):
            fill(op.blocks[0], self.b.loop(new).body)
        elif isinstance(new, ops.If):
            then, otherwise = (fill(block, Block()) for block in op.blocks)
            self.b.span = op.span
            new = self.b.branch(new.operands[0], then, otherwise, is_shortcut=new.is_shortcut)
        for old_result, new_result in zip(op.results, new.results, strict=True):
            self.define(old_result, new_result)

    # Shared memory.

    def _buffer(self, name: str | None, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(name or "scratch", dtype, shape, self.b.span, row_major(shape, dtype))

    def _view(self, old: Value) -> Value:
        """A new one for each reader."""
        part = self.parts[old].made_by(View)
        return views.part(self.b, part.buffer, old.shape, part.dims, part.origin)

    def _read(self, view: Value, layout: Layout) -> Value:
        return self.b.value(ops.Read([view]), Type(view.dtype, view.shape), layout)

    def _spill(self, tile: Value) -> Value:
        view = views.whole(self.b, self._buffer(tile.name, tile.dtype, tile.shape))
        self.b.emit(ops.Write([view, tile]))
        return view

    def _stage(self, op: Op) -> Value:
        staging, tile, b = op.staging, op.result, self.b
        assert staging is not None
        buffer = self._buffer(staging.name, tile.dtype, tile.shape)
        buffer.staging = staging
        view = views.whole(b, buffer)
        if isinstance(op, ops.Load) and staging.engine is not None:
            copy = ops.Copy([view, b.const(True, BOOL)], op.tensor, staging.engine, op.boxes, axes=op.axes)
            if staging.engine == "direct":
                copy.layout, target = self.inference.for_staging(op), self.target
                # What its wait counts: each load, or on Hopper the group of them all.
                copy.instructions = 1 if target.has_tma else copy.layout.size * tile.dtype.size // target.direct_bytes
            copy.operands += [self.want(operand, copy.layout) for operand in op.operands[1:]]
            b.emit(copy)
        else:
            is_loaded = isinstance(op, ops.Load)
            source = self._compute(op, self.inference.for_staging(op)) if is_loaded else self._as_is(tile)
            source.name = source.name or tile.name
            b.emit(ops.Write([view, source]))
        return view

    def _part_of(self, op: Op) -> Value:
        """The view of a transpose or a slice."""
        whole, shape = self.parts[op.operands[0]], op.result.shape
        dims, origin = views.dims_of(whole), whole.made_by(View).origin
        if isinstance(op, ops.Broadcast):
            dims = tuple(None if dim is None else dims[dim] for dim in views.inverse(op.dims, len(shape)))
        else:
            origin = tuple(views.in_buffer(whole, np.array(views.slice_origin(op))).tolist())
        return views.part(self.b, views.buffer_of(whole), shape, dims, origin)

    # Operations that move data between lanes.

    def _permuted(self, tiles: list[Value], layout: Layout, op: Op | None = None) -> Value | None:
        sources, type_ = register_sources(tiles, layout, op), op.result.type if op else tiles[0].type
        return None if sources is None else self.b.value(ops.Permute(tiles, sources), type_, layout)

    def _convert(self, tile: Value, layout: Layout) -> Value:
        joined, units = tile.distribution.joined_halves(), self.target.instructions
        in_pairs = tile.dtype.size == 2 and tile.distribution.size % 2 == 0
        if joined and in_pairs and joined.same_threads(layout) and any(unit.kind == "wmma" for unit in units):
            tile = self.b.value(ops.JoinHalves([tile]), tile.type, joined)
        return self._permuted([tile], layout) or self._read(self._spill(tile), layout)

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
        if permuted := self._permuted(tiles, layout, op):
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

    def _masked(self, tile: Value, shape: Shape, filler: Number) -> Value:
        """The tile, extended with `filler` to a shape that its layout covers."""
        b, layout, extents = self.b, tile.distribution, tile.shape
        for dim in (dim for dim, extent in enumerate(extents) if extent < shape[dim]):
            line, length = layout.projected((dim,)), (shape[dim],)
            positions = b.value(ops.Arange([]), Type(I32, length), line)
            inside = b.value(ops.Elementwise([positions, b.const(extents[dim])], "lt"), Type(BOOL, length), line)
            mask = b.value(ops.Broadcast([inside], dims=(dim,)), Type(BOOL, shape), layout)
            whole = b.value(ops.Pad([tile]), Type(tile.dtype, shape), layout)
            tile = b.value(ops.Elementwise([mask, whole, b.const(filler, tile.dtype)], "where"), whole.type, layout)
        return tile

    def _reduce(self, tile: Value, axis: int, combine: str) -> Value:
        b, layout = self.b, tile.distribution
        padded = (*tile.shape[:axis], layout.extents[axis], *tile.shape[axis + 1 :])
        tile = self._masked(tile, padded, identity(combine, tile.dtype))
        kept = tuple(dim for dim in range(len(tile.shape)) if dim != axis)
        shape = tuple(tile.shape[dim] for dim in kept)
        across = [digit for digit in layout.waves if digit.dim == axis]
        if not across:
            final = layout.projected(kept) if kept else None
            return b.value(ops.Reduce([tile], axis, combine), Type(tile.dtype, shape), final)
        # Each wave reduces its own share, and then every wave reduces all the shares.
        everywhere, shares = layout.projected((None, *kept)), count(across)
        places = {digit: place for place, digit in with_places(across)}
        waves = tuple(Digit(d.size, layout.rank, places[d]) if d in places else d for d in layout.waves)
        own = replace(layout, rank=layout.rank + 1, waves=waves).projected((layout.rank, *kept))
        partial = b.value(ops.Reduce([tile], axis, combine, per_wave=True), Type(tile.dtype, (shares, *shape)), own)
        gathered = replace(everywhere, registers=(Digit(shares, 0, 1), *everywhere.registers))
        return self._reduce(self._read(self._spill(partial), gathered), 0, combine)

    def _dot(self, op: ops.Dot) -> Value:
        plan, depth = op.planned, op.operands[0].shape[1]
        operands = []
        for index, old in enumerate(op.factors):
            layout, in_place = plan.operand(index, depth), plan.instruction.reads_shared
            if in_place and index == 0 and (kept := self._still_in_registers(old, layout)):
                operands.append(kept)
            elif old in self.parts and (not in_place or _is_panel(self.parts[old], 1 - index)):
                operands.append(self._view(old) if in_place else self._read(self._view(old), layout))
            elif in_place and index == 1:
                operands.append(self._spill(self._as_is(old)))
            else:
                operands.append(self.want(old, layout))
        return self.b.value(ops.Dot([*operands, self.want(op.acc, plan.c)], plan), op.result.type, plan.c)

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
        return tile if tile.layout == layout else self._permuted([tile], layout)


def _is_panel(view: Value, along_k: int) -> bool:
    """Whether wgmma can read the tile where it lies."""
    buffer, dims = views.buffer_of(view), views.dims_of(view)
    aligned = not any(start * buffer.dtype.size % NARROWEST_PANEL_BYTES for start in view.made_by(View).origin)
    k_major = buffer.staging is not None and buffer.staging.inner == dims[along_k]
    return len(buffer.shape) == 2 and None not in dims and aligned and (buffer.dtype.size == 2 or k_major)
