"""Keeps the tensor cores busy through a loop that only accumulates: a trip's dot is issued before the last one's ends.

So each trip waits for the dot of the trip before, and releases that trip's stages.
"""

from __future__ import annotations

from ckdsl.ir import views
from ckdsl.ir.nodes import Function, Op, Value, users
from ckdsl.ir.rewrite import Rewriter
from ckdsl.passes.context import Context

FEWEST_STAGES = 3  # one more stage is in use, and with fewer the producer would have none to fill
_HANDOVER = ("acquire", "copy", "wait", "clip", "dot", "release")


def chain_dots(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    chains = {op: chain for op in function.body.walk() if op.code == "for" and (chain := _chain(op, used_by))}
    return _Chainer(function, chains).run() if chains else function


def _chain(loop: Op, used_by: dict[Value, list[Op]]) -> tuple[Op, int] | None:
    """The loop's only dot, and the carried value that nothing else touches as the dot adds to it."""
    body = loop.blocks[0]
    touches = [op for op in body.walk() if views.views_of(op) or op.code == "return"]
    dots = [op for op in touches if op.code == "dot"]
    if len(dots) != 1 or dots[0] not in body.ops or len(views.views_of(dots[0])) != 2:
        return None
    handed_over = all(op.code in _HANDOVER and op in body.ops for op in touches)
    released = {views.buffer_of(op.operands[0]) for op in touches if op.code == "release"}
    copied = {views.buffer_of(op.operands[0]) for op in touches if op.code == "copy"}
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


class _Chainer(Rewriter):
    def __init__(self, source: Function, chains: dict[Op, tuple[Op, int]]) -> None:
        super().__init__(source)
        self.chains = chains

    def visit(self, op: Op) -> None:
        if op in self.chains:
            self._chain(op)
        else:
            self.copy(op)

    def _chain(self, loop: Op) -> None:
        """The loop also carries the slots of the trip before."""
        b, body, (trips, *initial) = self.b, loop.blocks[0], map(self.get, loop.operands)
        releases = [op for op in body.ops if op.code == "release"]
        new = b.loop(trips, [*initial, *[b.const(0)] * len(releases)], loop.attrs["name"])
        with b.inside(new.blocks[0]) as block:
            for old, arg in zip(body.args, block.args, strict=False):
                self.define(old, arg)
            for op in body.ops:
                if op not in releases:
                    self.copy(op, **({"chained": True} if op.code == "dot" else {}))
            self._release(releases, block.args[len(body.args) :], block.args[0])
            block.yields = [self.get(x) for x in [*body.yields, *(op.operands[0].op.operands[0] for op in releases)]]
        for old, result in zip(loop.results, new.results, strict=False):
            self.define(old, result)
        b.emit("end_chain", [new.results[self.chains[loop][1]]])
        self._release(releases, new.results[len(initial) :], trips)

    def _release(self, releases: list[Op], slots: list[Value], trips_done: Value) -> None:
        for op, slot in zip(releases, slots, strict=True):
            view = views.whole(self.b, views.buffer_of(op.operands[0]), slot, ahead=None)
            self.b.emit("release", [view, self.b.apply("lt", 0, trips_done)])
