"""The operations that only the AMD passes make. A docstring starts with the operands."""

from __future__ import annotations

from typing import NamedTuple

from ckdsl.ir.nodes import Op
from ckdsl.ir.ops import Effect, Elementwise, ProgramId, Reduce
from ckdsl.ir.types import BOOL, I32, Type
from ckdsl.ir.verifier import RULES


class AnyLane(Op):
    """(a): whether any element that this wave holds is true. Only on this may a workgroup's waves branch apart."""

    is_rare: bool = True


class PackedCast(Elementwise, kw_only=True):
    """A narrowing cast of f32, on neighbouring registers at once."""

    registers: int
    signs_zero: bool = True  # otherwise a zero may come out positive
    of_powers: bool = False  # it rounds exponentials, which are never negative, and whose last bit is inexact anyway


class PackedSum(Reduce, kw_only=True):
    """(a): a sum of f32 whose terms are neighbouring registers, added to two partial sums."""

    code = "reduce"
    registers: int
    early: bool = False  # it is finished here, and not where it is needed


class Pace(NamedTuple):
    """An operation's instructions go evenly into so many slots from the first."""

    first: int
    slots: int
    registers: tuple[int, ...]  # at which they start, if the scheduler has chosen their order

    def __repr__(self) -> str:
        return f"{self.first}+{self.slots}"


class Interleave(Effect):
    """The operations that follow, one for each pace, run together. Those that are no instructions have none."""

    paces: tuple[Pace | None, ...]


class Priority(Effect):
    """Of this wave among its SIMD's, from 0 to 3."""

    level: int
    phase: bool = False  # it begins a phase, so nothing is interleaved across it


class Fence(Effect):
    """LLVM's scheduler moves only scalar instructions across it."""


class Division(Elementwise, kw_only=True):
    """(a, b): a quotient or a remainder of i32 scalars. The two come from one division."""

    through_f32: bool  # whenever both are small enough
    unsigned: bool = False  # a is not negative, and b is positive


class GridPosition(ProgramId):
    """(count, position): the position, which is known to be below the count and not negative."""


RULES[PackedCast] = lambda op: RULES[Elementwise](op) and op.result.distribution.size % op.registers == 0
RULES[PackedSum] = lambda op: RULES[Reduce](op) and op.operands[0].distribution.registers[0].size % op.registers == 0
RULES[Interleave] = lambda op: not op.operands and any(op.paces)
RULES[Priority] = lambda op: op.level in range(4)
RULES[Fence] = lambda op: not op.operands
RULES[Division] = lambda op: RULES[Elementwise](op) and op.result.type == Type(I32)
RULES[GridPosition] = RULES[ProgramId]
RULES[AnyLane] = lambda op: op.operands[0].dtype is BOOL and op.result.type == Type(BOOL)
