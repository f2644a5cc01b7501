"""Scheduled IR as HIP over CK-tile's distributed tensors, tile windows and WarpGemm."""

from __future__ import annotations

import textwrap
from dataclasses import replace

from ckdsl.backends.ck import warp_gemms
from ckdsl.backends.ck.backend import NO_HOISTING, PACKED_F32, PINNED_FLAGS, flags
from ckdsl.backends.ck.lds import Lds
from ckdsl.backends.ck.ops import AnyLane, Division, Fence, GridPosition, Interleave, PackedCast, PackedSum, Priority
from ckdsl.backends.ck.packing import packs_arithmetic
from ckdsl.backends.ck.spreads import Spreads
from ckdsl.backends.ck.tiles import Tiles, tensor
from ckdsl.backends.ck.windows import Windows
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import fragments, nest, projected_register
from ckdsl.backends.cxx.memory import conjunction, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.backends.cxx.values import MANY_REGISTERS
from ckdsl.backends.rocm.hipcc import PRELUDE
from ckdsl.backends.rocm.install import LLVM
from ckdsl.ir import ops
from ckdsl.ir.matrix import Instruction
from ckdsl.ir.nodes import Block, Function, Op, Value, is_zero
from ckdsl.ir.types import BOOL, F32
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.targets import SIMDS, Target

LONGEST_MFMA_CYCLES = 64


