"""The emulator's entry point: runs a grid, a batch of workgroups at a time."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from ckdsl.backends.emulator.abi import Dispatch, Triple, Value
from ckdsl.backends.emulator.code_object import CodeObject, KernelInfo
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.banks import BankCounter
from ckdsl.backends.emulator.core.faults import Kind, Locate, Reporter
from ckdsl.backends.emulator.core.tally import Tally
from ckdsl.backends.emulator.global_memory import Allocation, GlobalMemory
from ckdsl.backends.emulator.machine import Batch, Machine
from ckdsl.backends.emulator.program import program_of
from ckdsl.backends.emulator.timing.model import Timing
from ckdsl.backends.emulator.timing.recorder import Recorder
from ckdsl.errors import ArgumentError
from ckdsl.targets import TARGETS

# Called with the workgroups finished, the workgroups in all, and the seconds so far.
Progress = Callable[[int, int, float], None]


@dataclass
class Report(Tally):
    timing: Timing | None = None  # the cycle model's figures, if they were asked for


@dataclass(frozen=True)
class Launch:
    code: CodeObject
    kernel: KernelInfo
    waves: int  # in a workgroup
    shared_bytes: int  # static and dynamic
    report: Report


_WATCH: ContextVar[tuple[list[Launch], bool, bool] | None] = ContextVar("watch", default=None)


@contextmanager
def watch(*, check: bool = True, timing: bool = False) -> Iterator[list[Launch]]:
    """Lists every launch that is made inside, through whatever layers. The options are `launch`'s, for them all."""
    launches: list[Launch] = []
    token = _WATCH.set((launches, check, timing))
    try:
        yield launches
    finally:
        _WATCH.reset(token)


def print_progress(done: int, total: int, seconds: float) -> None:
    print(f"ckdsl: emulated {done} of {total} workgroups in {seconds:.0f} s", file=sys.stderr, flush=True)


def launch(
    code: CodeObject,
    kernel: str,
    grid: Triple,
    block: Triple,
    args: Sequence[Value],
    *,
    shared_bytes: int = 0,
    memory: Sequence[Array] = (),
    check: bool = True,
    timing: bool = False,
    locate: Locate | None = None,
    allow: Collection[Kind | str] = (),
    skip: Collection[int] = (),
    max_instructions: int = 5_000_000,
    batch_lanes: int = 8192,
    progress: Progress | None = print_progress,
    progress_seconds: float = 10.0,
) -> Report:
    """Run a kernel on the CPU. A fault or hazard raises `Fault`.

    Args:
        grid: The number of workgroups along each axis.
        args: One item for each explicit argument. An array passes its address, and is used in place. A numpy scalar
            or bytes is passed by value. None is a null pointer.
        shared_bytes: Dynamic LDS, on top of the kernel's own.
        memory: More arrays that the kernel may use, for pointers that are passed inside bytes.
        check: Whether to look for hazards. Global and private addresses are always checked.
        timing: Whether to record what the cycle model needs, and give its figures as `Report.timing`.
        locate: Gives the source of the instruction at an address. It is called only to write a report.
        allow: Kinds of hazard that go to `Report.warnings` instead of being raised.
        skip: Addresses of instructions to treat as no-ops.
        max_instructions: How many instructions one wave may run before it counts as a runaway.
        batch_lanes: How many threads run at once. It sets the emulator's memory use.
        progress: Called once in every `progress_seconds`.
    """
    started = time.perf_counter()
    launches, may_check, must_time = _WATCH.get() or (None, True, False)
    info = code.kernel(kernel)
    program = program_of(code)
    grid, block = _as_ints(grid), _as_ints(block)
    dispatch = Dispatch(code, info, program.target, grid, block, args, int(shared_bytes))
    extra = [Allocation(f"memory[{number}]", array) for number, array in enumerate(memory)]
    reporter = Reporter(program.text, locate, {_as_kind(kind) for kind in allow})
    total = math.prod(grid)
    waves = dispatch.waves_per_workgroup
    report = Report(waves=total * waves)
    recorder = Recorder(program, reporter, report, total, waves, skip) if total and (timing or must_time) else None
    arrays = GlobalMemory([*dispatch.allocations, *extra], reporter, report)
    done = 0
    last_shown = started

    def heartbeat() -> None:
        nonlocal last_shown
        if progress and (now := time.perf_counter()) - last_shown >= progress_seconds:
            last_shown = now
            progress(done, total, now - started)

    machine = Machine(
        program=program,
        dispatch=dispatch,
        memory=recorder.watching(arrays.access, arrays.normalized) if recorder else arrays.access,
        banks=BankCounter(program.target, reporter, report, recorder.note_banks if recorder else None),
        reporter=reporter,
        report=report,
        check=check and may_check,
        skip=frozenset(skip),
        max_instructions=max_instructions,
        heartbeat=heartbeat,
    )
    batch_size = max(batch_lanes // (waves * program.target.lanes), 1)
    width, height, _ = grid
    with np.errstate(all="ignore"):  # overflow and NaN are the kernel's business
        for done in range(0, total, batch_size):
            numbers = range(done, min(done + batch_size, total))
            workgroups = [(n % width, n // width % height, n // (width * height)) for n in numbers]
            Batch(machine, workgroups, traced=recorder is not None).run()
            if recorder:
                recorder.end_batch(len(workgroups))

    for address, count in report.executed.items():
        report.instructions[program.operations[address].unit] += count
    if recorder:
        resident = TARGETS[code.arch].resident(info.vgprs, dispatch.lds_bytes, waves)
        report.timing = Timing(code.arch, recorder, max(resident, 1), locate)
    report.warnings = list(reporter.warnings.values())
    report.seconds = time.perf_counter() - started
    if launches is not None:
        launches.append(Launch(code, info, waves, dispatch.lds_bytes, report))
    return report


def _as_ints(sizes: Sequence[int]) -> Triple:
    if len(sizes) != 3:
        raise ArgumentError(f"a grid or block has three sizes, not {len(sizes)}")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])


def _as_kind(kind: Kind | str) -> Kind:
    try:
        return Kind(kind)
    except ValueError:
        raise ArgumentError(f"'{kind}' is not a kind of hazard; the kinds are: {', '.join(Kind)}") from None
