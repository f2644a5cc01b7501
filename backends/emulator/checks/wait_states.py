"""Finds pairs of instructions that have too few wait states between them.

The hardware leaves some dependences unchecked, and the program must part their two ends. On CDNA an instruction is
one wait state of 4 cycles, and `s_nop N` is N + 1. A few are more, as they cannot be that quick: a branch that is
taken, a swap of lanes, and an MFMA that waits for the one before. On RDNA only VALU instructions count, `v_nop` too.

Where a manual and LLVM's hazard recognizer differ, the table has the smaller count, since code from both sides runs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ckdsl.backends.emulator.checks.roles import Role, Uses, uses_of
from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.operation import Operation
from ckdsl.backends.emulator.core.syntax import NAMED_OPERANDS, Instruction
from ckdsl.backends.emulator.core.targets import Target

# A number of wait states, or one each for an earlier MFMA of 2, 4, 8 and 16 passes.
Count: TypeAlias = int | tuple[int, int, int, int]
_PASSES = (2, 4, 8, 16)
_TAKEN_BRANCH = 4  # wait states, at the least
_COLUMNS = ("gfx90a", "gfx942", "gfx950", "RDNA")

# fmt: off
_RULES: tuple[tuple[Role, Role, Count, Count, Count, Count], ...] = (
    # The manuals' "Manually inserted wait states".
    # first                 second                CDNA2  3  4  RDNA
    (Role.SETREG,           Role.GETREG,          2,     2, 2, 0),
    (Role.SETREG,           Role.SETREG,          2,     2, 2, 0),
    (Role.SALU_WRITES,      Role.IMPLICIT_M0,     1,     1, 1, 0),
    (Role.VALU_WRITES_SGPR, Role.VMEM_READS_SGPR, 5,     5, 5, 0),
    (Role.VALU_WRITES_SGPR, Role.LANE_SELECT,     4,     4, 4, 0),
    (Role.VALU_WRITES_SGPR, Role.LANE_EXEC,       0,     4, 4, 0),
    (Role.VALU_WRITES_SGPR, Role.DIV_FMAS,        4,     4, 4, 0),
    (Role.VALU_WRITES_SGPR, Role.CONSTANT,        0,     2, 2, 0),
    (Role.VALU_WRITES_SGPR, Role.DPP,             5,     5, 5, 0),  # EXEC
    (Role.VALU_WRITES_SGPR, Role.PERMLANE,        0,     0, 4, 1),  # EXEC
    (Role.VALU_WRITES,      Role.DPP,             2,     2, 2, 0),
    (Role.VALU_WRITES,      Role.PERMLANE,        0,     0, 2, 0),
    (Role.VALU_WRITES,      Role.READLANE,        0,     1, 1, 0),
    (Role.PART_WRITES,      Role.VALU_READS,      0,     1, 1, 0),
    (Role.TRANS_WRITES,     Role.NON_TRANS_READS, 0,     1, 1, 0),
    (Role.WIDE_STORE,       Role.VALU_WRITES,     1,     2, 2, 0),

    # Their "Dependency resolution", for matrix instructions and dot products.
    # first                 second             CDNA2           CDNA3           CDNA4           RDNA
    (Role.VALU_WRITES,      Role.MATRIX_READS, 2,              2,              2,              0),
    (Role.VALU_WRITES_SGPR, Role.MATRIX_READS, 4,              4,              4,              0),  # EXEC
    (Role.DOT_WRITES,       Role.VALU_READS,   3,              3,              3,              0),
    (Role.DOT_WRITES,       Role.VALU_WRITES,  3,              3,              3,              0),
    (Role.DOT_WRITES,       Role.MEMORY_READS, 3,              3,              3,              0),
    (Role.XDL_WRITES,       Role.SAME_SRC_C,   0,              (2, 0, 0, 0),   (2, 0, 0, 0),   0),
    (Role.XDL_WRITES,       Role.XDL_SRC_C,    (2, 4, 8, 16),  (3, 5, 9, 17),  (4, 6, 10, 18), 0),
    (Role.XDL_WRITES,       Role.SGEMM_SRC_C,  0,              (3, 5, 9, 17),  (3, 6, 10, 18), 0),
    (Role.XDL_WRITES,       Role.DGEMM_SRC_C,  (3, 5, 9, 17),  (3, 5, 9, 17),  (3, 6, 10, 18), 0),
    (Role.XDL_WRITES,       Role.SRC_AB,       (5, 7, 11, 19), (5, 7, 11, 19), (5, 8, 12, 20), 0),
    (Role.XDL_WRITES,       Role.VALU_READS,   (5, 7, 11, 19), (5, 7, 11, 19), (5, 8, 12, 20), 0),
    (Role.XDL_WRITES,       Role.VALU_WRITES,  (5, 7, 11, 19), (5, 7, 11, 19), (5, 8, 12, 20), 0),
    (Role.XDL_WRITES,       Role.MEMORY_READS, (5, 7, 11, 19), (5, 7, 11, 19), (5, 8, 12, 20), 0),
    (Role.XDL_SRC_C,        Role.VALU_WRITES,  (1, 3, 7, 15),  (1, 3, 7, 15),  (1, 3, 7, 15),  0),
    (Role.SGEMM_WRITES,     Role.SAME_SRC_C,   0,              (2, 0, 0, 0),   (2, 0, 0, 0),   0),
    (Role.SGEMM_WRITES,     Role.SGEMM_SRC_C,  0,              (2, 4, 8, 16),  (2, 4, 8, 16),  0),
    (Role.SGEMM_WRITES,     Role.DGEMM_SRC_C,  0,              (2, 4, 8, 16),  (2, 4, 8, 16),  0),
    (Role.SGEMM_WRITES,     Role.SRC_AB,       0,              (4, 6, 10, 18), (4, 6, 10, 18), 0),
    (Role.SGEMM_WRITES,     Role.VALU_READS,   0,              (4, 6, 10, 18), (4, 6, 10, 18), 0),
    (Role.SGEMM_WRITES,     Role.VALU_WRITES,  0,              (4, 6, 10, 18), (4, 6, 10, 18), 0),
    (Role.SGEMM_WRITES,     Role.MEMORY_READS, 0,              (4, 6, 10, 18), (4, 6, 10, 18), 0),
    (Role.DGEMM_WRITES,     Role.SGEMM_SRC_C,  0,              9,              17,             0),
    (Role.DGEMM_WRITES,     Role.DGEMM_SRC_C,  9,              9,              17,             0),
    (Role.DGEMM_WRITES,     Role.SRC_AB,       11,             11,             19,             0),
    (Role.DGEMM_WRITES,     Role.VALU_READS,   11,             11,             19,             0),
    (Role.DGEMM_WRITES,     Role.VALU_WRITES,  11,             11,             11,             0),
    (Role.DGEMM_WRITES,     Role.MEMORY_READS, 18,             18,             18,             0),
    (Role.WMMA_WRITES,      Role.SRC_AB,       0,              0,              0,              1),
)
# fmt: on
MOST_WAIT_STATES = 20  # that any rule asks for


class Hazard(NamedTuple):
    earlier: int
    address: int
    message: str
    missing: int


@dataclass(slots=True, eq=False)
class _Step:
    """An instruction, with what it asks of those that follow."""

    address: int
    uses: Uses
    touches: int
    overwrites: int
    length: int  # in wait states
    busy: int  # the passes for which it holds the matrix unit
    demands: list[tuple[Role, Role, int]]  # its rules, each with its count
    guards: int  # the registers that they are about
    reach: int  # their largest count


class Recent(NamedTuple):
    """What a wave is still too close to."""

    # Each instruction, with its registers that nothing has written since, and the wait states that have passed.
    steps: tuple[tuple[_Step, int, int], ...] = ()
    next_address: int = 0  # a wave that goes on anywhere else has taken a branch


class WaitStates:
    """The checks of one program. Each straight run is examined once for each way of coming to it.

    `is_strict` counts as the manuals do, with no credit for a taken branch, a busy matrix unit or an early result.
    """

    def __init__(self, target: Target, is_strict: bool = False) -> None:
        self._target, self._is_strict = target, is_strict
        self._steps: dict[int, _Step] = {}
        self._runs: dict[tuple[Recent, int, int, frozenset[int]], tuple[Recent, list[Hazard]]] = {}
        column = _COLUMNS.index(target.name if target.generation == 9 else "RDNA")
        self._rules: dict[tuple[Role, int], list[tuple[Role, Role, int]]] = {}
        for first, second, *counts in _RULES:
            count = counts[column]
            for passes, needed in zip(_PASSES, (count,) * 4 if isinstance(count, int) else count, strict=True):
                if needed:
                    self._rules.setdefault((first, passes), []).append((first, second, needed))

    def follow(
        self, recent: Recent, start: int, end: int, skip: frozenset[int], run: Iterable[tuple[Instruction, Operation]]
    ) -> tuple[Recent, list[Hazard]]:
        """What is recent after a run, and the run's hazards. `run` is read only if the rest is new."""
        key = (recent, start, end, skip)
        if (known := self._runs.get(key)) is None:
            steps = (self._steps.get(line.address) or self._step(line, operation) for line, operation in run)
            jumped = self._target.generation == 9 and not self._is_strict and start != recent.next_address
            known = self._runs[key] = _examine(recent, _TAKEN_BRANCH - 1 if jumped else 0, steps, end)
        return known

    def _step(self, instruction: Instruction, operation: Operation) -> _Step:
        uses = uses_of(instruction, operation, self._target)
        demands: list[tuple[Role, Role, int]] = []
        touches = guards = 0
        for role, used in uses.roles.items():
            touches |= used
            if used and (rules := self._rules.get((role, uses.passes))):
                demands += rules
                guards |= used
        reach = max([needed for _, _, needed in demands], default=0)
        overwrites, length = registers.whole(operation.writes), _length(instruction, self._target)
        busy = uses.passes if Role.XDL_WRITES in uses.roles else 0
        if self._is_strict:
            uses.parts, length, busy = 1, length if instruction.mnemonic == "s_nop" else min(length, 1), 0
        step = _Step(instruction.address, uses, touches, overwrites, length, busy, demands, guards, reach)
        self._steps[step.address] = step
        return step


