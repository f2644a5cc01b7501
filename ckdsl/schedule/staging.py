"""Decides which tiles pass through shared memory, which engine copies them, and how many stages they have.

    kt = load k[...]    ->    kt = load k[...], staging=(shared, engine=tma, stages 2)

A schedule line decides if there is one. Otherwise a dot's operand is staged if its instruction reads shared memory, if
several waves need the same data, or if it must be transposed. Any other large tile that a loop of dots loads, such as a
bias or packed weights, is staged if TMA can bring it and two stages fit.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.errors import CompileError
from ckdsl.ir.directives import Engine, Placement, Staging
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Concat, Dot, Elementwise, Extract, Load, Pad, Reshape
from ckdsl.ir.rewrite import Rewriter, varying
from ckdsl.ir.shared import NARROWEST_PANEL_BYTES
from ckdsl.ir.types import BOOL, I32, I64
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.ir.views import is_transpose, slice_origin
from ckdsl.layout.dot_search import fits_in_registers, is_replicated
from ckdsl.schedule.engines import choose_engine
from ckdsl.schedule.rolling import is_long
from ckdsl.targets import TARGETS
from ckdsl.transforms.placements import dim_in_root, root_of

MOST_AUTOMATIC_STAGES = 4
SMALLEST_STREAM = 4096  # bytes: a smaller tile is as well prefetched into registers


def choose_staging(function: Function, context: Context) -> Function:
    return _Stager(function, context).run()


class _Stager(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.context, self.target = context, context.target
        self.graph = LayoutGraph(source)
        self.downstream = {dot: self.graph.reach(dot.result) for dot in source.body.find(Dot)}
        # The dots that read each tile from shared memory, and as which operand.
        self.readers: dict[Op, list[tuple[Dot, int]]] = {}
        for dot, index in itertools.product(self.downstream, (0, 1)):
            if self._wants_shared(dot, index):
                self.readers.setdefault(_readable_root(dot.operands[index], dot).op, []).append((dot, index))
        self.placements = self._final_placements()
        self.streamed: list[Op] = [op for op in self.readers if isinstance(op, Load) and self.graph.loops(op)]
        self.room = context.shared_budget(source.waves) - sum(map(_bytes, self.readers.keys() - self.streamed))
        others = self._other_streams() if context.target.has_tma and context.is_roomy else []
        self.stages = self._automatic_stages(others)
        self.stagings = {op: self._staging(op) for op in dict.fromkeys([*self.placements, *self.readers, *others])}
        for op, staging in list(self.stagings.items()):
            for load in _loads_behind(op) if staging.shared else ():
                self.stagings.setdefault(load, replace(staging, shared=False, slices=1))

    def _final_placements(self) -> dict[Op, Placement]:
        """The schedule's. A tile that is converted or padded on its way to a dot is staged in its final form."""
        asked = {op: op.placement for op in self.source.body.walk() if op.placement}
        for op, placement in asked.items():
            if placement.asynchronous and not _loads_behind(op):
                message = f"'{placement.name}' does not come from a load, so it cannot be async"
                raise CompileError(message, placement.span)
        final = dict(asked)
        for op in [op for op in self.readers if op not in asked]:
            if (origin := _origin(op)) in asked and origin not in self.readers and asked[origin].space == "shared":
                final[op] = asked[origin]
                final.pop(origin, None)
        return final

    def visit(self, op: Op) -> None:
        self.copy(replace(op, staging=self.stagings[op]) if op in self.stagings else op)
        if op.placement:
            self.get(op.result).op.placement = None

    def _wants_shared(self, dot: Dot, index: int) -> bool:
        plan, operand = dot.planned, dot.operands[index]
        root, layout = root_of(operand), plan.operand(index, dot.depth)
        if plan.instruction.reads_shared and index == 1:
            return True
        if placement := _origin(root.op).placement:
            return bool(placement.space == "shared")
        if is_long(dot):  # registers cannot be indexed by a loop's counter
            return True
        if root in self.graph.free:
            return False
        for other, downstream in self.downstream.items():
            if operand in downstream and operand not in self.graph.free:
                return not other.planned.c.projected(downstream[operand]).reaches(layout)
        if plan.instruction.reads_shared and isinstance(root.op, Load):
            return True
        if self.graph.is_invariant(root, dot):
            return not fits_in_registers(layout, root) or (plan.instruction.reads_shared and self.context.is_roomy)
        along_k = self._source_dim(root) in (None, dim_in_root(operand, 1 - index))
        return is_replicated(layout) or not along_k or not fits_in_registers(layout, root)

    def _source_dim(self, tile: Value) -> int | None:
        """The axis that is contiguous in the load that a tile comes from."""
        for value, dims in self.graph.reach(tile).items():
            if isinstance(value.op, Load) and value.type.elements == tile.type.elements:
                return dims[self.context.inner_dim(value.op)]
        return None

    def _other_streams(self) -> list[Op]:
        loops = {loop for dot in self.downstream for loop in self.graph.loops(dot)[-1:] if not loop.may_end_early}
        settled = {*self.readers, *(load for op in self.placements for load in _loads_behind(op))}
        chosen: list[Op] = []
        for load in self.source.body.find(Load):
            loop = next(iter(self.graph.parents[load][-1:]), None)
            if loop in loops and load not in settled and not varying(loop).isdisjoint(load.operands):
                is_large = load.result.dtype not in (BOOL, I32, I64) and _bytes(load) >= SMALLEST_STREAM
                fits = 2 * sum(map(_bytes, [*self.streamed, *chosen, load])) <= self.room
                engine, obstacle = choose_engine(load, self.context.inner_dim(load), self.source.waves, self.context)
                if is_large and fits and engine == "tma":
                    chosen.append(load)
                elif is_large:
                    self._lose(load, "is loaded into registers, not by TMA", obstacle or "two stages of it do not fit")
        return chosen

    def _automatic_stages(self, others: list[Op]) -> int:
        """As many as fit, for a copy engine that is worth using unasked."""
        if self.context.fallback or self.target.direct_bytes < VECTOR_BYTES:
            return 1
        most = MOST_AUTOMATIC_STAGES if self.target.has_tma else 2
        dots = {self.readers[op][0][0] for op in self.streamed}
        dots_alternate = not self.target.async_dots and len(dots) > 1 and set(map(len, self.readers.values())) == {1}
        fitting = self.room // max(sum(map(_bytes, [*self.streamed, *others])), 1)
        return max(1 if dots_alternate else 2, min(most, fitting))

    def _lead(self, op: Op) -> int:
        """A load that no earlier dot can hide is started an iteration ahead."""
        dot, _ = self.readers[op][0]
        earlier = itertools.takewhile(lambda other: other is not dot, self.downstream)
        return int(not any(self.graph.parents[other] == self.graph.parents[dot] for other in earlier))

    def _copied(self, op: Op, staging: Staging, engine: Engine) -> Staging:
        """A single buffer is filled again as soon as it has been read, unless a dot reads it in place."""
        refills = not self.target.async_dots and staging.stages == staging.slices == 1 and op in self.readers
        if refills and self.graph.loops(op) and self._lead(op):
            return replace(staging, engine=engine, prefetch=1, demanded=None)
        return replace(staging, engine=engine)

    def _staging(self, op: Op) -> Staging:
        tile, placement = op.result, self.placements.get(op)
        name = placement.name if placement else _name(op)
        if placement is not None:
            self._check(op, placement)
            if placement.space == "registers":
                return Staging(name, False, prefetch=placement.stages - 1, demanded=placement.span)
        source = self._source_dim(tile)
        outer = inner = len(tile.shape) - 1 if source is None else source
        if op in self.readers:
            dot, index = self.readers[op][0]
            along_k = dim_in_root(dot.operands[index], 1 - index) if root_of(dot.operands[index]) is tile else None
            is_transposable = tile.dtype.size == 2 and len(tile.shape) == 2 and self.target.reads_transposed
            if along_k is not None and not is_transposable:
                inner = along_k
        staging = Staging(name, True, inner, outer)
        return self._as_placed(op, staging, placement) if placement else self._automatic(op, staging)

    def _as_placed(self, op: Op, staging: Staging, placement: Placement) -> Staging:
        staging = replace(staging, stages=placement.stages, slices=placement.slices, demanded=placement.span)
        if not placement.asynchronous:
            return staging
        engine, obstacle = choose_engine(op, staging.inner, self.source.waves, self.context, staging.slices == 1)
        if engine is not None:
            return self._copied(op, staging, engine)
        self.b.function.notes.append(f"'{staging.name}' is prefetched through registers: {obstacle}")
        return staging if staging.stages > 1 or staging.slices > 1 else replace(staging, prefetch=1, demanded=None)

    def _automatic(self, op: Op, staging: Staging) -> Staging:
        if self.context.fallback > 1:
            return replace(staging, slices=2 ** (self.context.fallback - 1))
        engine, obstacle = choose_engine(op, staging.inner, self.source.waves, self.context)
        is_worthwhile = self.target.direct_bytes == VECTOR_BYTES
        if obstacle and is_worthwhile and self.graph.loops(op) and _loads_behind(op):
            outcome = "comes by cp.async, not TMA" if engine else "passes through registers into shared memory"
            self._lose(op, outcome, obstacle)
        if engine is not None and is_worthwhile:
            return self._copied(op, replace(staging, stages=self.stages if self.graph.loops(op) else 1), engine)
        return replace(staging, prefetch=self._lead(op))

    def _lose(self, op: Op, outcome: str, cause: str) -> None:
        self.b.function.lose(op.span, f"'{_name(op)}' {outcome}", cause)

    def _check(self, op: Op, placement: Placement) -> None:
        name, span = placement.name, placement.span
        if placement.slices > 1 and op not in self.readers:
            raise CompileError(f"'{name}' cannot be staged in slices, as no dot reads it from shared memory", span)
        if placement.transposed and not (self.target.reads_transposed and op.result.dtype.size == 2):
            able = " and ".join(target.name for target in TARGETS.values() if target.reads_transposed)
            raise CompileError(f"'{name}' cannot be read transposed: only {able} do that, for 16-bit types", span)
        if placement.stages == 1 or placement.slices > 1:
            return
        loops = self.graph.loops(op)
        if not loops:
            raise CompileError(f"'{name}' is not made in a loop, so it cannot have stages", span)
        if placement.over not in (None, loop := loops[-1].name):
            raise CompileError(f"'{name}' is made on each iteration over '{loop}', so its stages run over that", span)


