"""An instruction made ready to run: a closure, and the facts that the machine and its checks need about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import TypeAlias

from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.waves import Waves


class Queue(Enum):
    """Where a memory instruction stays until it is waited for."""

    VECTOR = auto()  # vmcnt or loadcnt
    LDS = auto()  # lgkmcnt or dscnt
    SCALAR = auto()  # lgkmcnt or kmcnt


class Event(StrEnum):
    BARRIER = "s_barrier"
    BARRIER_SIGNAL = "s_barrier_signal"
    BARRIER_WAIT = "s_barrier_wait"
    END = "s_endpgm"
    TRAP = "s_trap"


# What running an instruction asks of the machine: nothing, an event, or the address that each wave goes to.
Outcome: TypeAlias = Event | Array | None
Run: TypeAlias = Callable[[Waves], Outcome]


@dataclass(slots=True)
class Operation:
    """Its facts are filled in while the instruction is bound."""

    address: int
    next_address: int
    unit: str  # the class that it is counted under
    reads: int = 0  # a set of half registers, as is `writes`
    writes: int = 0
    keeps: int = 0  # registers whose old value may show through the result even with every lane on
    queues: tuple[Queue, ...] = ()
    waits: dict[Queue, int] | None = None
    local: bool = False  # whether it may touch LDS or scratch
    polls: bool = False  # an atomic on global memory that gives a value, with which a wave may wait for another

    # Set once by `finish`, because the machine tests them at every step.
    run: Run = field(init=False)
    uses: int = field(init=False)
    inputs: int = field(init=False)
    outputs: int = field(init=False)
    touches: int = field(init=False)
    scalars: list[int] = field(init=False)
    vectors: list[int] = field(init=False)

    def finish(self, run: Run) -> None:
        self.run = run
        self.uses = self.reads | self.writes
        self.inputs = registers.whole(self.reads) | self.keeps
        self.outputs = registers.whole(self.writes) | self.keeps
        self.touches = self.inputs | self.outputs
        self.scalars = registers.scalars_in(self.touches)
        self.vectors = registers.vectors_in(self.touches)
