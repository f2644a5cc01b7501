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
from ckdsl.analysis.dependences import FILLS
from ckdsl.analysis.liveness import registers_at_dots, registers_of_dots
from ckdsl.ir import views
from ckdsl.ir.nodes import Block, Function, Op, Value, look_through
from ckdsl.ir.opcodes import OPCODES, is_elementwise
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
    has_producer = any(op.code == "warp_specialize" for op in function.body.walk())
    share = register_shares(function.waves, LEAST_REGISTERS * has_producer)[1]
    for rotates, hoists in ((True, True), (False, True), (False, False)):
        trial = _Unfuser(function).run()
        if rotates:
            trial = rotate_loops(trial, [loop for loop in _loops(trial) if _gains_by_rotation(loop)])
        for loop in _loops(trial):
            _Scheduler(loop.blocks[0]).run(hoists)
        rotated = [registers_of_dots(loop.blocks[0]) for loop in _loops(trial) if "start" in loop.attrs]
        if setting or max([registers_at_dots(trial) + SPARE_REGISTERS, *(x + BARRED for x in rotated)]) <= share:
            return trial
    return function


def _loops(function: Function) -> list[Op]:
    """Those with several wgmma dots, all made on every iteration."""

    def qualifies(body: Block) -> bool:
        dots = [op for op in body.walk() if op.code == "dot"]
        are_asynchronous = all(dot in body.ops and dot.attrs["plan"].instruction.reads_shared for dot in dots)
        # ptxas copies a product that is carried as it is, and may do so while it is in flight.
        is_carried = any(x.op in dots and is_zero(x.op.operands[2]) for x in map(_storage, body.yields))
        return (
            len(dots) > 1 and are_asynchronous and not is_carried and not any(op.code == "return" for op in body.walk())
        )

    return [op for op in function.body.walk() if op.code == "for" and qualifies(op.blocks[0])]


def _gains_by_rotation(loop: Op) -> bool:
    first, *_, last = (op for op in loop.blocks[0].ops if op.code == "dot")
    body = loop.blocks[0]
    return not loop.attrs.get("rotates") and _starts_afresh(first, body) and not _starts_afresh(last, body)


def _starts_afresh(dot: Op, body: Block) -> bool:
    """Whether it needs no tile that the loop computes."""
    computed = [x for x in dot.operands[:2] if not x.type.shared and (x.op in body.ops or x in body.args)]
    return is_zero(dot.operands[2]) and not computed


class _Unfuser(Rewriter):
    """An fp8 dot is added to its sum afterwards, so that addition can wait too."""

    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.dots = {op for loop in _loops(source) for op in loop.blocks[0].ops if op.code == "dot"}

    def visit(self, op: Op) -> None:
        if op not in self.dots or op.operands[0].dtype.size > 1 or is_zero(op.operands[2]):
            return self.copy(op)
        b, (left, right, total), type_, layout = self.b, map(self.get, op.operands), op.result.type, op.result.layout
        zero = b.value("broadcast", [b.const(0, F32)], type_, layout, dims=())
        product = b.value("dot", [left, right, zero], type_, layout, **op.attrs)
        return self.define(op.result, b.value("add", [total, product], type_, layout))


class _Scheduler:
    """Keeps the block's order as far as it can. A dot is finished only when nothing else can go on."""

    def __init__(self, body: Block) -> None:
        self.body = body
        self.waits = {op: _dot_wait(op) for op in body.ops if op.code == "dot"}
        self.needs: dict[Op, set[Op]] = {}
        self._find_needs()

    def run(self, hoists: bool) -> None:
        waiting = self._hoisted() if hoists else list(self.body.ops)
        flying: list[Op] = []
        placed: dict[Op, None] = {}
        while waiting or flying:
            if op := next((op for op in _next_phase(waiting) if placed.keys() >= self.needs[op]), None):
                waiting.remove(op)
                flying += [self.waits[op]] if op in self.waits else []
            else:
                op = flying.pop(0)
                op.attrs["pending"] = len(flying)
            placed[op] = None
        self.body.ops = list(placed)

    def _find_needs(self) -> None:
        body = self.body
        own = {*body.ops, *self.waits.values()}
        filled = {views.buffer_of(op.operands[0]) for op in body.walk() if op.code in FILLS}
        changes: dict[Hashable, set[Op]] = defaultdict(set)
        reads: dict[Hashable, set[Op]] = defaultdict(set)
        for op in body.ops:
            self.needs[op] = {value.op for value in op.inputs()} & own - {op}
            for place, is_change in _touches(op, bool(filled)):
                self.needs[op] |= (changes[place] | (reads[place] if is_change else set())) - {op}
                (changes if is_change else reads)[place].add(self.waits.get(op, op))
        sums = {x for x, y in zip(body.args[1:], body.yields, strict=True) if _storage(y).op.code == "dot_wait"}
        for dot, wait in self.waits.items():
            later = body.ops[body.ops.index(dot) + 1 :]
            # The next iteration's operand is made once this one's has been read, or it would need registers of its own.
            if (operand := _storage(dot.operands[0])) in body.args:
                maker = _storage(body.yields[body.args.index(operand) - 1]).op
                if maker in later:
                    self.needs[maker].add(wait)
            # Nor is a tile spread out of small ones before the product that it will meet is there. And ptxas would
            # wait for this dot before any work on the sum that another one left on the iteration before.
            for op in filter(is_elementwise, later) if _starts_afresh(dot, body) else ():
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
            is_light = all(op.code in ("wait", "clip", "view", "broadcast") or _is_scalar(op) for op in group - {dot})
            if is_light and _starts_afresh(dot, self.body):
                first |= {op: None for op in self.body.ops if op in group}
        return list(first | dict.fromkeys(self.body.ops))


def _dot_wait(dot: Op) -> Op:
    """Takes over the dot's result. It reads the dot's operands too, as those are in use until then."""
    result, flying = dot.result, replace(dot.result, facts={})
    dot.results, dot.attrs["in_flight"] = [flying], True
    result.op = Op("dot_wait", [flying, *dot.operands[:2]], {}, dot.span, [result])
    return result.op


def _storage(value: Value) -> Value:
    return look_through(value, "broadcast", "permute")


def _is_scalar(op: Op) -> bool:
    return bool(op.results) and not op.blocks and not op.result.shape and not views.views_of(op)


def _next_phase(waiting: list[Op]) -> Iterator[Op]:
    """The operations that may go next. A dot or a wait overtakes only releases, and nothing overtakes a dot."""
    for position, op in enumerate(waiting):
        is_fence = op.code in ("dot", "wait")
        if not is_fence or all(other.code == "release" for other in waiting[:position]):
            yield op
        if op.code == "dot":
            return


def _touches(op: Op, fills: bool) -> Iterator[tuple[Hashable, bool]]:
    """The places that an operation touches, and whether it changes each. The producer's stages are apart from all."""
    for inner in op.walk():
        is_change = OPCODES[inner.code].effect == "writes"
        for view in views.views_of(inner):
            slot = view.op.operands[0]
            is_handed = view.op.attrs["ahead"] is None and slot.constant is None
            if is_handed or fills or is_change:
                yield slot if is_handed else "shared", is_change
        if "tensor" in inner.attrs and inner.attrs["tensor"].writable:
            yield "global", is_change
