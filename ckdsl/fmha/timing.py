"""Runs a planned call for its results, and times it."""

from __future__ import annotations

import functools
import time

import numpy as np

from ckdsl.runtime import devices
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.tuning.timer import Timer

LAUNCHES = 50  # the dispatcher's
# A slow kernel gets fewer, so that a sweep's time limit holds.
FEWEST_LAUNCHES, BATCH_SECONDS = 3, 0.2

_timer = functools.cache(Timer)


def results_of(call: PlannedCall) -> dict[str, np.ndarray]:
    results = call.run()
    return dict(zip(call.plan.results, results if isinstance(results, tuple) else [results], strict=False))


def run_timed(call: PlannedCall) -> tuple[dict[str, np.ndarray], float, str]:
    """The results, the seconds that one call takes, and the device. Without a GPU, the call is made once."""
    device, start = call.device, time.perf_counter()
    results = results_of(call)
    seconds = _gpu_seconds(call, device) if isinstance(device, Driver) else time.perf_counter() - start
    return results, seconds, devices.describe_device(device, call.plan.arch)


def _gpu_seconds(call: PlannedCall, gpu: Driver) -> float:
    """The mean of launches in a row, with warm caches. They work on copies, and allocate nothing."""
    launch = call.resident(gpu)
    launch()
    launches = min(max(int(BATCH_SECONDS / max(gpu.time(launch), 1e-6)), FEWEST_LAUNCHES), LAUNCHES)

    def batch() -> None:
        for _ in range(launches):
            launch()

    return _timer(gpu).race([batch], 1, is_cold=False)[0] / launches