def _name(op: Op) -> str:
    return op.result.name or (op.tensor.name if isinstance(op, Load) else "tile")


def _bytes(op: Op) -> int:
    return op.result.type.elements * op.result.dtype.size


def _loads_behind(op: Op) -> list[Op]:
    """The loads that a tile is made from, element by element."""
    found, work = {}, [op]
    while work:
        if (op := work.pop()) not in found:
            found[op] = isinstance(op, Load)
            if is_transpose(op) or isinstance(op, Elementwise | Pad | Reshape | Concat | Extract):
                work += [operand.op for operand in op.operands if operand.shape]
    return [op for op, is_load in found.items() if is_load]


def _origin(op: Op) -> Op:
    op = op if op.blocks else root_of(op.result).op
    while op.code in ("cast", "pad") and not op.placement:
        op = root_of(op.operands[0]).op
    return op


def _readable_root(operand: Value, dot: Dot) -> Value:
    """The largest tile in whose buffer the dot can read this operand in place."""
    root, value = root_of(operand), operand
    if not dot.planned.instruction.reads_shared:
        return root
    while value is not root and len(value.op.operands[0].shape) == 2:
        if any(start * value.dtype.size % NARROWEST_PANEL_BYTES for start in slice_origin(value.op) or ()):
            break
        value = value.op.operands[0]
    return value
