"""The autotuner's harness: runs a plan on copies of what it writes, checks the results, and measures the cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckdsl.backends import emulator
from ckdsl.errors import KernelError
from ckdsl.ir.ops import TensorAccess
from ckdsl.ir.types import FROM_NUMPY, Data
from ckdsl.runtime import devices, host_copies
from ckdsl.runtime.arrays import Array, as_numpy, c_strides
from ckdsl.runtime.comparison import bound_of, compare
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.plan import Plan, View
from ckdsl.targets import TARGETS
from ckdsl.tuning.copies import copy_of, on_host, room_for
from ckdsl.tuning.timer import Timer
from ckdsl.tuning.workload import Workload

ROUNDS = 15
# From one launch's end to the start of the next: a guess, without which splitting would always seem free.
GAP_CYCLES = 4000


@dataclass
class Run:
    """A plan that has run, and given the right results."""

    plan: Plan
    call: PlannedCall
    cycles: list[float]  # of each launch, as modelled for the target's whole card


class Harness:
    def __init__(self, workload: Workload, plan: Plan) -> None:
        """`plan` is the untuned one."""
        self.workload, where, arrays = workload, workload.call.device, workload.call.arrays
        self._gpu = where if isinstance(where, Driver) else None
        self.runner = devices.describe_device(where, plan.arch)
        if where == "emulator":
            self.runner = f"the modelled cycles of an {TARGETS[plan.arch].rates.card} ({plan.arch})"
        self.timer = Timer(self._gpu) if self._gpu else None
        self._host = {name: on_host(array, workload.call.stream) for name, array in arrays.items()}
        self._expected: dict[str, Data] = {}
        self._blanks: dict[Any, Array] = {}
        self._timed: dict[Any, Array] = {}

        self._written, self._read, self._bound = workload.call.check().written, set[str](), 0.0
        for step, kernel in zip(plan.steps, self.kernels(plan), strict=True):
            self._bound = max(self._bound, bound_of(kernel.function))
            for op in kernel.function.body.find(TensorAccess):
                if isinstance(view := step.arguments.get(op.tensor.name), View):
                    self._read |= {view.name} if op.code != "store" and op.tensor.role != "out" else set()
        inputs = {name: x for name, x in arrays.items() if name not in self._written}
        self._inputs = {name: self._placed(x) if self._gpu else copy_of(x, True) for name, x in inputs.items()}

    def kernels(self, plan: Plan) -> list[Kernel]:
        """Checked by the front end, but not built."""
        blanks = {name: self._blank(name, plan) for name in plan.buffers}
        return self.workload.call_of(plan, self._host | blanks).kernels()

    def seconds(self, plan: Plan) -> float:
        """A rough time on the GPU, or 0 without one."""
        return self._race([self._run(plan, False).call], 1)[0] if self.timer else 0.0

    def set_reference(self, plan: Plan, interprets: bool) -> None:
        self._expected = self._results(self._run(plan, interprets))

    def checked(self, plan: Plan) -> Run:
        """Raises `KernelError` if a result differs from the reference."""
        run = self._run(plan, False)
        for name, got in self._results(run).items():
            _require_agreement(name, got, self._expected[name], self._bound)
        # From here on, all runs write to the same arrays, so that memory does not grow with their number.
        arrays = {name: self._timed.setdefault((name, x.shape), x) for name, x in run.call.arrays.items()}
        return replace(run, call=self.workload.call_of(plan, arrays))

    def costs(self, runs: Sequence[Run]) -> list[float]:
        """Seconds on a GPU, and otherwise modelled cycles."""
        if self.timer:
            return self._race([run.call for run in runs], ROUNDS)
        return [sum(run.cycles) + GAP_CYCLES * (len(run.cycles) - 1) for run in runs]

    def shares(self, run: Run) -> list[float]:
        """Each launch's part of the cost."""
        parts = self._race(_steps(run.call), 3) if self.timer else run.cycles
        return [part / (sum(parts) or 1) for part in parts]

    def _race(self, calls: Sequence[PlannedCall], rounds: int) -> list[float]:
        assert self.timer is not None
        return self.timer.race([call.resident(self.timer.gpu) for call in calls], rounds)

    def _run(self, plan: Plan, interprets: bool) -> Run:
        fresh = {name: copy_of(self._host[name], name in self._read) for name in self._written}
        fresh |= {name: copy_of(self._blank(name, plan), False) for name in plan.buffers}
        if interprets:
            call = self.workload.call_of(replace(plan, arch="cpu", device="auto"), self._host | fresh)
        else:
            call = self.workload.call_of(plan, self._inputs | {name: self._placed(x) for name, x in fresh.items()})
        run = Run(plan, call, [])
        for step in _steps(call):
            with emulator.watch(timing=True) as emulated:
                step.run()
            run.cycles.append(sum(x.report.timing.cycles for x in emulated if x.report.timing))
        return run

    def _results(self, run: Run) -> dict[str, Data]:
        names = sorted({*self._written, *run.plan.results})
        return {name: as_numpy(on_host(run.call.arrays[name], 0)) for name in names}

    def _blank(self, name: str, plan: Plan) -> Array:
        """A buffer on the host, whose pages are never touched."""
        buffer = plan.buffers[name]
        if (name, buffer.shape) not in self._blanks:
            layout = Array(buffer.dtype.numpy, buffer.shape, c_strides(buffer.shape), 0, None, True, None)
            self._blanks[name, buffer.shape] = room_for(layout)[0]
        return self._blanks[name, buffer.shape]

    def _placed(self, array: Array) -> Array:
        is_on_host = array.gpu is None and 0 not in array.shape
        return host_copies.upload(self._gpu, array, 0) if self._gpu and is_on_host else array


def _steps(call: PlannedCall) -> list[PlannedCall]:
    """A call for each launch. The first also fills the buffers."""
    plan, unfilled = call.plan, {name: replace(x, fill=None) for name, x in call.plan.buffers.items()}
    return [
        replace(call, plan=replace(plan, steps=(step,), buffers=unfilled if index else plan.buffers), sources=[source])
        for index, (step, source) in enumerate(zip(plan.steps, call.sources, strict=True))
    ]


def _require_agreement(name: str, got: Data, expected: Data, bound: float) -> None:
    agrees, detail = compare(got, expected, bound)
    if not agrees:
        raise KernelError(f"'{name}': {detail}")
    if FROM_NUMPY[expected.dtype].is_float and expected.size:
        # Each element is bounded too, so that one wrong tile cannot hide among thousands.
        got, expected = (
            np.nan_to_num(np.atleast_1d(x).astype(np.float64), posinf=0, neginf=0) for x in (got, expected)
        )
        rows = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
        unit = np.maximum(rows, math.sqrt(np.mean(rows**2)))
        if wrong := np.count_nonzero(np.abs(got - expected) > 6 * bound * (np.abs(expected) + unit)):
            raise KernelError(f"'{name}': {wrong} of {expected.size} elements differ")
