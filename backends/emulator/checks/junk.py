"""Finds stores to global memory of values that were never initialised.

Registers, LDS and scratch start full of junk, and have a *twin* that starts with different junk. An instruction that
may see junk runs on both. A value is uninitialised exactly where the two disagree, so junk that is masked, selected
away or never stored raises no alarm, and no instruction needs a rule of its own. The twin takes the real branches.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.operation import Operation, Outcome
from ckdsl.backends.emulator.core.registers import EXEC_SET, SCALARS
from ckdsl.backends.emulator.core.waves import Space, Waves

JUNK = np.array([0x7FFF_7FFF], np.uint32)  # NaN as f32, f16 and bf16
# Huge, hugely negative, and JUNK's complement: a maximum, a minimum or a single bit that depends on junk all show.
TWIN_JUNK = np.array([0x7A00_7A00, 0xFA00_FA00, 0x8000_8000], np.uint32)


class _Request(NamedTuple):
    address: Array
    active: Array | None
    data: Array | None
    found: Array


class TwinMemory:
    """Global memory under checks. Only the real waves touch it; each request of the twin is compared with theirs."""

    def __init__(self, memory: Space, reporter: Reporter) -> None:
        self.requests: deque[_Request] = deque(maxlen=16)  # of the current instruction, and none makes more
        self._memory = memory
        self._reporter = reporter

    def record(self, rows: Array, address: Array, active: Array | None, transfer: Transfer) -> Array:
        found = self._memory(rows, address, active, transfer)
        self.requests.append(_Request(address, active, transfer.data, found))
        return found

    def replay(self, rows: Array, address: Array, active: Array | None, transfer: Transfer) -> Array:
        real = self.requests.popleft() if self.requests else None
        everyone = np.ones(address.shape, np.bool_)
        astray = mine = everyone if active is None else active  # the lanes that junk sent to a different place
        if real is not None:
            theirs = everyone if real.active is None else real.active
            astray = (mine != theirs) | (mine & (address != real.address))
        data = transfer.data
        if data is not None:
            self._report(rows, astray, "to an address that comes")
            if real is not None and real.data is not None and real.data.shape == data.shape:
                differs = (real.data != data).any(axis=2)
                self._report(rows, differs & mine, "a value that comes")
        if real is None or real.found.shape[2] != transfer.found_size:
            return np.zeros((*address.shape, transfer.found_size), np.uint8)
        return np.where(astray[..., None], ~real.found, real.found) if data is None and astray.any() else real.found

    def _report(self, rows: Array, lanes: Array, what: str) -> None:
        if lanes.any():
            wave, lane = np.argwhere(lanes)[0]
            message = f"lane {lane} stores {what} from a register, LDS or scratch that was never written"
            self._reporter.hazard(Kind.UNINITIALISED, message, rows[wave])


def run_on_both(operation: Operation, real: Waves, twin: Waves, tainted: int) -> tuple[Outcome, int]:
    """Run an instruction that may see junk. Only the `tainted` registers are kept in the twin; returns the new set."""
    for number in operation.scalars:
        if not tainted >> number & 1:
            twin.s[:, number] = real.s[:, number]
    for number in operation.vectors:
        if not tainted >> (SCALARS + number) & 1:
            twin.v[number] = real.v[number]
    twin.active = real.active

    outcome = operation.run(real)
    operation.run(twin)

    tainted &= ~operation.outputs
    for number in operation.scalars:
        if operation.outputs >> number & 1 and (twin.s[:, number] != real.s[:, number]).any():
            tainted |= 1 << number
    for number in operation.vectors:
        if operation.outputs >> (SCALARS + number) & 1 and (twin.v[number] != real.v[number]).any():
            tainted |= 1 << (SCALARS + number)
    return outcome, tainted & ~EXEC_SET
