"""Runs one batch of workgroups to its end.

All waves start as one group, and each instruction is applied to a whole group at once. A branch on which waves
disagree splits their group. The group at the lowest address runs first, so that parts catch up and join again.
But one that has polled an atomic waits for those that have not since, so a lock's holder gets to release it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ckdsl.backends.emulator.abi import Dispatch
from ckdsl.backends.emulator.checks.junk import JUNK, TWIN_JUNK, TwinMemory, run_on_both
from ckdsl.backends.emulator.checks.wait_states import Recent, WaitStates
from ckdsl.backends.emulator.checks.waits import Outstanding
from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.banks import BankCounter
from ckdsl.backends.emulator.core.barriers import Barriers
from ckdsl.backends.emulator.core.faults import Kind, Reporter, Unsupported
from ckdsl.backends.emulator.core.local_memory import LocalMemory, padded
from ckdsl.backends.emulator.core.operation import Event, Operation, Outcome, Queue
from ckdsl.backends.emulator.core.races import RaceDetector
from ckdsl.backends.emulator.core.syntax import Instruction
from ckdsl.backends.emulator.core.tally import Tally
from ckdsl.backends.emulator.core.waves import Space, Spaces, Waves
from ckdsl.backends.emulator.groups import Checks, Group, Paths
from ckdsl.backends.emulator.program import Program

_WAIT_STATES: WeakKeyDictionary[Program, WaitStates] = WeakKeyDictionary()  # kept from launch to launch


@dataclass(frozen=True)
class Machine:
    """What the batches of one launch share."""

    program: Program
    dispatch: Dispatch
    memory: Space
    banks: BankCounter
    reporter: Reporter
    report: Tally
    check: bool
    skip: frozenset[int]
    max_instructions: int
    heartbeat: Callable[[], None]


class Batch:
    def __init__(self, machine: Machine, workgroups: list[tuple[int, int, int]], traced: bool = False) -> None:
        self._traced, self._polls = traced, itertools.count(1)
        self._machine = machine
        self._reporter = machine.reporter
        self._reporter.workgroups = workgroups
        dispatch = machine.dispatch
        self._reporter.waves_per_workgroup = dispatch.waves_per_workgroup
        self._barriers = Barriers(len(workgroups), dispatch.waves_per_workgroup)
        self._twin_memory = TwinMemory(machine.memory, machine.reporter)
        self._races = (
            RaceDetector(padded(dispatch.lds_bytes), self._barriers, self._reporter) if machine.check else None
        )
        if machine.program not in _WAIT_STATES:
            _WAIT_STATES[machine.program] = WaitStates(machine.program.target)
        self._wait_states = _WAIT_STATES[machine.program]
        self._groups = [self._first_group(workgroups)]

    def run(self) -> None:
        while self._groups:
            group = self._next_group()
            # Stop where another group stands, to join it.
            ahead = [other.address for other in self._groups if other.address > group.address]
            try:
                outcome = self._advance(group, min(ahead, default=-1))
            except Unsupported as error:
                self._reporter.fatal(Kind.UNKNOWN_INSTRUCTION, str(error), group.rows[0])
            if group.steps > self._machine.max_instructions:
                limit = self._machine.max_instructions
                message = f"a wave is still running after {limit:,} instructions; `max_instructions` raises the limit"
                self._reporter.fatal(Kind.RUNAWAY, message, group.rows[0])
            self._groups += self._follow(group, outcome)
            self._machine.heartbeat()

    def _first_group(self, workgroups: list[tuple[int, int, int]]) -> Group:
        machine, dispatch = self._machine, self._machine.dispatch
        rows = np.arange(len(self._barriers.passed))
        shape = (len(rows), machine.program.target.lanes)
        lds_windows = rows[:, None] // dispatch.waves_per_workgroup
        scratch_windows = np.arange(math.prod(shape)).reshape(shape)

        def full_of(junk: Array, memory: Space, lds: LocalMemory, reporter: Reporter | None) -> Waves:
            v = np.empty((machine.program.vector_registers, *shape), np.uint32)
            v[:] = np.resize(junk, shape)
            s = np.tile(np.resize(junk, registers.SCALARS), (len(rows), 1))
            scratch = LocalMemory(scratch_windows, dispatch.scratch_bytes, junk, reporter)
            return Waves(rows, v, s, Spaces(memory, lds.access, scratch.access, dispatch.image_base))

        lds_reporter = self._reporter if machine.check else None
        lds = LocalMemory(lds_windows, dispatch.lds_bytes, JUNK, lds_reporter, self._races, machine.banks)
        real = full_of(JUNK, self._twin_memory.record if machine.check else machine.memory, lds, self._reporter)
        defined = dispatch.initialise(real.v, real.s, workgroups)
        if not self._races:
            return Group([real], rows, dispatch.entry, 0, None)
        twin_lds = LocalMemory(lds_windows, dispatch.lds_bytes, TWIN_JUNK)
        twin = full_of(TWIN_JUNK, self._twin_memory.replay, twin_lds, None)
        existing = (1 << (registers.SCALARS + len(real.v))) - 1
        paths = Paths({Recent(): frozenset(rows.tolist())})
        checks = Checks(Outstanding(self._races, self._reporter), existing & ~defined, paths)
        return Group([real, twin], rows, dispatch.entry, 0, checks)

    def _advance(self, group: Group, stop: int) -> Outcome:
        """Run straight-line code, up to an instruction with an outcome or to the address `stop`."""
        machine, reporter = self._machine, self._reporter
        operations, skip, executed = machine.program.operations, machine.skip, machine.report.executed
        waves, checks, count = group.waves, group.checks, len(group.rows)
        address = group.address
        outcome = None
        while outcome is None and address != stop:
            reporter.address = address
            if address in skip:
                address += machine.program.instruction(address).size
                continue
            operation = operations.get(address) or machine.program.bind(address)
            if operation.touches & group.absent:
                group.fetch(operation.touches)
            outcome = self._run_checked(operation, group, checks) if checks else operation.run(waves)
            if operation.polls:
                group.polled = next(self._polls)
            executed[address] = executed.get(address, 0) + count  # faster than Counter's own __missing__
            group.steps += 1
            address = operation.next_address
        if checks:
            self._check_wait_states(checks, group.address, address)
        if self._traced:
            machine.report.runs.append((group.rows, group.address, address))
        group.address = address
        return outcome

    def _run_checked(self, operation: Operation, group: Group, checks: Checks) -> Outcome:
        waves, outstanding = group.waves, checks.outstanding
        if operation.uses & outstanding.pending:
            outstanding.check(operation, group.rows[0])
        # Idle lanes keep what their destination held.
        sources = operation.inputs if waves.active is None else operation.touches
        if sources & checks.tainted or operation.local:
            self._twin_memory.requests.clear()
            outcome, checks.tainted = run_on_both(operation, waves, group.copies[1], checks.tainted)
        else:
            outcome = operation.run(waves)
            checks.tainted &= ~operation.outputs
        if operation.queues:
            outstanding.issue(operation)
        elif operation.waits:
            outstanding.wait(operation.waits, group.rows)
        return outcome

    def _check_wait_states(self, checks: Checks, start: int, end: int) -> None:
        skip, last = self._machine.skip, self._reporter.address
        before, checks.paths = checks.paths, Paths()
        for recent, rows in before.items():
            after, hazards = self._wait_states.follow(recent, start, end, skip, self._straight_run(start, end))
            checks.paths.add(after, rows)
            for hazard in hazards:
                self._reporter.address = hazard.address
                self._reporter.hazard(Kind.WAIT_STATES, hazard.message, min(rows), hazard.earlier)
        self._reporter.address = last

    def _straight_run(self, address: int, end: int) -> Iterator[tuple[Instruction, Operation]]:
        program = self._machine.program
        while address != end:
            instruction = program.instruction(address)
            if address not in self._machine.skip:
                yield instruction, program.operations[address]
            address += instruction.size

    def _follow(self, group: Group, outcome: Outcome) -> list[Group]:
        """What becomes of a group after an outcome."""
        if isinstance(outcome, np.ndarray):
            if (outcome == outcome[0]).all():
                group.address = int(outcome[0])
                return [group]
            parts = group.split(outcome)
            for part, address in zip(parts, np.unique(outcome).tolist(), strict=True):
                part.address = address
            return parts
        if outcome is Event.TRAP:
            self._reporter.fatal(Kind.TRAP, "the kernel stopped itself", group.rows[0])
        if outcome is Event.END:
            if group.checks:
                group.checks.outstanding.wait(dict.fromkeys(Queue, 0), group.rows)
            self._barriers.ended[group.rows] = True
            return []
        if outcome in (Event.BARRIER, Event.BARRIER_SIGNAL):
            self._barriers.signalled[group.rows] += 1
        if outcome in (Event.BARRIER, Event.BARRIER_WAIT):
            group.at_barrier = self._reporter.address
        return [group]

    def _next_group(self) -> Group:
        """Take the group that runs next off the list, joined with any that have caught up with it."""
        for group in self._groups:
            if group.at_barrier is not None and self._barriers.may_pass(group.rows).all():
                self._pass_barrier(group)
        ready = [group for group in self._groups if group.at_barrier is None] or [self._free_part_of_a_group()]
        first = min(ready, key=lambda group: (group.polled, group.address))
        together = [group for group in ready if group is first or first.can_join(group)]
        self._groups = [group for group in self._groups if group not in together]
        return Group.join(together) if len(together) > 1 else first

    def _free_part_of_a_group(self) -> Group:
        """Every group holds a wave that must wait. Split one whose other waves need not."""
        group = max(self._groups, key=lambda group: int(self._barriers.may_pass(group.rows).sum()))
        free = self._barriers.may_pass(group.rows)
        if not free.any():
            assert group.at_barrier is not None
            self._reporter.address = group.at_barrier
            self._reporter.fatal(Kind.BARRIER, "it can never open, because a wave has not signalled it", group.rows[0])
        held, freed = group.split(free)
        self._groups.remove(group)
        self._groups += [held, freed]
        self._pass_barrier(freed)
        return freed

    def _pass_barrier(self, group: Group) -> None:
        assert group.at_barrier is not None
        self._barriers.passed[group.rows] = self._barriers.signalled[group.rows]
        if self._races:
            deserted = self._barriers.deserted(group.rows)
            if deserted.any():
                self._reporter.address = group.at_barrier
                message = "another wave of the workgroup ended without reaching this barrier"
                self._reporter.hazard(Kind.BARRIER, message, group.rows[deserted.argmax()])
            self._races.forget_settled()
        group.at_barrier = None
