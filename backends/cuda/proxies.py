"""Places the async-proxy fences, without which wgmma and TMA do not see a thread's writes to shared memory."""

from __future__ import annotations

from ckdsl.analysis.dataflow import Dataflow, Facts, Stage
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.ops import Barrier, Copy, Dot, TmaStore, Wait, Write
from ckdsl.ir.views import buffer_of, views_of


def fenced_barriers(function: Function) -> set[Op]:
    """Those that are the first after such a write."""
    analysis = _UnfencedWrites(function)
    analysis.run(function.body, {})
    return analysis.barriers


class _UnfencedWrites(Dataflow):
    def __init__(self, function: Function) -> None:
        engines = [
            op
            for op in function.body.walk()
            if isinstance(op, Dot | TmaStore) or (isinstance(op, Copy) and op.engine == "tma")
        ]
        self.watched = {Stage(buffer_of(view), None) for op in engines for view in views_of(op)}
        self.barriers: set[Op] = set()

    def step(self, op: Op, facts: Facts, block: Block) -> Facts:
        if isinstance(op, Barrier):
            self.barriers |= {op} if facts else set()
            return {}
        if isinstance(op, Write) or (isinstance(op, Wait) and op.engine == "direct"):
            stage = Stage(buffer_of(op.operands[0]), None)
            return {**facts, (stage, None): 0} if any(map(stage.may_overlap, self.watched)) else facts
        return facts
