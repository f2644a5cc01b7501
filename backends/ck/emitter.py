"""Scheduled IR as CK-tile: tile windows, distributed tensors and WarpGemm."""

from __future__ import annotations

from dataclasses import dataclass

from ckdsl.backends.ck.backend import FLAGS
from ckdsl.backends.ck.distribution import distribution, one_vector
from ckdsl.backends.ck.toolchain import PRELUDE
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import c_type, register_coordinate, total
from ckdsl.backends.cxx.memory import conjunction, proven_inside, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.ir.access import Index, accessed, indices_of
from ckdsl.ir.nodes import Function, Op
from ckdsl.ir.types import BF16, DTYPES, F16, F32, I32, Shape
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.layout.pressure import peak_registers
from ckdsl.layout.registers import Layout
from ckdsl.passes.simplify import is_zero
from ckdsl.schedule.packing import shared_bytes
from ckdsl.targets import Target

# With two waves on a SIMD, each has 256 registers, of which addresses and temporaries take some.
SHARED_SIMD_REGISTERS = 216
_WINDOW_TYPES = {F32, F16, BF16, I32, *(t for t in DTYPES.values() if t.size == 1 and t.kind != "bool")}
_OPERANDS = {
    "e4m3": "ck_tile::fp8_t",
    "e4m3fnuz": "ck_tile::fp8_t",
    "e5m2": "ck_tile::bf8_t",
    "e5m2fnuz": "ck_tile::bf8_t",
}


@dataclass(frozen=True)
class _Rows:
    """An access that a tile window can make: dense rows of a tensor, or just one."""

    rows: Index | None
    columns: Index

    @property
    def dims(self) -> tuple[int | None, int | None]:
        return self.rows.dim if self.rows else None, self.columns.dim


