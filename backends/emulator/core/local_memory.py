"""The memories that live only as long as a batch: each workgroup's LDS and each lane's scratch."""

from __future__ import annotations

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer, gather, narrow, pick, spread
from ckdsl.backends.emulator.core.banks import BankCounter
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.races import Mode, RaceDetector
from ckdsl.ir.types import round_up


def padded(size: int) -> int:
    """The distance between neighbours' stretches of one buffer. It keeps the widest access aligned."""
    return max(round_up(size, 16), 16)


class LocalMemory:
    """One buffer, cut into windows of `size` bytes. Scratch has one for each lane, and LDS one for each workgroup."""

    def __init__(
        self,
        windows: Array,  # the number of the one that each sees: [wave, lane] for scratch, and [wave, 1] for LDS
        size: int,
        junk: Array,
        reporter: Reporter | None = None,
        races: RaceDetector | None = None,
        banks: BankCounter | None = None,
    ) -> None:
        self._size = size
        self._starts = windows * padded(size)
        words = (windows.max() + 1) * padded(size) // 4
        self._bytes = np.tile(junk, -(-words // len(junk)))[:words].view(np.uint8)
        self._reporter = reporter
        self._races = races
        self._banks = banks

    def access(self, rows: Array, address: Array, active: Array | None, transfer: Transfer) -> Array:
        size = transfer.size
        active = self._inside(rows, address, size, active)
        offsets = pick(self._starts[rows] + address, active)
        values = None if transfer.data is None else pick(transfer.data, active)
        if self._banks and not transfer.update:
            self._banks.count(rows, address, size, active, reading=values is None)
        if self._races and len(offsets):
            owners = np.repeat(rows, address.shape[1] if active is None else active.sum(axis=1))  # of each active lane
            if values is None:
                self._races.read(owners, offsets, size)
            else:
                mode = Mode.ATOMIC if transfer.update else Mode.DIRECT if transfer.direct else Mode.WRITE
                differs = None if transfer.update else lambda: gather(self._bytes, offsets, size) != values
                with self._races.write(owners, offsets, size, mode, differs):
                    return spread(transfer.apply(self._bytes, offsets, values), address.shape, active)
        return spread(transfer.apply(self._bytes, offsets, values), address.shape, active)

    def _inside(self, rows: Array, address: Array, size: int, active: Array | None) -> Array | None:
        """The active lanes that stay in their window. As on the hardware, the others read zero and write nothing."""
        if address.min() >= 0 and address.max() <= self._size - size:
            return active
        inside = (address >= 0) & (address <= self._size - size)
        outside = ~inside if active is None else active & ~inside
        if self._reporter and outside.any():
            wave, lane = np.argwhere(outside)[0]
            access, row = f"lane {lane} touches {size} bytes at {address[wave, lane]}", rows[wave]
            if self._starts.shape[1] > 1:
                self._reporter.fatal(Kind.OUT_OF_BOUNDS, f"{access} of its private memory, which has {self._size}", row)
            self._reporter.hazard(Kind.LDS_OUT_OF_BOUNDS, f"{access}, but the workgroup has {self._size}", row)
        return narrow(active, inside)
