"""Loop rotation: moves a loop's last dot, its *back*, into the next iteration, where it runs beside that one's *front*.

for j in 0..n: front(j); back(j)    ->    front(0); for j in 1..n: back(j - 1); front(j)
                                          back(n - 1)
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

from ckdsl.ir import views
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, users
from ckdsl.ir.opcodes import must_stay
from ckdsl.ir.ops import Clip, Dot, Elementwise, For, Release, TensorAccess, Wait
from ckdsl.ir.rewrite import Rewriter
from ckdsl.schedule.warp_specialize import produced_buffers

# These take no registers of their own, so the back makes its own and only their operands are carried.
_REMADE = ("const", "param", "view", "broadcast")


def rotate_loops(function: Function, loops: Sequence[Op]) -> Function:
    cuts = {loop: cut for loop in loops if (cut := _cut(loop.blocks[0]))}
    return _Rotator(function, cuts).run()


@dataclass(frozen=True)
class _Cut:
    front: list[Op]
    back: list[Op]
    crossing: list[Value]  # what the back takes from the front


def _buffers(op: Op) -> set[Buffer]:
    return {views.buffer_of(view) for inner in op.walk() for view in views.views_of(inner)}


def _cut(body: Block) -> _Cut | None:
    last = [op for op in body.ops if isinstance(op, Dot)][-1]
    read = _buffers(last)
    if not read <= produced_buffers(body).keys():
        return None
    back: list[Op] = [last]
    late = {last.result}
    for op in body.ops[body.ops.index(last) + 1 :]:
        if late.intersection(op.inputs()):
            if must_stay(op) or any(views.views_of(inner) or isinstance(inner, TensorAccess) for inner in op.walk()):
                return None
            back.append(op)
            late.update(op.results)

    used_by = users(body)
    for op in reversed(body.ops):
        scales_a_sum = (
            isinstance(op, Elementwise) and op.result.shape == last.result.shape and op.result not in last.operands
        )
        if scales_a_sum and set(op.operands) & set(body.args[1:]) and all(x in back for x in used_by[op.result]):
            back.append(op)
    arrivals = [op for op in body.ops if isinstance(op, Wait | Clip | Release) and _buffers(op) <= read]
    read_in_front = {buffer for op in body.ops if op not in (last, *arrivals) for buffer in _buffers(op)}
    back += [op for op in arrivals if isinstance(op, Release) or not _buffers(op) & read_in_front]

    wanted, remade = {*body.yields, *(value for op in back for value in op.inputs())}, []
    for op in reversed(body.ops):
        if op.code in _REMADE and op not in back and op.result in wanted:
            wanted = wanted - {op.result} | set(op.operands)
            remade.append(op)
    front = [op for op in body.ops if op not in back]
    made = [*body.args, *(value for op in front for value in op.results)]
    return _Cut(front, [op for op in body.ops if op in back or op in remade], [x for x in made if x in wanted])


class _Rotator(Rewriter):
    def __init__(self, source: Function, cuts: dict[Op, _Cut]) -> None:
        super().__init__(source)
        self.cuts = cuts
        # A tile that only the front reads is released before the last back, so that its successor comes sooner.
        self.early: dict[Op, list[Op]] = {loop: [] for loop in cuts}
        for block in (block for op in source.body.walk() for block in op.blocks):
            for loop in (op for op in block.ops if op in cuts):
                read = {buffer for op in cuts[loop].back for buffer in _buffers(op)}
                for op in block.ops[block.ops.index(loop) + 1 :]:
                    if not isinstance(op, Release):
                        break
                    self.early[loop] += [op] if views.buffer_of(op.operands[0]) not in read else []

    def visit(self, op: Op) -> None:
        if isinstance(op, For) and op in self.cuts:
            self._rotate(op, self.cuts[op])
        elif not any(op in releases for releases in self.early.values()):
            self.copy(op)

    def _rotate(self, loop: For, cut: _Cut) -> None:
        b, body, (iterations, *initial) = self.b, loop.blocks[0], map(self.get, loop.operands)

        def front(iteration: Value, carried: Sequence[Value]) -> list[Value]:
            return self._replay(cut.front, dict(zip(body.args, [iteration, *carried], strict=True)), cut.crossing)

        def back(crossing: Sequence[Value]) -> list[Value]:
            return self._replay(cut.back, dict(zip(cut.crossing, crossing, strict=True)), body.yields)

        with b.inside(Block()) as some:
            state = front(b.const(0), initial)
            b.span = loop.span
            rotated = b.loop(For([iterations, *state], loop.name))
            rotated.start = 1
            with b.inside(rotated.blocks[0]) as block:
                block.yields = front(block.args[0], back(block.args[1:]))
            for release in self.early[loop]:
                self.copy(release)
            some.yields = back(rotated.results)
        with b.inside(Block(yields=initial)) as none:
            for release in self.early[loop]:
                self.copy(release)
        b.span = loop.span
        for old, new in zip(loop.results, b.branch(b.apply("lt", 0, iterations), some, none).results, strict=True):
            self.define(old, new)

    def _replay(self, ops: list[Op], given: dict[Value, Value], wanted: list[Value]) -> list[Value]:
        outer, self.new = self.new, ChainMap(given, self.new)
        self.visit_all(ops)
        results = list(map(self.get, wanted))
        self.new = outer
        return results
