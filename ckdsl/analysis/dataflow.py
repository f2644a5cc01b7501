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
            if isinstance(op, For):
                facts = self._loop(op, facts)
            elif isinstance(op, PersistentLoop):
                facts = self._programs(op, facts)
            elif isinstance(op, WarpSpecialize):
                facts = self.run(op.blocks[1], facts)
            elif isinstance(op, If):
                facts = _join(*(self.run(side, facts) for side in op.blocks))
            else:
                facts = {} if isinstance(op, Return) else self.step(op, facts, block)
        return facts

    def _programs(self, loop: Op, facts: Facts) -> Facts:
        """A persistent workgroup's next program inherits pending accesses to shared memory, but not to tensors."""
        while True:
            left = {key: age for key, age in self.run(loop.blocks[0], facts).items() if isinstance(key[0], Stage)}
            if (updated := _join(facts, left)) == facts:
                return facts
            facts = updated

    def _loop(self, loop: For, entry: Facts) -> Facts:
        rotating = loop.rotates

        def moved(facts: Facts, leaving: bool) -> Facts:
            parts: list[Facts] = []
            for (subject, kind), number in facts.items():
                if isinstance(subject, Stage) and subject.buffer in rotating and subject.ahead is not None:
                    subject = Stage(subject.buffer, None if leaving else (subject.ahead - 1) % subject.buffer.stages)
                parts.append({(subject, kind): number})
            return _join(*parts)

        facts = entry
        while (updated := _join(facts, back := moved(self.run(loop.blocks[0], facts), leaving=False))) != facts:
            facts = updated
        return moved(_join(entry, back), leaving=True)


def _join(*parts: Facts) -> Facts:
    joined: Facts = {}
    for facts in parts:
        for key, number in facts.items():
            joined[key] = min(number, joined.get(key, number))
    return joined
