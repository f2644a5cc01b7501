"""One instruction while it is being bound: its fields, and a record of what its semantics turn out to use."""

from __future__ import annotations

from dataclasses import dataclass

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.faults import Unsupported
from ckdsl.backends.emulator.core.operation import Operation, Run
from ckdsl.backends.emulator.core.syntax import Instruction, Operand, parse_fields
from ckdsl.backends.emulator.core.targets import Target
from ckdsl.backends.emulator.isa.names import canonical


@dataclass
class Statement:
    instruction: Instruction
    target: Target
    vector_registers: int
    has_scratch: bool
    indexed: str  # the operands that M0 displaces, between s_set_gpr_idx_on and s_set_gpr_idx_off

    def __post_init__(self) -> None:
        instruction = self.instruction
        unit = "vector" if instruction.text.startswith("v_") else "scalar"
        self.operation = Operation(instruction.address, instruction.address + instruction.size, unit)
        self._asked: set[str] = set()
        first, _, self.partner = instruction.text.partition(" :: ")  # RDNA can issue two instructions as one
        self.turn_to(first)

    def turn_to(self, text: str) -> None:
        self.mnemonic, self.operands, self._modifiers = parse_fields(text)
        self.name = canonical(self.mnemonic)

    def modifier(self, name: str) -> str | None:
        """A modifier's text: empty for a flag, None if it is absent. One that nobody asks for is an error."""
        self._asked.add(name)
        return self._modifiers.get(name)

    def flag(self, *names: str) -> bool:
        self._asked.update(names)
        return any(name in self._modifiers for name in names)

    def number(self, name: str, default: int = 0) -> int:
        text = self.modifier(name)
        return default if text is None else int(text, 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list such as `op_sel:[1,0]`, padded to four entries."""
        text = self.modifier(name)
        given = [int(item) for item in text.strip("[]").split(",")] if text else []
        return given + [default] * (4 - len(given))

    def ignore_modifiers(self) -> None:
        self._asked.update(self._modifiers)

    def reads(self, operand: Operand, half: int | None = None) -> None:
        self.operation.reads |= registers.halves(operand.register_set, half)

    def writes(self, operand: Operand, half: int | None = None) -> None:
        self.operation.writes |= registers.halves(operand.register_set, half)
        if half is not None:
            self.keeps(operand)

    def keeps(self, operand: Operand) -> None:
        """Say that some of a register's old value may survive."""
        self.operation.keeps |= operand.register_set

    def finish(self, run: Run) -> Operation:
        if unknown := sorted(self._modifiers.keys() - self._asked):
            raise Unsupported(f"{self.mnemonic} is not modelled with '{unknown[0]}'")
        self.operation.finish(run)
        if self.operation.touches >> (registers.SCALARS + self.vector_registers):
            raise Unsupported("it names a register beyond those that the kernel declares")
        return self.operation
