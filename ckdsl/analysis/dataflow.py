"""A forward analysis over scheduled IR, of facts about the stages of buffers."""

from __future__ import annotations

from typing import NamedTuple

from ckdsl.ir.nodes import Block, Buffer, Op, Value, View
from ckdsl.ir.ops import For, If, PersistentLoop, Return, WarpSpecialize
from ckdsl.ir.views import buffer_of


class Stage(NamedTuple):
    """A buffer's stage, by the iteration that it serves relative to the running one; None for any stage."""

    buffer: Buffer
    ahead: int | None

    @classmethod
    def of(cls, view: Value) -> Stage:
        return cls(buffer_of(view), view.made_by(View).ahead)

    def may_overlap(self, other: Stage) -> bool:
        a, b = self.buffer, other.buffer
        if a is b:
            return self.ahead is None or other.ahead is None or (self.ahead - other.ahead) % a.stages == 0
        return a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes


# (what the fact is about, its kind) -> a number. Where paths meet, every fact survives with its smallest number.
Facts = dict[tuple[Stage | str, object], int]


class Dataflow:
    def step(self, op: Op, facts: Facts, block: Block) -> Facts:
        """The facts after an operation without blocks. It is called again whenever those before it have changed."""
        raise NotImplementedError

    def run(self, block: Block, facts: Facts) -> Facts:
        for op in list(block.ops):
            if isinstance(op, For | PersistentLoop):
                facts = self._loop(op, facts)
            elif isinstance(op, WarpSpecialize):
                facts = self.run(op.blocks[1], facts)
            elif isinstance(op, If):
                facts = _join(*(self.run(side, facts) for side in op.blocks))
            else:
                facts = {} if isinstance(op, Return) else self.step(op, facts, block)
        return facts

    def _loop(self, loop: For | PersistentLoop, entry: Facts) -> Facts:
        facts = entry
        while True:
            back = _moved_on(self.run(loop.blocks[0], facts), loop, leaving=False)
            if (updated := _join(facts, back)) == facts:
                return _moved_on(_join(entry, back), loop, leaving=True)
            facts = updated


def _moved_on(facts: Facts, loop: For | PersistentLoop, leaving: bool) -> Facts:
    """The facts as the loop's next iteration sees them, or as what follows the loop does."""
    if isinstance(loop, PersistentLoop):  # the next program inherits pending accesses to buffers, but not to tensors
        return {key: number for key, number in facts.items() if isinstance(key[0], Stage)}
    parts: list[Facts] = []
    for (subject, kind), number in facts.items():
        if isinstance(subject, Stage) and subject.buffer in loop.rotates and subject.ahead is not None:
            subject = Stage(subject.buffer, None if leaving else (subject.ahead - 1) % subject.buffer.stages)
        parts.append({(subject, kind): number})
    return _join(*parts)


def _join(*parts: Facts) -> Facts:
    joined: Facts = {}
    for facts in parts:
        for key, number in facts.items():
            joined[key] = min(number, joined.get(key, number))
    return joined
