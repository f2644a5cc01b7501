"""Follows the control flow of scheduled IR with no data, as the race check and `explain` both do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ckdsl.ir.host import OPERATIONS
from ckdsl.ir.nodes import Block, Buffer, Const, Op, Value
from ckdsl.ir.ops import For, If, NextStage


class Walker(ABC):
    """Computes the scalars that choose stages and guard copies. A subclass decides the branches and the trip counts."""

    programs = 1  # that a persistent workgroup runs

    def __init__(self, trip_counts: dict[Value, int]) -> None:
        """`trip_counts` has the values that stand for those which only a launch would know."""
        self.numbers: dict[Value, Any] = dict(trip_counts)
        self.iterations: dict[For, int] = {}  # of the enclosing loops, outermost first
        self._assumed, self._stages = set(trip_counts), dict[Buffer, int]()

    @abstractmethod
    def side(self, branch: Op) -> Block: ...

    def trip_count(self, loop: For) -> int:
        return int(self.numbers[loop.operands[0]])

    def enters(self, op: Op) -> bool:
        return True

    def walk(self, block: Block) -> Iterator[Op]:
        """Each operation that runs, apart from those with blocks. Its results are known when it is given."""
        for op in block.ops:
            if not op.blocks:
                self._evaluate(op)
                yield op
            elif not self.enters(op):
                continue
            elif isinstance(op, For):
                yield from self._loop(op)
            elif isinstance(op, If):
                yield from self.walk(side := self.side(op))
                self.assign(op.results, side.yields)
            else:
                for _ in range(self.programs):
                    yield from self.walk(op.blocks[0])

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        pairs = zip(targets, sources, strict=True)
        self.numbers |= {target: self.numbers.get(source) for target, source in pairs if target not in self._assumed}

    def _loop(self, loop: For) -> Iterator[Op]:
        counter, *carried = loop.body.args
        self.assign(carried, loop.operands[1:])
        for iteration in range(loop.start, self.trip_count(loop)):
            self.numbers[counter] = self.iterations[loop] = iteration
            yield from self.walk(loop.body)
            self.assign(carried, loop.body.yields)
        self.iterations.pop(loop, None)
        self.assign(loop.results, carried)

    def _evaluate(self, op: Op) -> None:
        if isinstance(op, Const):
            self.numbers[op.result] = op.value
        elif isinstance(op, NextStage):
            buffer = op.buffer
            self.numbers[op.result] = self._stages[buffer] = (self._stages.get(buffer, -1) + 1) % buffer.stages
        elif op.code in ("add", "mod", "lt") and op.result not in self._assumed:
            a, b = map(self.numbers.get, op.operands)
            is_known = a is not None and b is not None and (op.code != "mod" or b)
            self.numbers[op.result] = OPERATIONS[op.code](a, b) if is_known else None
