"""Keeps one wgmma in flight through a GEMM's main loop, as CUTLASS does: each iteration waits for the dot before its
own.

for k:                                  for k:
    acc = dot(@a[s], @b[s], acc)            acc = dot(@a[s], @b[s], acc), accumulates_async
    release @a[s], @b[s]          ->        release the last iteration's stages
                                        dot_drain acc; release the last iteration's stages
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.ir import views
from ckdsl.ir.nodes import Function, Op, Value, users
from ckdsl.ir.ops import Copy, Dot, DotDrain, For, Release, Return
from ckdsl.ir.rewrite import Rewriter

FEWEST_STAGES = 3  # one more stage is in use, and with fewer the producer would have none to fill
_HANDOVER = ("acquire", "copy", "wait", "clip", "dot", "release")


def accumulate_async(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    loops = {op: found for op in function.body.find(For) if (found := _accumulation(op, used_by))}
    return _AsyncAccumulator(function, loops).run() if loops else function


def _accumulation(loop: Op, used_by: dict[Value, list[Op]]) -> tuple[Op, int] | None:
    """The loop's only dot, and the carried value that nothing else touches as the dot adds to it."""
    body = loop.blocks[0]
    touches = [op for op in body.walk() if views.views_of(op) or isinstance(op, Return)]
    dots = [op for op in touches if isinstance(op, Dot)]
    if len(dots) != 1 or dots[0] not in body.ops or len(views.views_of(dots[0])) != 2:
        return None
    handed_over = all(op.code in _HANDOVER and op in body.ops for op in touches)
    released = {views.buffer_of(op.operands[0]) for op in touches if isinstance(op, Release)}
    copied = {views.buffer_of(op.operands[0]) for op in touches if isinstance(op, Copy)}
    deep = released == copied and min((buffer.stages for buffer in released), default=0) >= FEWEST_STAGES
    if not (handed_over and deep and dots[0].operands[0].dtype.size == 2):
        return None
    for position, value in enumerate(body.args[1:]):
        path = []
        while len(used_by[value]) == 1 and ((user := used_by[value][0]) is dots[0] or views.is_transpose(user)):
            path.append(user)
            value = user.result
        if dots[0] in path and value is body.yields[position] and len(used_by[value]) == 1:
            return dots[0], position
    return None


class _AsyncAccumulator(Rewriter):
    def __init__(self, source: Function, loops: dict[For, tuple[Op, int]]) -> None:
        super().__init__(source)
        self.loops = loops

    def visit(self, op: Op) -> None:
        if isinstance(op, For) and op in self.loops:
            self._rewrite(op)
        else:
            self.copy(op)

    def _rewrite(self, loop: For) -> None:
        """The loop also carries the slots of the iteration before."""
        b, body, (iterations, *initial) = self.b, loop.blocks[0], map(self.get, loop.operands)
        releases = [op for op in body.ops if isinstance(op, Release)]
        new = b.loop(For([iterations, *initial, *[b.const(0)] * len(releases)], loop.name))
        with b.inside(new.blocks[0]) as block:
            for old, arg in zip(body.args, block.args, strict=False):
                self.define(old, arg)
            for op in body.ops:
                if op not in releases:
                    self.copy(replace(op, accumulates_async=True) if isinstance(op, Dot) else op)
            self._release(releases, block.args[len(body.args) :], block.args[0])
            block.yields = [self.get(x) for x in [*body.yields, *(op.operands[0].op.operands[0] for op in releases)]]
        for old, result in zip(loop.results, new.results, strict=False):
            self.define(old, result)
        b.emit(DotDrain([new.results[self.loops[loop][1]]]))
        self._release(releases, new.results[len(initial) :], iterations)

    def _release(self, releases: list[Release], slots: list[Value], iterations_done: Value) -> None:
        for op, slot in zip(releases, slots, strict=True):
            view = views.whole(self.b, views.buffer_of(op.operands[0]), slot, ahead=None)
            self.b.emit(Release([view, self.b.apply("lt", 0, iterations_done)]))
