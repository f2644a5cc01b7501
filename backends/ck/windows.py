"""CK's tile windows on global memory, whose buffers check the bounds of a tile's rows at no cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckdsl.analysis.dependences import indirect_axes
from ckdsl.backends.ck.distribution import one_vector
from ckdsl.backends.ck.tiles import Tiles
from ckdsl.backends.cxx.expressions import c_type, first_replica, linear, thread_coordinate, total
from ckdsl.backends.cxx.memory import Memory, at_vectors, conjunction, proven_inside, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.ir import affine
from ckdsl.ir.nodes import Op, is_zero
from ckdsl.ir.ops import Atomic, Copy, For, Index, Load, TensorAccess
from ckdsl.ir.types import BF16, DTYPES, F16, F32, I32, Shape

_TYPES = {F32, F16, BF16, I32, *(t for t in DTYPES.values() if t.size == 1 and t.kind != "bool")}


@dataclass(frozen=True)
class Rows:
    """An access that a tile window can make: dense rows of a tensor, or just one."""

    rows: Index | None
    columns: Index

    @property
    def dims(self) -> tuple[int | None, int | None]:
        return self.rows.dim if self.rows else None, self.columns.dim


class Windows:
    def __init__(self, memory: Memory, tiles: Tiles) -> None:
        self.memory, self.tiles, self.element = memory, tiles, tiles.element
        self._hoisted: dict[TensorAccess, str] = {}

    def rows_of(self, op: TensorAccess) -> Rows | None:
        tile, indices = tile_of(op), op.indices
        if not tile.shape or (columns := self.memory.context.dense_index(op)) is None:
            return None
        if isinstance(op, Atomic) and not (op.only_adds and tile.dtype is F32 and not first_replica(tile.distribution)):
            return None
        along = [index for index in indices if index.dim not in (None, columns.dim)]
        found = Rows(along[0] if along else None, columns)
        plain = len(along) <= 1 and all(index.step == 1 for index in along) and not any(i.gathers for i in indices)
        if not plain or tile.dtype not in _TYPES:
            return None
        covered = all(extent == 1 or dim in found.dims for dim, extent in enumerate(tile.distribution.extents))
        return found if covered and (not isinstance(op, Load) or is_zero(op.operands[0])) else None

    def each(self, op: TensorAccess, access: Rows, statement: str, when: str | None = None) -> None:
        """Declares a window on the tile's first vectors. `statement` has it as `window`, moved to those at register r.

        In it, `{Vector}` stands for the type of those vectors.
        """
        memory, tile, tensor, vectors = self.memory, tile_of(op), op.tensor.name, self.memory.vectors(op)
        layout, out, names = tile.distribution.projected(access.dims), memory.out, self.tiles.names
        padded = layout.extents[1] > tile.shape[access.columns.dim or 0]
        above, below = proven_inside(access.columns, tile.shape)
        # The bounds end a single row, but cannot start it: LLVM joins words, and a negative offset drops them all.
        checks = not above or (access.rows and (padded or not below))
        columns = self._interval(access.columns, tile.shape)
        if checks or not access.rows:
            columns, interval = names.fresh(f"{tensor}_columns"), columns
            out.line(f"const auto {columns} = {interval};")
        rows = self._hoisted.get(op) or self._declare_rows(op, access, columns, when)
        place = [thread_coordinate(replace(layout, lanes=()), dim) for dim in (0, 1)]
        for dim, (index, name) in enumerate([(access.rows, rows), (access.columns, columns)]):
            place[dim] = bare(place[dim]) + f" - {name}.skipped" * (".from(" in self._interval(index, tile.shape))
        view, name = names.fresh(f"{tensor}_view"), names.fresh(f"{tensor}_window")
        vector = self.tiles.distribution(one_vector(layout, vectors.width), f"{tensor}_vector", of_window=True)
        start, origin = self.start(op, access.rows), ", ".join(place)
        out.line(f"const auto {view} = dense_rows<{vectors.width}>({start}, {rows}, {columns});")
        out.line(f"const auto {name} = make_tile_window({view}, {vector}::get_lengths(), {{{origin}}}, {vector}{{}});")
        down, along = (bare(at_vectors(table, vectors) or "") for table in layout.register_coordinates().T)
        if checks:
            column = bare(total([thread_coordinate(layout, 1), along]))
            along = f"step_or_leave<{tile.dtype.size}>({along}, {columns}.holds({column}))"
        element = "int8_t" if tile.dtype.size == 1 else c_type(tile.dtype)
        statement = statement.replace("{Vector}", f"static_distributed_tensor<{element}, {vector}>")
        memory.each(
            tile, vectors, f"auto window = {name};\nmove_tile_window(window, {{{down}, {along}}});\n{statement}"
        )

    def hoist_rows(self, loop: Op) -> None:
        """Declares the `Rows` that the loop does not change. LLVM leaves their `v_readfirstlane` where it finds it."""
        inside = {loop, *loop.blocks[0].walk()}
        for op in loop.blocks[0].find(TensorAccess):
            if op in self._hoisted or not (access := self.rows_of(op)):
                continue
            deciding = [index for index in op.indices if not (access.rows and index == access.columns)]
            is_steady = not any(x.op in inside for index in deciding for x in (index.offset, index.lo, index.hi))
            if is_steady and not (isinstance(op, Copy) and not op.operands[1].constant):
                self._hoisted[op] = self._declare_rows(op, access)

    def _declare_rows(self, op: TensorAccess, access: Rows, columns: str | None = None, when: str | None = None) -> str:
        tensor, name, shape = op.tensor, self.tiles.names.fresh(f"{op.tensor.name}_rows"), tile_of(op).shape
        rows = self._interval(access.rows, shape) + f".when({when})" * bool(when)
        if access.rows:  # the columns may not be known yet
            stride = self.memory.stride(tensor.name, op.indices.index(access.rows))
        else:
            stride = f"{columns or self._interval(access.columns, shape)}.count"
        self.memory.out.line(f"const Rows<{c_type(tensor.dtype)}> {name}({self.is_inside(op)}, {rows}, {stride});")
        return name

    def start(self, op: TensorAccess, rows: Index | None = None) -> str:
        """Two arguments: the tensor, and the byte where the first row starts."""
        memory, tensor, indirect = self.memory, op.tensor, self._indirect_axes(op)
        elements, lookups = [], []
        for axis, index in enumerate(op.indices):
            # A negative position is outside, whatever its address. Unsigned, its product takes fewer instructions.
            position = "0" if index.offset.constant == 0 else f"u32({bare(self.element(index.offset))})"
            if index == rows:
                elements.append(memory.scaled(self._first_row(index, tile_of(op).shape, position), tensor.name, axis))
            elif axis in indirect:
                lookups.append(f"{position} * in_bytes({memory.stride(tensor.name, axis)}, {tensor.dtype.size})")
            elif index.dim is None:
                elements.append(memory.scaled(position, tensor.name, axis))
        origin = total([linear((f"u64({bare(total(elements))})", tensor.dtype.size)), *lookups])
        return f"{memory.pointer(tensor.name)}, {bare(origin)}"

    def is_inside(self, op: TensorAccess) -> str:
        """Whether its scalar indices are. What a loop does not change becomes part of a bound, since LLVM joins two
        conditions in four instructions."""
        indirect = self._indirect_axes(op)
        moving = [op.indices[axis] for axis in indirect]
        steady = [index for axis, index in enumerate(op.indices) if index.dim is None and axis not in indirect]

        def checks(indices: list[Index]) -> list[str]:
            return [check for x in indices for check in self.memory.bounds(x, self.element(x.offset), ())]

        if not (checks(steady) and moving and moving[0].lo.constant == 0):
            return conjunction(checks(steady + moving))
        end = f"unknown({conjunction(checks(steady))} ? larger({self.element(moving[0].hi)}, 0) : 0)"
        return conjunction([f"u32({bare(self.element(moving[0].offset))}) < u32({end})", *checks(moving[1:])])

    def _indirect_axes(self, op: TensorAccess) -> list[int]:
        loops = [outer for outer in self.memory.values.enclosing[op] if isinstance(outer, For)]
        return indirect_axes(op, loops[-1]) if loops else []

    def _first_row(self, rows: Index, shape: Shape, position: str) -> str:
        """A loop's counter is widened by itself. LLVM then steps the address instead of multiplying."""
        form = affine.scalar(rows.offset)
        if not proven_inside(rows, shape)[0]:
            return f"u32(larger({bare(self.element(rows.offset))}, {self.element(rows.lo)}))"
        if not any(isinstance(term.op, For) for term in form.scalars):
            return position
        terms = ((f"i64({bare(self.element(term))})", factor) for term, factor in form.scalars.items())
        return total([linear(*terms), str(form.constant)])

    def _interval(self, index: Index | None, shape: Shape) -> str:
        if index is None or index.dim is None:
            return "Interval(0, 1)"
        above, below = proven_inside(index, shape)
        clips = [f".from({self.element(index.lo)})" * (not above), f".below({self.element(index.hi)})" * (not below)]
        return f"Interval({bare(self.element(index.offset))}, {shape[index.dim]}){''.join(clips)}"
