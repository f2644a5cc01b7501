"""Layout inference. Dots fix the layouts of their tiles, which then propagate; large tiles decide before small ones."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from enum import IntEnum

from ckdsl.analysis.context import Context
from ckdsl.analysis.layout_graph import LayoutGraph
from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Broadcast, Concat, Dot, Elementwise, Histogram, Load, Reduce, Scan, TensorAccess
from ckdsl.ir.registers import AxisUses, Digit, Layout, blocked, folding, in_lines, transposing
from ckdsl.ir.types import Shape
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.ir.views import exchanged_axis, is_strided_slice, is_transpose, piece_of, slice_origin
from ckdsl.layout.direct import Runs
from ckdsl.layout.movement import histogram_layout
from ckdsl.layout.subtiles import boxed_stores, subtile_columns

TRANSPOSED_BYTES = 8  # what a lane writes at once when it transposes a tile on its way to shared memory
LINE_BYTES = 128
MOST_ELEMENTS = 1024  # of one tile, in one lane


class _Reason(IntEnum):
    """Why a layout is proposed, the strongest reason first."""

    RESULT = 0
    OPERAND = 1
    FOLLOWS = 2
    STAGED = 3
    ACCESS = 4
    NONE = 5


def is_staged(op: Op) -> bool:
    return op.staging is not None and op.staging.shared


class Inference:
    def __init__(self, function: Function, context: Context) -> None:
        self.context, self.waves, self.lanes = context, function.waves, context.target.lanes
        # Tiles that can be read from a buffer: staged ones, with their transposes and slices.
        self.in_shared: set[Value] = set()
        # Those among them that are in no register: all but the staged tiles that were computed.
        self.only_shared: set[Value] = set()
        for op in function.body.walk():
            views = (is_transpose(op) or slice_origin(op) is not None) and not op.staging
            if is_staged(op) or (views and op.operands[0] in self.in_shared):
                self.in_shared.add(op.result)
                if isinstance(op, Load) or views:
                    self.only_shared.add(op.result)
        self.graph = LayoutGraph(function, lambda op: len(op.results) == 1 and op.results[0] in self.only_shared)
        self.threads = Layout(0, (Digit(self.waves),), (Digit(self.lanes),))
        self.pieces, self.uses = self._pieces(function), self._axis_uses(function)
        self.boxed = boxed_stores(function, context)
        self.anchor: dict[Value, Layout] = {}
        self._proposals: list[tuple[float, _Reason, int, Value, Layout | None]] = []
        self._order = itertools.count()
        self._solve(function)

    def _solve(self, function: Function) -> None:
        for op in sorted(function.body.walk(), key=self.graph.weight, reverse=True):
            self._seed(op)
        for value in self.graph.edges:
            lends_a_layout = (isinstance(op, Elementwise | Broadcast) for op in self.graph.users[value])
            if value not in self.graph.free or not all(lends_a_layout):
                self._propose([value], _Reason.NONE, None)
        while self._proposals:
            rank, reason, _, value, layout = heapq.heappop(self._proposals)
            if value in self.anchor:
                continue
            self.anchor[value] = layout = layout or self.plain(value)
            if layout.size > MOST_ELEMENTS and value not in self.only_shared:
                message = f"each lane would hold {layout.size} of this {value.type}, and the limit is {MOST_ELEMENTS}"
                raise CompileError(f"{message}; use a smaller tile in a loop, or more waves", value.op.span)
            for other, link in () if value in self.only_shared else self.graph.neighbours(value):
                if other not in self.anchor:
                    follows = link.follow(layout, value, other)
                    if follows and follows.covers(other.shape) and not (link.cuts and _is_wasteful(follows, other)):
                        # A slice weighs as much as its tile, or it would be made in whatever layout its users chose.
                        is_as_large = link.cuts or other.type.elements == value.type.elements
                        self._propose([other], min(reason, _Reason.FOLLOWS), follows, rank if is_as_large else 0)

    def _seed(self, op: Op) -> None:
        if isinstance(op, Dot):
            plan = op.planned
            self._propose(op.results, _Reason.RESULT, plan.c)
            for index, (operand, _, _) in enumerate(op.contracted):
                if operand not in self.in_shared and not (index and plan.instruction.reads_shared):
                    self._propose([operand], _Reason.OPERAND, plan.operand(index, op.depth))
        elif isinstance(op, Histogram) and self.waves == 1:
            self._propose(op.results, _Reason.RESULT, histogram_layout(op.result.shape[0], self.threads))
        if is_staged(op):
            self._propose(op.operands if isinstance(op, Load) else op.results, _Reason.STAGED, self.for_staging(op))
        elif isinstance(op, TensorAccess) and op.tile.shape:
            self._propose([op.tile, *op.operands], _Reason.ACCESS, self.coalesced(op))

    def _propose(self, values: list[Value], reason: _Reason, layout: Layout | None, most: float = 0) -> None:
        for value in (value for value in values if value.shape):
            rank = -math.inf if reason <= _Reason.OPERAND else min(-value.type.elements, most)
            heapq.heappush(self._proposals, (rank, reason, next(self._order), value, layout))

    def _pieces(self, function: Function) -> dict[Value, Shape]:
        """For tiles that are sliced or concatenated, and those laid out alike: the largest box that no cut crosses."""
        found: dict[Value, Shape] = {}
        for op in function.body.walk():
            if isinstance(op, Concat):
                whole = op.result
                piece = tuple(math.gcd(*along) for along in zip(*(x.shape for x in op.operands), strict=True))
            elif is_strided_slice(op) and op.result.shape and op.operands[0] not in self.in_shared:
                whole, piece = op.operands[0], piece_of(op)
            else:
                continue
            for value, dims in self.graph.reach(whole).items():
                own = zip(found.get(value, value.shape), dims, strict=True)
                found[value] = tuple(n if dim is None else math.gcd(n, piece[dim]) for n, dim in own)
        return found

    def _blocked(self, value: Value, inner: int, runs: dict[int, int], may_fold: bool = True) -> Layout:
        """If one piece gives every lane a whole vector, the lanes cover just that, and a cut parts only registers."""
        order = dict.fromkeys([inner, *runs, *reversed(range(len(value.shape)))])
        if (piece := self.pieces.get(value, value.shape)) != value.shape and piece[inner] > 1:
            layout = blocked(piece, list(order), runs, self.waves, self.lanes)
            is_coalesced = layout.run(inner, across_lanes=True) * value.dtype.size >= 4 * VECTOR_BYTES
            if layout.extents == piece and is_coalesced and all(digit.dim is not None for digit in layout.digits):
                return layout.resized(value.shape)
        usual = blocked(value.shape, list(order), runs, self.waves, self.lanes)
        if len(runs) != 1 or value in self.in_shared or not may_fold:
            return usual
        shortest, narrowest = LINE_BYTES // value.dtype.size, VECTOR_BYTES // 2 // value.dtype.size
        return folding(usual, value.shape, list(order), self.uses[value.shape], shortest, narrowest)

    def _axis_uses(self, function: Function) -> dict[Shape, AxisUses]:
        """Tiles of one shape share them."""
        found: dict[Shape, AxisUses] = defaultdict(AxisUses)
        loaded: set[Value] = set()  # other tiles that are broadcast, such as positions, cost next to nothing
        for op in function.body.walk():
            if isinstance(op, Load) or (isinstance(op, Elementwise | Broadcast) and loaded.intersection(op.operands)):
                loaded.add(op.result)
            if isinstance(op, TensorAccess):
                found[op.tile.shape].accesses += self.graph.weight(op)
            if (axis := op.axis if isinstance(op, Reduce | Scan) else exchanged_axis(op)) is not None:
                found[op.operands[0].shape].folds[axis] += self.graph.weight(op)
            elif isinstance(op, Broadcast) and op.result in loaded:
                kept = tuple(dim for dim in op.dims if dim is not None)
                repeats = op.operands[0].type.elements < op.result.type.elements
                found[op.result.shape].broadcasts[kept] += repeats * self.graph.weight(op)
        return found

    def plain(self, value: Value) -> Layout:
        inner = max((dim for dim, extent in enumerate(value.shape) if extent > 1), default=0)
        return self._blocked(value, inner, {inner: math.gcd(value.shape[inner], VECTOR_BYTES // value.dtype.size)})

    def coalesced(self, op: TensorAccess, may_fold: bool = True) -> Layout:
        inner = self.context.inner_dim(op)
        return self._blocked(op.tile, inner, {inner: self.context.vector_width(op)}, may_fold)

    def for_staging(self, op: Op) -> Layout:
        """Long runs along the axis that is contiguous at the source, and along the one that will be in the buffer."""
        staging, tile, target = op.staging, op.result, self.context.target
        assert staging is not None
        inner, outer, size = staging.inner, staging.outer, tile.dtype.size
        if staging.engine == "direct" and not target.direct_scatters:
            return Runs.of(tile.type, inner, target, self.waves).loading()
        widest = math.gcd(tile.shape[outer], VECTOR_BYTES // size)
        width = self.context.vector_width(op) if isinstance(op, Load) else widest
        if staging.engine == "direct":
            return blocked(tile.shape, (inner, 1 - inner), {inner: width}, self.waves, self.lanes, shrinks=False)
        runs = {outer: width}
        runs.setdefault(inner, math.gcd(tile.shape[inner], max(1, TRANSPOSED_BYTES // size)))
        if len(tile.shape) == 2 and target.checks_bounds:
            arrange = in_lines if inner == outer else transposing
            return arrange(tile.shape, (outer, 1 - outer), runs, self.waves, self.lanes)
        return self._blocked(tile, outer, runs)

    def for_access(self, op: TensorAccess) -> Layout:
        """The tile's own layout, unless it scatters so badly that a round trip through shared memory is better."""
        tile, inner = op.tile, self.context.inner_dim(op)
        anchor, best = self.anchor[tile], self.coalesced(op, may_fold=False)  # nothing is reduced in that one
        if not op.results and tile in self.graph.free:
            return best
        if op in self.boxed and subtile_columns(op, anchor, self.context):
            return anchor
        size = tile.dtype.size
        run, best_run = (layout.run(inner, across_lanes=True) * size for layout in (anchor, best))
        if op.effect == "writes":  # no cache joins what separate instructions write
            run = anchor.run_at_once(inner, self.context.vector_width(op)) * size
        piecemeal = anchor.run(inner) * size < 4 and best.run(inner) * size == VECTOR_BYTES
        # After its loops a kernel has its share of shared memory to spare.
        fits = tile.type.elements * size <= self.context.target.transposed_share * self.context.shared_budget(
            self.waves
        )
        last = op.code == "store" and not self.graph.loops(op) and fits
        shortest = self.context.target.shortest_store if last else VECTOR_BYTES
        scattered = piecemeal or (run < shortest and best_run >= 4 * VECTOR_BYTES)
        worthwhile = scattered and sum(extent > 1 for extent in tile.shape) > 1 and not op.staging
        return best if worthwhile and not self.context.fallback else anchor


def _is_wasteful(layout: Layout, value: Value) -> bool:
    return any(extent > 2 * need for extent, need in zip(layout.extents, value.shape, strict=True)) and layout.size > 16
