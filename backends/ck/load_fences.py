"""Keeps a tile's loads in flight together, in a loop that has no dot to hide them.

    x = load a[i]               x = load a[i]; fence
    y = exp x           ->      y = exp x

To save registers, LLVM may start a tile's last loads only when it has used the first, and so wait for memory twice.
If a load is a prefetch, the loop also ends with a fence, or LLVM would copy its registers early, and wait for it there.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import registers_of
from ckdsl.backends.ck.ops import Fence
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Dot, For, Load

MOST_REGISTERS = 64  # a loop that loads more has enough in flight anyway, and might spill


def fence_loads(function: Function, context: Context) -> Function:
    for body in [loop.body for loop in function.body.find(For) if not loop.body.find(Dot)]:
        loads = [op for op in body.ops if isinstance(op, Load) and op.result.shape]
        if loads and sum(registers_of(op.result) for op in loads) <= MOST_REGISTERS:
            body.ops.insert(body.ops.index(loads[-1]) + 1, Fence([], span=loads[-1].span))
            if any(op.result in body.yields for op in loads):
                body.ops.append(Fence([], span=loads[-1].span))
    return function
