"""The LDS and the path to global memory, as first-in, first-out servers. A request's end is known when it is issued."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Mapping

from ckdsl.backends.emulator.timing.chips import Chip
from ckdsl.backends.emulator.timing.recorder import LINE_BYTES, Access
from ckdsl.backends.emulator.timing.steps import Step

SECTOR_BYTES = 64  # the least that a write to one line costs
L1_WORDS, L1_WIDE_LANES = 16, 4  # lanes that the L1 takes in a cycle: for up to a word each, and for more
BANK_BYTES = 128


class Server:
    def __init__(self) -> None:
        self.free = self.busy = 0.0

    def serve(self, now: float, cycles: float) -> float:
        self.free, self.busy = max(self.free, now) + cycles, self.busy + cycles
        return self.free


class Lds:
    """Each pair of SIMDs has a queue, and a port each way. The banks are common to all."""

    def __init__(self, chip: Chip, lanes: int, pairs: int) -> None:
        self._chip, self._lanes, self.banks = chip, lanes, Server()
        self._ports = [(Server(), Server()) for _ in range(pairs)]
        self._queues = [deque([0.0] * chip.lds_queue, chip.lds_queue) for _ in range(pairs)]

    def opens(self, pair: int) -> float:
        return self._queues[pair][0]

    def request(self, now: int, pair: int, step: Step, access: Access | None) -> float:
        chip, (inward, outward) = self._chip, self._ports[pair]
        served = max(
            inward.serve(now, step.sent * self._lanes / chip.lds_port),
            self.hold_banks(now, access.bank_cycles if access else 4 * self._lanes // BANK_BYTES),
            outward.serve(now, step.returned * self._lanes / chip.lds_port),
            self._queues[pair][-1],
        )
        self._queues[pair].append(served)
        return served + chip.lds_latency

    def hold_banks(self, now: int, cycles: int) -> float:
        return self.banks.serve(now, cycles / self._chip.lds_arrays)


class Memory:
    """A queue, the L1, and the unit's share of the L2 and of the card's memory.

    Nothing is evicted from the L2: each line is fetched once, at the cost of all the workgroups that share it.
    """

    def __init__(self, chip: Chip, lanes: int, sharers: Mapping[int, int], memory_rate: float) -> None:
        self._chip, self._lanes, self._sharers, self._memory_rate = chip, lanes, sharers, memory_rate
        self.l1, self.l2, self.dram, self.atomics = Server(), Server(), Server(), Server()
        self._queue = deque([0.0] * chip.memory_queue, chip.memory_queue)
        self._in_flight: deque[tuple[float, int]] = deque()  # each request's end, and its bytes
        self._bytes_in_flight = 0
        self._cached: OrderedDict[int, float] = OrderedDict()  # when each line lands, the least recently used first
        self._scalar_cached: dict[int, float] = {}

    def opens(self) -> float:
        return self._queue[0]

    def request(self, now: int, step: Step, access: Access | None, fetched: set[int]) -> float:
        """With no `access` it is to scratch, which is dense, and stays in the L2. So do the lines that its workgroup
        has `fetched` already."""
        chip, size = self._chip, access.size if access else max(step.sent, step.returned)
        nbytes, lines = (access.nbytes, access.lines) if access else (size * self._lanes, [])
        missing = [line for line in lines if line not in self._cached] if "load" in step.name else None
        held = len(missing) * LINE_BYTES if access and missing is not None else nbytes
        lookups = max(self._lanes // (L1_WORDS if size <= 4 else L1_WIDE_LANES), len(lines))
        start = self.l1.serve(max(now, self._room_for(held)), lookups)
        self._queue.append(start)
        if access is None:
            end = self.l2.serve(start, nbytes / chip.l2_rate) + chip.memory_latency / 2
        elif missing is not None:
            end = self._load(start, lines, missing, fetched)
        else:
            sectors = max(nbytes, len(lines) * SECTOR_BYTES)
            if "atomic" in step.name:
                end = self.atomics.serve(start, sectors / chip.atomic_rate) + chip.memory_latency
            else:
                end = self._transfer(start, sectors, nbytes)
        self._in_flight.append((end, held))
        return end

    def scalar_request(self, now: int, access: Access) -> float:
        landings = (self._scalar_cached.setdefault(line, now + self._chip.memory_latency) for line in access.lines)
        return max([now + self._chip.scalar_latency, *landings])

    def release(self, fetched: set[int]) -> None:
        """Drops a finished workgroup's own lines. When its trace runs again, it stands for another workgroup."""
        for line in [x for x in self._cached if x in fetched and self._sharers[x] == 1]:
            del self._cached[line]

    def _room_for(self, nbytes: int) -> float:
        start = 0.0
        self._bytes_in_flight += nbytes
        while self._bytes_in_flight > self._chip.l1_bytes and self._in_flight:
            end, freed = self._in_flight.popleft()
            start, self._bytes_in_flight = max(start, end), self._bytes_in_flight - freed
        return start

    def _transfer(self, start: float, cached_bytes: float, uncached_bytes: float) -> float:
        """The share of memory is a token bucket: units fall out of step, and take the bandwidth that others leave."""
        chip = self._chip
        fetched = self.dram.serve(start - chip.memory_burst / self._memory_rate, uncached_bytes / self._memory_rate)
        return max(self.l2.serve(start, cached_bytes / chip.l2_rate), fetched) + chip.memory_latency

    def _load(self, start: float, lines: list[int], missing: list[int], fetched: set[int]) -> float:
        chip, cached = self._chip, self._cached
        for line in missing:
            cached[line] = self._transfer(start, LINE_BYTES, (line not in fetched) * LINE_BYTES / self._sharers[line])
        fetched.update(missing)
        end = start + chip.l1_latency
        for line in lines:
            cached.move_to_end(line)
            end = max(end, cached[line])
        while len(cached) * LINE_BYTES > chip.l1_bytes:
            cached.popitem(last=False)
        return end
