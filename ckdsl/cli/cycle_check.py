"""Measures a few of the library's kernels on an AMD GPU, in shader cycles, to set beside the cycle model's."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import ckdsl
from ckdsl.backends import emulator
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.ir.types import BF16, Data
from ckdsl.runtime import host_copies
from ckdsl.runtime.arrays import describe
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.tuning.copies import copy_of, emulated
from ckdsl.tuning.examples import arguments_for

# Spins for so many ticks of the wall clock, and counts the shader's cycles. RDNA 3's counter has only 20 bits.
PROBE = """
extern "C" __attribute__((global)) void probe(unsigned long* out, unsigned long wanted) {
    const unsigned long start = __builtin_readsteadycounter();
    unsigned long cycles = 0, ticks = 0, last = __builtin_readcyclecounter();
    while (ticks < wanted) {
        ticks = __builtin_readsteadycounter() - start;
        const unsigned long now = __builtin_readcyclecounter();
        cycles += (now - last) & 0xfffff, last = now;
    }
    out[0] = cycles, out[1] = ticks;
}
"""
LONG_TICKS, SHORT_TICKS = 2_000_000, 5_000  # 20 ms and 50 us, at the usual 100 MHz
WARM_LAUNCHES, TIMED_LAUNCHES = 200, 50


@dataclass(frozen=True)
class Case:
    """The emulator runs one entry of a batch, and the GPU many."""

    function: str
    sizes: Mapping[str, int]
    options: Mapping[str, Any]  # which make it one launch
    batch: float  # entries for each compute unit


_HEAD = {"H": 1, "S": 1024, "D": 128}
CASES = {
    "attention": Case("attention", _HEAD, {"num_splits": 1}, 1),
    "causal": Case("attention", _HEAD, {"num_splits": 1, "mask": "top_left"}, 1),
    "decode": Case("attention", _HEAD | {"H": 8, "Hk": 1, "Sq": 1}, {"num_splits": 1}, 4),
    "gemm": Case("gemm", {"M": 1024, "N": 1024, "K": 1024}, {"split_k": 1}, 0.25),
}


class Measurement(NamedTuple):
    cycles: float  # of one launch
    hertz: float


class ShaderClock:
    """The driver knows only the peak clock, and a chip under load runs slower."""

    def __init__(self, gpu: Driver) -> None:
        self.gpu, self._counts = gpu, gpu.allocate(16)
        self._probe = gpu.load(find_toolchain().compile(PROBE, gpu.arch), "probe")
        self._spin(SHORT_TICKS)  # the first launch is slow to start
        seconds = gpu.time(lambda: self._spin(LONG_TICKS))
        self._seconds_per_tick = seconds / self._read()[1]

    def measure(self, work: Callable[[], None]) -> Measurement:
        """Times it once the chip has warmed up, and probes the clock with no pause, in which it could recover."""

        def timed() -> None:
            for _ in range(TIMED_LAUNCHES):
                work()
            self._spin(SHORT_TICKS)

        for _ in range(WARM_LAUNCHES):
            work()
        seconds = self.gpu.time(timed)
        cycles, ticks = self._read()
        probed = ticks * self._seconds_per_tick
        return Measurement((seconds - probed) / TIMED_LAUNCHES * cycles / probed, cycles / probed)

    def _spin(self, ticks: int) -> None:
        self.gpu.launch(self._probe, (1,), (1,), 0, struct.pack("<2Q", self._counts.address, ticks))

    def _read(self) -> tuple[int, int]:
        self.gpu.download(self._counts.address, counts := np.zeros(2, np.uint64))
        return int(counts[0]), int(counts[1])


def compare(case: Case, clock: ShaderClock) -> tuple[Measurement, int]:
    """The measured cycles of a launch, and the modelled ones."""
    gpu, function = clock.gpu, getattr(ckdsl, case.function)
    entries = max(round(case.batch * gpu.multiprocessors), 2)
    arrays = [x[None] if x.ndim == 2 else x for x in arguments_for(case.function, case.sizes, BF16, {})]
    batches = [host_copies.upload(gpu, copy_of(describe(_repeated(x, entries)), True), 0) for x in arrays]
    whole: PlannedCall = function.untuned_plan(*batches, **case.options)
    one: PlannedCall = function.untuned_plan(*arrays, arch=gpu.arch, device="emulator", **case.options)
    # The library would choose another schedule for so small a call.
    (step,), (chosen,) = one.plan.steps, whole.plan.steps
    step = replace(step, schedule=chosen.schedule, constants=chosen.constants)
    with emulator.watch(check=False, timing=True) as launches:
        emulated(replace(one, plan=replace(one.plan, steps=(step,)))).run()
    assert launches[0].code.binary == whole.kernels()[0].binary and launches[0].report.timing
    return clock.measure(whole.resident(gpu)), launches[0].report.timing.cycles_of(entries)


def _repeated(entry: Data, count: int) -> Data:
    """A matrix that is by columns stays so."""
    if entry.strides[-1] > entry.strides[-2]:
        return _repeated(entry.swapaxes(-1, -2), count).swapaxes(-1, -2)
    return np.repeat(entry, count, axis=0)