class CkEmitter(Emitter):
    def __init__(self, function: Function, target: Target, variant: Variant) -> None:
        super().__init__(function, target, variant, prelude.load("ckdsl.backends.ck", "prelude.hpp"))
        self.layouts: dict[Layout, str] = {}

    def header(self) -> str:
        flags = FLAGS.get(self.target.name)
        return (f"// Build it with {' '.join(flags)}\n" if flags else "") + PRELUDE

    def launch_bounds(self) -> str:
        return f"{self.threads}, {2 if peak_registers(self.function) <= SHARED_SIMD_REGISTERS else 1}"

    def begin(self) -> None:
        # Were its size known, LLVM might see that one wave fills a SIMD, and move the accumulators to AGPRs and back.
        self.dynamic_shared_bytes = shared_bytes(self.function)
        if self.dynamic_shared_bytes:
            self.out.line(
                f"extern __shared__ __attribute__((aligned(16))) char shared[];  // {self.dynamic_shared_bytes} bytes"
            )

    def _layout(self, layout: Layout) -> str:
        if layout not in self.layouts:
            self.layouts[layout] = name = f"Layout{len(self.layouts)}"
            self.declarations.append(f"// {layout}\nusing {name} = {distribution(layout)};")
        return self.layouts[layout]

    # Global memory.

    def _as_rows(self, op: Op) -> _Rows | None:
        if (columns := self.context.dense_index(op)) is None:
            return None
        tile, indices = tile_of(op), indices_of(op)
        along = [index for index in indices if index.dim not in (None, columns.dim)]
        found = _Rows(along[0] if along else None, columns)
        plain = len(along) <= 1 and all(index.step == 1 for index in along) and not any(i.gathers for i in indices)
        if not plain or tile.dtype not in _WINDOW_TYPES or not proven_inside(columns, tile.shape)[0]:
            return None
        covered = all(extent == 1 or dim in found.dims for dim, extent in enumerate(tile.spread.extents))
        return found if covered and (op.code != "load" or is_zero(op.operands[0])) else None

    def _stretch(self, index: Index | None, shape: Shape) -> str:
        if index is None or index.dim is None:
            return "Stretch(0, 1)"
        above, below = proven_inside(index, shape)
        clips = [f".from({self.element(index.lo)})" * (not above), f".below({self.element(index.hi)})" * (not below)]
        return f"Stretch({bare(self.element(index.offset))}, {shape[index.dim]}){''.join(clips)}"

    def _window(self, op: Op, access: _Rows, conditions: list[str]) -> str:
        """Declares a window on the tile's first vectors. Gives that window, moved to the vectors at register r."""
        tile, tensor, width = tile_of(op), op.attrs["tensor"].name, self.memory.vectors(op).width
        origin, stride = [self.memory.pointer(tensor)], "0"
        for axis, index in enumerate(indices_of(op)):
            if index.dim is None:
                origin.append(self.memory.scaled(self.element(index.offset), tensor, axis))
                conditions = conditions + self.memory.bounds(index, self.element(index.offset), ())
            elif index == access.rows:
                stride = self.memory.stride(tensor, axis)
        layout = tile.spread.projected(access.dims)
        padded = layout.extents[1] > tile.shape[access.columns.dim or 0]
        checks = access.rows is not None and (padded or not proven_inside(access.columns, tile.shape)[1])
        rows, columns = (self._stretch(index, tile.shape) for index in (access.rows, access.columns))
        name = self.names.fresh(f"{tensor}_window")
        self.out.line(
            f"const auto {name} = window<{self._layout(one_vector(layout, width))}, {width}, {str(checks).lower()}>("
        )
        self.out.line(f"    {bare(total(origin))}, {conjunction(conditions)}, {rows}, {stride}, {columns});")
        return f"moved({name}, {', '.join(bare(register_coordinate(layout, dim, 'r')) for dim in (0, 1))})"

    def op_load(self, op: Op) -> None:
        if (access := self._as_rows(op)) is None:
            return super().op_load(op)
        tile, vectors, window = accessed(op), self.memory.vectors(op), self._window(op, access, [])
        name = self.values.declare(tile) if op.code == "load" else self.values.array(tile)
        return self.memory.each(tile, vectors, f"{op.code}_window<{vectors.step}>(&{name}[r], {window});")

    op_store = op_load

    def op_copy(self, op: Op) -> None:
        tile, when, landing = tile_of(op), op.operands[1], self.memory.address(op, first_lane=True)
        conditions = [] if when.constant else [self.element(when)]
        if (access := self._as_rows(op)) is not None:
            statement = f"copy_window({landing}, {self._window(op, access, conditions)});"
        else:
            offset, bounds = self.memory.addressing(op)
            inside = conjunction([*conditions, *self.memory.unpadded(tile), *bounds])
            statement = f"copy_direct({landing}, {self.memory.pointer(op.attrs['tensor'].name)}, {offset}, {inside});"
        self.memory.each(tile, self.memory.vectors(op), statement)

    def op_wait(self, op: Op) -> None:
        self.out.line(
            f"ck_tile::s_waitcnt<{op.attrs['pending']}>();  // {self.memory.buffers[buffer_of(op.operands[0])]}"
        )

    def op_barrier(self, op: Op) -> None:
        plain = "end_phase();" if op.attrs.get("phase") else "ck_tile::block_sync_lds();"
        self.out.line("__syncthreads();" if op.attrs["tensors"] else plain)

    def op_stagger(self, op: Op) -> None:
        self.out.line(f"if (wave {'>=' if op.attrs['begins'] else '<'} {self.function.waves // 2}) end_phase();")

    def op_dot(self, op: Op) -> None:
        super().op_dot(op)
        if (unit := op.attrs["plan"].instruction).kind == "wmma":
            first = self.element(op.result, f"r * {unit.c.size}")
            self.out.line(f"FOR(r, {op.result.spread.size // unit.c.size}) keep_here({first});")

    def matrix_call(self, op: Op) -> str:
        unit = op.attrs["plan"].instruction
        return f"warp_gemm<{_OPERANDS.get(unit.dtype.name, c_type(unit.dtype))}, {unit.m}, {unit.n}, {unit.k}>"
