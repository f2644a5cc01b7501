"""Which unit of a multiprocessor each scheduled operation keeps busy.

An operation is known by what it touches, so a new one needs no entry here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeGuard

from ckdsl.ir import shared
from ckdsl.ir.nodes import Block, Op
from ckdsl.ir.ops import Copy, Dot, DotWait, For, NextStage, Return, TensorAccess, Write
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
    return isinstance(op, For) and [loop for loop in op.walk() if isinstance(loop, For) and not loop.is_rolled] == [op]


def is_fetch(op: Op) -> bool:
    """Whether it only brings a tile nearer to its users."""
    return isinstance(op, Write | Copy) or op.effect == "reads"


def weight(block: Block) -> int:
    """The elements that its operations handle: enough to tell more work from less."""
    return sum(value.type.elements for op in block.walk() if unit_of(op) for value in [*op.operands, *op.results])


def usual_side(branch: Op) -> Block:
    """A branch that only chooses between values is a short cut, as round a mask. Any other guards real work."""
    inside = [op for side in branch.blocks for op in side.walk()]
    guards = any(unit_of(op) not in (None, "vector") or isinstance(op, For) for op in inside)
    staying = [side for side in branch.blocks if not any(isinstance(op, Return) for op in side.ops)]
    return (max if guards else min)(staying or branch.blocks, key=lambda side: (any(side.find(For)), weight(side)))


def bank_cycles(op: Op, target: Target) -> tuple[int, int]:
    """What one wave's `read` or `write` takes, and what it would take with no conflicts."""
    view = op.operands[0]
    offsets = buffer_of(view).layout.offsets(coordinates_of(op, target.lanes))
    vectors, size = vectors_of(op, offsets), view.dtype.size
    nbytes, starts = vectors.width * size, vectors.starts(offsets.shape[1])
    offsets, banks = as_served(op, offsets, nbytes, target)
    least = math.ceil(target.lanes * max(nbytes // 4, 1) / banks)
    return sum(shared.bank_cycles(offsets[:, r] * size, nbytes, banks) for r in starts), least * len(starts)


@dataclass(frozen=True)
class Region:
    """One iteration of a loop, in all the partitions that run it; or with no loop, a whole program."""

    title: str
    loops: tuple[Op, ...]
