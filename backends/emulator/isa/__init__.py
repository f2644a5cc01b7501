"""The instruction set: turns one line of disassembly into an `Operation`."""

from __future__ import annotations

from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.isa import alu, control, lanes, lds, matrix, memory
from ckdsl.backends.emulator.isa.statement import Statement

# Each family returns None for an instruction that is not its own.
_FAMILIES = (alu.bind, control.bind, lanes.bind, matrix.bind, lds.bind, memory.bind)


def bind(statement: Statement) -> Operation:
    for family in _FAMILIES:
        if run := family(statement):
            return statement.finish(run)
    raise Unsupported(f"{statement.instruction.mnemonic} is not modelled")
