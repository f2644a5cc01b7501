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
from ckdsl.ir import views
from ckdsl.ir.access import accessed
from ckdsl.ir.builder import Dims, Position
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value
from ckdsl.ir.opcodes import identity, is_elementwise
from ckdsl.ir.registers import Digit, Layout, count, with_places
from ckdsl.ir.rewrite import Rewriter, ties
from ckdsl.ir.shared import NARROWEST_PANEL_BYTES, row_major
from ckdsl.ir.types import BOOL, I32, Data, DType, Shape, Type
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
        if not op.results:
            return self._store(op)
        tile = op.result
        if tile not in self.free:
            self._keep(tile, self._compute(op, self._own_layout(op)))
        vector = can_reload(op) and max(tile.shape, default=1) == tile.type.elements
        if vector or ((is_elementwise(op) or op.code in ("broadcast", "arange")) and self._all_cheap(op.operands)):
            self.cheap.update([tile] if self._all_cheap(op.operands) and "staging" not in op.attrs else [])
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
        return self.inference.for_access(op) if op.code == "load" else self.anchor[op.result]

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
        if op.code == "dot":
            return self._dot(op)
        if op.code == "reduce":
            return self._reduce(self._as_is(op.operands[0]), op.attrs["axis"], op.attrs["combine"])
        if op.code in ("reshape", "concat", "extract"):
            return self._rearrange(op, layout)
        if op.code == "pad" and first is not None:
            return self._masked(self.want(first, layout), result.shape, 0)
        operand_layout = layout
        if op.code == "broadcast":
            threads = layout or Layout(0, (Digit(self.source.waves),), (Digit(self.inference.context.target.lanes),))
            operand_layout = threads.projected(op.attrs["dims"])
        operands = [self.want(operand, operand_layout) for operand in op.operands]
        attrs = {key: value for key, value in op.attrs.items() if key != "staging" or op.code == "load"}
        return self.b.value(op.code, operands, result.type, layout, **attrs)

    def _store(self, op: Op) -> None:
        layout = self.inference.for_access(op) if accessed(op).shape else None
        self.b.emit(op.code, [self.want(operand, layout) for operand in op.operands], **op.attrs)

    def _control(self, op: Op) -> None:
        layouts = [self.anchor.get(ties(result)[1] if op.code == "for" else result) for result in op.results]

        def fill(old: Block, new: Block) -> Block:
            with self.b.inside(new):
                for old_arg, new_arg in zip(old.args, new.args, strict=True):
                    new_arg.name = old_arg.name
                    self._keep(old_arg, new_arg)
                self.visit_all(old.ops)
                new.yields = [self.want(value, layout) for value, layout in zip(old.yields, layouts, strict=True)]
            return new

        if op.code == "for":
            initial = [self.want(value, layout) for value, layout in zip(op.operands[1:], layouts, strict=True)]
            new = self.b.loop(self.get(op.operands[0]), initial, op.attrs["name"])
            fill(op.blocks[0], new.blocks[0])
        else:
            blocks = [fill(block, Block()) for block in op.blocks]
            self.b.span = op.span
            new = self.b.branch(self.get(op.operands[0]), *blocks)
        for old_result, new_result in zip(op.results, new.results, strict=True):
            self._keep(old_result, new_result)

    # Shared memory.

    def _buffer(self, name: str | None, dtype: DType, shape: Shape) -> Buffer:
        return Buffer(name or "scratch", dtype, shape, self.b.span, row_major(shape, dtype))

    def _view(self, old: Value) -> Value:
        part = self.parts[old]
        return views.part(self.b, part.buffer, old.shape, part.dims, part.origin)

    def _read(self, view: Value, layout: Layout) -> Value:
        return self.b.value("read", [view], Type(view.dtype, view.shape), layout)

    def _spill(self, tile: Value) -> Value:
        view = views.whole(self.b, self._buffer(tile.name, tile.dtype, tile.shape))
        self.b.emit("write", [view, tile])
        return view

    def _stage(self, op: Op) -> _Part:
        staging, tile, b = op.attrs["staging"], op.result, self.b
        buffer = self._buffer(staging.name, tile.dtype, tile.shape)
        buffer.staging = staging
        view = views.whole(b, buffer)
        if staging.engine is not None:
            attrs = {key: value for key, value in op.attrs.items() if key in ("tensor", "axes", "boxes")}
            attrs["engine"] = staging.engine
            if staging.engine == "direct":
                attrs["layout"] = layout = self.inference.for_staging(op)
                # What its wait counts: on AMD each load, and on Hopper the group of them all.
                target = self.inference.context.target
                attrs["instructions"] = 1 if target.has_tma else layout.size * tile.dtype.size // target.direct_bytes
            b.emit(
                "copy",
                [view, b.const(True, BOOL), *(self.want(x, attrs.get("layout")) for x in op.operands[1:])],
                **attrs,
            )
        else:
            source = self._compute(op, self.inference.for_staging(op)) if op.code == "load" else self._as_is(tile)
            source.name = source.name or tile.name
            b.emit("write", [view, source])
        return _Part(buffer, view.op.attrs["dims"], view.op.attrs["origin"])

    def _part_of(self, op: Op) -> _Part:
        whole = self.parts[op.operands[0]]
        if (starts := views.slice_origin(op)) is None:
            dims = views.inverse(op.attrs["dims"], len(op.result.shape))
            return replace(whole, dims=tuple(None if dim is None else whole.dims[dim] for dim in dims))
        moved = dict(zip(whole.dims, starts, strict=True))
        return replace(whole, origin=tuple(start + moved.get(dim, 0) for dim, start in enumerate(whole.origin)))

    # Operations that move data between lanes.

    def _permuted(
        self, operands: Sequence[Value], rearrange: Callable[[list[Data]], Data], type_: Type, layout: Layout
    ) -> Value | None:
        sources = register_sources(operands, rearrange, layout)
        return None if sources is None else self.b.value("permute", operands, type_, layout, sources=sources)

    def _convert(self, tile: Value, layout: Layout) -> Value:
        joined, is_amd = tile.distribution.joined_halves(), self.inference.context.target.vendor == "amd"
        if (
            is_amd
            and joined
            and joined.same_threads(layout)
            and tile.dtype.size == 2
            and tile.distribution.size % 2 == 0
        ):
            tile = self.b.value("join_halves", [tile], tile.type, joined)
        permuted = self._permuted([tile], lambda arrays: arrays[0], tile.type, layout)
        return permuted or self._read(self._spill(tile), layout)

    def _rearrange(self, op: Op, layout: Layout | None) -> Value:
        b, result, first, origin = self.b, op.result, op.operands[0], views.slice_origin(op)
        if op.code == "extract" and (origin is None or layout is None):
            view = self._view(first) if first in self.parts else self._spill(self._as_is(first))
            indices = [self.want(value, layout) for value in op.operands[1:]]
            return b.value("extract", [view, *indices], result.type, layout, axes=op.attrs["axes"])
        assert layout is not None
        tiles = [self._as_is(operand) for operand in op.operands if operand.shape]
        if "through_shared" in op.attrs:
            return self._read(self._spill(tiles[0]), layout)
        if permuted := self._permuted(tiles, lambda arrays: _with_numpy(op, arrays), result.type, layout):
            return permuted
        if origin is not None:
            buffer = views.buffer_of(self._spill(tiles[0]))
            return self._read(views.part(b, buffer, result.shape, tuple(range(len(origin))), origin), layout)
        if op.code == "reshape":
            buffer = self._buffer(first.name, result.dtype, (result.type.elements,))
            b.emit("write", [views.part(b, buffer, first.shape, None, (0,)), tiles[0]])
            return self._read(views.part(b, buffer, result.shape, None, (0,)), layout)
        buffer, dims = self._buffer(result.name, result.dtype, result.shape), tuple(range(len(result.shape)))
        start = [0] * len(dims)
        for tile in tiles:
            b.emit("write", [views.part(b, buffer, tile.shape, dims, tuple(start)), tile])
            start[op.attrs["axis"]] += tile.shape[op.attrs["axis"]]
        return self._read(views.whole(b, buffer), layout)

    def _masked(self, tile: Value, shape: Shape, filler: Number, dims: Sequence[int] | None = None) -> Value:
        """The tile with `filler` in its padding along some axes, as a tile of a shape that the layout covers."""
        b, layout, extents = self.b, tile.distribution, tile.shape
        for dim in [d for d, n in enumerate(shape) if n > extents[d]] if dims is None else dims:
            line = layout.projected((dim,))
            positions = b.value("arange", [], Type(I32, shape[dim : dim + 1]), line)
            inside = b.value("lt", [positions, b.const(extents[dim])], Type(BOOL, positions.shape), line)
            mask = b.value("broadcast", [inside], Type(BOOL, shape), layout, dims=(dim,))
            whole = b.value("pad", [tile], Type(tile.dtype, shape), layout)
            tile = b.value("where", [mask, whole, b.const(filler, tile.dtype)], whole.type, layout)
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
            return b.value("reduce", [tile], Type(tile.dtype, shape), final, axis=axis, combine=combine)
        # Each wave reduces its own share, and then every wave reduces all the shares.
        everywhere, shares = layout.projected((None, *kept)), count(across)
        places = {digit: place for place, digit in with_places(across)}
        others = {d: d.dim is not None and kept.index(d.dim) + 1 for d in layout.waves if d not in places}
        waves = tuple(
            Digit(d.size, 0, places[d]) if d in places else replace(d, dim=others[d] or None) for d in layout.waves
        )
        type_, own = Type(tile.dtype, (shares, *shape)), replace(everywhere, waves=waves)
        partial = b.value("reduce", [tile], type_, own, axis=axis, combine=combine, per_wave=True)
        gathered = replace(everywhere, registers=(Digit(shares, 0, 1), *everywhere.registers))
        return self._reduce(self._read(self._spill(partial), gathered), 0, combine)

    def _dot(self, op: Op) -> Value:
        plan, depth = op.attrs["plan"], op.operands[0].shape[1]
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
        return self.b.value("dot", [*operands, total], op.result.type, plan.c, plan=plan)

    def _still_in_registers(self, old: Value, layout: Layout) -> Value | None:
        """A computed tile that was staged for another dot, if its registers suit this one."""
        root = old.op.operands[0] if old in self.inference.only_shared and views.is_transpose(old.op) else old
        if old not in self.parts or root in self.free or root.op.attrs["staging"].demanded:
            return None
        tile = self.get(root)
        if root is not old:
            dims = old.op.attrs["dims"]
            transposed = tile.distribution.projected(views.inverse(dims, len(old.shape)))
            tile = self.b.value("broadcast", [tile], old.type, transposed, dims=dims)
        return tile if tile.layout == layout else self._permuted([tile], lambda arrays: arrays[0], old.type, layout)


def _is_panel(part: _Part, along_k: int) -> bool:
    """Whether wgmma can read the tile where it lies."""
    buffer = part.buffer
    aligned = not any(start * buffer.dtype.size % NARROWEST_PANEL_BYTES for start in part.origin)
    k_major = buffer.staging is not None and buffer.staging.inner == part.dims[along_k]
    return len(buffer.shape) == 2 and None not in part.dims and aligned and (buffer.dtype.size == 2 or k_major)


def _with_numpy(op: Op, arrays: list[Data]) -> Data:
    if op.code == "concat":
        return np.concatenate(arrays, op.attrs["axis"])
    if op.code == "reshape":
        return arrays[0].reshape(op.result.shape)
    box = zip(views.slice_origin(op) or (), op.result.shape, strict=True)
    return arrays[0][tuple(slice(start, start + extent) for start, extent in box)]
