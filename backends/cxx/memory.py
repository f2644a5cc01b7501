"""Loads and stores in their general form: each lane computes its addresses, and checks its bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.backends.cxx.expressions import (
    c_type,
    coordinate,
    digit,
    first_replica,
    fitted,
    linear,
    literal,
    register_coordinate,
    thread_coordinate,
    total,
)
from ckdsl.backends.cxx.text import Writer, bare
from ckdsl.backends.cxx.values import MANY_REGISTERS, Values
from ckdsl.ir import affine
from ckdsl.ir.access import Index
from ckdsl.ir.nodes import Op, Value, View
from ckdsl.ir.ops import Access, AtomicAdd, Copy, Extract, Load, Read, TensorAccess
from ckdsl.ir.registers import count, with_places
from ckdsl.ir.shared import SharedLayout, Vectors
from ckdsl.ir.types import Data, Shape
from ckdsl.ir.views import buffer_of, steps_in_buffer
from ckdsl.layout.buffers import coordinates_of, moved_layout, vectors_of


def proven_inside(index: Index, shape: Shape) -> tuple[bool, bool]:
    """Whether every coordinate is known to be at least lo, and whether to be below hi."""
    if index.gathers:
        return False, False
    form = affine.scalar(index.offset) + affine.Linear(steps={} if index.dim is None else {index.dim: index.step})
    room = affine.scalar(index.hi) - 1 - form
    return affine.is_nonnegative((form - affine.scalar(index.lo)).least(shape)), affine.is_nonnegative(
        room.least(shape)
    )


def tile_of(op: Access) -> Value:
    """The tile that an access moves. That of a direct copy is in no registers, but has a layout all the same."""
    tile = op.tile
    return replace(tile, layout=op.layout) if isinstance(op, Copy) else tile


def conjunction(conditions: Sequence[str]) -> str:
    return " && ".join(conditions) or "true"


class Memory:
    def __init__(self, out: Writer, values: Values, context: Context) -> None:
        self.out, self.values, self.context = out, values, context
        self.pointers: dict[str, str] = {}
        self.strides: dict[tuple[str, int], str] = {}
        self.buffers: dict[object, str] = {}

    # Global memory.

    def stride(self, tensor: str, axis: int) -> str:
        """The kernel gets an argument for each stride that this is asked for."""
        if self.context.variant.get(tensor) == axis:
            return "1"
        if (tensor, axis) not in self.strides:
            self.strides[tensor, axis] = self.values.names.fresh(f"{tensor}_stride{axis}")
        return self.strides[tensor, axis]

    def pointer(self, tensor: str) -> str:
        if tensor not in self.pointers:
            self.pointers[tensor] = self.values.names.fresh(tensor)
        return self.pointers[tensor]

    def scaled(self, position: str, tensor: str, axis: int) -> str:
        stride = "1" if position == "0" else self.stride(tensor, axis)
        return position if stride == "1" else f"{position} * {stride}"

    def bounds(self, index: Index, position: str, shape: Shape) -> list[str]:
        lo, hi = self.values.element(index.lo), self.values.element(index.hi)
        match proven_inside(index, shape):
            case True, True:
                return []
            case True, False:
                return [f"{position} < {hi}"]
            case False, True:
                return [f"{position} >= {lo}"]
        return [f"within({bare(position)}, {lo}, {hi})"]

    def position(self, index: Index, tile: Value) -> tuple[str, str]:
        """An index at register r, as its offset and the step from it."""
        if index.dim is None:
            return self.values.element(index.offset, "r"), "0"
        along = coordinate(tile.distribution, index.dim, "r")
        return self.values.element(index.offset, "r"), along if index.step == 1 else f"{along} * {index.step}"

    def addressing(self, op: TensorAccess) -> tuple[str, list[str]]:
        """For register r of an access: its offset in the tensor, and the conditions for being inside."""
        tile, tensor, conditions = tile_of(op), op.tensor.name, []
        many = bool(tile.shape) and tile.distribution.size >= MANY_REGISTERS * self.vectors(op).width
        own: list[str] = []
        steps: list[str] = []
        for axis, index in enumerate(op.indices):
            first, step = self.values.element(index.offset, "r"), "0"
            if index.dim is not None:
                first = total([first, linear((thread_coordinate(tile.distribution, index.dim), index.step))])
                step = linear((register_coordinate(tile.distribution, index.dim, "r"), index.step))
                first = self._per_lane(f"{tensor}_at{axis}", first) if many and not index.gathers else first
            conditions += self.bounds(index, total([first, step]), tile.shape)
            if not tile.shape and first != "0" and self.context.target.vendor == "amd":
                first = f"u32({bare(first)})"  # a negative one is outside anyway, and this product is shorter
            (steps if index.gathers else own).append(self.scaled(first, tensor, axis))
            steps.append(self.scaled(step, tensor, axis))
        base = self._per_lane(f"{tensor}_offset", total(own), "i64") if many else total(own)
        return bare(total([base, *steps])), conditions

    def _per_lane(self, hint: str, expression: str, type_: str = "int") -> str:
        name = self.values.names.fresh(hint)
        self.out.line(f"const {type_} {name} = opaque<{type_}>({bare(expression)});")
        return name

    def access(self, op: TensorAccess) -> None:
        tile, pointer, (offset, conditions) = op.tile, self.pointer(op.tensor.name), self.addressing(op)
        if not isinstance(op, Load):
            conditions += first_replica(tile.distribution) if tile.shape else ["threadIdx.x == 0"]
        inside, vectors = conjunction([*self.unpadded(tile), *conditions]), self.vectors(op)
        form = f"<{vectors.width}, {vectors.step}>"
        if isinstance(op, Load):
            fill = self.values.element(op.operands[0])
            if not tile.shape:
                self.values.declare(tile, lambda _: f"load_scalar({pointer}, {offset}, {inside}, {fill})")
                return
            statement = f"load_global{form}(&{self.values.declare(tile)}[r], {pointer}, {offset}, {inside}, {fill});"
        elif isinstance(op, AtomicAdd) and vectors.width > 1:
            statement = f"if ({inside}) add_vector{form}(&{pointer}[{offset}], &{self.values.array(tile)}[r]);"
        elif isinstance(op, AtomicAdd):
            statement = f"if ({inside}) atomic_add(&{pointer}[{offset}], {self.values.element(tile, 'r')});"
        elif vectors.width == 1:
            statement = f"if ({inside}) {pointer}[{offset}] = {self.values.element(tile, 'r')};"
        else:
            statement = f"if ({inside}) store_vector{form}(&{pointer}[{offset}], &{self.values.array(tile)}[r]);"
        self.each(tile, vectors, statement)

    def vectors(self, op: TensorAccess) -> Vectors:
        tile, inner = tile_of(op), self.context.inner_dim(op)
        for place, run in with_places(tile.distribution.registers) if tile.shape else ():
            if (run.dim, run.stride) == (inner, 1):
                widest = self.context.target.direct_bytes // tile.dtype.size if isinstance(op, Copy) else 0
                return Vectors(math.gcd(run.size, self.context.vector_width(op), widest), place)
        return Vectors()

    def unpadded(self, tile: Value) -> list[str]:
        conditions = []
        for dim, extent in enumerate(tile.shape):
            if (layout := tile.distribution).extents[dim] > extent:
                # Neighbours that are inside or outside together share a condition, and so a branch.
                span = max((d.size * d.stride for d in layout.registers if d.dim == dim), default=1)
                is_one_run = span == math.prod(d.size for d in layout.registers if d.dim == dim)
                conditions.append(
                    f"{coordinate(layout, dim, '0' if is_one_run and extent % span == 0 else 'r')} < {extent}"
                )
        return conditions

    def each(self, tile: Value, vectors: Vectors, statement: str) -> None:
        if not tile.shape:
            return self.out.line(statement)
        starts = f" if ({digit('r', vectors.step, vectors.width, None)} == 0)" if vectors.width > 1 else ""
        self.out.line(f"FOR(r, {tile.distribution.size}){starts}")
        return self.out.line(f"  {statement}")

    # Shared memory.

    def stage(self, view: Value) -> str:
        """A pointer to the stage that a view lies in."""
        buffer, slot = buffer_of(view), self.values.element(view.op.operands[0])
        if self.context.target.vendor == "amd" and buffer.stages.bit_count() > 1 and not slot.isdigit():
            slot = f"uniform({bare(slot)})"  # or LLVM takes the remainder apart, and adds its parts to every address
        return self.buffers[buffer] if slot == "0" else f"({self.buffers[buffer]} + {slot} * {buffer.layout.elements})"

    def move(self, op: Op) -> None:
        """A `read` or a `write`."""
        view, tile = op.operands[0], op.result if isinstance(op, Read) else op.operands[1]
        shared = buffer_of(view).layout
        vectors = vectors_of(op, offsets := shared.offsets(coordinates_of(op)))
        address, form = self.address(op), f"<{vectors.width}, {vectors.step}>"
        if isinstance(op, Read):
            call = "load_transposed" if op.transposing else "load_vector"
            self.each(tile, vectors, f"{call}{form}(&{self.values.declare(tile)}[r], {address});")
        else:
            source, conditions = self.values.array(tile), [*self.unpadded(tile), *first_replica(tile.distribution)]
            guard = f"if ({conjunction(conditions)}) " if conditions else ""
            statement = f"{guard}store_vector{form}({address}, &{source}[r]);"
            if self.context.target.vendor == "amd" and shared.swizzles and vectors.width * tile.dtype.size in (4, 8):
                # Two short stores become one instruction if they follow each other, and share their address register.
                order = sorted(vectors.starts(tile.distribution.size), key=lambda r: offsets[0, r] & shared.flipped)
                name = self.values.names.fresh("order")
                self.out.line(f"constexpr int {name}[] = {{{', '.join(map(str, order))}}};")
                self.out.line(f"FOR(im, {len(order)}) {{ const int r = {name}[im]; {statement} }}")
            else:
                self.each(tile, vectors, statement)

    def address(self, op: Op, first_lane: bool = False) -> str:
        """Where it can be, a sum of parts for the wave, the lane and the register; the last becomes an immediate."""
        view, layout = op.operands[0], moved_layout(op)
        shared = buffer_of(view).layout
        offsets = shared.unswizzled(coordinates_of(op)).reshape(count(layout.waves), count(layout.lanes), layout.size)
        if first_lane:
            offsets, layout = offsets[:, :1], replace(layout, lanes=())
        tables = [offsets[:, 0, 0] - offsets[0, 0, 0], offsets[0, :, 0] - offsets[0, 0, 0], offsets[0, 0]]
        parts = [fitted(table.tolist(), name) for table, name in zip(tables, ("wave", "lane", "r"), strict=True)]
        if None not in parts and np.array_equal(offsets, sum(np.ix_(*tables))):
            offset = total(filter(None, parts))
            if shared.swizzles and _have_no_bit_in_common(offsets[..., 0] - offsets[0, 0, 0], tables[2]):
                own, step = bare(total(filter(None, parts[:2]))), bare(parts[2] or "0")
                if self.context.target.vendor == "amd":
                    both = f"{_swizzled(shared, own)}, {_swizzled(shared, step)}"
                    return f"swizzled_sum<{shared.flipped:#x}>({bare(self.stage(view))}, {both})"
                offset = f"{own}, {step}"
        else:
            offset = _offset(view, [coordinate(layout, dim, "r") for dim in range(layout.rank)])
        return bare(total([self.stage(view), _swizzled(shared, offset)]))

    def extract(self, op: Extract) -> None:
        view, tile, conditions, positions = op.operands[0], op.result, self.unpadded(op.result), []
        for index in op.indices:
            positions.append(total(self.position(index, tile)))
            conditions += self.bounds(index, positions[-1], tile.shape)
        inside, address = conjunction(conditions), _swizzled(buffer_of(view).layout, _offset(view, positions))
        element = f"({inside} ? {self.stage(view)}[{bare(address)}] : {literal(0, tile.dtype)})"
        self.values.declare(
            tile, lambda _: element if tile.shape else f"uniform<{c_type(tile.dtype)}>({bare(element)})"
        )


def _have_no_bit_in_common(first: Data, second: Data) -> bool:
    return not np.bitwise_or.reduce(first, None) & np.bitwise_or.reduce(second, None)


def _offset(view: Value, coordinates: list[str]) -> str:
    steps, layout, terms = steps_in_buffer(view), buffer_of(view).layout, []
    for term in layout.terms:
        moves = [(x, int(step)) for x, step in zip(coordinates, steps[:, term.dim], strict=True) if step]
        position = total([linear(*moves), str(view.made_by(View).origin[term.dim])])
        if position != "0" and term.size > 1:
            terms.append(digit(position, term.divisor, term.size, None, term.pitch))
    return total(terms)


def _swizzled(layout: SharedLayout, offset: str) -> str:
    for swizzle in layout.swizzles:
        offset = f"swizzled<{swizzle.mask:#x}, {swizzle.shift}>({bare(offset)})"
    return offset