def _length(instruction: Instruction, target: Target) -> int:
    if target.generation > 9:
        return int(instruction.text.startswith("v_"))
    if instruction.text.startswith("s_nop"):
        return 1 + (instruction.word & 15)
    return 2 if instruction.text.startswith(("v_permlane16_swap", "v_permlane32_swap")) else 1  # these take 8 cycles


def _examine(recent: Recent, jump: int, steps: Iterable[_Step], end: int) -> tuple[Recent, list[Hazard]]:
    window = [(earlier, live, passed + jump) for earlier, live, passed in recent.steps]
    hazards = []
    for step in steps:
        stall = max([0, *(earlier.busy - 1 - passed for earlier, _, passed in window)]) if step.busy else 0
        length = stall + step.length
        still = []
        for earlier, live, passed in window:
            if live & step.touches and (hazard := _between(earlier, step, live, passed)):
                hazards.append(hazard)
            if passed + length < earlier.reach and (live := live & ~step.overwrites):
                still.append((earlier, live, passed + length))
        if step.reach:
            still.append((step, step.guards, step.length - 1))
        window = still
    return Recent(tuple(window), end) if window else Recent(), hazards


def _between(earlier: _Step, later: _Step, live: int, passed: int) -> Hazard | None:
    """The broken rule that asks for most, so that what a report calls for is enough."""
    chained = earlier.uses.gives is not None and earlier.uses.gives == later.uses.takes
    roles = later.uses.chained if chained else later.uses.roles
    hazard, most = None, passed
    for first, second, needed in earlier.demands:
        if needed > most and (clash := roles.get(second, 0) & earlier.uses.roles[first] & live):
            last = 1 << clash.bit_length() - 1
            if first is Role.XDL_WRITES and second in (Role.VALU_READS, Role.VALU_WRITES):
                needed -= _lead(earlier.uses, last)
            if needed > most:
                message = f"{first} {_name(last)}, and then {second} it: {needed} needed, {passed} present"
                hazard, most = Hazard(earlier.address, later.address, message, needed - passed), needed
    return hazard


def _lead(mfma: Uses, register: int) -> int:
    """How many passes before its last an MFMA writes one register of its result.

    The manuals give one count for the whole result. AITER's kernels start on its first registers just this much sooner.
    """
    result = mfma.roles[Role.XDL_WRITES]
    behind = result.bit_length() - register.bit_length()
    return behind * mfma.parts // result.bit_count()


def _name(register: int) -> str:
    named = (name for name, operand in NAMED_OPERANDS.items() if operand.register_set & register)
    return next(named, registers.first_name(register))
