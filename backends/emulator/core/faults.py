"""What the emulator reports about a kernel that misbehaves."""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NoReturn

from ckdsl.errors import KernelError, Span

Locate = Callable[[int], Span | None]


class Kind(StrEnum):
    MISSING_WAIT = "missing wait"
    WAIT_STATES = "too few wait states"
    LDS_RACE = "LDS race"
    UNFINISHED_READ = "unfinished LDS read"
    OUT_OF_BOUNDS = "out of bounds"
    LDS_OUT_OF_BOUNDS = "LDS out of bounds"
    UNINITIALISED = "uninitialised value"
    BARRIER = "unmatched barrier"
    RUNAWAY = "runaway loop"
    UNKNOWN_INSTRUCTION = "unknown instruction"
    TRAP = "trap"


class Fault(KernelError):
    """A fault or hazard, found while one wave ran one instruction."""

    kind: Kind
    address: int  # as the disassembly prints it
    instruction: str
    workgroup: tuple[int, int, int]
    wave: int  # within its workgroup
    other_address: int | None  # the earlier instruction of a hazard


class Trap(Fault):
    """The kernel ran `s_trap`, as a failed assertion does."""


class Unsupported(Exception):
    """An instruction, or one use of it, is not modelled. The machine turns this into a `Fault`."""


class Reporter:
    """Knows where the machine is, so that any part of it can raise a complete `Fault`."""

    def __init__(self, text: Callable[[int], str], locate: Locate | None, allow: Collection[Kind]) -> None:
        self.address = 0
        self.workgroups: list[tuple[int, int, int]] = []  # those of the running batch
        self.waves_per_workgroup = 1
        self.warnings: dict[tuple[Kind, int], Fault] = {}
        self._text = text
        self._locate = locate or (lambda _address: None)
        self._allow = allow

    def hazard(self, kind: Kind, message: str, row: int, other: int | None = None) -> None:
        """Report something that the run can survive. `row` is the wave's place in the batch."""
        if kind not in self._allow:
            raise self._fault(kind, message, row, other)
        if (kind, self.address) not in self.warnings:
            self.warnings[kind, self.address] = self._fault(kind, message, row, other)

    def fatal(self, kind: Kind, message: str, row: int) -> NoReturn:
        raise self._fault(kind, message, row, None)

    def _fault(self, kind: Kind, message: str, row: int, other: int | None) -> Fault:
        fault = (Trap if kind is Kind.TRAP else Fault)(f"{kind}: {message}", self._locate(self.address))
        slot, fault.wave = divmod(int(row), self.waves_per_workgroup)
        fault.kind = kind
        fault.address = self.address
        fault.instruction = self._text(self.address)
        fault.workgroup = self.workgroups[slot]
        fault.other_address = other
        place = f"wave {fault.wave} of workgroup {fault.workgroup}"
        fault.notes.append(f"{place} was at {fault.address:#x}: {fault.instruction}")
        if other is not None:
            span = self._locate(other)
            source = f" ({span})" if span else ""
            fault.notes.append(f"the earlier access was at {other:#x}{source}: {self._text(other)}")
        return fault
