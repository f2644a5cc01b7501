"""Scheduled IR as CUDA for Hopper: TMA, mbarriers and wgmma."""

from __future__ import annotations

from contextlib import nullcontext

from ckdsl.backends.cuda import ptx
from ckdsl.backends.cuda.wgmma import Batch
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import first_replica, linear, nest, total
from ckdsl.backends.cxx.memory import conjunction, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.ir.access import indices_of
from ckdsl.ir.nodes import Buffer, Function, Op
from ckdsl.ir.types import BF16, E4M3, E5M2, F16, cdiv, round_up
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.runtime.plan import TensorMap
from ckdsl.schedule.packing import shared_bytes
from ckdsl.schedule.roles import TEAM
from ckdsl.targets import Target

REGISTER_FILE = 65536
PRODUCER_REGISTERS = 24
MOST_BOX_ROWS = 256


def registers_at_entry(threads: int) -> int:
    return REGISTER_FILE // threads // 8 * 8


class CudaEmitter(Emitter):
    def __init__(self, function: Function, target: Target, variant: Variant) -> None:
        super().__init__(function, target, variant, prelude.load("ckdsl.backends.cuda", "prelude.cuh"))
        codes = {op.code for op in function.body.walk()}
        self.consumers = self.threads
        self.threads += TEAM * target.lanes * ("roles" in codes)
        engines = {op.attrs.get("engine") for op in function.body.walk()}
        self.publishes = ("write" in codes or "direct" in engines) and ("dot" in codes or "tma" in engines)
        self.full: dict[Buffer, str] = {}
        self.free: dict[Buffer, str] = {}

    def header(self) -> str:
        return ""

    def launch_bounds(self) -> str:
        return f"{self.threads}, 1" if self.threads > self.consumers else str(self.threads)

    def begin(self) -> None:
        self.out.line("extern __shared__ __align__(1024) char shared[];")
        self.dynamic_shared_bytes = round_up(shared_bytes(self.function), 8)
        creations = []
        for op in self.function.body.walk():
            signals = {"copy": self.full, "acquire": self.free}.get(op.code)
            if (
                signals is not None
                and op.attrs.get("engine") != "direct"
                and (buffer := buffer_of(op.operands[0])) not in signals
            ):
                full = signals is self.full
                name = signals[buffer] = self.names.fresh(f"{buffer.name}_{'full' if full else 'free'}")
                # A wait for the phase before the first passes at once, so every stage starts free.
                self.out.line(
                    f"Signals {name}{{shared_address(shared) + {self.dynamic_shared_bytes}, {'0' if full else '~0u'}}};"
                )
                creations.append(f"{name}.create({buffer.stages}, {1 if full else self.function.waves});")
                self.dynamic_shared_bytes += 8 * buffer.stages
        if creations:
            with self.out.braces("if (threadIdx.x == 0)"):
                for line in [*creations, "publish();"]:
                    self.out.line(line)
            self.out.line("__syncthreads();")

    def op_cast(self, op: Op) -> None:
        result = op.result
        if not (result.shape and result.dtype in (F16, BF16, E4M3, E5M2) and result.spread.size % 2 == 0):
            return self.op_elementwise(op)
        low, high = (bare(self.element(op.operands[0], r)) for r in ("(2 * r)", "(2 * r + 1)"))
        name = self.values.declare(result)
        return self.out.line(
            f"FOR(r, {result.spread.size // 2}) pair_to_{result.dtype}(&{name}[2 * r], {low}, {high});"
        )

    # Synchronisation.

    def op_barrier(self, op: Op) -> None:
        self.out.line(f"{'publish(); ' * self.publishes}synchronize<{self.consumers}>();")

    def _slot(self, op: Op) -> str:
        return bare(self.element(op.operands[0].op.operands[0]))

    def op_wait(self, op: Op) -> None:
        if op.attrs["engine"] == "direct":
            self.out.line(f"wait_for_copies<{op.attrs['pending']}>();")
        else:
            self.out.line(f"{self.full[buffer_of(op.operands[0])]}.wait({self._slot(op)});")

    def op_acquire(self, op: Op) -> None:
        self.out.line(f"{self.free[buffer_of(op.operands[0])]}.wait({self._slot(op)});")

    def op_release(self, op: Op) -> None:
        buffer = buffer_of(op.operands[0])
        if any(x.code in ("read", "extract") and buffer_of(x.operands[0]) is buffer for x in self.function.body.walk()):
            self.out.line("__syncwarp();")
        chosen = conjunction(["lane == 0", *[self.element(op.operands[1])] * (not op.operands[1].constant)])
        self.out.line(f"{self.free[buffer]}.arrive_if({chosen}, {self._slot(op)});")

    def op_end_chain(self, op: Op) -> None:
        self.out.line(f"wgmma_wait<0>(); pin({self.values.array(op.operands[0])});")

    def op_roles(self, op: Op) -> None:
        waves, teams = self.function.waves, self.function.waves // TEAM
        spare = (registers_at_entry(self.threads) * (teams + 1) - PRODUCER_REGISTERS) // teams // 8 * 8
        with self.out.braces(f"if (wave >= {waves})"):
            if teams > 1:
                self.out.line(f"give_up_registers<{PRODUCER_REGISTERS}>();")
            with self.out.braces(f"if (wave == {waves} && elected())"):
                self.block(op.blocks[0])
        with self.out.braces("else"):
            if teams > 1:
                self.out.line(f"take_registers<{spare}>();")
            self.block(op.blocks[1])

    # Copies.

    def op_copy(self, op: Op) -> None:
        if op.attrs["engine"] == "tma":
            return self._copy_by_tma(op)
        tile, when, memory = tile_of(op), op.operands[1], self.memory
        offset, bounds = memory.addressing(op)
        inside = conjunction([*[self.element(when)] * (not when.constant), *bounds])
        call = f"copy_direct({memory.address(op)}, {memory.pointer(op.attrs['tensor'].name)}, {offset}, {inside});"
        takes_part = [*memory.unpadded(tile), *first_replica(tile.spread)]
        memory.each(tile, memory.vectors(op), f"if ({conjunction(takes_part)}) {call}" if takes_part else call)
        return self.out.line("end_copy();")

    def _copy_by_tma(self, op: Op) -> None:
        view, when = op.operands[:2]
        buffer, indices, tensor = buffer_of(view), indices_of(op), op.attrs["tensor"].name
        columns, rows, _ = buffer.layout.terms
        boxes = cdiv(view.shape[rows.dim], MOST_BOX_ROWS)
        while boxes > 1 and rows.size % (8 * boxes):
            boxes += 1
        height = view.shape[rows.dim] if boxes == 1 else rows.size // boxes
        panels = cdiv(view.shape[columns.dim], columns.size)
        axes = sorted(range(len(indices)), key=lambda axis: (indices[axis].dim != columns.dim, -axis))
        box = tuple({None: 1, columns.dim: columns.size, rows.dim: height}[indices[axis].dim] for axis in axes)
        key = TensorMap(tensor, tuple(axes), box, columns.size * buffer.dtype.size)
        tensor_map = self.tensor_maps.get(key) or self.tensor_maps.setdefault(key, self.names.fresh(f"{tensor}_map"))

        head, jn, im = nest(jn=panels, im=boxes)
        steps = {None: "0", columns.dim: linear((jn, columns.size)), rows.dim: linear((im, height))}
        corner = [bare(total([self.element(indices[a].offset), steps[indices[a].dim]])) for a in axes]
        to = bare(total([self.memory.stage(view), linear((jn, rows.size * columns.size), (im, height * columns.size))]))
        full, slot, load = self.full[buffer], self._slot(op), self.declared(*ptx.tma_load(len(axes)))
        one_thread = conjunction(["wave == 0", *[self.element(when)] * (not when.constant), "elected()"])
        with nullcontext() if op.attrs.get("producer") else self.out.braces(f"if ({one_thread})"):
            self.out.line(f"{full}.expect({slot}, {panels * boxes * height * columns.size * buffer.dtype.size});")
            self.out.line(f"{head}{load}({to}, {tensor_map}, {full}.of({slot}), {', '.join(corner)});")

    def op_dot(self, op: Op) -> None:
        if op.attrs["plan"].instruction.reads_shared:
            Batch(self, op).emit()
        else:
            super().op_dot(op)
