"""Occupancy: the fewest and the most waves on a SIMD that LLVM is to leave registers for.

    waves 4, shared 51200 bytes     ->      waves 4, shared 51200 bytes, occupancy 2 to 2

The fewest makes LLVM save registers. The most stops it saving them for more waves than the LDS has room for.
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.ir.nodes import Function
from ckdsl.ir.types import cdiv
from ckdsl.targets import SIMDS

SHARED_SIMD_REGISTERS = 228  # two waves have 256 each, of which addresses and temporaries take some


def choose_occupancy(function: Function, context: Context) -> Function:
    fewest = 2 if peak_registers(function) <= SHARED_SIMD_REGISTERS else 1
    most = cdiv(context.target.resident(0, function.shared_bytes, function.waves) * function.waves, SIMDS)
    return replace(function, occupancy=(fewest, max(2, most)))
