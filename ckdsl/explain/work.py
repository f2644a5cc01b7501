"""Which unit of a multiprocessor each scheduled operation keeps busy, and for how many cycles at its peak rate.

An operation is known by what it touches, so a new one needs no entry here.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, TypeGuard

from ckdsl.ir.nodes import Block, Op
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.ops import Copy, Dot, DotWait, For, If, NextStage, Read, Return, TensorAccess, Write
from ckdsl.ir.registers import count
from ckdsl.ir.shared import bank_cycles
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.layout.buffers import as_served, coordinates_of, vectors_of
from ckdsl.targets import Target

Unit = Literal["global", "shared", "matrix", "vector", "sync"]
UNITS: dict[Unit, str] = {
    "global": "global memory",
    "shared": "shared memory",
    "matrix": "matrix units",
    "vector": "vector units",
    "sync": "waits",
}
# These only rename registers.
_FREE = ("broadcast", "permute", "pad", "bitcast", "view")


def unit_of(op: Op) -> Unit | None:
    """None for scalar work, control, and what costs nothing."""
    tiles = [value for value in [*op.operands, *op.results] if value.layout]
    if op.blocks or op.code in _FREE or isinstance(op, Return):
        return None
    if isinstance(op, Dot):
        return "vector" if op.planned.instruction.kind == "fma" else "matrix"
    if isinstance(op, TensorAccess):
        return "global" if tiles or views_of(op) else None
    stays = op.effect == "writes"
    if isinstance(op, DotWait | NextStage):
        return "sync" if tiles else None
    if views_of(op) and tiles:
        return "shared"
    if stays:
        return "sync"
    return "vector" if tiles else None


def is_innermost(op: Op) -> TypeGuard[For]:
    return isinstance(op, For) and not any(isinstance(inner, For) for inner in op.blocks[0].walk())


def is_fetch(op: Op) -> bool:
    """Whether it only brings a tile nearer to its users."""
    return isinstance(op, Write | Copy) or op.effect == "reads"


@dataclass
class Work:
    cycles: Counter[Unit] = field(default_factory=Counter)  # global memory's are at the cache's rate
    traffic: Counter[str] = field(default_factory=Counter)  # bytes, by tensor

    def __add__(self, other: Work) -> Work:
        return Work(self.cycles + other.cycles, self.traffic + other.traffic)


class Meter:
    """Counts the work of a whole workgroup."""

    def __init__(self, target: Target, waves: int) -> None:
        self.target, self.waves = target, waves
        self.op, self.bank_cycles = cache(self._op), cache(self._bank_cycles)

    def block(self, block: Block) -> Work:
        return sum(map(self.op, block.ops), Work())

    def usual_side(self, branch: Op) -> Block:
        """A branch that only chooses between values is a short cut, as round a mask. Any other guards real work."""
        inside = [op for side in branch.blocks for op in side.walk()]
        guards = any(unit_of(op) not in (None, "vector") or isinstance(op, For) for op in inside)
        staying = [side for side in branch.blocks if not any(isinstance(op, Return) for op in side.ops)]

        def weight(side: Block) -> tuple[bool, int]:
            return any(isinstance(op, For) for op in side.walk()), self.block(side).cycles.total()

        return (max if guards else min)(staying or branch.blocks, key=weight)

    def _bank_cycles(self, op: Op) -> tuple[int, int]:
        """What one wave's `read` or `write` takes, and what it would take with no conflicts."""
        view = op.operands[0]
        offsets = buffer_of(view).layout.offsets(coordinates_of(op, self.target.lanes))
        vectors, size = vectors_of(op, offsets), view.dtype.size
        nbytes, starts = vectors.width * size, vectors.starts(offsets.shape[1])
        offsets, banks = as_served(op, offsets, nbytes, self.target)
        least = math.ceil(self.target.lanes * max(nbytes // 4, 1) / banks)
        return sum(bank_cycles(offsets[:, r] * size, nbytes, banks) for r in starts), least * len(starts)

    def _op(self, op: Op) -> Work:
        """A loop's is left out."""
        if isinstance(op, If):
            return self.block(self.usual_side(op))
        work, unit, rates = Work(), unit_of(op), self.target.rates
        tiles = [value for value in [*op.results, *op.operands] if value.shape]
        if unit is None or unit == "sync":
            return work
        if isinstance(op, Dot):
            plan, (a, b) = op.planned, op.operands[:2]
            work.cycles[unit] = rates.dot_cycles(plan, a.shape[1])
            # Each warpgroup reads its own part of `a`, and for each of its repeats its part of `b`.
            reads = {a: plan.wave_grid[1] * plan.repeats[1], b: plan.wave_grid[0] * plan.repeats[0]}
            nbytes = sum(reads.get(view, 1) * view.type.elements * view.dtype.size for view in views_of(op))
            work.cycles["shared"] = nbytes // rates.shared_rate
        elif isinstance(op, TensorAccess):
            nbytes = work.traffic[op.tensor.name] = tiles[0].type.elements * tiles[0].dtype.size
            work.cycles[unit] = math.ceil(nbytes / rates.cache_rate)
            work.cycles["shared"] = nbytes // rates.shared_rate if views_of(op) else 0
        elif isinstance(op, Read | Write):
            work.cycles[unit] = self.waves * self.bank_cycles(op)[0] * 4 * self.target.banks // rates.shared_rate
        else:
            layout = max((tile.distribution for tile in tiles if tile.layout), key=lambda layout: layout.size)
            elements = layout.size * count(layout.waves) * self.target.lanes
            special = rates.special_lanes if op.code in OPCODES and OPCODES[op.code].is_special else rates.vector_lanes
            work.cycles[unit] = math.ceil(elements / (rates.shared_rate // 4 if unit == "shared" else special))
        return work
