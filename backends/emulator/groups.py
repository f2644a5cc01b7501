"""Groups of waves that are at the same instruction, and how they part and join."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckdsl.backends.emulator.checks.wait_states import Recent
from ckdsl.backends.emulator.checks.waits import Outstanding
from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.waves import Waves


class Paths(dict[Recent, frozenset[int]]):
    """The rows of a group's waves, by what they have just run. Waves that came by different ways soon agree again."""

    def add(self, recent: Recent, rows: frozenset[int]) -> None:
        self[recent] = self[recent] | rows if recent in self else rows


@dataclass
class Checks:
    """What the checks know about one group."""

    outstanding: Outstanding
    tainted: int  # the registers that may differ in the twin
    paths: Paths

    def part(self, rows: Array) -> Checks:
        members = frozenset(rows.tolist())
        paths = {recent: waves & members for recent, waves in self.paths.items() if not waves.isdisjoint(members)}
        return Checks(self.outstanding.copy(), self.tainted, Paths(paths))


class Group:
    """Some waves of a batch.

    `homes` hold the registers of the whole batch: the real ones and, under checks, their twins. A smaller group works
    on copies, and fetches each vector register when it is first used, so that parting for a short branch is cheap.
    """

    def __init__(self, homes: Sequence[Waves], rows: Array, address: int, steps: int, checks: Checks | None) -> None:
        self.rows = rows
        self.address = address
        self.steps = steps
        self.checks = checks
        self.polled = 0  # when it last ran an operation that polls, by the batch's count of those
        self.at_barrier: int | None = None  # the address of the barrier that holds it
        self._homes = homes
        self._whole = len(rows) == len(homes[0].rows)
        if self._whole:
            self.absent = 0
            self.copies = list(homes)
            homes[0].refresh_active()
        else:
            self.absent = registers.EVERY_VECTOR
            shape = (len(homes[0].v), len(rows), homes[0].lanes)
            self.copies = [Waves(rows, np.empty(shape, np.uint32), home.s[rows], home.spaces) for home in homes]
        self.waves = self.copies[0]

    def fetch(self, wanted: int) -> None:
        for copy, home, numbers in self._in_use(wanted & self.absent):
            for number in numbers:
                copy.v[number] = home.v[number, self.rows]
        self.absent &= ~wanted

    def split(self, keys: Array) -> list[Group]:
        """One group for each distinct key, in the keys' order."""
        self._write_back()
        parts = []
        for key in np.unique(keys):
            rows = self.rows[keys == key]
            part = Group(self._homes, rows, self.address, self.steps, self.checks and self.checks.part(rows))
            part.at_barrier, part.polled = self.at_barrier, self.polled
            parts.append(part)
        return parts

    def can_join(self, other: Group) -> bool:
        if self.address != other.address:
            return False
        return not (self.checks and other.checks) or (
            self.checks.outstanding.outline() == other.checks.outstanding.outline()
        )

    @staticmethod
    def join(groups: Sequence[Group]) -> Group:
        first = groups[0]
        for group in groups:
            group._write_back()
        checks = None
        if first.checks:
            checks = Checks(first.checks.outstanding, 0, Paths())
            for group in groups:
                assert group.checks
                checks.outstanding.absorb(group.checks.outstanding)
                checks.tainted |= group.checks.tainted
                for recent, waves in group.checks.paths.items():
                    checks.paths.add(recent, waves)
            for group in groups:
                group._fill_twin(checks.tainted)
        rows = np.sort(np.concatenate([group.rows for group in groups]))
        return Group(first._homes, rows, first.address, max(group.steps for group in groups), checks)

    def _in_use(self, wanted: int) -> list[tuple[Waves, Waves, list[int]]]:
        """Each copy with its home, and which of the wanted vector registers mean anything in it."""
        sets = [wanted, wanted & self.checks.tainted] if self.checks else [wanted]
        return list(zip(self.copies, self._homes, map(registers.vectors_in, sets), strict=True))

    def _write_back(self) -> None:
        if self._whole:
            return
        for copy, home, numbers in self._in_use(registers.EVERY_VECTOR & ~self.absent):
            home.s[self.rows] = copy.s
            for number in numbers:
                home.v[number, self.rows] = copy.v[number]

    def _fill_twin(self, tainted: int) -> None:
        """Give a twin to the registers that are clean here but tainted in a group that this one joins."""
        assert self.checks
        real, twin = self._homes
        missing = tainted & ~self.checks.tainted
        for number in registers.scalars_in(missing):
            twin.s[self.rows, number] = real.s[self.rows, number]
        for number in registers.vectors_in(missing):
            twin.v[number, self.rows] = real.v[number, self.rows]
