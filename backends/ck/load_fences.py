"""Keeps a tile's loads in flight together, where no loop of dots hides them.

    x = load a[i]               x = load a[i]; fence
    y = exp x           ->      y = exp x

To save registers, LLVM may start a tile's last loads only when it has used the first, and so wait for memory twice.
If a load is a prefetch, its loop also ends with a fence, or LLVM would copy its registers early, and wait for it there.
"""

from __future__ import annotations

from collections.abc import Iterator

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import registers_of
from ckdsl.backends.ck.ops import Fence
from ckdsl.ir.nodes import Block, Function
from ckdsl.ir.ops import Dot, For, Load

MOST_REGISTERS = 64  # more loads than that have enough in flight anyway, and might spill


def fence_loads(function: Function, context: Context) -> Function:
    loops = [loop.body for loop in function.body.find(For) if not loop.body.find(Dot)]
    groups = [(body, [op for op in body.ops if isinstance(op, Load) and op.result.shape]) for body in loops]
    for block, loads in groups + [(function.body, loads) for loads in _started_together(function.body)]:
        if 0 < sum(registers_of(op.result) for op in loads) <= MOST_REGISTERS:
            block.ops.insert(block.ops.index(loads[-1]) + 1, Fence([], span=loads[-1].span))
            if any(op.result in block.yields for op in loads):
                block.ops.append(Fence([], span=loads[-1].span))
    return function


def _started_together(block: Block) -> Iterator[list[Load]]:
    """The loads up to each first use of one. A loop or a branch is a fence already."""
    loads: list[Load] = []
    for op in block.ops:
        if op.blocks:
            loads = []
        elif any(x.op in loads for x in op.operands):
            yield loads
            loads = []
        if isinstance(op, Load) and op.result.shape:
            loads.append(op)
