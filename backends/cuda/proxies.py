"""Places the async-proxy fences, without which wgmma and TMA are not ordered with a thread's own accesses.

write @p; barrier; dot(@p, @vt)    ->    write @p; barrier fences=True; dot(@p, @vt)
read @bias; release @bias          ->    read @bias; release @bias, fences=True
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.dataflow import Dataflow, Facts, Stage
from ckdsl.ir.nodes import Block, Function, Op
from ckdsl.ir.ops import Barrier, Copy, Dot, Extract, PingPong, Read, Release, Return, TmaStore, Wait, Write
from ckdsl.ir.views import buffer_of, views_of


def fence_proxies(function: Function, context: Context) -> Function:
    """The first barrier after such a write has a fence. So has the release of a buffer that the waves read."""
    _UnfencedWrites(function).run(function.body, {})
    read = {buffer_of(op.operands[0]) for op in function.body.walk() if isinstance(op, Read | Extract)}
    for block in function.blocks():
        for release in [op for op in block.ops if isinstance(op, Release) and buffer_of(op.operands[0]) in read]:
            _fence(release, block)
    return function


def _fence(release: Release, block: Block) -> None:
    """A fence stalls the wave, so the release shares a later one, unless the wave may wait for the producer first."""
    position = block.ops.index(release)
    for later, op in enumerate(block.ops[position + 1 :], position + 1):
        if isinstance(op, Barrier) and op.fences:
            block.ops.insert(later, block.ops.pop(position))
            return
        if any(isinstance(inner, Wait | PingPong | Return) for inner in op.walk()):
            break
    release.fences = True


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
