"""Splits a dot along k, so that a tile is staged one slice at a time, or so that its fragments fit in registers.

dot(a, b, c)    ->    dot(a[:, 32:], b[32:], dot(a[:, :32], b[:32], c))
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.ir.directives import Staging
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Dot
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import cdiv, round_up
from ckdsl.ir.views import cut, is_transpose
from ckdsl.layout.inference import is_staged
from ckdsl.schedule.pingpong import shifts_phases
from ckdsl.transforms.placements import root_of
from ckdsl.transforms.reload import can_reload, reload

FRAGMENT_BYTES = 128  # of each lane's registers, for what one step of a dot reads from shared memory


def split_dots(function: Function, context: Context) -> Function:
    return _Splitter(function, context).run()


class _Splitter(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        # Groups out of phase read a whole operand in one phase and multiply it in the next.
        self.fragment_bytes = 4 * FRAGMENT_BYTES if shifts_phases(context) else FRAGMENT_BYTES

    def visit(self, op: Op) -> None:
        if op.staging and op.staging.slices > 1:
            # Its slices are staged by the dots that read them, and anything else that uses it gets it in registers.
            op = replace(op, staging=Staging(op.staging.name, False))
        if isinstance(op, Dot):
            self._split(op)
        else:
            self.copy(op)

    def _split(self, dot: Dot) -> None:
        plan, depth = dot.planned, dot.depth
        stagings = [root.op.staging if is_staged(root.op) else None for root in map(root_of, dot.factors)]
        width = round_up(cdiv(depth, max((s.slices for s in stagings if s), default=1)), plan.granule)
        spans = [(start, min(width, depth - start)) for start in range(0, depth, width)]
        fragments = sum(plan.operand(i, plan.granule).size for i in (0, 1) if stagings[i]) * plan.instruction.size
        is_read = fragments and not plan.instruction.reads_shared
        step = plan.granule * max(1, self.fragment_bytes // fragments) if is_read else width
        tiles, total = dot.contracted, self.get(dot.acc)
        slices: list[list[tuple[Value, int]]] = [[] for _ in tiles]
        for number, (start, extent) in enumerate(spans):
            for own, (tile, dim, span), staging in itertools.zip_longest(slices, tiles, stagings):
                # Through registers, the next slice is loaded while this one is used, even with a single buffer.
                ahead = max(staging.stages - 1, staging.engine is None) if staging else 0
                for first, length in spans[len(own) : number + ahead + 1]:
                    own.append(self._slice(tile, dim, first // span, length // span, staging))
            for offset in range(start, start + extent, step):
                size = min(step, start + extent - offset)
                cuts = [
                    (*own[number], dim, offset // n, size // n) for own, (_, dim, n) in zip(slices, tiles, strict=True)
                ]
                a, b, *scales = itertools.starmap(self._cut, cuts)
                staging = dot.staging if offset + size == depth else None
                total = self.b.value(Dot([a, b, total, *scales], plan, staging=staging), total.type)
                total.name = dot.result.name
        self.define(dot.result, total)

    def _slice(self, old: Value, dim: int, start: int, extent: int, staging: Staging | None) -> tuple[Value, int]:
        """A tile that holds this stretch of the operand, and where in the operand that tile starts."""
        if staging is None or staging.slices == 1:
            return self.get(old), 0
        return self._staged(self.get(old), dim, start, extent, staging), start

    def _staged(self, tile: Value, dim: int, start: int, extent: int, staging: Staging) -> Value:
        op, shape = tile.op, (*tile.shape[:dim], extent, *tile.shape[dim + 1 :])
        if is_transpose(op) and not op.staging and dim in op.dims:
            inner = self._staged(op.operands[0], op.dims.index(dim), start, extent, staging)
            return self.b.broadcast(inner, shape, op.dims)
        single = replace(staging, stages=1, prefetch=0)
        if can_reload(op):
            return reload(self.b, op, dim, start, extent, single)
        piece = cut(self.b, tile, dim, start, extent)
        piece.op.staging = replace(single, engine=None, inner=min(single.inner, 1), outer=min(single.outer, 1))
        return piece

    def _cut(self, tile: Value, base: int, dim: int, start: int, extent: int) -> Value:
        return tile if tile.shape[dim] == extent else cut(self.b, tile, dim, start - base, extent)
