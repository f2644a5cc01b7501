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
from ckdsl.ir.nodes import Buffer, Function, Op, Value, View
from ckdsl.ir.ops import Access, Atomic, Copy, Extract, Index, Load, Read, TensorAccess
from ckdsl.ir.registers import Layout, count, with_places
from ckdsl.ir.shared import Vectors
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


def _one_thread(tile: Value) -> list[str]:
    return first_replica(tile.distribution) if tile.shape else ["threadIdx.x == 0"]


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

    def looked_up(self, position: str, tensor: str, axis: int) -> str:
        """A negative position is outside, whatever its address. Unsigned, its product takes fewer instructions."""
        return self.scaled(f"i64(u32({bare(position)}))", tensor, axis)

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

    def addressing(self, op: TensorAccess) -> tuple[str, list[str]]:
        """For register r of an access: its offset in the tensor, and the conditions for being inside."""
        parts = self.addressing_by_kind(op)
        return bare(total(offset for offset, _ in parts)), [each for _, conditions in parts for each in conditions]

    def addressing_by_kind(self, op: TensorAccess) -> list[tuple[str, list[str]]]:
        """The same in two parts: that of the sliced axes, and that of the gathered ones."""
        tile, tensor = tile_of(op), op.tensor.name
        many = bool(tile.shape) and tile.distribution.size >= MANY_REGISTERS * self.vectors(op).width
        own: list[str] = []
        steps: list[str] = []
        gathered: list[str] = []
        conditions: dict[bool, list[str]] = {False: [], True: []}
        for axis, index in enumerate(op.indices):
            first, step = self.values.element(index.offset, "r"), "0"
            if index.dim is not None:
                first = total([first, linear((thread_coordinate(tile.distribution, index.dim), index.step))])
                step = linear((register_coordinate(tile.distribution, index.dim, "r"), index.step))
                first = self._per_lane(f"{tensor}_at{axis}", first) if many and not index.gathers else first
            conditions[index.gathers] += self.bounds(index, total([first, step]), tile.shape)
            scale = self.looked_up if index.gathers and index.dim is None else self.scaled
            (gathered if index.gathers else own).append(scale(first, tensor, axis))
            steps.append(self.scaled(step, tensor, axis))
        base = self._per_lane(f"{tensor}_offset", total(own), "i64") if many else total(own)
        return [(total([base, self.steps(op, steps)]), conditions[False]), (total(gathered), conditions[True])]

    def steps(self, op: TensorAccess, by_axis: list[str]) -> str:
        """How many elements register r lies past a lane's first. It is the same in all lanes."""
        return total(by_axis)

    def _per_lane(self, hint: str, expression: str, type_: str = "int") -> str:
        name = self.values.names.fresh(hint)
        self.out.line(f"const {type_} {name} = opaque<{type_}>({bare(expression)});")
        return name

    def access(self, op: TensorAccess) -> None:
        tile, pointer, (offset, conditions) = op.tile, self.pointer(op.tensor.name), self.addressing(op)
        conditions += [] if isinstance(op, Load) else _one_thread(tile)
        inside, vectors = conjunction([*self.unpadded(tile), *conditions]), self.vectors(op)
        form = f"<{vectors.width}, {vectors.step}>"
        if isinstance(op, Load):
            fill = self.values.element(op.operands[0])
            if not tile.shape:
                self.values.declare(tile, lambda _: f"load_scalar({pointer}, {offset}, {inside}, {fill})")
                return
            statement = f"load_global{form}(&{self.values.declare(tile)}[r], {pointer}, {offset}, {inside}, {fill});"
        elif vectors.width == 1:
            statement = f"if ({inside}) {pointer}[{offset}] = {self.values.element(tile, 'r')};"
        else:
            statement = f"if ({inside}) store_global{form}(&{pointer}[{offset}], &{self.values.array(tile)}[r]);"
        self.each(tile, vectors, statement)

    def atomic(self, op: Atomic) -> None:
        """The barriers around an ordered one extend its fences to the other threads."""
        tile, pointer, (offset, conditions) = op.operands[0], self.pointer(op.tensor.name), self.addressing(op)
        inside, vectors = conjunction([*self.unpadded(tile), *conditions, *_one_thread(tile)]), self.vectors(op)
        suffix, place = f"_{tile.dtype}" * tile.dtype.is_narrow, f"&{pointer}[{offset}]"
        arguments = ", ".join(bare(self.values.element(x, "r")) for x in op.leading)
        call = f"atomic_{op.combine}{suffix}({place}, {arguments})"
        if vectors.width > 1:
            call = f"add_vector{suffix}<{vectors.width}, {vectors.step}>({place}, &{self.values.array(tile)}[r])"
        if op.results:
            old = self.values.declare(op.result, lambda _: literal(0, tile.dtype), changes=True)
            call = f"{self.values.at(old, tile, 'r')} = {call}"
        guard = f"if ({conjunction(_one_thread(tile))}) " * bool(_one_thread(tile))
        self.out.each([f"{guard}release_fence();"] * op.is_ordered)
        self.each(tile, vectors, f"if ({inside}) {call};")
        self.out.each([f"{guard}acquire_fence();"] * op.is_ordered)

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

    def declare_buffers(self, function: Function) -> None:
        for buffer in function.buffers():
            name = self.buffers[buffer] = self.values.names.fresh(f"{buffer.name}_buffer")
            self.out.line(f"auto* const {name} = reinterpret_cast<{c_type(buffer.dtype)}*>(shared + {buffer.offset});")

    def slot(self, view: Value) -> str:
        return self.values.element(view.op.operands[0])

    def stage(self, view: Value) -> str:
        """A pointer to the stage that a view lies in."""
        buffer, slot = buffer_of(view), self.slot(view)
        return self.buffers[buffer] if slot == "0" else f"({self.buffers[buffer]} + {slot} * {buffer.layout.elements})"

    def move(self, op: Op) -> None:
        """A `read` or a `write`."""
        view, tile = op.operands[0], op.result if isinstance(op, Read) else op.operands[1]
        vectors = vectors_of(op, buffer_of(view).layout.offsets(coordinates_of(op)))
        address, form = self.address(op), f"<{vectors.width}, {vectors.step}>"
        if isinstance(op, Read):
            address = " + ".join([address, *map(self.values.element, op.operands[1:])])
            call = "load_transposed" if op.transposing else "load_vector"
            return self.each(tile, vectors, f"{call}{form}(&{self.values.declare(tile)}[r], {address});")
        source, conditions = self.values.array(tile), [*self.unpadded(tile), *first_replica(tile.distribution)]
        guard = f"if ({conjunction(conditions)}) " if conditions else ""
        return self.each_store(op, vectors, guard + self.store(tile, vectors, address, source))

    def store(self, tile: Value, vectors: Vectors, address: str, source: str) -> str:
        return f"store_vector<{vectors.width}, {vectors.step}>({address}, &{source}[r]);"

    def each_store(self, write: Op, vectors: Vectors, statement: str) -> None:
        self.each(write.operands[1], vectors, statement)

    def address(self, op: Op) -> str:
        return bare(total([self.stage(op.operands[0]), self.offset_in_stage(op)]))

    def offset_in_stage(self, op: Op) -> str:
        return self.swizzled(buffer_of(op.operands[0]), ", ".join(offset_parts(op, moved_layout(op), Vectors())))

    def swizzled(self, buffer: Buffer, offset: str) -> str:
        for swizzle in buffer.layout.swizzles:
            offset = f"swizzled<{swizzle.mask:#x}, {swizzle.shift}>({bare(offset)})"
        return offset

    def extract(self, op: Extract) -> None:
        view, tile = op.operands[0], op.result

        def element(r: str) -> str:
            conditions, positions = self.unpadded(tile), []
            for index in op.indices:
                along = "0" if index.dim is None else coordinate(tile.distribution, index.dim, r)
                positions.append(total([self.values.element(index.offset, r), linear((along, index.step))]))
                conditions += self.bounds(index, positions[-1], tile.shape)
            chosen = self.element_or(view, positions, conjunction(conditions), literal(tile.dtype.cleared, tile.dtype))
            return f"({chosen})" if tile.shape else f"uniform<{c_type(tile.dtype)}>({chosen})"

        self.values.declare(tile, element)

    def element_or(self, view: Value, positions: list[str], inside: str, fill: str) -> str:
        return f"{inside} ? {self.element_at(view, positions)} : {fill}"

    def element_at(self, view: Value, positions: list[str]) -> str:
        """Positions past the end wrap around."""
        return f"{self.stage(view)}[{bare(self.swizzled(buffer_of(view), _offset(view, positions)))}]"


