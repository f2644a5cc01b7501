"""Times implementations in shuffled rounds, because a GPU's clock follows the power that it has lately drawn."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckdsl.bench.case import Limit, Work
from ckdsl.errors import DeviceError

# More launches than these could fill the driver's queue, and then the host would wait for the GPU.
MOST_LAUNCHES = {"compute": 50, "memory": 10, "host": 200}
_CACHES_READ = 4  # times the size of the last cache
_LEAST_CACHE_BYTES = 64 << 20  # AMD reports its L2, behind which there is a larger cache
_SPIN_CYCLES, _RETRIES = 1_000_000, 6


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _span(work: Work, launches: int) -> tuple[Any, Any]:
    """The events before and after so many calls in a row."""
    start = _event()
    for _ in range(launches):
        work()
    return start, _event()


class Clock:
    def __init__(self, device: str) -> None:
        cache_bytes = max(torch.cuda.get_device_properties(device).L2_cache_size, _LEAST_CACHE_BYTES)
        self._scratch = torch.zeros(_CACHES_READ * cache_bytes // 4, device=device)
        self._scratch.sum()
        torch.cuda._sleep(_SPIN_CYCLES)
        start, end = _span(lambda: torch.cuda._sleep(_SPIN_CYCLES), 1)
        end.synchronize()
        self._spin_rate = _SPIN_CYCLES / start.elapsed_time(end) * 1e3

    def race(self, works: Mapping[str, Work], limit: Limit, rounds: int, budget: float) -> dict[str, list[float]]:
        """Each implementation's seconds for one call, in each round. All rounds take about `budget` seconds."""
        samplers = {name: self._sampler(work, limit, budget / rounds / len(works)) for name, work in works.items()}
        samples: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(rounds):
            for name in random.sample(list(works), len(works)):
                samples[name].append(samplers[name]())
        return samples

    def _sampler(self, work: Work, limit: Limit, seconds: float) -> Callable[[], float]:
        host = self._on_host(work, 2)
        once = 0.0 if limit == "host" else self._on_device(work, 1, limit, host)
        launches = min(max(int(seconds / (once + 2 * host)), 1), MOST_LAUNCHES[limit])
        if limit == "host":
            return lambda: self._on_host(work, launches)
        return lambda: self._on_device(work, launches, limit, host)

    def _on_host(self, work: Work, launches: int) -> float:
        work()
        start = time.perf_counter()
        for _ in range(launches):
            work()
        seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        return seconds / launches

    def _on_device(self, work: Work, launches: int, limit: Limit, host_seconds: float) -> float:
        """The stream is held up until the host has queued everything, so the GPU never waits for the host."""
        hold = 1.5 * launches * (host_seconds + (50e-6 if limit == "memory" else 0)) + 100e-6
        for attempt in range(_RETRIES):
            torch.cuda._sleep(int(hold * 2**attempt * self._spin_rate))
            released = _event()
            spans = [self._cold(work) for _ in range(launches)] if limit == "memory" else [_span(work, launches)]
            was_held = not released.query()
            torch.cuda.synchronize()
            if was_held:
                return float(sum(start.elapsed_time(end) for start, end in spans)) / 1e3 / launches
        raise DeviceError("the call waits for the GPU, so its device time cannot be told from the host's")

    def _cold(self, work: Work) -> tuple[Any, Any]:
        self._scratch.sum()  # reading leaves no dirty lines, whose write-back the implementation would pay for
        return _span(work, 1)
