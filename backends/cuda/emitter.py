"""Scheduled IR as CUDA for Hopper: TMA, mbarriers and wgmma."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

from ckdsl.backends.cuda import wgmma
from ckdsl.backends.cuda.ops import Mbarriers, StoreMatrices
from ckdsl.backends.cuda.stmatrix import by_rows
from ckdsl.backends.cuda.tma import Tma
from ckdsl.backends.cxx import prelude
from ckdsl.backends.cxx.emitter import Emitter
from ckdsl.backends.cxx.expressions import binary, first_replica
from ckdsl.backends.cxx.memory import conjunction, tile_of
from ckdsl.backends.cxx.text import bare
from ckdsl.ir import ops
from ckdsl.ir.nodes import Buffer, Function, Op, Value
from ckdsl.ir.shared import Vectors
from ckdsl.ir.types import BF16, E4M3, E5M2, F16
from ckdsl.ir.variants import Variant
from ckdsl.ir.views import buffer_of
from ckdsl.schedule.warp_specialize import WARPGROUP, producer_gathers
from ckdsl.targets import Target

LONG_CHAIN = 16


class CudaEmitter(Emitter):
    dependent_launch = True

    def __init__(self, function: Function, target: Target, variant: Variant) -> None:
        super().__init__(function, target, variant, prelude.load("ckdsl.backends.cuda", "prelude.cuh"))
        self.codes = codes = {op.code for op in function.body.walk()}
        self.consumers = self.threads
        self.threads += WARPGROUP * target.lanes * ("warp_specialize" in codes)
        self.tma = Tma(self)
        dots = [op for op in function.body.find(ops.Dot) if op.planned.instruction.reads_shared]
        self.batches = {dot: wgmma.Batch(self, dot) for dot in dots}
        self.full: dict[Buffer, str] = {}
        self.free: dict[Buffer, str] = {}
        self.producing, self.gathers = False, producer_gathers(function)

    def header(self) -> str:
        return ""

    def launch_bounds(self) -> str:
        return ", ".join(map(str, [self.threads, *self.function.occupancy]))

    def begin(self) -> None:
        function, out, creations = self.function, self.out, []
        out.each(["char* const shared = checked_shared_memory();"] * bool(function.shared_bytes))
        self.dynamic_shared_bytes = function.shared_bytes
        self.persistent_workgroups = function.occupancy[0] if function.persistent else 0
        for op in function.body.find(Mbarriers):
            name, address = str(op.role), f"shared_address(shared) + {op.offset}"
            if op.buffer is None:
                out.line(f"TileScheduler {name}({address});")
            else:
                name = self.names.fresh(f"{op.buffer.name}_{op.role}")
                (self.full if op.role == "full" else self.free)[op.buffer] = name
                # A wait for the phase before the first passes at once, so every stage starts free.
                out.line(f"Mbarriers<{op.buffer.stages}> {name}{{{address}, {'0' if op.role == 'full' else '~0u'}}};")
            creations.append(f"{name}.create({op.arrivals});")
        if "tma_store" in self.codes:
            out.line("const SubtileGuard subtile_guard;")
        self.prefetches = len(out.lines)
        out.lines += [""] * any(
            op.code == "tma_store" or (isinstance(op, ops.Copy) and op.engine == "tma") for op in function.body.walk()
        )
        if creations:
            with out.braces("if (threadIdx.x == 0)"):
                out.each([*creations, "fence_async_proxy();"])
            out.line("__syncthreads();")
        out.line("wait_for_prior_launch();")
        if "ping_pong" in self.codes:
            out.line(f"if (wave / {WARPGROUP} == 1) pingpong_arrive(1);")

    def end(self) -> None:
        """Fills in the line that `begin` left: a tensor map's first use would otherwise wait for memory."""
        if self.tensor_maps:
            self.out.lines[self.prefetches] = f"  prefetch_tensor_maps({', '.join(self.tensor_maps.values())});"

    def op_mbarriers(self, op: Mbarriers) -> None:
        """`begin` has created them all, under one barrier."""

    def op_cast(self, op: ops.Elementwise) -> None:
        result = op.result
        source = op.operands[0]
        if not (result.shape and result.dtype in (F16, BF16, E4M3, E5M2) and result.distribution.size % 2 == 0):
            return self.op_elementwise(op)
        size = result.distribution.size
        is_widened = source in self.values.inline and source.op.code == "cast" and source.op.operands[0].dtype is E4M3
        if is_widened and result.dtype.size == 2 and size % 4 == 0:
            narrow = self.values.array(source.op.operands[0])
            return self.values.each(
                size // 4, f"e4m3s_to_{result.dtype}(&{self.values.declare(result)}[4 * r], &{narrow}[4 * r]);"
            )
        low, high = (bare(self.element(source, r)) for r in ("(2 * r)", "(2 * r + 1)"))
        name = self.values.declare(result)
        self.values.each(size // 2, f"pair_to_{result.dtype}(&{name}[2 * r], {low}, {high});")
        # Within one basic block, the conversions also join their pairs of bytes.
        if result.dtype.size == 1 and (dot := self._only_dot_of(result)):
            self.batches[dot].words()
        return None

    def _only_dot_of(self, tile: Value) -> ops.Dot | None:
        """The wgmma in the tile's block that takes it from registers, if nothing else uses it."""
        values = self.values
        users = [op for op in values.users[tile] if not isinstance(op, ops.DotWait)]
        if len(users) != 1 or values.enclosing[user := users[0]] != values.enclosing[tile.op]:
            return None
        if isinstance(user, ops.Permute | ops.Broadcast) and user.result in values.inline:
            return self._only_dot_of(user.result)
        return user if isinstance(user, ops.Dot) and user in self.batches and user.operands[0] is tile else None

    def fold(self, op: ops.Reduce, own: str) -> None:
        """A wave has few others to hide behind, so a long maximum is taken in two chains."""
        source, result = op.operands[0], op.result
        is_long = result.shape and source.distribution.size >= LONG_CHAIN * result.distribution.size
        if not (is_long and op.combine == "maximum"):
            return super().fold(op, own)
        name, larger = self.values.variables[result], partial(binary, "maximum", result.dtype)
        odd = self.values.scratch(result, f"odd_{name}", partial(self.element, result))
        chain = f"(r % 2 ? {odd} : {name}){own.removeprefix(name)}"
        self.out.line(f"FOR(r, {source.distribution.size}) {chain} = {larger(chain, self.element(source, 'r'))};")
        return self.values.assign(name, result, lambda r: larger(f"{name}[{r}]", f"{odd}[{r}]"))

    def between_iterations(self, carried: Value, following: Value) -> tuple[str, str] | None:
        """A narrow tile would otherwise take a register for each element."""
        nbytes = carried.distribution.size * carried.dtype.size if carried.shape else 0
        if not (carried.dtype.is_narrow and carried.dtype.size < 4 and nbytes and nbytes % 4 == 0):
            return None
        tile = self.values.variables[carried]
        words = self.names.fresh(f"{tile}_carried")
        self.out.line(f"u32 {words}[{nbytes // 4}];")
        return f"pack({words}, {tile}); pin({words});", f"unpack({tile}, {words});"

    # Synchronisation.

    def op_barrier(self, op: ops.Barrier) -> None:
        self.out.line(f"{'fence_async_proxy(); ' * op.fences}synchronize<{self.consumers}>();")

    def op_ping_pong(self, op: ops.PingPong) -> None:
        after = [bare(self.element(tile, str(tile.distribution.size - 1))) for tile in op.operands]
        function = "pingpong_wait" if op.waits else "pingpong_arrive"
        self.out.line(f"{function}({', '.join([f'wave / {WARPGROUP}', *after])});")

    def _slot(self, op: Op) -> str:
        return bare(self.element(op.operands[0].op.operands[0]))

    def op_next_stage(self, op: ops.NextStage) -> None:
        self.values.declare(op.result, lambda _: f"{self.full[op.buffer]}.next_stage()")

    def op_wait(self, op: ops.Wait) -> None:
        if op.engine == "direct":
            self.out.line(f"wait_for_copies<{op.pending}>();")
        else:
            self.out.line(f"{self.full[buffer_of(op.operands[0])]}.wait({self._slot(op)});")
            self.out.each(["fence_async_proxy();"] * (op.engine == "warpgroup"))

    def op_acquire(self, op: ops.Acquire) -> None:
        """A wave that takes no part in a copy could miss a phase of its mbarrier."""
        buffer = buffer_of(op.operands[0])
        is_one_waves = self.gathers and buffer.staging is not None and buffer.staging.engine == "tma"
        self.out.line(f"{'if (wave == 0) ' * is_one_waves}{self.free[buffer]}.wait({self._slot(op)});")

    def op_release(self, op: ops.Release) -> None:
        buffer = buffer_of(op.operands[0])
        if op.fences:
            self.out.line("fence_async_proxy(); __syncwarp();")
        chosen = conjunction(["lane == 0", *[self.element(op.operands[1])] * (not op.operands[1].constant)])
        self.out.line(f"{self.free[buffer]}.arrive_if({chosen}, {self._slot(op)});")

    # Roles.

    def op_warp_specialize(self, op: ops.WarpSpecialize) -> None:
        waves, (producer, consumer) = self.function.waves, op.registers or (0, 0)
        with self.out.braces(f"if (wave >= {waves})"):
            if producer < consumer:
                self.out.line(f"give_up_registers<{producer}>();")
            with nullcontext() if self.gathers else self.out.braces(f"if (wave == {waves} && elected())"):
                if self.gathers:
                    self.out.each([f"const int wave = wave_number() % {WARPGROUP};", "const CopyGuard copy_guard;"])
                self.producing = True
                self.block(op.blocks[0])
                self.producing = False
        with self.out.braces("else"):
            if producer < consumer:
                self.out.line(f"take_registers<{consumer}>();")
            self.block(op.blocks[1])

    def op_persistent_loop(self, op: ops.PersistentLoop) -> None:
        self.linear_id, count = self.names.fresh("linear_id"), self.element(op.operands[0])
        draw = f"draw_together(counter, {bare(count)}, wave, lane)" if self.gathers else f"draw(counter, {bare(count)})"
        following = f"tile_scheduler.{draw if self.producing else 'receive(lane)'}"
        name = self.linear_id
        head = f"for (u32 {name} = blockIdx.x; {name} < u32({bare(count)}); {name} = {following})"
        self.out.line("#pragma unroll 1")
        with self.out.braces(head):
            self.block(op.blocks[0])

    def op_return(self, op: ops.Return) -> None:
        self.out.line("continue;" if self.function.persistent else "return;")

    # Copies.

    def op_copy(self, op: ops.Copy) -> None:
        when, memory = op.operands[1], self.memory
        conditions = [self.element(when)] * (not when.constant)
        if op.engine == "tma":
            one_thread = conjunction(["wave == 0", *conditions, "elected()"])
            with nullcontext() if self.producing and not self.gathers else self.out.braces(f"if ({one_thread})"):
                return self.tma.load(op, self.full[buffer_of(op.operands[0])], self._slot(op))
        tile, start = tile_of(op), memory.pointer(op.tensor.name)
        (offset, bounds), (row, row_bounds) = memory.addressing_by_kind(op)
        if row != "0":  # as one pointer, a gathered row's address and its test can leave a loop that moves along it
            start = f"row_or_null({start} + {row}, {' & '.join(f'({x})' for x in row_bounds) or 'true'})"
        to = f"shared_address({memory.stage(op.tile)}) + {tile.dtype.size} * ({memory.offset_in_stage(op)})"
        call = f"copy_direct({to}, {start}, {offset}, {conjunction([*conditions, *bounds])});"
        takes_part = [*memory.unpadded(tile), *first_replica(tile.distribution)]
        memory.each(tile, memory.vectors(op), f"if ({conjunction(takes_part)}) {call}" if takes_part else call)
        if op.engine == "warpgroup":
            return self.out.line(f"{self.full[buffer_of(op.operands[0])]}.arrive_after_copies({self._slot(op)});")
        return self.out.line("end_copy();")

    def op_store_matrices(self, op: StoreMatrices) -> None:
        tile, address = op.operands[1], self.memory.address(by_rows(op))
        store = f"store_matrices(shared_address({address}), &{self.values.array(tile)}[r]);"
        return self.memory.each(tile, Vectors(8), store)

    def op_clip(self, op: ops.Clip) -> None:
        self.tma.clip(op)

    def op_tma_store(self, op: ops.TmaStore) -> None:
        self.tma.store(op)

    # Dots.

    def op_dot(self, op: ops.Dot) -> None:
        if op in self.batches:
            self.batches[op].emit()
        else:
            super().op_dot(op)

    def op_dot_wait(self, op: ops.DotWait) -> None:
        # ptxas lifts this to the start of its basic block. Holding it back with a branch timed 2 to 6% slower.
        sums = self.values.array(op.operands[0])
        self.values.variables |= dict.fromkeys(op.results, sums)
        self.out.line(f"wgmma_wait<{op.pending}>(); pin({sums});")
