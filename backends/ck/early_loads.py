"""Starts a load together with the one before it, outside loops, so that the two wait for memory once.

    x = load a[i]; write @x, x; ...         x = load a[i]; w = load b[:]
    w = load b[:]                    ->     write @x, x; ...

LLVM does so itself, but never across the barrier that a write to shared memory brings. A load that passes a dot stops
there: the dot hides it, and any earlier it would delay that dot's operands in other workgroups.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.backends.ck.occupancy import UNCOUNTED_REGISTERS
from ckdsl.ir.nodes import Block, Const, Function, Op
from ckdsl.ir.ops import Arange, Broadcast, Copy, Dot, Elementwise, For, Load, Return, Wait, Write
from ckdsl.ir.types import cdiv
from ckdsl.transforms.reload import can_reload

MOST_REGISTERS = 32  # for the loads that one block starts early


def start_loads_early(function: Function, context: Context) -> Function:
    def resident() -> int:
        return context.target.resident(peak_registers(function) + UNCOUNTED_REGISTERS, 0, function.waves)

    block, usual, spare = function.body, resident(), MOST_REGISTERS
    for load in [op for op in block.ops if can_reload(op) and op.result.shape]:
        width = context.vector_width(load)
        registers = load.result.distribution.size // width * cdiv(width * load.result.dtype.size, 4)
        if registers <= spare and (early := _reordered(block, load)):
            block.ops, before = early, block.ops
            if resident() < usual:
                block.ops = before
            else:
                spare -= registers
    return function


def _reordered(block: Block, load: Load) -> list[Op] | None:
    """With the load and its index arithmetic moved up, if that takes it past a barrier or a dot."""
    end = start = block.ops.index(load)
    moving, needed = list[Op]([load]), {x.op for x in load.operands}
    is_hidden = False
    for op in reversed(block.ops[:end]):
        if op in needed and isinstance(op, Const | Arange | Broadcast | Elementwise):
            moving.insert(0, op)
            needed.update(x.op for x in op.operands)
        elif op in needed or any(map(_stops_a_load, op.walk())) or (is_hidden and isinstance(op, Write | Wait)):
            break
        is_hidden |= isinstance(op, Dot)
        start -= 1
    passed = [op for op in block.ops[start:end] if op not in moving]
    if not any(isinstance(x, Write | Wait | Dot) for op in passed for x in op.walk()):
        return None
    return [*block.ops[:start], *moving, *passed, *block.ops[end + 1 :]]


def _stops_a_load(op: Op) -> bool:
    """It is held through no loop, and keeps its place in memory's queue."""
    return isinstance(op, For | Return) or (isinstance(op, Load | Copy) and bool(op.tile.shape))
