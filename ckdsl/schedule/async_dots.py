"""Splits each asynchronous dot into its issue and its wait, so that the pipeliner can put work between the two.

    s = dot(@q, @kt)    ->    t = dot(@q, @kt), in_flight; s = dot_wait(t)

Dots complete in order. So one that only adds to a sum may take that sum while it is in flight, as in CUTLASS's GEMM
main loop. Its wait then gives no value, and only tells when its buffers are free.
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.ir.nodes import Block, Function, Op, Value, is_zero, look_through, users
from ckdsl.ir.ops import Broadcast, Clip, Dot, DotWait, Elementwise, For, Load, Release, Wait
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.views import buffer_of, is_transpose, views_of
from ckdsl.schedule.warp_specialize import produced_buffers

FEWEST_STAGES = 3  # for a chain: one more stage is in use, and with fewer the producer would have none to fill


def issue_dots(function: Function, overlaps: bool) -> Function:
    used_by = users(function.body)
    chains: dict[Op, Value] = {}
    for loop in function.body.find(For):
        if not loop.may_end_early and (found := _chains(loop.body, used_by)):
            chains |= found
            loop.body.ops.sort(key=lambda op: isinstance(op, Release))  # after the waits, which follow each last dot
    dots = {dot for loop in overlapping_loops(function) for dot in loop.body.find(Dot)} if overlaps else set()
    return _Issuer(function, chains, dots).run() if chains or dots else function


def overlapping_loops(function: Function) -> list[For]:
    """Those with several asynchronous dots, all made on every iteration."""

    def qualifies(body: Block) -> bool:
        dots = body.find(Dot)
        are_asynchronous = all(dot in body.ops and dot.planned.instruction.reads_shared for dot in dots)
        # ptxas copies a product that is carried as it is, and may do so while it is in flight.
        is_carried = any(isinstance(x.op, Dot) and is_zero(x.op.acc) for x in map(storage, body.yields))
        is_computed_ahead = any(op.staging and op.staging.prefetch and not isinstance(op, Load) for op in body.ops)
        return len(dots) > 1 and are_asynchronous and not (is_carried or is_computed_ahead)

    return [loop for loop in function.body.find(For) if qualifies(loop.body) and not loop.may_end_early]


def storage(value: Value) -> Value:
    """The tile whose registers hold it."""
    return look_through(value, "broadcast", "permute")


def is_independent(dot: Dot, body: Block) -> bool:
    """Whether it needs no tile that the loop computes."""
    computed = [x for x in dot.factors if not x.type.shared and (x.op in body.ops or x in body.args)]
    return is_zero(dot.acc) and not computed


def _chains(body: Block, used_by: dict[Value, list[Op]]) -> dict[Op, Value]:
    """If the loop does nothing with shared memory but accumulate from the producer's buffers: each dot's final sum."""
    ends: dict[Op, Value] = {}
    for value, end in zip(body.args[1:], body.yields, strict=True):
        path = []
        while len(used_by[value]) == 1 and (user := used_by[value][0]) in body.ops:
            if not (is_transpose(user) or (isinstance(user, Dot) and len(views_of(user)) == 2)):
                break
            path.append(user)
            value = user.result
        if value is end and len(used_by[end]) == 1:
            ends |= {op: end for op in path if isinstance(op, Dot) and not op.factors[0].dtype.is_fp8}
    others = [op for op in body.walk() if (views_of(op) or isinstance(op, Dot)) and op not in ends]
    buffers = produced_buffers(body)
    passing = [op for op in body.ops if isinstance(op, Wait | Clip | Release) and buffer_of(op.operands[0]) in buffers]
    return ends if others == passing and min((x.stages for x in buffers), default=0) >= FEWEST_STAGES else {}


class _Issuer(Rewriter):
    def __init__(self, source: Function, chains: dict[Op, Value], dots: set[Dot]) -> None:
        super().__init__(source)
        self.chains, self.dots = chains, dots

    def visit(self, op: Op) -> None:
        if isinstance(op, Dot) and op in self.chains:
            self.copy(replace(op, in_flight=True, chained=True))
        elif isinstance(op, Dot) and op in self.dots:
            self._split(op)
        else:
            self.copy(op)
        if factors := [x for dot, end in self.chains.items() if end.op is op for x in dot.operands[:2]]:
            self.b.emit(DotWait([self.get(op.result), *map(self.get, factors)]))

    def _split(self, dot: Dot) -> None:
        """An fp8 dot is added to its sum afterwards, so that addition can wait too."""
        b, (*factors, total), type_, layout = self.b, map(self.get, dot.operands), dot.result.type, dot.result.layout
        adds = factors[0].dtype.is_fp8 and not is_zero(total)
        start = b.value(Broadcast([b.const(0, type_.dtype)], ()), type_, layout) if adds else total
        issued = b.value(replace(dot.with_operands([*factors, start]), in_flight=True), type_, layout)
        issued.name = None if adds else dot.result.name
        product = b.value(DotWait([issued, *factors]), type_, layout)
        self.define(dot.result, b.value(Elementwise([total, product], "add"), type_, layout) if adds else product)
