"""Occupancy: the fewest and the most waves on a SIMD that LLVM is to leave registers for.

    waves 4, shared 51200 bytes     ->      waves 4, shared 51200 bytes, occupancy 2 to 2

The fewest makes LLVM save registers. The most stops it saving them for more waves than the LDS has room for.
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Dot
from ckdsl.ir.types import cdiv
from ckdsl.targets import SIMDS

UNCOUNTED_REGISTERS = 28  # addresses and temporaries


def choose_occupancy(function: Function, context: Context) -> Function:
    target, needed = context.target, peak_registers(function) + UNCOUNTED_REGISTERS
    most = max(2, cdiv(target.resident(0, function.shared_bytes, function.waves) * function.waves, SIMDS))
    # What `interleave` reads ahead may otherwise cost a third wave its place, by a few registers.
    wanted = min(most, 3) if target.risks_spills and function.body.find(Dot) else 2
    fewest = next((n for n in range(wanted, 1, -1) if needed <= target.most_registers(n * SIMDS)), 1)
    return replace(function, occupancy=(fewest, most))