class CkEmitter(Emitter):
    values_class, memory_class = Tiles, Lds
    values: Tiles

    def __init__(self, function: Function, target: Target, variant: Variant) -> None:
        super().__init__(function, target, variant, prelude.load("ckdsl.backends.ck", "prelude.hpp"))
        self.windows = Windows(self.memory, self.values)
        self.quotients: dict[tuple[Value | Op, ...], str] = {}
        self.gemms: dict[Instruction, str] = {}
        self.argument_bytes = self.names.fresh("argument_bytes")
        self.transposes = any(op.transposing for op in function.body.find(ops.Read))
        self.options = (PACKED_F32,) * packs_arithmetic(function, target) + (NO_HOISTING,) * function.rematerializes

    def header(self) -> str:
        usual, pinned = " ".join(flags(self.target.name, options=self.options)), " ".join(PINNED_FLAGS)
        usual = textwrap.fill(usual, 120, initial_indent="// ", subsequent_indent="// ", break_on_hyphens=False)
        return f"// Build it with\n{usual}\n// For clang {LLVM.version} alone, add {pinned}\n{PRELUDE}"

    def launch_bounds(self) -> str:
        return f"{self.threads}) __attribute__((amdgpu_waves_per_eu{self.function.occupancy})"

    def begin(self) -> None:
        self.out.line(f"prefetch_arguments<{self.argument_bytes}>();")
        # Were its size known, LLVM might see that one wave fills a SIMD, and move the accumulators to AGPRs and back.
        self.dynamic_shared_bytes = size = self.function.shared_bytes
        if size:
            self.out.line(f"extern __shared__ __attribute__((aligned(16))) char shared[];  // {size} bytes")

    def end(self) -> None:
        size = 8 * (len(self.memory.pointers) + len(self.memory.strides))
        size += sum(dtype.size for dtype in self.scalar_types().values())
        self.values.declarations.append(f"constexpr int {self.argument_bytes} = {size};")

    def block(self, block: Block) -> None:
        rest = iter(block.ops)
        for op in rest:
            if not isinstance(op, Interleave):
                super().block(Block(ops=[op]))
                continue
            spreads = Spreads(self.out, self.values)
            for pace, member in zip(op.paces, rest, strict=False):
                with spreads.gathering(pace):
                    super().block(Block(ops=[member]))
            spreads.print()

    # Scalars.

    def op_param(self, op: ops.Param) -> None:
        super().op_param(op)
        if op.is_size:
            self.out.line(f"__builtin_assume({self.element(op.result)} >= 0);")

    def op_grid_position(self, op: GridPosition) -> None:
        self.values.variables[op.result] = position = self.element(op.operands[1])
        self.out.each([f"__builtin_assume({position} >= 0);"] * (not position.isdigit()))

    def _divide(self, op: Division) -> None:
        a, b = (bare(self.element(x)) for x in op.operands)
        key = (op,) if self.values.enclosing[op] else tuple(op.operands)  # a name in a block ends with it
        quotient = f"u32({a}) / u32({b})" if op.unsigned else self.values.expression(replace(op, code="floordiv"), "0")
        if op.through_f32:
            are_small = f"__builtin_expect(are_small({a}, {b}), true)"
            quotient = f"uniform<int>({are_small} ? small_quotient({a}, {b}) : {quotient})"
        if op.code == "floordiv":
            self.quotients[key] = self.values.declare(op.result, lambda _: quotient)
        else:
            self.values.declare(op.result, lambda _: f"remainder_of({a}, {b}, {self.quotients.get(key, quotient)})")

    # Arithmetic.

    def op_elementwise(self, op: ops.Elementwise) -> None:
        values, result = self.values, op.result
        if op.hidden:
            values.declare(result, lambda r: f"uniform({bare(values.expression(op, r))})")
        elif isinstance(op, Division):
            self._divide(op)
        elif isinstance(op, PackedCast) and result.dtype.is_fp8:
            source, largest = tensor(values.array(op.operands[0])), int(result.dtype.largest)
            form = f"<{result.dtype.name.upper()}, {largest}>"
            self.out.line(f"convert_to_fp8{form}({tensor(values.declare(result))}, {source});")
        elif isinstance(op, PackedCast):
            rounding = "powers_to_bf16" if op.of_powers else f"pair_to_{result.dtype}{'<false>' * (not op.signs_zero)}"
            pair = f"{rounding}({bare(values.pair(op.operands[0]))})"
            values.each(result.distribution.size, f"set_pair({tensor(values.declare(result))}, r, {pair});", step=2)
        else:
            super().op_elementwise(op)

    def branch(self, condition: str, op: ops.If, side: Block) -> str:
        """A rare side is laid out of line, since a taken branch stalls its wave."""
        if op.is_shortcut or (isinstance(test := op.operands[0].op, AnyLane) and test.is_rare):
            condition = f"__builtin_expect({condition}, {str(op.is_shortcut == (side is op.blocks[0])).lower()})"
        return super().branch(condition, op, side)

    def op_any_lane(self, op: AnyLane) -> None:
        truths = self.values.array(op.operands[0])
        self.values.declare(op.result, lambda _: f"any_lane(any_of({truths}))")

    def op_reduce(self, op: ops.Reduce) -> None:
        source, result, values = op.operands[0], op.result, self.values
        layout = source.distribution
        row = bare(projected_register(layout, set(range(layout.rank)) - {op.axis}, nest(r=layout.size)[1]))
        if isinstance(op, PackedSum):
            halves, rows = self.names.fresh("halves"), result.distribution.size
            self.out.line(f"Pair {halves}[{rows}];")
            values.repeat(lambda r: f"{halves}[{r}] = -0.0f;", r=rows)
            values.each(layout.size, f"add_pair({halves}[{row}], {bare(values.pair(source))});", step=2)
            values.declare(result, lambda r: f"add_of({halves}[{r}])")
            if op.early:
                values.repeat(lambda r: f"keep_here({self.element(result, r)});", r=rows)
        elif result.dtype is F32 and result.shape and op.combine != "add":
            self.fold(op, f"{values.declare(result, lambda _: 'neutral()')}[{row}]")
        else:
            return super().op_reduce(op)
        return self.across_lanes(result, op.combine, () if op.per_lane else layout.lane_masks(op.axis))

    def with_other_lane(self, tile: Value, combine: str, mask: int, r: str) -> str:
        if tile.dtype is not F32:
            return super().with_other_lane(tile, combine, mask, r)
        return f"{combine}_of(with_other_lane<{mask}>({self.element(tile, r)}))"

    def before_loop(self, loop: Op) -> None:
        for carried, initial in zip(loop.blocks[0].args[1:], loop.operands[1:], strict=True):
            size = carried.distribution.size if carried.shape and carried.dtype is F32 else 0
            if size >= MANY_REGISTERS and size % 2 == 0 and is_zero(initial):
                self.out.line(f"opaque_tile({tensor(self.values.variables[carried])});")
        self.windows.hoist_rows(loop)

    def between_iterations(self, carried: Value, following: Value) -> tuple[str, str] | None:
        dtype = carried.dtype
        if not carried.shape or dtype.size >= 4 or dtype is BOOL or carried.distribution.size * dtype.size % 4:
            return None
        if isinstance(load := following.op, ops.Load) and self.memory.vectors(load).width * dtype.size < 4:
            return None  # packing a prefetch's pieces would wait for them
        name = self.values.variables[carried]
        words = self.names.fresh(f"{tensor(name)}_words")
        self.out.line(f"u32 {words}[{carried.distribution.size * dtype.size // 4}];")
        return f"to_words({words}, {name}.data);", f"from_words({name}.data, {words});"

    def op_join_halves(self, op: ops.JoinHalves) -> None:
        source, size = self.values.run(op.operands[0], 2)("r"), op.operands[0].distribution.size
        self.values.each(size, f"join_halves(&{self.values.declare(op.result)}[2 * r], {source});", step=2)

    def op_dot(self, op: ops.Dot) -> None:
        values, unit, (counts, starts) = self.values, op.planned.instruction, fragments(op)
        if unit.kind == "fma":
            arrays = *map(values.array, op.factors), values.accumulator(op.result, op.acc)
            sizes = ", ".join(str(counts[name]) for name in ("im", "jn", "ik"))
            return self.out.line(f"multiply_add_skewed<{sizes}>({', '.join(f'&{x}[0]' for x in arrays)});")
        gemm, runs = (
            self._gemm(unit),
            (values.run(op.operands[0], unit.a.size), values.run(op.operands[1], unit.b.size)),
        )
        a, b = (f"part_of<{gemm}::{x}WarpTensor>({run(r)})" for x, run, r in zip("AB", runs, starts, strict=False))
        zero = is_zero(op.acc) and op.result.dtype is F32
        sums = values.declare(op.result, lambda r: "zero_in_lanes()" if zero else self.element(op.acc, r))
        name, first = tensor(sums), bare(starts[2])
        arguments = ", ".join([a, b, *map(self.element, op.scales, starts[3:])])
        lines = [f"auto sums = part_of<{gemm}::CWarpTensor>({name}, {first});", f"{gemm}{{}}(sums, {arguments});"]
        if unit.m * unit.n * unit.k // unit.rate == LONGEST_MFMA_CYCLES:
            has_agprs = self.function.occupancy[0] == 1 and self.function.waves <= SIMDS
            is_last = f"if (ik == {counts['ik'] - 1}) " * (counts["ik"] > 1)
            lines.append(f"{is_last}add_wait_state<{str(has_agprs).lower()}>(sums);")
        lines.append(f"set_part({name}, sums, {first});")
        values.loops([(x, n, 1) for x, n in counts.items() if n > 1] or [("ik", 1, 1)], "\n".join(lines))
        if unit.kind == "wmma":
            values.loops([("r", op.result.distribution.size, unit.c.size)], f"keep_here({sums}[r]);")
        return None

    def _gemm(self, unit: Instruction) -> str:
        if unit not in self.gemms:
            self.gemms[unit] = self.names.fresh("WarpGemm")
            self.values.declarations.append(warp_gemms.definition(self.gemms[unit], unit))
        return self.gemms[unit]

    # Global memory.

    def op_load(self, op: ops.Load | ops.Store) -> None:
        tile, values = op.tile, self.values
        if isinstance(op, ops.Load) and not tile.shape:
            place = f"{self.windows.start(op)}, {self.windows.is_inside(op)}"
            values.declare(tile, lambda _: f"load_scalar({place}, {self.element(op.operands[0])})")
            return None
        if (access := self.windows.rows_of(op)) is None:
            return super().op_load(op)
        place = "r" if (step := self.memory.vectors(op).step) == 1 else f"r, {step}"
        if isinstance(op, ops.Load):
            return self.windows.each(
                op, access, f"set_part({tensor(values.declare(tile))}, load_tile(window), {place});"
            )
        return self.windows.each(
            op, access, f"store_tile(window, part_of<{{Vector}}>({tensor(values.array(tile))}, {place}));"
        )

    op_store = op_load

    def op_atomic(self, op: ops.Atomic) -> None:
        if rows := self.windows.rows_of(op):
            return self.windows.each(op, rows, f"atomic_add_window(window, {bare(self.element(op.tile, 'r'))});")
        return super().op_atomic(op)

    def op_copy(self, op: ops.Copy) -> None:
        tile, when, to = tile_of(op), op.operands[1], self.memory.address(op)
        conditions = [] if when.constant else [self.element(when)]
        if (access := self.windows.rows_of(op)) is not None:
            call = f"async_load_unseen({to}" if self.transposes else f"async_load_tile(lds_window({to})"
            return self.windows.each(op, access, f"{call}, window);", *conditions)
        offset, bounds = self.memory.addressing(op)
        inside = conjunction([*conditions, *self.memory.unpadded(tile), *bounds])
        call = f"copy_direct({to}, {self.memory.pointer(op.tensor.name)}, {offset}, {inside});"
        return self.memory.each(tile, self.memory.vectors(op), call)

    # Synchronisation.

    def op_wait(self, op: ops.Wait) -> None:
        self.values.loops(
            [], f"s_waitcnt<{op.pending}>();  /* {self.memory.buffers[buffer_of(op.operands[0])][:-2]} */"
        )

    def op_barrier(self, op: ops.Barrier) -> None:
        self.values.loops([], "__syncthreads();" if op.tensors else "end_phase();" if op.phase else "sync_shared();")

    def op_fence(self, op: Fence) -> None:
        self.out.line("vectors_in_order();")

    def op_priority(self, op: Priority) -> None:
        self.values.loops([], f"set_priority<{op.level}>();")

    def op_phase_shift(self, op: ops.PhaseShift) -> None:
        self.out.line(f"if (wave {'>=' if op.begins else '<'} {self.function.waves // 2}) end_phase();")
