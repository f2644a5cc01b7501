"""Loop rerolling, for a long dot that has no matrix instruction. Unrolled, it takes the C++ compiler many seconds.

    c = dot(read @a[:, 0:4], read @b[0:4], c)             for k in range(16):
    c = dot(read @a[:, 4:8], read @b[4:8], c)      ->         c = dot(read @a[:, 0:4] + 4k, read @b[0:4] + 256k, c)
    ...

It runs last, so every other pass sees a dot's steps as it sees those of a matrix instruction.
"""

from __future__ import annotations

import itertools

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Block, Function, Op, Value, users
from ckdsl.ir.ops import Dot, For, Read
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import Data
from ckdsl.ir.views import buffer_of
from ckdsl.layout.buffers import coordinates_of

MOST_UNROLLED = 1024  # multiply-adds in a lane
LEAST_ITERATION = 128  # the same, to hide an iteration's reads


def is_long(dot: Dot) -> bool:
    return dot.planned.instruction.kind == "fma" and _multiply_adds(dot) > MOST_UNROLLED


def roll_dots(function: Function, context: Context) -> Function:
    roller = _Roller(function)
    return roller.run() if roller.chains else function


class _Roller(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.users = users(source.body)
        # By the last dot of its whole iterations: one iteration's dots, their number, and how far each operand moves.
        self.chains: dict[Op, tuple[list[Dot], int, list[int]]] = {}
        for block in source.blocks():
            for chain in self._chains(block):
                if sum(map(_multiply_adds, chain)) > MOST_UNROLLED and (rolled := _period(chain)):
                    self.chains[chain[len(rolled[0]) * rolled[1] - 1]] = rolled

    def _chains(self, block: Block) -> list[list[Dot]]:
        """Dots that only add to each other, with no write or barrier between their first read and their end."""
        chains: list[list[Dot]] = []
        for _, run in itertools.groupby(block.ops, lambda op: op.effect == "writes" or bool(op.blocks)):
            ops, before = list(run), None
            for dot in ops:
                if isinstance(dot, Dot) and dot.planned.instruction.kind == "fma":
                    if not all(isinstance(factor.op, Read) and factor.op in ops for factor in dot.factors):
                        continue
                    if before is None or dot.acc is not before.result or len(self.users[dot.acc]) > 1:
                        chains.append([])
                    chains[-1].append(before := dot)
        return chains

    def visit(self, op: Op) -> None:
        """The earlier steps are copied too, and dropped as unused."""
        if op not in self.chains:
            return self.copy(op)
        b, (dots, iterations, shifts) = self.b, self.chains[op]
        loop = b.loop(For([b.const(iterations), self.get(dots[0].acc)], "k", is_rolled=True))
        with b.inside(loop.body):
            k, total = loop.body.args
            for dot in dots:
                factors = [self._read(x, b.apply("mul", k, n)) for x, n in zip(dot.factors, shifts, strict=True)]
                total = b.value(dot.with_contracted(factors, total), total.type, total.layout)
            loop.body.yields = [total]
        return self.define(op.result, loop.result)

    def _read(self, factor: Value, shift: Value) -> Value:
        read = factor.op.with_operands([self.get(factor.op.operands[0]), shift])
        return self.b.value(read, factor.type, factor.layout)


def _multiply_adds(dot: Dot) -> int:
    return dot.planned.c.size * dot.depth


def _period(chain: list[Dot]) -> tuple[list[Dot], int, list[int]] | None:
    """The fewest steps after which all the addresses have moved alike. A swizzle makes that more than one."""
    views = [[dot.factors[side].op.operands[0] for dot in chain] for side in (0, 1)]
    if any(len({(buffer_of(x), x.op.operands[0], x.type) for x in side}) > 1 for side in views):
        return None
    offsets = [np.stack([_offsets(dot.factors[side].op) for dot in chain]) for side in (0, 1)]
    for steps in range(1, len(chain) // 2 + 1):
        if steps * _multiply_adds(chain[0]) >= LEAST_ITERATION:
            shifts = [np.unique(side[steps:] - side[:-steps]) for side in offsets]
            if all(len(shift) == 1 for shift in shifts):
                return chain[:steps], len(chain) // steps, [int(shift[0]) for shift in shifts]
    return None


def _offsets(read: Op) -> Data:
    return buffer_of(read.operands[0]).layout.offsets(coordinates_of(read))
