"""Finds LDS accesses that no wait and barrier put in order.

An access is *finished* once its wave has waited for it, and is then stamped with the number of barriers that the wave
has signalled. Another wave is safely after it only when it has passed more barriers than that. Each cell of LDS
remembers its last write and each wave's last read, so the verdict does not depend on the order in which waves are run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, alignment, gather, scatter
from ckdsl.backends.emulator.core.barriers import NEVER, Barriers
from ckdsl.backends.emulator.core.faults import Kind, Reporter

# A cell holds a ticket: an access's serial number, above the wave's place in its workgroup. Zero is no access.
_WAVE_BITS = 5
_WAVE_MASK = (1 << _WAVE_BITS) - 1
_TICKET_BYTES = 4

# Tells which bytes of a write are not what LDS holds at that moment. Only a plain write has one.
_Differs = Callable[[], Array] | None


class Mode(Enum):
    READ = "read"
    WRITE = "write"
    DIRECT = "direct load"  # a write that comes from global memory, in order with loads and not with LDS instructions
    ATOMIC = "atomic update"


@dataclass(eq=False)
class Access:
    """One execution of one instruction. Its arrays have an entry for each wave of the batch."""

    mode: Mode
    address: int
    issued: Array  # barriers signalled before it began
    finished: Array  # barriers signalled before it finished: NEVER until then, and -1 for waves that took no part
    unsettled: int  # a bit for each workgroup in which some wave is not yet safely after it


@dataclass(frozen=True)
class _Touch:
    """The cells that the active lanes of an instruction touch."""

    mode: Mode
    workgroups: int  # a bit for each
    owners: Array  # each lane's batch row
    cells: Array  # each lane's first cell
    width: int  # cells for each lane


class RaceDetector:
    def __init__(self, stride: int, barriers: Barriers, reporter: Reporter) -> None:
        self._stride = stride
        self._barriers = barriers
        self._reporter = reporter
        self._waves = barriers.waves_per_workgroup
        self._place = np.arange(len(barriers.passed)) % self._waves
        # Cells start wide, and are split when an access first needs finer ones.
        self._cell_bytes = 16
        cells = len(barriers.passed) // self._waves * stride // self._cell_bytes
        self._last_write = np.zeros(cells, np.int32)
        self._last_reads = np.zeros(self._waves * cells, np.int32)  # [wave of the workgroup, cell]
        self._serial = 0
        # Accesses that some wave is not yet safely after, oldest first.
        self._open_reads: dict[int, Access] = {}
        self._open_writes: dict[int, Access] = {}
        self._most_open = 1024
        self._begun: list[Access] = []

    def read(self, owners: Array, offsets: Array, size: int) -> None:
        touch = self._touch(Mode.READ, owners, offsets, size)
        self._check(touch, self._last_write, self._open_writes)
        own_table = self._place[owners] * len(self._last_write)
        _put(self._last_reads, touch.cells + own_table, self._begin(touch, self._open_reads))

    @contextmanager
    def write(self, owners: Array, offsets: Array, size: int, mode: Mode, differs: _Differs) -> Iterator[None]:
        """Surrounds a write or an atomic update.

        Waves that write the same value to one place do not race: replicated tiles are stored that way.
        """
        touch = self._touch(mode, owners, offsets, size)
        self._check(touch, self._last_write, self._open_writes, differs)
        for table in self._last_reads.reshape(self._waves, -1):
            self._check(touch, table, self._open_reads)
        yield
        tickets = self._begin(touch, self._open_writes)
        _put(self._last_write, touch.cells, tickets)
        if differs and (_get(self._last_write, touch.cells, touch.width) != tickets).any():
            self._check(touch, self._last_write, self._open_writes, differs)  # waves met within this instruction

    def take_begun(self) -> tuple[Access, ...]:
        """The accesses that the current instruction began, for the queue in which it waits."""
        begun = tuple(self._begun)
        self._begun.clear()
        return begun

    def finish(self, access: Access, rows: Array) -> None:
        access.finished[rows] = np.minimum(access.finished[rows], self._barriers.signalled[rows])

    def forget_settled(self) -> None:
        passed = self._barriers.passed_by_all()
        for accesses in (self._open_reads, self._open_writes):
            for serial, access in list(accesses.items()):
                access.unsettled = self._workgroups_with(access.finished >= passed)
                if not access.unsettled:
                    del accesses[serial]

    def _workgroups_with(self, waves: Array) -> int:
        """A bit for each workgroup that has one of the flagged waves."""
        flags = waves.reshape(-1, self._waves).any(axis=1)
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    def _forget_overwritten(self) -> None:
        """Without barriers nothing settles, but an access that no cell remembers can go too."""
        for table, accesses in ((self._last_reads, self._open_reads), (self._last_write, self._open_writes)):
            for serial in accesses.keys() - set(np.unique(table >> _WAVE_BITS).tolist()):
                del accesses[serial]
            self._most_open = max(self._most_open, 2 * len(accesses))

    def _touch(self, mode: Mode, owners: Array, offsets: Array, size: int) -> _Touch:
        needed = alignment(offsets, size)
        if needed < self._cell_bytes:
            self._last_write = np.repeat(self._last_write, self._cell_bytes // needed)
            self._last_reads = np.repeat(self._last_reads, self._cell_bytes // needed)
            self._cell_bytes = needed
        waves = np.zeros(len(self._place), np.bool_)
        waves[owners] = True
        cells = offsets >> (self._cell_bytes.bit_length() - 1)
        return _Touch(mode, self._workgroups_with(waves), owners, cells, size // self._cell_bytes)

    def _begin(self, touch: _Touch, accesses: dict[int, Access]) -> Array:
        finished = np.full(len(self._place), -1)
        finished[touch.owners] = NEVER
        if len(accesses) >= self._most_open:
            self._forget_overwritten()
        self._serial += 1
        issued = self._barriers.signalled.copy()
        access = Access(touch.mode, self._reporter.address, issued, finished, touch.workgroups)
        accesses[self._serial] = access
        self._begun.append(access)
        tickets = (self._place + (self._serial << _WAVE_BITS)).astype(np.int32)
        return np.repeat(tickets[touch.owners], touch.width).reshape(-1, touch.width)

    def _check(self, touch: _Touch, table: Array, accesses: dict[int, Access], differs: _Differs = None) -> None:
        # Accesses may be open only for the sake of workgroups that are elsewhere in the program.
        oldest = next((serial for serial, access in accesses.items() if access.unsettled & touch.workgroups), None)
        if oldest is None:
            return
        tickets = _get(table, touch.cells, touch.width)
        if tickets.max() >> _WAVE_BITS < oldest:
            return
        serials = tickets >> _WAVE_BITS
        present = np.flatnonzero(np.bincount(serials[serials >= oldest] - oldest)) + oldest
        for serial in present.tolist():
            access = accesses.get(serial)
            if access is None or not access.unsettled & touch.workgroups:
                continue
            met = serials == serial
            if differs is not None:
                met &= differs().reshape(*met.shape, -1).any(axis=2)
            lanes, parts = np.divmod(np.flatnonzero(met), touch.width)
            self._judge(touch.mode, touch.owners[lanes], touch.cells[lanes] + parts, access, tickets[lanes, parts])

    def _judge(self, mode: Mode, rows: Array, cells: Array, earlier: Access, tickets: Array) -> None:
        if mode is earlier.mode is Mode.ATOMIC:
            return
        earlier_rows = rows - self._place[rows] + (tickets & _WAVE_MASK)
        finished = earlier.finished[earlier_rows]
        passed = self._barriers.passed[rows]
        own = earlier_rows == rows
        # A wave's own accesses stay in order unless they travel in different queues.
        overtakes = (mode is Mode.DIRECT) != (earlier.mode is Mode.DIRECT)
        unordered = np.where(own, overtakes & (finished == NEVER), finished >= passed)
        no_barrier = unordered & ~own & (earlier.issued[earlier_rows] >= passed)
        no_wait = unordered & ~no_barrier
        late_read = earlier.mode is Mode.READ
        for found, kind, reason in (
            (no_barrier, Kind.LDS_RACE, "with no barrier between them"),
            (no_wait & ~own, Kind.UNFINISHED_READ if late_read else Kind.LDS_RACE, "not waited for before the barrier"),
            (no_wait & own, Kind.UNFINISHED_READ if late_read else Kind.MISSING_WAIT, "not yet waited for"),
        ):
            if found.any():
                first = found.argmax()
                byte = cells[first] * self._cell_bytes % self._stride
                other = f"wave {tickets[first] & _WAVE_MASK}'s {earlier.mode.value}"
                message = f"this {mode.value} of LDS byte {byte} meets {other}, {reason}"
                self._reporter.hazard(kind, message, rows[first], earlier.address)


def _get(table: Array, cells: Array, width: int) -> Array:
    return gather(table.view(np.uint8), cells * _TICKET_BYTES, width * _TICKET_BYTES).view(np.int32)


def _put(table: Array, cells: Array, tickets: Array) -> None:
    scatter(table.view(np.uint8), cells * _TICKET_BYTES, tickets.view(np.uint8))
