"""Intra-warpgroup overlap, as in FlashAttention-3: wgmma is asynchronous, so a dot is issued early and waited for late.

    for j:                              for j:
        s = dot(q, k[j])                    s = dot(q, k[j]), in_flight; acc = dot(p, v[j - 1], acc), in_flight
        p = softmax(s)          ->          s = dot_wait(s); p = softmax(s)             this runs under the second dot
        acc = dot(p, v[j], acc)             acc = dot_wait(acc)

`rotation` first moves the last dot into the next iteration, and a list scheduler then orders the body. Dots complete
in the order in which they were issued.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import registers_at_dots, registers_of_dots
from ckdsl.ir import views
from ckdsl.ir.nodes import Block, Function, Op, Value, View, look_through
from ckdsl.ir.ops import (
    Broadcast,
    Clip,
    Copy,
    Dot,
    DotWait,
    Elementwise,
    For,
    Release,
    Return,
    TensorAccess,
    Wait,
    WarpSpecialize,
    Write,
)
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import F32
from ckdsl.schedule.rotation import rotate_loops
from ckdsl.schedule.warp_specialize import LEAST_REGISTERS, SPARE_REGISTERS, register_shares
from ckdsl.transforms.simplify import is_zero

BARRED = 32  # ptxas keeps wgmma out of a lane's first 24 registers, and serialises it if it needs all the others


def overlap_dots(function: Function, context: Context) -> Function:
    """Takes the most overlap that fits in registers, or with `overlap on` the most that there is."""
    setting = context.schedule.overlap
    if (setting and not setting.value) or not _loops(function):
        return function
    has_producer = any(isinstance(op, WarpSpecialize) for op in function.body.walk())
    share = register_shares(function.waves, LEAST_REGISTERS * has_producer)[1]
    for rotates, hoists in ((True, True), (False, True), (False, False)):
        trial = _Unfuser(function).run()
        if rotates:
            trial = rotate_loops(trial, [loop for loop in _loops(trial) if _gains_by_rotation(loop)])
        for loop in _loops(trial):
            _Scheduler(loop.blocks[0]).run(hoists)
        rotated = [registers_of_dots(loop.blocks[0]) for loop in _loops(trial) if loop.start]
        if setting or max([registers_at_dots(trial) + SPARE_REGISTERS, *(x + BARRED for x in rotated)]) <= share:
            return trial
    return function


def _loops(function: Function) -> list[For]:
    """Those with several wgmma dots, all made on every iteration."""

    def qualifies(body: Block) -> bool:
        dots = body.find(Dot)
        are_asynchronous = all(dot in body.ops and dot.planned.instruction.reads_shared for dot in dots)
        # ptxas copies a product that is carried as it is, and may do so while it is in flight.
        is_carried = any(x.op in dots and is_zero(x.op.operands[2]) for x in map(_storage, body.yields))
        return (
            len(dots) > 1
            and are_asynchronous
            and not is_carried
            and not any(isinstance(op, Return) for op in body.walk())
        )

    return [op for op in function.body.find(For) if qualifies(op.blocks[0])]


def _gains_by_rotation(loop: For) -> bool:
    first, *_, last = (op for op in loop.blocks[0].ops if isinstance(op, Dot))
    body = loop.blocks[0]
    return not loop.rotates and _starts_afresh(first, body) and not _starts_afresh(last, body)


def _starts_afresh(dot: Op, body: Block) -> bool:
    """Whether it needs no tile that the loop computes."""
    computed = [x for x in dot.operands[:2] if not x.type.shared and (x.op in body.ops or x in body.args)]
    return is_zero(dot.operands[2]) and not computed


class _Unfuser(Rewriter):
    """An fp8 dot is added to its sum afterwards, so that addition can wait too."""

    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.dots = {op for loop in _loops(source) for op in loop.blocks[0].ops if isinstance(op, Dot)}

    def visit(self, op: Op) -> None:
        if op not in self.dots or op.operands[0].dtype.size > 1 or is_zero(op.operands[2]):
            return self.copy(op)
        b, (left, right, total), type_, layout = self.b, map(self.get, op.operands), op.result.type, op.result.layout
        zero = b.value(Broadcast([b.const(0, F32)], dims=()), type_, layout)
        product = b.value(op.with_operands([left, right, zero]), type_, layout)
        return self.define(op.result, b.value(Elementwise([total, product], "add"), type_, layout))


class _Scheduler:
    """Keeps the block's order as far as it can. A dot is finished only when nothing else can go on."""

    def __init__(self, body: Block) -> None:
        self.body = body
        self.waits: dict[Op, DotWait] = {op: _dot_wait(op) for op in body.ops if isinstance(op, Dot)}
        self.needs: dict[Op, set[Op]] = {}
        self._find_needs()

    def run(self, hoists: bool) -> None:
        waiting = self._hoisted() if hoists else list(self.body.ops)
        flying: list[DotWait] = []
        placed: dict[Op, None] = {}
        while waiting or flying:
            if op := next((op for op in _next_phase(waiting) if placed.keys() >= self.needs[op]), None):
                waiting.remove(op)
                flying += [self.waits[op]] if op in self.waits else []
            else:
                op = wait = flying.pop(0)
                wait.pending = len(flying)
            placed[op] = None
        self.body.ops = list(placed)

    def _find_needs(self) -> None:
        body = self.body
        own = {*body.ops, *self.waits.values()}
        filled = {views.buffer_of(op.operands[0]) for op in body.walk() if isinstance(op, Write | Copy)}
        changes: dict[Hashable, set[Op]] = defaultdict(set)
        reads: dict[Hashable, set[Op]] = defaultdict(set)
        for op in body.ops:
            self.needs[op] = {value.op for value in op.inputs()} & own - {op}
            for place, is_change in _touches(op, bool(filled)):
                self.needs[op] |= (changes[place] | (reads[place] if is_change else set())) - {op}
                (changes if is_change else reads)[place].add(self.waits.get(op, op))
        sums = {x for x, y in zip(body.args[1:], body.yields, strict=True) if isinstance(_storage(y).op, DotWait)}
        for dot, wait in self.waits.items():
            later = body.ops[body.ops.index(dot) + 1 :]
            # The next iteration's operand is made once this one's has been read, or it would need registers of its own.
            if (operand := _storage(dot.operands[0])) in body.args:
                maker = _storage(body.yields[body.args.index(operand) - 1]).op
                if maker in later:
                    self.needs[maker].add(wait)
            # Nor is a tile spread out of small ones before the product that it will meet is there. And ptxas would
            # wait for this dot before any work on the sum that another one left on the iteration before.
            for op in (x for x in later if isinstance(x, Elementwise)) if _starts_afresh(dot, body) else ():
                sources = [_storage(operand) for operand in op.operands]
                if all(x.type.elements < op.result.type.elements for x in sources) or sums.intersection(sources):
                    self.needs[op].add(wait)

    def _hoisted(self) -> list[Op]:
        """The block's operations, with the dots that need only their buffers ahead of all others."""
        first: dict[Op, None] = {}
        for dot in self.waits:
            group, work = set(), [dot]
            while work:
                group.add(op := work.pop())
                work += self.needs.get(op, set()) - group
            is_light = all(isinstance(op, Wait | Clip | View | Broadcast) or _is_scalar(op) for op in group - {dot})
            if is_light and _starts_afresh(dot, self.body):
                first |= {op: None for op in self.body.ops if op in group}
        return list(first | dict.fromkeys(self.body.ops))


