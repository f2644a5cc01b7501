"""Gives every tile one layout, and makes each layout conversion and each access to shared memory an operation.

    kt = load k[...], staging=shared          kt: L0 = load k[...]; write @kt, kt
    s = dot(q, kt.T)                   ->     s: L2 = dot(q, read @kt.T)

A cheap tile, such as a mask, is rematerialized in each layout that is wanted. Any other conversion is a `permute` of
registers if every element stays in its lane, and a round trip through shared memory if not. A constant slice or gather
whose elements stay in their wave is a `shuffle`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir import ops, views
from ckdsl.ir.builder import Position
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, View
from ckdsl.ir.registers import Layout
from ckdsl.ir.rewrite import Rewriter, ties
from ckdsl.ir.shared import NARROWEST_PANEL_BYTES
from ckdsl.ir.types import BOOL
from ckdsl.layout.inference import Inference, is_staged
from ckdsl.layout.movement import Mover
from ckdsl.layout.permutes import rearranged
from ckdsl.layout.scans import Scanner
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
        self.mover, self.spills = Mover(self.b, context.target), dict[Value, Buffer]()
        self.cheap: set[Value] = set()  # better loaded again than sent through shared memory

    def visit(self, op: Op) -> None:
        self.positions.update(dict.fromkeys(op.results, self.b.position))
        if op.blocks:
            self._control(op)
        elif isinstance(op, ops.Store):
            layout = self.inference.for_access(op) if op.tile.shape else None
            new = op.with_operands(self.want(operand, layout) for operand in op.operands)
            if op.results:
                self.define(op.result, self.mover.replicated(self.b.value(new, op.result.type, layout)))
            else:
                self.b.emit(new)
        elif not any(value.shape for value in [*op.operands, *op.results]):
            self.copy(op)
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
                    new = self.mover.read(self._view(old), layout)
                elif old in self.free or (old in self.cheap and not self.get(old).distribution.same_threads(layout)):
                    new = self._compute(old.op, layout)
                else:
                    new = self.mover.converted(self.get(old), layout)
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
                return self.mover.reduced(self._as_is(op.operands[0]), op.axis, op.combine)
            case ops.Scan():
                return self._scan(op, layout)
            case ops.Histogram() if layout:
                return self.mover.histogram(self._as_is(op.operands[0]), op.result.shape[0], layout)
            case ops.Extract():
                return self._extract(op, layout)
            case ops.Reshape() | ops.Concat() if layout:
                return self._rearrange(op, layout)
            case ops.Pad():
                return self.mover.masked(self.want(op.operands[0], layout), op.result.shape, 0)
            case ops.Broadcast():
                operand_layout = (layout or self.mover.threads).projected(op.dims)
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

    def _view(self, old: Value) -> Value:
        """A new one for each reader."""
        part = self.parts[old].made_by(View)
        return views.part(self.b, part.buffer, old.shape, part.dims, part.origin)

    def _stage(self, op: Op) -> Value:
        staging, tile, b = op.staging, op.result, self.b
        assert staging is not None
        buffer = self.mover.buffer(staging.name, tile.dtype, tile.shape)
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

    def _scan(self, op: ops.Scan, layout: Layout | None) -> Value:
        """All of a scan's tiles are made at once."""
        count, operands = len(op.outputs), [self.want(operand, layout) for operand in op.operands]
        keys = [("scan", *operands, op.axis, op.steps, op.outputs, op.reverse, index) for index in range(count)]
        if keys[op.index] not in self.b.shared:
            tiles, _ = Scanner(self.mover, op, operands[count:]).scan(operands[:count])
            self.b.shared.update(zip(keys, tiles, strict=True))
        return self.b.shared[keys[op.index]]

    def _extract(self, op: ops.Extract, layout: Layout | None) -> Value:
        """From registers if it can be. A buffer that the tile is in already serves a gather as well."""
        (source, *bounds), origin, mover = op.operands, views.slice_origin(op), self.mover
        if origin is not None or source not in self.parts:
            tile, numbers = self._as_is(source), rearranged(op)
            if layout and numbers is not None and (moved := mover.gathered([tile], numbers, layout, may_shuffle=True)):
                return moved
            if (axis := self._picked_axis(op, tile)) is not None:
                return mover.picked(tile, axis, self.indices(op)[axis])
            if layout is None and numbers is not None:
                return mover.element(tile, np.array(np.unravel_index(numbers, tile.shape)))
        view = self._view(source) if source in self.parts and origin is None else self._spilled(source)
        if layout and origin is not None:
            buffer, dims = views.buffer_of(view), tuple(range(len(origin)))
            return mover.read(views.part(self.b, buffer, op.result.shape, dims, origin), layout)
        indices = [self.want(value, layout) for value in bounds]
        return self.b.value(ops.Extract([view, *indices], axes=op.axes), op.result.type, layout)

    def _picked_axis(self, op: ops.Extract, tile: Value) -> int | None:
        """If it takes all of one row, and a reduction does that for less than storing every row would."""
        picked = [axis for axis, index in enumerate(op.indices) if index.dim is None]
        if not views.is_strided_slice(op) or len(picked) != 1 or self.inference.graph.is_invariant(op.operands[0], op):
            return None
        kept = [(index, extent) for index, extent in zip(op.indices, tile.shape, strict=True) if index.dim is not None]
        ends = [(x.dim, x.step, x.offset.constant, x.lo.constant, x.hi.constant) for x, _ in kept]
        is_whole = ends == [(dim, 1, 0, 0, n) for dim, n in enumerate(op.result.shape)]
        is_whole &= op.result.shape == tuple(extent for _, extent in kept)
        is_short = not kept and any(digit.dim is not None for digit in tile.distribution.waves)
        return picked[0] if is_whole and not is_short else None

    def _spilled(self, old: Value) -> Value:
        """A view of the tile in a buffer. While there is room, it is written once, where the tile is made."""
        if not self.inference.context.is_roomy:
            return self.mover.spill(self._as_is(old))
        if old not in self.spills:
            with self.b.at(self.positions[old]):
                self.spills[old] = views.buffer_of(self.mover.spill(self._as_is(old)))
        return views.whole(self.b, self.spills[old])

    def _rearrange(self, op: ops.Reshape | ops.Concat, layout: Layout) -> Value:
        b, mover, result, first = self.b, self.mover, op.result, op.operands[0]
        tiles, numbers = list(map(self._as_is, op.operands)), rearranged(op)
        if isinstance(op, ops.Reshape) and op.through_shared:
            return mover.read(mover.spill(tiles[0]), layout)
        if numbers is not None and (permuted := mover.gathered(tiles, numbers, layout)):
            return permuted
        if isinstance(op, ops.Reshape):
            buffer = mover.buffer(first.name, result.dtype, (result.type.elements,))
            b.emit(ops.Write([views.part(b, buffer, first.shape, None, (0,)), tiles[0]]))
            return mover.read(views.part(b, buffer, result.shape, None, (0,)), layout)
        buffer, dims = mover.buffer(result.name, result.dtype, result.shape), tuple(range(len(result.shape)))
        start = [0] * len(dims)
        for tile in tiles:
            b.emit(ops.Write([views.part(b, buffer, tile.shape, dims, tuple(start)), tile]))
            start[op.axis] += tile.shape[op.axis]
        return mover.read(views.whole(b, buffer), layout)

    def _dot(self, op: ops.Dot) -> Value:
        plan, depth = op.planned, op.depth
        operands = []
        for index, (old, _, _) in enumerate(op.contracted):
            layout, in_place = plan.operand(index, depth), plan.instruction.reads_shared
            if in_place and index == 0 and (kept := self._still_in_registers(old, layout)):
                operands.append(kept)
            elif old in self.parts and (not in_place or _is_panel(self.parts[old], 1 - index)):
                operands.append(self._view(old) if in_place else self.mover.read(self._view(old), layout))
            elif in_place and index == 1:
                operands.append(self.mover.spill(self._as_is(old)))
            else:
                operands.append(self.want(old, layout))
        return self.b.value(
            ops.Dot([*operands[:2], self.want(op.acc, plan.c), *operands[2:]], plan), op.result.type, plan.c
        )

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
        return tile if tile.layout == layout else self.mover.permuted(tile, layout)


def _is_panel(view: Value, along_k: int) -> bool:
    """Whether wgmma can read the tile where it lies."""
    buffer, dims = views.buffer_of(view), views.dims_of(view)
    aligned = not any(start * buffer.dtype.size % NARROWEST_PANEL_BYTES for start in view.made_by(View).origin)
    k_major = buffer.staging is not None and buffer.staging.inner == dims[along_k]
    return len(buffer.shape) == 2 and None not in dims and aligned and (buffer.dtype.size == 2 or k_major)
