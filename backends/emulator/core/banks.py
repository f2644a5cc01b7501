"""Counts LDS bank conflicts.

The LDS serves a wave in phases, each a fixed set of lanes that together ask for one word of every bank. A phase takes
as many cycles as the most words that it wants from one bank; lanes that want the same word share it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, alignment
from ckdsl.backends.emulator.core.faults import Reporter
from ckdsl.backends.emulator.core.tally import Tally
from ckdsl.backends.emulator.core.targets import Target

# On CDNA a 16-byte read does not serve neighbouring lanes together. By bank count: the order of a half-wave's quads.
_WIDE_READ_QUADS = {32: (0, 5, 1, 4, 2, 7, 3, 6), 64: (0, 3, 5, 6, 1, 2, 4, 7)}
_REMEMBERED_PATTERNS = 1 << 16

Note = Callable[[Array, Array], None]  # takes some waves, and the cycles that the banks spend on each


class BankCounter:
    def __init__(self, target: Target, reporter: Reporter, report: Tally, note: Note | None) -> None:
        self._note = note
        self._target = target
        self._reporter = reporter
        self._report = report
        self._known: dict[int, Array] = {}

    def count(self, rows: Array, address: Array, size: int, active: Array | None, reading: bool) -> None:
        # Moving every lane by the same number of words changes nothing, so loops repeat a few patterns.
        words = (address >> 2).astype(np.int32)
        words -= words[:, :1].copy()
        pattern = hash((words.tobytes(), size, reading, None if active is None else active.tobytes()))
        if pattern not in self._known:
            if len(self._known) == _REMEMBERED_PATTERNS:
                self._known.clear()
            self._known[pattern] = _extra_cycles(words, active, *_phases(self._target, size, reading))
        phases, extra = len(_phases(self._target, size, reading)[0]), self._known[pattern]
        if size in (8, 16) and alignment(address, size) < size:  # such a wave is served a lane at a time
            extra = np.where(
                (address % size).any(axis=1, where=True if active is None else active), address.shape[1] - phases, extra
            )
        self._report.lds_phases += len(address) * phases
        if cycles := int(extra.sum()):
            self._report.conflicts[self._reporter.address] += cycles
        if self._note:
            self._note(rows, phases + extra)


@cache
def _phases(target: Target, size: int, reading: bool) -> tuple[Array, int]:
    """The lanes of each phase, [phase, lane], and the number of banks."""
    banks = 64 if target.name == "gfx950" and reading and size in (8, 16) else 32
    lanes = np.arange(target.lanes)
    if target.generation == 9 and reading and size == 16:
        lanes = lanes.reshape(2, 8, 4)[:, _WIDE_READ_QUADS[banks]]
    words_per_lane = {8: 2, 12: 4, 16: 4}.get(size, 1)
    return lanes.reshape(-1, banks // words_per_lane), banks


def _extra_cycles(words: Array, active: Array | None, phases: Array, banks: int) -> Array:
    # An aligned access of several words clashes in all of its banks or in none, so its first word stands for it.
    idle = np.iinfo(np.int32).max
    wanted = words if active is None else np.where(active, words, idle)
    wanted = np.sort(wanted[:, phases].reshape(-1, phases.shape[1]), axis=1)
    distinct = wanted != idle
    distinct[:, 1:] &= wanted[:, 1:] != wanted[:, :-1]
    slots = np.arange(len(wanted))[:, None] * banks + (wanted & (banks - 1))
    cycles = np.bincount(slots[distinct], minlength=len(wanted) * banks).reshape(-1, banks).max(axis=1)
    return np.asarray(np.maximum(cycles - 1, 0).reshape(len(words), -1).sum(axis=1))
