"""Scheduled IR as HIP over CK-tile's tile windows and WarpGemm. Tiles are C arrays, which the prelude wraps for CK."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from ckdsl.analysis.liveness import peak_registers
from ckdsl.backends.ck.backend import PINNED_FLAGS, flags
from ckdsl.backends.ck.pairs import Pairs, each_pair, is_long, pair_of
from ckdsl.backends.ck.windows import Windows
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import c_type, first_replica, literal, projected_register
from ckdsl.backends.cxx.memory import conjunction, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.backends.cxx.values import name_hint
from ckdsl.backends.rocm.hipcc import PRELUDE
from ckdsl.backends.rocm.install import LLVM
from ckdsl.ir.nodes import Function, Op, Value, is_zero
from ckdsl.ir.ops import (
    AnyLane,
    AtomicAdd,
    Barrier,
    Broadcast,
    Copy,
    Dot,
    Elementwise,
    JoinHalves,
    Load,
    Param,
    Permute,
    PhaseShift,
    ProgramId,
    Read,
    Reduce,
    ScaledExp,
    Store,
    Wait,
)
from ckdsl.ir.types import BF16, BOOL, F16, F32, I32, Type, cdiv
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.targets import SIMDS, Target

# With two waves on a SIMD, each has 256 registers, of which addresses and temporaries take some.
SHARED_SIMD_REGISTERS = 228
CROWDED = 200
FEWEST_FOR_EACH_SHIFT = 4
_OPERANDS = {
    "e4m3": "ck_tile::fp8_t",
    "e4m3fnuz": "ck_tile::fp8_t",
    "e5m2": "ck_tile::bf8_t",
    "e5m2fnuz": "ck_tile::bf8_t",
}


def _divides_scalars(op: Op) -> bool:
    return op.code in ("floordiv", "mod") and op.result.type == Type(I32) and op.operands[1].constant is None


def _divided(a: str, b: str, otherwise: str) -> str:
    both = f"({bare(a)}, {bare(b)})"
    return f"uniform<int>(are_small{both} ? small_quotient{both} : {otherwise})"


class CkEmitter(Emitter):
    def __init__(self, function: Function, target: Target, variant: Variant) -> None:
        super().__init__(function, target, variant, prelude.load("ckdsl.backends.ck", "prelude.hpp"))
        self.windows = Windows(self.memory, self.declarations)
        self.registers = peak_registers(function)
        self.shadowed: tuple[int, str] | None = None  # for each of so many registers, work for the next dot to hide
        self.quotients: dict[tuple[Value, ...], str] = {}  # of the program's number, by the product of these
        self.divisions: dict[tuple[Value | Op, ...], str] = {}  # the program's own quotients
        self.values.subtracts_in_32_bits = True
        self.values.inline = {
            value: depth
            for value, depth in self.values.inline.items()
            if not (_divides_scalars(value.op) or (isinstance(value.op, Elementwise) and value.op.hidden))
        }
        self.transposes = any(op.transposing for op in function.body.find(Read))
        self.pairs = Pairs(self.values) if target.packed_f32 else None

    def header(self) -> str:
        usual, pinned = " ".join(flags(self.target.name)), " ".join(PINNED_FLAGS)
        return f"// Build it with {usual}\n// For clang {LLVM.version} alone, add {pinned}\n{PRELUDE}"

    def launch_bounds(self) -> str:
        """With a limit on its waves, LLVM stops saving registers for more of them than the LDS has room for."""
        fewest = 2 if self.registers <= SHARED_SIMD_REGISTERS else 1
        most = max(
            2,
            cdiv(self.target.resident(0, self.dynamic_shared_bytes, self.function.waves) * self.function.waves, SIMDS),
        )
        return f"{self.threads}) __attribute__((amdgpu_waves_per_eu({fewest}, {most}))"

    def begin(self) -> None:
        # Were its size known, LLVM might see that one wave fills a SIMD, and move the accumulators to AGPRs and back.
        self.dynamic_shared_bytes = self.function.shared_bytes
        if self.dynamic_shared_bytes:
            self.out.line(
                f"extern __shared__ __attribute__((aligned(16))) char shared[];  // {self.dynamic_shared_bytes} bytes"
            )

    # Scalars. The target has no instruction for division.

    def op_param(self, op: Param) -> None:
        super().op_param(op)
        if op.is_size:
            self.out.line(f"__builtin_assume({self.element(op.result)} >= 0);")

    def op_program_id(self, op: ProgramId) -> None:
        """Each axis takes the remainder of a division, and leaves the quotient to the next."""
        count, inner = op.operands[:2]
        factors = inner.op.operands if inner.op.code == "mul" else ()
        rest = self.quotients.get((inner,)) or self.quotients.get(tuple(factors))
        if rest is None:
            rest = self.element(op.operands[2]) if op.operands[2:] else self.linear_id
            rest = self._quotient(rest, inner) if inner.constant != 1 else rest
        if op.axis < len(self.function.signature.grid) - 1:
            quotient = self.quotients[(count,) if inner.constant == 1 else (count, inner)] = self._quotient(rest, count)
            rest = f"{rest} - {quotient} * {self.element(count)}"
        self.out.line(f"__builtin_assume({self.values.declare(op.result, lambda _: rest)} >= 0);")

    def _quotient(self, number: str, divisor: Value) -> str:
        name, by = self.names.fresh("quotient"), self.element(divisor)
        usual = f"u32({bare(number)}) / u32({bare(by)})"
        self.out.line(f"const int {name} = {usual if divisor.constant else _divided(number, by, usual)};")
        return name

    # Arithmetic.

    def op_elementwise(self, op: Elementwise) -> None:
        first, result = op.operands[0], op.result
        if op.skips_ones:
            self._rescale(op)
        elif op.hidden:
            self.values.declare(result, lambda r: f"uniform({bare(self.values.expression(op, r))})")
        elif _divides_scalars(op):
            self._divide(op)
        elif self.pairs and self.pairs.takes(op):
            self.out.line(
                each_pair(result, f"set_pair(&{self.values.declare(result)}[r], {bare(self.pairs.expression(op))});")
            )
        elif op.code == "cast" and result.dtype in (F16, BF16) and is_long(result):
            call = f"pair_to_{result.dtype}" + "<false>" * self._only_multiplied(result)
            self.out.line(
                each_pair(result, f"{call}(&{self.values.declare(result)}[r], {pair_of(self.values, first)});")
            )
        else:
            super().op_elementwise(op)

    def _divide(self, op: Elementwise) -> None:
        """A remainder comes from the quotient, which the two share."""
        a, b = map(self.element, op.operands)
        key = (op,) if self.values.enclosing[op] else tuple(op.operands)  # a name in a block ends with it
        if key not in self.divisions:
            self.divisions[key] = name = self.names.fresh("ratio")
            usual = self.values.expression(replace(op, code="floordiv"), "0")
            self.out.line(f"const int {name} = {_divided(a, b, usual)};")
        quotient = self.divisions[key]
        self.values.declare(
            op.result,
            lambda _: quotient if op.code == "floordiv" else f"remainder_of({bare(a)}, {bare(b)}, {quotient})",
        )

    def _only_multiplied(self, tile: Value) -> bool:
        return all(
            isinstance(op, Dot)
            or (isinstance(op, Permute | Broadcast | JoinHalves) and self._only_multiplied(op.result))
            for op in self.values.users[tile]
        )

    def op_any_lane(self, op: AnyLane) -> None:
        truths = self.values.array(op.operands[0])
        self.values.declare(op.result, lambda _: f"any_lane(any_of({truths}))")

    def _rescale(self, op: Op) -> None:
        (tile, factors), values = op.operands, self.values
        rows = factors.op.operands[0]
        flags = replace(rows, type=replace(rows.type, dtype=BOOL))
        changes = values.scratch(flags, "changes", lambda r: f"{self.element(rows, r)} != 1.0f")
        name = values.accumulator(op.result, tile)
        with self.out.braces(f"if (any_lane(any_of({changes})))"):
            if self.pairs and is_long(tile):
                product = f"times_pair(Pair{{{name}[r], {name}[r + 1]}}, {self.pairs.element(factors)})"
                self.out.line(each_pair(tile, f"set_pair(&{name}[r], {product});"))
            else:
                values.assign(name, tile, lambda r: f"times({name}[{r}], {bare(self.element(factors, r))})")

    def op_scaled_exp(self, op: ScaledExp) -> None:
        """With few elements to each shift, the test for large shifts costs more than the multiply-add saves."""
        tile, factor, shift = op.operands
        rows = shift.op.operands[0] if isinstance(shift.op, Broadcast) else shift
        if not rows.shape or tile.distribution.size >= FEWEST_FOR_EACH_SHIFT * rows.distribution.size:
            return super().op_scaled_exp(op)
        name, k = self.values.declare(op.result), bare(self.element(factor))
        to_base_2 = literal(math.log2(op.base), F32)
        if self.pairs and is_long(tile) and not op.shifts_first:
            exponents = (
                f"(times_pair({pair_of(self.values, tile)}, Pair({k})) - {pair_of(self.values, shift)}) * {to_base_2}"
            )
            self.out.line(each_pair(tile, f"set_pair(&{name}[r], {exponents});"))
        else:
            self.values.assign(name, tile, lambda r: f"({self.exponent(op, self.element(tile, r), r)}) * {to_base_2}")
        return self.values.assign(name, tile, lambda r: f"power_of_2({name}[{r}])")

    def exponentiate(self, tile: Value, row: str, slope: str, start: str) -> None:
        name, size = self.values.variables[tile], tile.distribution.size
        if tile.made_by(ScaledExp).interleaved:
            # The multiply-adds come first, so that the dot can write over the tile that they read.
            self.out.line(f"FOR(r, {size}) keep_here({name}[r] = fmaf({name}[r], {slope}[{row}], {start}[{row}]));")
            self.shadowed = size, f"keep_here({name}[r] = power_of_2({name}[r]));"
        elif self.pairs and is_long(tile):
            next_row = bare(re.sub(r"\br\b", "(r + 1)", row))
            factors = ", ".join(f"Pair{{{array}[{row}], {array}[{next_row}]}}" for array in (slope, start))
            self.out.line(each_pair(tile, f"set_pair(&{name}[r], fma_pair({pair_of(self.values, tile)}, {factors}));"))
            self.values.assign(name, tile, lambda r: f"power_of_2({name}[{r}])")
        else:
            super().exponentiate(tile, row, slope, start)

    def op_reduce(self, op: Reduce) -> None:
        source, result, axis, combine = op.operands[0], op.result, op.axis, op.combine
        if result.dtype is not F32 or not result.shape:
            return super().op_reduce(op)
        layout, values = source.distribution, self.values
        row = bare(projected_register(layout, set(range(layout.rank)) - {axis}, "r"))
        if combine != "add":
            name = values.variables[result] = values.scratch(result, name_hint(result), lambda _: "neutral()")
            own, call = f"{name}[{row}]", "fmaxf" if combine == "maximum" else "fminf"
            self.out.line(f"FOR(r, {layout.size}) {own} = {call}({own}, {bare(self.element(source, 'r'))});")
        elif (
            is_long(source)
            and not (isinstance(source.op, ScaledExp) and source.op.interleaved)
            and layout.registers[0].dim == axis
            and layout.registers[0].size % 2 == 0
        ):
            halves, rows = self.names.fresh("halves"), result.distribution.size
            self.out.line(f"Pair {halves}[{rows}];")
            self.out.line(f"FOR(r, {rows}) {halves}[r] = -0.0f;")
            self.out.line(each_pair(source, f"add_pair({halves}[{row}], {pair_of(values, source)});"))
            values.declare(result, lambda r: f"add_of({halves}[{r}])")
            if self.registers > CROWDED:  # LLVM would add them up last, and hold the whole tile until then
                self.out.line(f"FOR(r, {rows}) keep_here({self.element(result, 'r')});")
        else:
            return super().op_reduce(op)
        return self.across_lanes(result, combine, () if op.per_lane else layout.lane_masks(axis))

    def with_other_lane(self, tile: Value, combine: str, mask: int, r: str) -> str:
        if tile.dtype is not F32:
            return super().with_other_lane(tile, combine, mask, r)
        return f"{combine}_of(with_other_lane<{mask}>({self.element(tile, r)}))"

    def before_loop(self, loop: Op) -> None:
        for carried, initial in zip(loop.blocks[0].args[1:], loop.operands[1:], strict=True):
            if carried.dtype is F32 and is_long(carried) and is_zero(initial):
                self.out.line(f"opaque_tile({self.values.variables[carried]});")

    def between_iterations(self, carried: Value) -> tuple[str, str] | None:
        dtype = carried.dtype
        if not carried.shape or dtype.size >= 4 or dtype is BOOL or carried.distribution.size * dtype.size % 4:
            return None
        name = self.values.variables[carried]
        words = self.names.fresh(f"{name}_words")
        self.out.line(f"u32 {words}[{carried.distribution.size * dtype.size // 4}];")
        return f"to_words({words}, {name});", f"from_words({name}, {words});"

    def op_join_halves(self, op: JoinHalves) -> None:
        source = self.values.array(op.operands[0])
        self.out.line(
            each_pair(op.operands[0], f"join_halves(&{self.values.declare(op.result)}[2 * r], &{source}[r]);")
        )

    # Global memory.

    def op_load(self, op: Load | Store) -> None:
        if isinstance(op, Load) and not op.result.shape:
            call = f"load_scalar({self.windows.start(op)}, {self.element(op.operands[0])})"
            self.values.declare(op.result, lambda _: call)
            return None
        if (access := self.windows.rows_of(op)) is None:
            return super().op_load(op)
        tile, vectors, window = op.tile, self.memory.vectors(op), self.windows.declare(op, access)
        name = self.values.declare(tile) if isinstance(op, Load) else self.values.array(tile)
        return self.memory.each(tile, vectors, f"{op.code}_window<{vectors.step}>(&{name}[r], {window});")

    op_store = op_load

    def op_atomic_add(self, op: AtomicAdd) -> None:
        tile = op.tile
        if tile.dtype is F32 and tile.shape and not first_replica(tile.distribution) and self.windows.rows_of(op):
            return self.op_load(op)
        return super().op_atomic_add(op)

    def op_copy(self, op: Copy) -> None:
        tile, when, destination = tile_of(op), op.operands[1], self.memory.address(op, first_lane=True)
        conditions = [] if when.constant else [self.element(when)]
        if (access := self.windows.rows_of(op)) is not None:
            window = self.windows.declare(op, access, *conditions)
            statement = f"copy_window{'_unseen' * self.transposes}({destination}, {window});"
        else:
            offset, bounds = self.memory.addressing(op)
            inside = conjunction([*conditions, *self.memory.unpadded(tile), *bounds])
            statement = f"copy_direct({destination}, {self.memory.pointer(op.tensor.name)}, {offset}, {inside});"
        self.memory.each(tile, self.memory.vectors(op), statement)

    def op_wait(self, op: Wait) -> None:
        self.out.line(f"ck_tile::s_waitcnt<{op.pending}>();  // {self.memory.buffers[buffer_of(op.operands[0])]}")

    def op_barrier(self, op: Barrier) -> None:
        plain = "end_phase();" if op.phase else "sync_shared();"
        self.out.line("__syncthreads();" if op.tensors else plain)

    def op_phase_shift(self, op: PhaseShift) -> None:
        self.out.line(f"if (wave {'>=' if op.begins else '<'} {self.function.waves // 2}) end_phase();")

    def with_matrix_call(self, call: str, number: str, count: int) -> str:
        if self.shadowed is None:
            return call
        (size, statement), self.shadowed = self.shadowed, None
        share = f"FOR(r, {size}) if (r * {count} / {size} == {bare(number)}) {statement}"
        return f"{{ in_order(); {call} in_order(); {share} }}"

    def sums_of(self, dot: Dot) -> str:
        if is_zero(dot.operands[2]) and dot.planned.instruction.kind != "fma":
            return self.values.declare(dot.result, lambda _: "zero_in_lanes()")
        return super().sums_of(dot)

    def op_dot(self, op: Dot) -> None:
        super().op_dot(op)
        if (unit := op.planned.instruction).kind == "wmma":
            first = self.element(op.result, f"r * {unit.c.size}")
            self.out.line(f"FOR(r, {op.result.distribution.size // unit.c.size}) keep_here({first});")

    def matrix_call(self, op: Dot) -> str:
        unit = op.planned.instruction
        return f"warp_gemm<{_OPERANDS.get(unit.dtype.name, c_type(unit.dtype))}, {unit.m}, {unit.n}, {unit.k}>"
