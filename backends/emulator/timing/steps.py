"""What each instruction asks of a compute unit."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.core.syntax import Instruction, parse_fields
from ckdsl.backends.emulator.core.targets import Target
from ckdsl.backends.emulator.timing.chips import chip_of
from ckdsl.ir.types import cdiv

FETCH_BYTES = 32
_LOOK_BACK = 8  # instructions, after which any result of the vector unit is ready
_TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_")
_MATRIX = re.compile(r"_(\d+)x(\d+)x(\d+)(?:_\d+b)?_?[a-z]+(\d+)")


class Program(Protocol):
    target: Target
    operations: dict[int, Operation]

    def instruction(self, address: int) -> Instruction: ...

    def text(self, address: int) -> str: ...


class Unit(IntEnum):
    """In each slot a SIMD issues at most one instruction to each, all from different waves."""

    VECTOR = 0
    MATRIX = 1  # it is entered through the vector unit
    SCALAR = 2
    BRANCH = 3
    LDS = 4
    MEMORY = 5
    SCALAR_MEMORY = 6
    SEQUENCER = 7  # waits, barriers and hints, which need no unit


_UNITS = {"shuffle": Unit.LDS, "global": Unit.MEMORY, "scratch": Unit.MEMORY, "scalar load": Unit.SCALAR_MEMORY}
_UNITS |= dict.fromkeys(("wait", "barrier", "hint"), Unit.SEQUENCER)


@dataclass(slots=True)
class Step:
    operation: Operation
    name: str
    unit: Unit
    cycles: int  # for which it holds its unit, or as a nop its wave
    closes: int = 0  # the cycles for which a matrix instruction holds the vector unit too
    is_barred: bool = False  # from running under a matrix instruction
    fetch: int = 0  # its delay if it crosses a boundary
    producer: int = 0  # how many instructions back its latest operand is made, if that can delay it
    latency: int = 0  # of that operand
    priority: int | None = None  # that it gives its wave
    sent: int = 0  # bytes for each lane, from registers
    returned: int = 0


class Steps:
    """The steps of a program's straight runs of code."""

    def __init__(self, program: Program, skip: Collection[int]) -> None:
        self._program, self._skip, self._chip = program, skip, chip_of(program.target.name)
        self._before = {x.next_address: x for x in program.operations.values() if x.address not in skip}
        self._runs: dict[tuple[int, int], list[Step]] = {}

    def run(self, start: int, end: int) -> list[Step]:
        if (start, end) not in self._runs:
            self._runs[start, end], address = [], start
            while address != end:
                if address not in self._skip:
                    self._runs[start, end].append(self._step(self._program.operations[address]))
                address += self._program.instruction(address).size
        return self._runs[start, end]

    def _step(self, operation: Operation) -> Step:
        chip, text = self._chip, self._program.text(operation.address)
        unit = _UNITS.get(operation.unit) or Unit[operation.unit.upper()]
        step = Step(operation, text.partition(" ")[0], unit, chip.slot)
        if operation.address // FETCH_BYTES != (operation.next_address - 1) // FETCH_BYTES:
            step.fetch = chip.misaligned_fetch
        if unit is Unit.MATRIX:
            step.cycles, step.closes = self._matrix_cycles(text)
        elif unit is Unit.VECTOR:
            step.cycles, step.is_barred = self._vector_cycles(text), bool(re.match(chip.barred, step.name))
        elif unit in (Unit.LDS, Unit.MEMORY):
            step.sent, step.returned = (
                4 * len(registers.vectors_in(registers.whole(halves))) for halves in (operation.reads, operation.writes)
            )
        elif step.name == "s_nop":
            step.cycles *= int(text.split()[1], 0) + 1
        elif step.name == "s_setprio":
            step.priority = int(text.split()[1], 0) & 3
        self._find_producer(step)
        return step

    def _vector_cycles(self, text: str) -> int:
        usual = self._chip.transcendental if _TRANSCENDENTAL.match(text) else self._chip.vector
        return next((cycles for pattern, cycles in self._chip.slow.items() if re.match(pattern, text)), usual)

    def _matrix_cycles(self, text: str) -> tuple[int, int]:
        chip, lanes, (name, (result, *_), modifiers) = self._chip, self._program.target.lanes, parse_fields(text)
        shape = _MATRIX.search(name)
        assert shape
        *sizes, bits = map(int, shape.groups())
        blocks = max(result.count * lanes // (sizes[0] * sizes[1] * cdiv(bits, 32)), 1)
        rate = chip.multiply_adds["2" if "xf32" in name else str(cdiv(bits, 8))]
        rate *= 2 if "f8f6f4" in name and modifiers.get("cbsz") == modifiers.get("blgp") == "4" else 1  # both are fp4
        # An MFMA of an older, shorter shape makes as many passes as its successor.
        cycles = max(blocks * math.prod(sizes) // rate, max(sizes[0], 8) if "mfma" in name else 0)
        return cycles, min(chip.matrix_closed + chip.slot * (("f8f6f4" in name) + ("scale" in name)), cycles)

    def _find_producer(self, step: Step) -> None:
        """The hardware interlocks on the vector unit's results. The compiler's nops cover those of an MFMA."""
        chip, needed, earlier, worst = self._chip, step.operation.reads, step.operation, 0
        for distance in range(1, _LOOK_BACK + 1):
            if earlier.address not in self._before:
                return
            earlier = self._before[earlier.address]
            if earlier.unit == "vector" and earlier.writes & needed:
                latency = chip.to_scalar_latency if step.unit in (Unit.SCALAR, Unit.BRANCH) else chip.vector_latency
                latency += self._vector_cycles(self._program.text(earlier.address)) - chip.vector
                if latency - distance * chip.slot > worst:
                    step.producer, step.latency, worst = distance, latency, latency - distance * chip.slot
            needed &= ~earlier.writes
