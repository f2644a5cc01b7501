"""Times library calls on a GPU, leaving out the host's work, copies and allocation."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import replace

from ckdsl.library.plans import PlannedCall
from ckdsl.runtime.arrays import DeviceArray, describe
from ckdsl.runtime.driver import Driver

FLUSH_BYTES = 512 << 20  # more than any target's last cache


class Stopwatch:
    def __init__(self, gpu: Driver) -> None:
        self.gpu = gpu
        self._scratch = gpu.allocate(FLUSH_BYTES)
        self._flush_seconds = min(gpu.time(self._flush) for _ in range(2))

    def with_buffers(self, call: PlannedCall) -> PlannedCall:
        """The call with its buffers allocated once, for all of its runs."""
        buffers = call.plan.buffers
        made = {name: DeviceArray(self.gpu, x.shape, x.dtype.numpy) for name, x in buffers.items() if not x.within}
        lent = {name: replace(buffer, within=buffer.within or name) for name, buffer in buffers.items()}
        return replace(
            call,
            plan=replace(call.plan, buffers=lent),
            objects={**call.objects, **made},
            arrays={**call.arrays, **{name: describe(array) for name, array in made.items()}},
        )

    def seconds(self, call: PlannedCall, repeat: int) -> float:
        """The median time of a call that has run before, starting from cold caches."""
        start = time.perf_counter()
        call.run()
        # The GPU is kept flushing until the host has queued the whole call, so it never waits between the events.
        flushes = math.ceil(2 * (time.perf_counter() - start) / self._flush_seconds)
        samples = []
        for _ in range(repeat):
            for _ in range(flushes):
                self._flush()
            samples.append(self.gpu.time(call.run))
        return statistics.median(samples)

    def _flush(self) -> None:
        self.gpu.fill(self._scratch.address, bytes(4), FLUSH_BYTES // 4)
