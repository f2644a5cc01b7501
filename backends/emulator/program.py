"""A code object's instructions, each bound to its semantics when it is first reached."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from ckdsl.backends.emulator.code_object import CodeObject
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.core.registers import AGPR
from ckdsl.backends.emulator.core.syntax import Instruction
from ckdsl.backends.emulator.core.targets import TARGETS
from ckdsl.backends.emulator.isa import bind
from ckdsl.backends.emulator.isa.statement import Statement
from ckdsl.errors import ArgumentError


class Program:
    def __init__(self, code: CodeObject) -> None:
        if code.arch not in TARGETS:
            raise ArgumentError(f"the emulator does not know {code.arch}; it runs {', '.join(TARGETS)}")
        self.target = TARGETS[code.arch]
        self.operations: dict[int, Operation] = {}
        kernels = code.kernels.values()
        self.vector_registers = max(AGPR + kernel.agprs if kernel.agprs else kernel.vgprs for kernel in kernels)
        self._has_scratch = any(kernel.scratch_bytes or kernel.dynamic_stack for kernel in kernels)
        self._instructions: dict[int, Instruction] = {}
        self._indexed: dict[int, str] = {}
        indexing = ""
        for instruction in code.instructions():
            self._instructions[instruction.address] = instruction
            # The compiler keeps indexing mode within straight-line code, so it can be read off the listing.
            if instruction.text.startswith("s_set_gpr_idx_o"):
                indexing = instruction.text.partition("gpr_idx(")[2].removesuffix(")")
            elif indexing:
                self._indexed[instruction.address] = indexing

    def instruction(self, address: int) -> Instruction:
        if address not in self._instructions:
            raise Unsupported(f"there is no instruction at {address:#x}")
        return self._instructions[address]

    def text(self, address: int) -> str:
        return self._instructions[address].text if address in self._instructions else "(not code)"

    def bind(self, address: int) -> Operation:
        instruction, indexed = self.instruction(address), self._indexed.get(address, "")
        statement = Statement(instruction, self.target, self.vector_registers, self._has_scratch, indexed)
        self.operations[address] = bind(statement)
        return self.operations[address]


_PROGRAMS: WeakKeyDictionary[CodeObject, Program] = WeakKeyDictionary()


def program_of(code: CodeObject) -> Program:
    """The code object's program, which lives as long as the code object does."""
    if code not in _PROGRAMS:
        _PROGRAMS[code] = Program(code)
    return _PROGRAMS[code]
