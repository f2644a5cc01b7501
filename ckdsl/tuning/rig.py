"""Runs a subject's plans on copies of what they write, checks the results, and measures the cost."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ckdsl.backends import emulator
from ckdsl.backends.emulator.counts import cost
from ckdsl.errors import KernelError
from ckdsl.ir.types import FROM_NUMPY, Data
from ckdsl.library.plans import Plan, View
from ckdsl.runtime import devices, staging
from ckdsl.runtime.arrays import Array, as_numpy, c_strides
from ckdsl.runtime.comparison import bound_of, compare
from ckdsl.runtime.driver import Driver, require_gpu
from ckdsl.runtime.gpu_launch import fill_array
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.overlap import byte_range
from ckdsl.tuning.stopwatch import Stopwatch
from ckdsl.tuning.subjects import Subject

ROUNDS = 15
_ALIGNMENT = 256
_POISON = 0xFF  # NaN in most floats, and -1 in integers


@dataclass
class Run:
    """A plan that has run, and given the right results."""

    plan: Plan
    arrays: Mapping[str, Array]
    launches: list[tuple[Kernel, dict[str, Any]]]
    counts: list[float]  # of each launch, in the emulator

    def __call__(self) -> None:
        for name, buffer in self.plan.buffers.items():
            if buffer.fill is not None:
                fill_array(self.arrays[name], buffer.fill, 0)
        for kernel, arguments in self.launches:
            kernel(**arguments, stream=0)


class Rig:
    def __init__(self, subject: Subject, plan: Plan) -> None:
        """`plan` is the untuned one."""
        self.subject, self.arch, self.device = subject, plan.arch, plan.device
        ordinal = next((x.gpu for x in subject.arrays.values() if x.gpu is not None), None)
        where = devices.choose_device(plan.arch, devices.requested_device(plan.device), ordinal)
        self.runner = devices.describe_device(where, plan.arch)
        self._gpu = where if isinstance(where, Driver) else None
        self.stopwatch = Stopwatch(self._gpu) if self._gpu else None
        self._host = {name: _on_host(array, subject.stream) for name, array in subject.arrays.items()}
        self._expected: dict[str, Data] = {}
        self._blanks: dict[Any, Array] = {}
        self._timed: dict[Any, Array] = {}

        self._written, self._read, self._bound = set[str](), set[str](), 0.0
        for step, kernel in zip(plan.steps, self.kernels(plan), strict=True):
            self._bound = max(self._bound, bound_of(kernel.function))
            for op in kernel.function.body.walk():
                tensor = op.attrs.get("tensor")
                if tensor and isinstance(view := step.arguments.get(tensor.name), View):
                    self._written |= {view.name} if tensor.writable else set()
                    self._read |= {view.name} if op.code != "store" and tensor.role != "out" else set()
        self._written &= subject.arrays.keys()
        self._inputs = {
            name: array if array.gpu is not None else self._placed(array)
            for name, array in subject.arrays.items()
            if name not in self._written
        }

    def kernels(self, plan: Plan) -> list[Kernel]:
        """Checked by the front end, but not built."""
        arrays = self._host | {name: self._blank(name, plan) for name in plan.buffers}
        return [self.subject.kernel(step, arrays, self.arch, self.device)[0] for step in plan.steps]

    def seconds(self, plan: Plan) -> float:
        """A rough time on the GPU, or 0 without one."""
        return self.stopwatch.race([self._run(plan, False)], 1)[0] if self.stopwatch else 0.0

    def set_reference(self, plan: Plan, interprets: bool) -> None:
        self._expected = self._results(self._run(plan, interprets))

    def checked(self, plan: Plan) -> Run:
        """Raises `KernelError` if a result differs from the reference."""
        run = self._run(plan, False)
        for name, got in self._results(run).items():
            _require_agreement(name, got, self._expected[name], self._bound)
        # From here on, all runs write to the same arrays, so that memory does not grow with their number.
        arrays = {name: self._timed.setdefault((name, x.shape), x) for name, x in run.arrays.items()}
        return replace(run, arrays=arrays, launches=self._launches(plan, arrays, self.arch, self.device))

    def costs(self, runs: Sequence[Run]) -> list[float]:
        """Seconds on a GPU, and otherwise the emulator's counts."""
        if self.stopwatch is None:
            return [sum(run.counts) for run in runs]
        for run in runs:
            run()
        return self.stopwatch.race(runs, ROUNDS)

    def shares(self, run: Run) -> list[float]:
        """Each launch's part of the cost."""
        parts = run.counts
        if self.stopwatch is not None:
            run()
            parts = self.stopwatch.race([partial(kernel, **given, stream=0) for kernel, given in run.launches], 3)
        return [part / (sum(parts) or 1) for part in parts]

    def _run(self, plan: Plan, interprets: bool) -> Run:
        fresh = {name: _copy(self._host[name], name in self._read) for name in self._written}
        fresh |= {name: _copy(self._blank(name, plan), False) for name in plan.buffers}
        if interprets:
            arrays, arch, device = self._host | fresh, "cpu", "auto"
        else:
            arrays = self._inputs | {name: self._placed(array) for name, array in fresh.items()}
            arch, device = self.arch, self.device
        run = Run(plan, arrays, self._launches(plan, arrays, arch, device), [])
        with emulator.watch() as emulated:
            run()
        costs = {id(launch.report): cost(launch) for launch in emulated}
        run.counts = [costs.get(id(kernel.report), 0.0) for kernel, _ in run.launches]
        return run

    def _launches(
        self, plan: Plan, arrays: Mapping[str, Array], arch: str, device: str
    ) -> list[tuple[Kernel, dict[str, Any]]]:
        return [self.subject.kernel(step, arrays, arch, device) for step in plan.steps]

    def _results(self, run: Run) -> dict[str, Data]:
        return {name: as_numpy(_on_host(run.arrays[name], 0)) for name in sorted({*self._written, *run.plan.results})}

    def _blank(self, name: str, plan: Plan) -> Array:
        """A buffer on the host, whose pages are never touched."""
        buffer = plan.buffers[name]
        if (name, buffer.shape) not in self._blanks:
            layout = Array(buffer.dtype.numpy, buffer.shape, c_strides(buffer.shape), 0, None, True, None)
            self._blanks[name, buffer.shape] = _room_for(layout)[0]
        return self._blanks[name, buffer.shape]

    def _placed(self, array: Array) -> Array:
        return staging.upload(self._gpu, array, 0) if self._gpu and 0 not in array.shape else array


def _room_for(array: Array) -> tuple[Array, Data]:
    """A host array with the same strides and alignment, and the bytes that it spans."""
    low, high = byte_range(array) if 0 not in array.shape else (0, 0)
    memory = np.empty(high - low + _ALIGNMENT, np.uint8)
    skip = (array.address + low - memory.ctypes.data) % _ALIGNMENT
    room = replace(array, address=memory.ctypes.data + skip - low, gpu=None, writable=True, owner=memory)
    return room, memory[skip : skip + high - low]


def _on_host(array: Array, stream: int) -> Array:
    if array.gpu is None:
        return array
    room, extent = _room_for(array)
    if extent.size:
        require_gpu(array.gpu).download(array.address + byte_range(array)[0], extent, stream)
    return room


def _copy(array: Array, keeps_values: bool) -> Array:
    """Without its values it is poisoned, or a candidate that wrote nothing could pass on an earlier call's result."""
    room, extent = _room_for(array)
    extent[...] = 1 if array.dtype == bool else _POISON
    if keeps_values:
        as_numpy(room)[...] = as_numpy(array)
    return room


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
