"""Times work on a GPU, leaving out the host's part. It needs nothing but the driver."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence

from ckdsl.runtime.driver import Driver

FLUSH_BYTES = 512 << 20  # more than any target's last cache


class Timer:
    def __init__(self, gpu: Driver) -> None:
        self.gpu = gpu
        self._scratch = gpu.allocate(FLUSH_BYTES)
        self._flush_seconds = min(gpu.time(self._flush) for _ in range(2))

    def race(self, works: Sequence[Callable[[], object]], rounds: int, is_cold: bool = True) -> list[float]:
        """The median seconds of each work, over shuffled rounds. Each runs on the default stream."""
        # The GPU is kept flushing until the host has queued the whole work, so it never waits between the events.
        flushes = [math.ceil(3 * _host_seconds(work) / self._flush_seconds) for work in works]
        samples: list[list[float]] = [[] for _ in works]
        for _ in range(rounds):
            for index in random.sample(range(len(works)), len(works)):
                for _ in range(flushes[index]):
                    self._flush()
                if not is_cold:
                    works[index]()
                samples[index].append(self.gpu.time(works[index]))
        return list(map(statistics.median, samples))

    def _flush(self) -> None:
        self.gpu.fill(self._scratch.address, bytes(4), FLUSH_BYTES // 4)


def _host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
