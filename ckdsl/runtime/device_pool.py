"""Device memory that launches share and that is never freed: zeros for empty tensors, and work counters."""

from __future__ import annotations

import functools
import threading

from ckdsl.runtime.driver import DeviceMemory, Driver

_COUNTERS_IN_A_BLOCK, _COUNTER_SPACING = 4096, 32
_EMPTY_BYTES = 128
# The handles that can name another stream in each thread: the default one, and CUDA's and HIP's "per thread".
_PER_THREAD = (0, 2)


class _OfEachThread(threading.local):
    def __init__(self) -> None:
        self.counters: dict[tuple[int, int | None], int] = {}


class DevicePool:
    """Made when a device loads its first kernel, so that a launch that is being captured finds all that it needs."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._empty = driver.allocate_zeros(2 * _EMPTY_BYTES)
        self._blocks: list[DeviceMemory] = []
        self._free = self._new_counters()
        self._counters: dict[tuple[int, int | None], int] = {}
        self._thread = _OfEachThread()

    def empty(self, is_written: bool) -> int:
        """The address of an empty tensor. A tensor map there has one element, so inputs keep zeros of their own."""
        return self._empty.address + is_written * _EMPTY_BYTES

    def counter(self, stream: int) -> int:
        """The address of a zero that no launch uses while the one that is next on `stream` runs.

        A launch touches no memory until the one before it on its stream has ended and left the counter at zero, so
        they share one. A graph can be replayed on any stream, so each stream of each capture keeps one of its own.
        """
        counters = self._thread.counters if stream in _PER_THREAD else self._counters
        key = (stream, self._driver.capture(stream))
        if (address := counters.get(key)) is None:
            with self._lock:
                self._free = self._free or self._new_counters()
                address = counters[key] = self._free.pop()
        return address

    def _new_counters(self) -> list[int]:
        self._blocks.append(block := self._driver.allocate_zeros(_COUNTERS_IN_A_BLOCK * _COUNTER_SPACING))
        return list(range(block.address, block.address + block.nbytes, _COUNTER_SPACING))


@functools.cache
def device_pool(driver: Driver) -> DevicePool:
    _KEPT.append(DevicePool(driver))
    return _KEPT[-1]


_KEPT: list[DevicePool] = []  # two threads may each make one, and the one that the cache drops may be in use
