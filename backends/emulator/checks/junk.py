"""Finds stores to global memory of values that were never initialised.

Registers, LDS and scratch start full of junk, and have a *twin* that starts with different junk. An instruction that
may see junk runs on both. A value is uninitialised exactly where the two disagree, so junk that is masked, selected
away or never stored raises no alarm, and no instruction needs a rule of its own. The twin takes the real branches.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Update
from ckdsl.backends.emulator.core.faults import Kind, Reporter
from ckdsl.backends.emulator.core.operation import Operation, Outcome
from ckdsl.backends.emulator.core.registers import EXEC_SET, SCALARS
from ckdsl.backends.emulator.core.waves import GlobalSpace, Waves

JUNK = np.array([0x7FFF_7FFF], np.uint32)  # NaN as f32, f16 and bf16
# Huge, hugely negative, and JUNK's complement: a maximum, a minimum or a single bit that depends on junk all show.
TWIN_JUNK = np.array([0x7A00_7A00, 0xFA00_FA00, 0x8000_8000], np.uint32)


class _Request(NamedTuple):
    address: Array
    active: Array | None
    data: Array | None
    result: Array | None


class Recorder:
    """Global memory as the real waves see it: it keeps the current instruction's requests for the twin."""

    def __init__(self, memory: GlobalSpace) -> None:
        self.requests: deque[_Request] = deque(maxlen=16)  # no instruction makes more
        self._memory = memory

    def load(self, rows: Array, address: Array, size: int, active: Array | None) -> Array:
        result = self._memory.load(rows, address, size, active)
        self.requests.append(_Request(address, active, None, result))
        return result

    def load_scalar(self, rows: Array, address: Array, size: int, active: Array | None) -> Array:
        result = self._memory.load_scalar(rows, address, size, active)
        self.requests.append(_Request(address, active, None, result))
        return result

    def store(self, rows: Array, address: Array, data: Array, active: Array | None) -> None:
        self._memory.store(rows, address, data, active)
        self.requests.append(_Request(address, active, data, None))

    def atomic(
        self, rows: Array, address: Array, size: int, data: Array, update: Update, active: Array | None
    ) -> Array:
        result = self._memory.atomic(rows, address, size, data, update, active)
        self.requests.append(_Request(address, active, data, result))
        return result


class Replay:
    """Global memory as the twin sees it: nothing is touched, and each request is compared with the real one."""

    def __init__(self, recorder: Recorder, reporter: Reporter) -> None:
        self._requests = recorder.requests
        self._reporter = reporter

    def load(self, rows: Array, address: Array, size: int, active: Array | None) -> Array:
        real, astray = self._match(address, active)
        if real is None or real.result is None or real.result.shape[2] != size:
            return np.zeros((*address.shape, size), np.uint8)
        return np.where(astray[..., None], ~real.result, real.result) if astray.any() else real.result

    load_scalar = load

    def store(self, rows: Array, address: Array, data: Array, active: Array | None) -> None:
        self._compare(rows, address, data, active)

    def atomic(
        self, rows: Array, address: Array, size: int, data: Array, update: Update, active: Array | None
    ) -> Array:
        real = self._compare(rows, address, data, active)
        return np.zeros((*address.shape, size), np.uint8) if real is None or real.result is None else real.result

    def _match(self, address: Array, active: Array | None) -> tuple[_Request | None, Array]:
        """The real request, and the lanes that junk sent to a different place."""
        everyone = np.ones(address.shape, np.bool_)
        mine = everyone if active is None else active
        if not self._requests:
            return None, mine
        real = self._requests.popleft()
        theirs = everyone if real.active is None else real.active
        return real, (mine != theirs) | (mine & (address != real.address))

    def _compare(self, rows: Array, address: Array, data: Array, active: Array | None) -> _Request | None:
        real, astray = self._match(address, active)
        self._report(rows, astray, "to an address that comes")
        if real is not None and real.data is not None and real.data.shape == data.shape:
            differs = (real.data != data).any(axis=2)
            self._report(rows, differs if active is None else differs & active, "a value that comes")
        return real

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