def at_vectors(table: Data, vectors: Vectors) -> str | None:
    """table[r] in closed form, for the r at which vectors start."""
    r = np.arange(len(table))
    return fitted(table[r - r // vectors.step % vectors.width * vectors.step].tolist(), "r")


def offset_parts(op: Op, layout: Layout, vectors: Vectors, start: str = "") -> list[str]:
    """A shared access's offset before its swizzle: where it can be, a sum of parts for the wave, the lane and the
    register, of which the last becomes an immediate. That one is given apart if it can be swizzled apart.
    `start` stands for the first thread's first offset."""
    shared = buffer_of(op.operands[0]).layout
    offsets = shared.unswizzled(coordinates_of(op)).reshape(count(layout.waves), -1, layout.size)
    offsets = offsets[:, : count(layout.lanes)]
    tables = [offsets[:, 0, 0] - offsets[0, 0, 0], offsets[0, :, 0] - offsets[0, 0, 0], offsets[0, 0]]
    parts = [fitted(tables[0].tolist(), "wave"), fitted(tables[1].tolist(), "lane"), start or str(tables[2][0])]
    parts.append(at_vectors(tables[2] - tables[2][0], vectors))
    if None in parts or not np.array_equal(offsets, sum(np.ix_(*tables))):
        return [_offset(op.operands[0], [coordinate(layout, dim, "r") for dim in range(layout.rank)])]
    own, step = (np.bitwise_or.reduce(x, None) for x in (offsets[..., 0] - offsets[0, 0, 0], tables[2]))
    groups = (parts[:2], parts[2:]) if shared.swizzles and not own & step else (parts,)
    return [bare(total(filter(None, group))) for group in groups]


def _offset(view: Value, coordinates: list[str]) -> str:
    steps, layout, terms = steps_in_buffer(view), buffer_of(view).layout, []
    for term in layout.terms:
        moves = [(x, int(step)) for x, step in zip(coordinates, steps[:, term.dim], strict=True) if step]
        position = total([linear(*moves), str(view.made_by(View).origin[term.dim])])
        if position != "0" and term.size > 1:
            terms.append(digit(position, term.divisor, term.size, None, term.pitch))
    return total(terms)
