"""The memories that live only as long as a batch: each workgroup's LDS and each lane's scratch."""

from __future__ import annotations

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Update, gather, narrow, pick, scatter, spread, update_in_turn
from ckdsl.backends.emulator.core.banks import BankCounter
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.races import Mode, RaceDetector


def padded(size: int) -> int:
    """The distance between neighbours' stretches of one buffer. It keeps the widest access aligned."""
    return max(-(-size // 16) * 16, 16)


class _Windows:
    """One buffer, of which each lane sees a window of `size` bytes."""

    def __init__(self, count: int, size: int, junk: Array, reporter: Reporter | None) -> None:
        self._size = size
        self._stride = padded(size)
        words = count * self._stride // 4
        self._bytes = np.tile(junk, -(-words // len(junk)))[:words].view(np.uint8)
        self._reporter = reporter

    def _inside(self, rows: Array, address: Array, size: int, active: Array | None) -> Array | None:
        """The active lanes that stay in their window. As on the hardware, the others read zero and write nothing."""
        if address.min() >= 0 and address.max() <= self._size - size:
            return active
        inside = (address >= 0) & (address <= self._size - size)
        outside = ~inside if active is None else active & ~inside
        if self._reporter and outside.any():
            wave, lane = np.argwhere(outside)[0]
            self._complain(self._reporter, f"lane {lane} touches {size} bytes at {address[wave, lane]}", rows[wave])
        return narrow(active, inside)

    def _complain(self, reporter: Reporter, access: str, row: int) -> None:
        raise NotImplementedError


class Scratch(_Windows):
    def __init__(self, shape: tuple[int, int], size: int, junk: Array, reporter: Reporter | None) -> None:
        super().__init__(shape[0] * shape[1], size, junk, reporter)
        self._starts = np.arange(shape[0] * shape[1]).reshape(shape) * self._stride

    def load(self, rows: Array, address: Array, size: int, active: Array | None) -> Array:
        active = self._inside(rows, address, size, active)
        return spread(gather(self._bytes, self._offsets(rows, address, active), size), address.shape, active)

    def store(self, rows: Array, address: Array, data: Array, active: Array | None) -> None:
        active = self._inside(rows, address, data.shape[2], active)
        scatter(self._bytes, self._offsets(rows, address, active), pick(data, active))

    def atomic(
        self, rows: Array, address: Array, size: int, data: Array, update: Update, active: Array | None
    ) -> Array:
        active = self._inside(rows, address, size, active)
        found = update_in_turn(self._bytes, self._offsets(rows, address, active), size, pick(data, active), update)
        return spread(found, address.shape, active)

    def _offsets(self, rows: Array, address: Array, active: Array | None) -> Array:
        return pick(self._starts[rows] + address, active)

    def _complain(self, reporter: Reporter, access: str, row: int) -> None:
        reporter.fatal(Kind.OUT_OF_BOUNDS, f"{access} of its private memory, which has {self._size}", row)


class Lds(_Windows):
    def __init__(
        self,
        workgroups: int,
        waves_per_workgroup: int,
        size: int,
        junk: Array,
        reporter: Reporter | None = None,
        races: RaceDetector | None = None,
        banks: BankCounter | None = None,
    ) -> None:
        super().__init__(workgroups, size, junk, reporter)
        self._starts = np.repeat(np.arange(workgroups) * self._stride, waves_per_workgroup)[:, None]
        self._races = races
        self._banks = banks

    def load(self, rows: Array, address: Array, size: int, active: Array | None) -> Array:
        active = self._inside(rows, address, size, active)
        offsets = pick(self._starts[rows] + address, active)
        if self._banks:
            self._banks.count(address, size, active, reading=True)
        if self._races and len(offsets):
            self._races.read(_owners(rows, address, active), offsets, size)
        return spread(gather(self._bytes, offsets, size), address.shape, active)

    def store(self, rows: Array, address: Array, data: Array, active: Array | None, mode: Mode = Mode.WRITE) -> None:
        size = data.shape[2]
        active = self._inside(rows, address, size, active)
        offsets = pick(self._starts[rows] + address, active)
        values = pick(data, active)
        if self._banks:
            self._banks.count(address, size, active, reading=False)
        if not self._races or not len(offsets):
            scatter(self._bytes, offsets, values)
            return

        def differs() -> Array:
            return np.asarray(gather(self._bytes, offsets, size) != values)

        with self._races.write(_owners(rows, address, active), offsets, size, mode, differs):
            scatter(self._bytes, offsets, values)

    def atomic(
        self, rows: Array, address: Array, size: int, data: Array, update: Update, active: Array | None
    ) -> Array:
        active = self._inside(rows, address, size, active)
        offsets = pick(self._starts[rows] + address, active)
        if self._races and len(offsets):
            self._races.atomic(_owners(rows, address, active), offsets, size)
        return spread(update_in_turn(self._bytes, offsets, size, pick(data, active), update), address.shape, active)

    def _complain(self, reporter: Reporter, access: str, row: int) -> None:
        reporter.hazard(Kind.LDS_OUT_OF_BOUNDS, f"{access}, but the workgroup has {self._size}", row)


def _owners(rows: Array, address: Array, active: Array | None) -> Array:
    """The batch row of each active lane."""
    return np.repeat(rows, address.shape[1] if active is None else active.sum(axis=1))
