"""Matrix instructions, and the layouts that a whole `dot` takes from one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ckdsl.ir.registers import Digit, Layout, count
from ckdsl.ir.types import SCALE_BLOCK, DType, cdiv, round_up


@dataclass(frozen=True)
class Instruction:
    """c[m, n] += a[m, k] @ b[k, n], by the waves of `c`."""

    kind: Literal["mfma", "wmma", "wgmma", "fma"]
    dtypes: tuple[DType, ...]  # of a and b. The layout of an e2m1 is that of its bytes.
    a: Layout
    b: Layout
    c: Layout
    rate: int  # multiply-adds for each cycle and wave: only to compare ways of doing one dot
    is_scaled: bool = False  # each lane also gives an e8m0 for a and one for b, so the order along k is the hardware's

    @property
    def size(self) -> int:
        """The bytes of an element of either operand."""
        return self.dtypes[0].size

    @property
    def m(self) -> int:
        return self.c.extents[0]

    @property
    def n(self) -> int:
        return self.c.extents[1]

    @property
    def k(self) -> int:
        return self.a.extents[1] * _span(self.dtypes[0])

    @property
    def waves(self) -> int:
        return count(self.c.waves)

    @property
    def reads_shared(self) -> bool:
        """Whether it takes b, and if need be a, straight from shared memory, in the hardware's order along k."""
        return self.kind == "wgmma"

    @property
    def repeats_halves(self) -> bool:
        """Whether both halves of a wave hold the same operands."""
        return self.kind == "wmma" and self.a.lanes[-1].dim is None

    def __str__(self) -> str:
        return f"{'scaled ' * self.is_scaled}{self.kind} {self.m}x{self.n}x{self.k}"


def _span(dtype: DType) -> int:
    return 8 * dtype.size // dtype.bits


@dataclass(frozen=True)
class DotPlan:
    """An instruction, repeated over waves and then over registers until it covers an m by n result.

    In `a`, each lane's registers run along k and then over the repeats along m; `b` mirrors that. In `c` they run
    through one instruction, then the repeats along m, then those along n. The order along k does not matter to the
    result as long as both operands share it, so each lane takes `run` neighbours at a time.
    """

    instruction: Instruction
    m: int
    n: int
    wave_grid: tuple[int, int]  # waves along m and along n, or for wgmma warpgroups. Triton calls it warpsPerCTA.
    run: int

    @property
    def repeats(self) -> tuple[int, int]:
        unit = self.instruction
        return cdiv(self.m, unit.m * self.wave_grid[0]), cdiv(self.n, unit.n * self.wave_grid[1])

    @property
    def granule(self) -> int:
        """The contraction's length must be a multiple of this."""
        unit = self.instruction
        return unit.k if unit.reads_shared or unit.is_scaled else max(unit.k, self.run * unit.k // unit.a.size)

    def depth(self, k: int) -> int:
        return round_up(k, self.granule)

    @cached_property
    def c(self) -> Layout:
        return self._repeated(self.instruction.c, (0, 1))

    def operand(self, index: int, k: int) -> Layout:
        """The layout of a (index 0), of b (1), or of their scales (2 and 3)."""
        unit, side = self.instruction, index % 2
        run, span = (self.run, _span(unit.dtypes[side])) if index < 2 else (1, SCALE_BLOCK)
        fragment, along_k, depth = (unit.a, unit.b)[side], 1 - side, self.depth(k) // span
        if not unit.reads_shared:
            lanes = tuple(replace(d, stride=run) if d.dim == along_k else d for d in fragment.lanes)
            fragment = Layout(2, (), lanes, (Digit(run, along_k, 1),))
        step = fragment.extents[along_k]
        deep = replace(fragment, registers=(*fragment.registers, Digit(depth // step, along_k, step)))
        return self._repeated(deep, (side,))

    def _repeated(self, unit: Layout, dims: tuple[int, ...]) -> Layout:
        extents = (self.instruction.m, self.instruction.n)
        wave_grid = [Digit(n, dim, extents[dim]) if dim in dims else Digit(n) for dim, n in enumerate(self.wave_grid)]
        repeats = [Digit(self.repeats[dim], dim, extents[dim] * self.wave_grid[dim]) for dim in dims]
        return Layout(2, (*unit.waves, *wave_grid), unit.lanes, (*unit.registers, *repeats))

    def __str__(self) -> str:
        return f"{self.instruction} on {self.wave_grid[0]}x{self.wave_grid[1]}"
