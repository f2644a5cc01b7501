"""Scheduled IR as CK-tile: tile windows, distributed tensors and WarpGemm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ckdsl.backends.ck.distribution import distribution
from ckdsl.backends.ck.toolchain import PRELUDE
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import c_type, total
from ckdsl.backends.cxx.memory import conjunction, proven_inside
from ckdsl.backends.cxx.text import bare
from ckdsl.ir.access import Index, accessed, indices_of
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.types import BF16, F16, F32, I32
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.layout.pressure import peak_registers
from ckdsl.layout.registers import Layout
from ckdsl.passes.simplify import is_zero
from ckdsl.schedule.packing import shared_bytes
from ckdsl.targets import Target

# With two waves on a SIMD, each has 256 registers, of which addresses and temporaries take some.
SHARED_SIMD_REGISTERS = 216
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
        self.windowed = {op: rows for op in function.body.walk() if (rows := self._as_rows(op))}
        # A window's tile is a distributed tensor. Others stay arrays, which cost the C++ compiler far less.
        self.distributed: dict[Value, Layout] = {}
        for op, rows in self.windowed.items():
            if op.code != "copy":
                self.distributed.setdefault(accessed(op), accessed(op).spread.projected(rows.dims))

    def header(self) -> str:
        return PRELUDE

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

    def tile_declaration(self, value: Value, name: str) -> str:
        if value not in self.distributed:
            return super().tile_declaration(value, name)
        return f"Tile<{c_type(value.dtype)}, {self._layout(self.distributed[value])}> {name}"

    # Global memory.

    def _as_rows(self, op: Op) -> _Rows | None:
        if op.code not in ("load", "store", "copy") or (columns := self.context.dense_index(op)) is None:
            return None
        tile, indices = accessed(op), indices_of(op)
        along = [index for index in indices if index.dim not in (None, columns.dim)]
        found = _Rows(along[0] if along else None, columns)
        if op.code == "copy":
            return found
        plain = len(along) <= 1 and all(index.step == 1 for index in along) and not any(i.gathers for i in indices)
        if not plain or tile.dtype not in (F32, F16, BF16, I32) or not proven_inside(columns, tile.shape)[0]:
            return None
        covered = all(extent == 1 or dim in found.dims for dim, extent in enumerate(tile.spread.extents))
        return found if covered and (op.code == "store" or is_zero(op.operands[0])) else None

    def _window(self, op: Op, layout: Layout, width: int, conditions: list[str]) -> str:
        tile, tensor, access = accessed(op), op.attrs["tensor"].name, self.windowed[op]
        origin, stride = [self.memory.pointer(tensor)], "0"
        for axis, index in enumerate(indices_of(op)):
            if index.dim is None:
                origin.append(self.memory.scaled(self.element(index.offset), tensor, axis))
                conditions = conditions + self.memory.bounds(index, self.element(index.offset), ())
            elif index == access.rows:
                stride = self.memory.stride(tensor, axis)

        def stretch(index: Index | None) -> str:
            if index is None or index.dim is None:
                return "Stretch(0, 1)"
            above, below = proven_inside(index, tile.shape)
            text = f"Stretch({bare(self.element(index.offset))}, {tile.shape[index.dim]})"
            return (
                text
                + f".from({self.element(index.lo)})" * (not above)
                + f".below({self.element(index.hi)})" * (not below)
            )

        padded = layout.extents[1] > tile.shape[access.columns.dim or 0]
        checks = access.rows is not None and (padded or not proven_inside(access.columns, tile.shape)[1])
        arguments = [
            bare(total(origin)),
            conjunction(conditions),
            stretch(access.rows),
            stride,
            stretch(access.columns),
        ]
        name = self.names.fresh(f"{tensor}_window")
        self.out.line(f"auto {name} = window<{self._layout(layout)}, {width}, {str(checks).lower()}>(")
        self.out.line(f"    {', '.join(arguments)});")
        return name

    def op_load(self, op: Op) -> None:
        if op not in self.windowed:
            return super().op_load(op)
        window = self._window(op, self.distributed[op.result], self.context.vector_width(op), [])
        return self.out.line(f"ck_tile::load_tile({self.values.declare(op.result)}, {window});")

    def op_store(self, op: Op) -> None:
        if op not in self.windowed:
            return super().op_store(op)
        tile = op.operands[0]
        layout, name = tile.spread.projected(self.windowed[op].dims), self.values.variables.get(tile)
        if name is None or tile.op.blocks or self.distributed[tile] != layout:
            name = self.names.fresh(tile.name or "t")
            self.out.line(f"Tile<{c_type(tile.dtype)}, {self._layout(layout)}> {name};")
            self.values.assign(name, tile, partial(self.element, tile))
        return self.out.line(
            f"ck_tile::store_tile({self._window(op, layout, self.context.vector_width(op), [])}, {name});"
        )

    def op_copy(self, op: Op) -> None:
        view, when = op.operands[:2]
        layout = op.attrs["layout"].projected(self.windowed[op].dims)
        conditions = [] if when.constant else [self.element(when)]
        source = self._window(op, layout, self.target.direct_bytes // view.dtype.size, conditions)
        _, stacked, _, rows = buffer_of(view).layout.terms
        landing = f"landing<{self._layout(layout)}, {rows.pitch}, {stacked.size}>({bare(self.memory.stage(view))})"
        self.out.line(f"ck_tile::async_load_tile({landing}, {source});")

    def op_wait(self, op: Op) -> None:
        self.out.line(
            f"ck_tile::s_waitcnt<{op.attrs['pending']}>();  // {self.memory.buffers[buffer_of(op.operands[0])]}"
        )

    def op_barrier(self, op: Op) -> None:
        self.out.line("__syncthreads();" if op.attrs["tensors"] else "ck_tile::block_sync_lds();")

    def matrix_call(self, op: Op) -> str:
        unit = op.attrs["plan"].instruction
        return f"warp_gemm<{_OPERANDS.get(unit.dtype.name, c_type(unit.dtype))}, {unit.m}, {unit.n}, {unit.k}>"
