"""The facts that the summary and the page both show."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ckdsl import compiler
from ckdsl.analysis.context import Context
from ckdsl.errors import ArgumentError, Error, Span
from ckdsl.explain.estimate import Estimate
from ckdsl.explain.profile import Profile, profile
from ckdsl.explain.work import Region, bank_cycles, is_innermost, unit_of, weight
from ckdsl.ir.nodes import Buffer, Op, parents
from ckdsl.ir.ops import Access, Atomic, Dot, Load, Permute, Store, TensorAccess, WarpSpecialize
from ckdsl.ir.types import BOOL, cdiv
from ckdsl.ir.variants import VECTOR_BYTES, size_divisors
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel
from ckdsl.targets import SIMDS, TARGETS


@dataclass(frozen=True)
class Occupancy:
    workgroups: int  # on one multiprocessor at a time
    waves_per_simd: int  # on the fullest one
    limits: tuple[str, ...]  # what leaves no room for one more workgroup


@dataclass(frozen=True)
class BufferUse:
    buffer: Buffer
    purpose: str
    converts: bool  # whether it is there only to change a tile's layout
    in_loop: bool
    conflicts: str


class Explanation:
    """Builds the kernel, as only its binary tells how many registers it takes."""

    def __init__(self, kernel: Kernel, call: PlannedCall | None = None) -> None:
        """`call` is a plan that launches the kernel, for the cycle model to run. By default one is made up."""
        if kernel.arch == "cpu":
            raise ArgumentError("the interpreter has no schedule to explain; choose a GPU target with --arch")
        self.kernel, self.build, self._call = kernel, kernel.build, call
        self.function = compiler.lower_as_built(*kernel.compiler_inputs)
        self.target = TARGETS[kernel.arch]
        used = self.build.resources
        room = self.target.room(used.registers, used.shared_bytes, used.waves)
        fitting = min(room.values())
        limits = tuple(name for name, count in room.items() if count == fitting)
        self.occupancy = Occupancy(fitting, cdiv(fitting * used.waves, SIMDS), limits)
        self._enclosing = parents(self.function.body)

    @cached_property
    def cycles(self) -> Profile | Estimate | Error:
        """Where they go: by the cycle model if the target has one, or else the reason why that could not run."""
        if self.target.vendor != "amd":
            return Estimate(self.target, self.kernel.function, self.function)
        try:
            return profile(self.kernel, self._call)
        except Error as error:
            return error

    @cached_property
    def regions(self) -> list[Region]:
        """The busiest first."""
        loops: dict[tuple[str, Span | None], list[Op]] = defaultdict(list)
        for op in self.function.body.walk():
            if is_innermost(op):
                loops[op.name, op.span].append(op)
        regions = []
        for (name, span), copies in loops.items():
            # A helper that is called twice gives two loops in one partition, and they are not one iteration.
            own = tuple({self._role(loop): loop for loop in copies}.values())
            if any(weight(loop.blocks[0]) for loop in own):
                regions.append(Region(f"an iteration over {name} ({self.where(span)})", own))
        regions.sort(key=lambda region: -sum(weight(loop.blocks[0]) for loop in region.loops))
        return regions or [Region("a program", ())]

    @cached_property
    def buffers(self) -> list[BufferUse]:
        uses: dict[Buffer, list[Op]] = defaultdict(list)
        for op in self.function.body.walk():
            for view in views_of(op):
                uses[buffer_of(view)].append(op)
        found = []
        for buffer, ops in uses.items():
            direct = "cp.async" if self.target.has_tma else "direct loads"
            engines = {"tma": "TMA", "warpgroup": "the producer's cp.async", "direct": direct, None: "registers"}
            loaded = buffer.staging and engines[buffer.staging.engine]
            converts = not loaded and not any(isinstance(op, TensorAccess) for op in ops)
            purpose = f"filled through {loaded}" if loaded else "changes a layout" if converts else "holds stores"
            found.append(BufferUse(buffer, purpose, converts, any(map(self._in_loop, ops)), self._conflicts(ops)))
        return sorted(found, key=lambda use: use.buffer.offset)

    @cached_property
    def permutes(self) -> list[Op]:
        """The changes of layout that leave every element in its lane."""
        ops = self.function.body.find(Permute)
        return [op for op in ops if [value.shape for value in op.operands] == [op.result.shape]]

    @cached_property
    def dots(self) -> list[Dot]:
        """One for each dot in the source, which may have been cut into several."""
        return list({(op.span, str(op.planned)): op for op in self.function.body.find(Dot)}.values())

    @cached_property
    def lost(self) -> list[tuple[Span | None, str, str]]:
        """Each fast path that the compiler could not take: its place, what happens instead, and the cause."""
        _, schedule, _, variant = self.kernel.compiler_inputs
        context = Context(self.target, schedule, variant, size_divisors(self.function.signature, variant))
        lost = {**self.function.lost}
        for op in self.function.body.find(TensorAccess):
            if isinstance(op, Load | Store) and (cause := _obstacle_to_vectors(op, context)):
                verb, width = "read" if isinstance(op, Load) else "written", context.vector_width(op)
                nbytes = width * op.tensor.dtype.size
                lost[op.span, f"'{op.tensor.name}' is {verb} {nbytes} byte{'s' * (nbytes > 1)} at a time"] = cause
        return [(span, outcome, cause) for (span, outcome), cause in lost.items()]

    def where(self, span: Span | None) -> str:
        if span is None:
            return "no line"
        own = self.function.span is not None and span.path == self.function.span.path
        return f"line {span.line}" if own else f"{span.path.rpartition('/')[2]}:{span.line}"

    def _conflicts(self, ops: list[Op]) -> str:
        found = []
        for code in ("write", "read"):
            counts = [bank_cycles(op, self.target) for op in ops if op.code == code]
            taken, least = sum(taken for taken, _ in counts), sum(least for _, least in counts)
            found += [f"{code}s take {taken / least:.2g} times as long"] if taken > least else []
        gathers = any(unit_of(op) == "shared" and isinstance(op, Access) for op in ops)
        return " and ".join(found) or ("not counted, as it is indexed" if gathers else "none")

    def _in_loop(self, op: Op) -> bool:
        return any(loop in self._enclosing[op] for region in self.regions for loop in region.loops)

    def _role(self, op: Op) -> int:
        sides = [block for outer in self._enclosing[op] if isinstance(outer, WarpSpecialize) for block in outer.blocks]
        return next((number for number, block in enumerate(sides) if op in set(block.walk())), 0)


def _obstacle_to_vectors(op: TensorAccess, context: Context) -> str | None:
    tile, dense = op.tile, context.dense_index(op)
    is_small = not tile.shape or tile.distribution.size * tile.dtype.size < VECTOR_BYTES
    if is_small or isinstance(op, Atomic) or context.vector_width(op) * tile.dtype.size == VECTOR_BYTES:
        return None
    if tile.dtype is BOOL:
        return "bools are moved one by one"
    if context.variant.get(op.tensor.name) is None:
        return "its rows are not dense and 16-byte aligned, or it was declared general"
    if dense is None or dense.dim is None:
        return "its dense axis is not indexed by a slice with a step of 1"
    return f"its slice along the dense axis does not provably start and end at multiples of {VECTOR_BYTES} bytes"
