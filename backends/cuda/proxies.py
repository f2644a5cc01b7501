"""Places the async-proxy fences, without which wgmma and TMA are not ordered with a thread's own accesses.

write @p; barrier; dot(@p, @vt)    ->    write @p; barrier fences=True; dot(@p, @vt)
read @bias; release @bias          ->    read @bias; release @bias, fences=True
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.dataflow import Dataflow, Facts, Stage
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.ops import Barrier, Copy, Dot, Extract, Read, Release, TmaStore, Wait, Write
from ckdsl.ir.views import buffer_of, views_of


def fence_proxies(function: Function, context: Context) -> Function:
    """The first barrier after such a write has a fence, and so has the release of a buffer that the waves read."""
    read = {buffer_of(op.operands[0]) for op in function.body.walk() if isinstance(op, Read | Extract)}
    for release in function.body.find(Release):
        release.fences = buffer_of(release.operands[0]) in read
    _UnfencedWrites(function).run(function.body, {})
    return function


class _UnfencedWrites(Dataflow):
    def __init__(self, function: Function) -> None:
        engines = [
            op
            for op in function.body.walk()
            if isinstance(op, Dot | TmaStore) or (isinstance(op, Copy) and op.engine == "tma")
        ]
        self.watched = {Stage(buffer_of(view), None) for op in engines for view in views_of(op)}

    def step(self, op: Op, facts: Facts, block: Block) -> Facts:
        if isinstance(op, Barrier):
            op.fences |= bool(facts)
            return {}
        if isinstance(op, Write) or (isinstance(op, Wait) and op.engine == "direct"):
            stage = Stage(buffer_of(op.operands[0]), None)
            return {**facts, (stage, None): 0} if any(map(stage.may_overlap, self.watched)) else facts
        return facts
