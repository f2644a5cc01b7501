"""Counts the barriers that each wave of a batch has signalled and passed."""

from __future__ import annotations

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array

NEVER = np.iinfo(np.int64).max


class Barriers:
    def __init__(self, workgroups: int, waves_per_workgroup: int) -> None:
        self.waves_per_workgroup = waves_per_workgroup
        count = workgroups * waves_per_workgroup
        self.signalled = np.zeros(count, np.int64)
        self.passed = np.zeros(count, np.int64)
        self.ended = np.zeros(count, np.bool_)

    def may_pass(self, rows: Array) -> Array:
        """Which of these waiting waves are free to go. As on the hardware, a wave that has ended holds up nobody."""
        arrived = self._least_in_workgroup(np.where(self.ended, NEVER, self.signalled))
        return np.asarray(arrived[rows] >= np.maximum(self.signalled[rows], self.passed[rows] + 1))

    def deserted(self, rows: Array) -> Array:
        """Which of these waves are at a barrier that another wave of their workgroup ended without reaching."""
        return np.asarray(self._least_in_workgroup(self.signalled)[rows] < self.signalled[rows])

    def passed_by_all(self) -> Array:
        """For each wave, how many barriers every running wave of its workgroup has passed."""
        return self._least_in_workgroup(np.where(self.ended, NEVER, self.passed))

    def _least_in_workgroup(self, counts: Array) -> Array:
        return np.repeat(counts.reshape(-1, self.waves_per_workgroup).min(axis=1), self.waves_per_workgroup)