def _dot_wait(dot: Dot) -> DotWait:
    """Takes over the dot's result. It reads the dot's operands too, as those are in use until then."""
    result, flying = dot.result, replace(dot.result)
    dot.results, dot.in_flight = [flying], True
    result.op = DotWait([flying, *dot.operands[:2]], span=dot.span, results=[result])
    return result.op


def _storage(value: Value) -> Value:
    return look_through(value, "broadcast", "permute")


def _is_scalar(op: Op) -> bool:
    return bool(op.results) and not op.blocks and not op.result.shape and not views.views_of(op)


def _next_phase(waiting: list[Op]) -> Iterator[Op]:
    """The operations that may go next. A dot or a wait overtakes only releases, and nothing overtakes a dot."""
    for position, op in enumerate(waiting):
        is_fence = isinstance(op, Dot | Wait)
        if not is_fence or all(isinstance(other, Release) for other in waiting[:position]):
            yield op
        if isinstance(op, Dot):
            return


def _touches(op: Op, fills: bool) -> Iterator[tuple[Hashable, bool]]:
    """The places that an operation touches, and whether it changes each. The producer's stages are apart from all."""
    for inner in op.walk():
        is_change = inner.effect == "writes"
        for view in views.views_of(inner):
            slot = view.op.operands[0]
            is_handed = view.made_by(View).ahead is None and slot.constant is None
            if is_handed or fills or is_change:
                yield slot if is_handed else "shared", is_change
        if isinstance(inner, TensorAccess) and inner.tensor.writable:
            yield "global", is_change
