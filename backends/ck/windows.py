"""CK's tile windows on global memory, whose buffers check the bounds of a tile's rows at no cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckdsl.analysis.dependences import indirect_axes
from ckdsl.backends.ck.distribution import one_vector
from ckdsl.backends.ck.tiles import Tiles
from ckdsl.backends.cxx.expressions import c_type, linear, thread_coordinate, total
from ckdsl.backends.cxx.memory import Memory, at_vectors, conjunction, proven_inside, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.ir import affine
from ckdsl.ir.nodes import is_zero
from ckdsl.ir.ops import For, Index, Load, TensorAccess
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

    def rows_of(self, op: TensorAccess) -> Rows | None:
        if (columns := self.memory.context.dense_index(op)) is None:
            return None
        tile, indices = tile_of(op), op.indices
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
        rows, columns = (self._interval(index, tile.shape) for index in (access.rows, access.columns))
        rows += f".when({when})" if when else ""
        padded = layout.extents[1] > tile.shape[access.columns.dim or 0]
        above, below = proven_inside(access.columns, tile.shape)
        # The bounds end a single row, but cannot start it: LLVM joins words, and a negative offset drops them all.
        checks = not above or (access.rows and (padded or not below))
        intervals, place = [rows, columns], [thread_coordinate(replace(layout, lanes=()), dim) for dim in (0, 1)]
        for dim, text in enumerate(intervals):
            if ".from(" in text or (dim and (checks or not access.rows)):
                intervals[dim] = names.fresh(f"{tensor}_{('rows', 'columns')[dim]}")
                out.line(f"const auto {intervals[dim]} = {text};")
                place[dim] = bare(place[dim]) + f" - {intervals[dim]}.skipped" * (".from(" in text)
        rows, columns = intervals
        stride = memory.stride(tensor, op.indices.index(access.rows)) if access.rows else f"{columns}.count"
        view, name = names.fresh(f"{tensor}_view"), names.fresh(f"{tensor}_window")
        vector = self.tiles.distribution(one_vector(layout, vectors.width), f"{tensor}_vector", of_window=True)
        start, origin = self.start(op, access.rows), ", ".join(map(bare, place))
        out.line(f"const auto {view} = dense_rows<{vectors.width}>({start}, {rows}, {stride}, {columns});")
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

    def start(self, op: TensorAccess, rows: Index | None = None) -> str:
        """Three arguments: the tensor, the byte where the first row starts, and whether the scalars are inside."""
        memory, tensor = self.memory, op.tensor
        loops = [outer for outer in memory.values.enclosing[op] if isinstance(outer, For)]
        indirect = indirect_axes(op, loops[-1]) if loops else []
        elements, lookups, steady, moving = [], [], [], []
        for axis, index in enumerate(op.indices):
            # A negative position is outside, whatever its address. Unsigned, its product takes fewer instructions.
            position = "0" if index.offset.constant == 0 else f"u32({bare(self.element(index.offset))})"
            if index == rows:
                elements.append(memory.scaled(self._first_row(index, tile_of(op).shape, position), tensor.name, axis))
            elif axis in indirect:
                lookups.append(f"{position} * in_bytes({memory.stride(tensor.name, axis)}, {tensor.dtype.size})")
                moving.append(index)
            elif index.dim is None:
                elements.append(memory.scaled(position, tensor.name, axis))
                steady.append(index)
        origin = total([linear((f"u64({bare(total(elements))})", tensor.dtype.size)), *lookups])
        return f"{memory.pointer(tensor.name)}, {bare(origin)}, {self._inside(steady, moving)}"

    def _inside(self, steady: list[Index], moving: list[Index]) -> str:
        """What a loop does not change becomes part of a bound, since LLVM joins two conditions in four instructions."""

        def checks(indices: list[Index]) -> list[str]:
            return [check for x in indices for check in self.memory.bounds(x, self.element(x.offset), ())]

        if not (checks(steady) and moving and moving[0].lo.constant == 0):
            return conjunction(checks(steady + moving))
        end = f"unknown({conjunction(checks(steady))} ? larger({self.element(moving[0].hi)}, 0) : 0)"
        return conjunction([f"u32({bare(self.element(moving[0].offset))}) < u32({end})", *checks(moving[1:])])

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
