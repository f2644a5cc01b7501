"""Happens-before among programs, as a vector-clock race detector keeps it.

A program's run is cut into *segments* at each ordered atomic. That atomic leaves at its element all the segments that
its program has seen, and sees all that were left there. An access is ordered after those of the segments that it sees.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np

from ckdsl.ir.types import Data

NOBODY = 0


class Ordering:
    """A *record* says who has accessed an element: nobody, one segment by its number, or if negative several."""

    def __init__(self) -> None:
        self.segment = NOBODY
        self._programs = [0]  # of each segment
        self._several: list[tuple[int, int]] = [(NOBODY, NOBODY)]  # for each negative record: a record, and one more
        self._left: dict[Hashable, int] = {}  # at each element, a bit for each segment
        self._first, self._seen = 0, 0  # this program's first segment, and a bit for each other that it sees
        self._joined: dict[int, int] = {}

    def start(self, program: int) -> None:
        self._cut(program)
        self._first, self._seen = self.segment, 0

    def synchronise(self, elements: Iterable[Hashable]) -> None:
        """A release and an acquire."""
        released = self._seen | (2 << self.segment) - (1 << self._first)
        for element in elements:
            self._left[element] = self._left.get(element, 0) | released
            self._seen |= self._left[element]
        self._cut(self._programs[-1])

    def unordered(self, records: Data) -> tuple[Data, int] | None:
        """Some elements that a program has accessed in no order with this one, and that program."""
        for record in self._of_others(records):
            rest = record
            while rest != NOBODY:
                rest, segment = self._several[-rest] if rest < 0 else (NOBODY, rest)
                if segment < self._first and not self._seen >> segment & 1:
                    return records == record, self._programs[segment]
        return None

    def joined(self, records: Data) -> Data:
        """The records, with this segment too."""
        result = np.full(records.shape, self.segment, np.int32)
        for record in self._of_others(records):
            if record not in self._joined:
                self._several.append((record, self.segment))
                self._joined[record] = self._joined[1 - len(self._several)] = 1 - len(self._several)
            result[records == record] = self._joined[record]
        return result

    def _of_others(self, records: Data) -> list[int]:
        others = np.asarray(records)[(records != NOBODY) & (records < self._first)]
        return list(map(int, np.unique(others))) if others.size else []

    def _cut(self, program: int) -> None:
        self._programs.append(program)
        self.segment, self._joined = self.segment + 1, {}
