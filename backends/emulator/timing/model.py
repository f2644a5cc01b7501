"""From one compute unit to a whole launch."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Locate
from ckdsl.backends.emulator.timing.chips import chip_of
from ckdsl.backends.emulator.timing.compute_unit import ComputeUnit, Stall, Wave
from ckdsl.backends.emulator.timing.memory import Lds, Memory
from ckdsl.backends.emulator.timing.recorder import LINE_BYTES, Recorder, Trace
from ckdsl.errors import Span
from ckdsl.targets import SIMDS, TARGETS

BUDGET = 300_000  # instructions to simulate, beyond the least that fills the unit
MOST_SAMPLED = 8  # workgroups, beyond the same
# Instructions to measure. A shorter run lives on the memory's burst allowance, and so seems to beat its bandwidth.
LEAST_MEASURED = 40_000


@dataclass(frozen=True)
class _SteadyState:
    unit: ComputeUnit
    cycles_per_instruction: float
    busy: dict[str, float]


class Timing:
    """Modelled cycles of the shader clock. Each figure is worked out when it is first asked for."""

    def __init__(self, arch: str, recorder: Recorder, resident: int, locate: Locate | None) -> None:
        self._target, self._chip, self._locate = TARGETS[arch], chip_of(arch), locate
        self._lengths, self._traces, self._sharers = recorder.lengths, recorder.traces, recorder.sharers()
        self._units, self._room = self._target.rates.processors, resident
        self.resident = min(resident, len(self._lengths))  # the workgroups on a full compute unit
        self._memory_rate = self._target.rates.memory_rate * self._chip.memory_efficiency

    # The whole launch.

    @cached_property
    def cycles(self) -> int:
        """From the first workgroup's dispatch to the last one's end."""
        return self.cycles_of(1)

    def cycles_of(self, copies: int) -> int:
        """Those of a launch that is so many times as large, as one with more heads or batches is."""
        units, chiplets, lengths = self._units, self._target.chiplets, np.tile(self._lengths, copies).tolist()
        # Workgroups are dealt round-robin to the chiplets, and none takes over another's.
        queue = max((_longest_queue(lengths[n::chiplets], units // chiplets) for n in range(chiplets)), key=sum)
        # Its end is simulated, since the unit drains there, and the rest goes at the rate of a full one.
        simulated = min(len(queue), self._room + len(queue) % self._room)
        rest = sum(queue[:-simulated]) * self._steady.cycles_per_instruction if queue[:-simulated] else 0
        end = self._drain(queue[-simulated:], active=min(len(lengths), units))
        return round(max(rest + end, copies * self._memory_cycles / units))

    @property
    def _memory_cycles(self) -> float:
        """What one unit's share of the bandwidth takes to move each line once."""
        return len(self._sharers) * LINE_BYTES / self._memory_rate

    # A compute unit that is kept full.

    @property
    def work(self) -> int:
        """The cycles that one such unit takes for all the workgroups. It compares kernels at any size of problem."""
        # A small grid's workgroups all meet on the simulated unit, and so find more in its L1 than on a card.
        return round(max(self._steady.cycles_per_instruction * int(self._lengths.sum()), self._memory_cycles))

    @property
    def busy(self) -> dict[str, float]:
        """The share of its cycles in which each of its parts works."""
        return self._steady.busy

    @property
    def matrix_busy(self) -> float:
        return self.busy["matrix"]

    @property
    def stalls(self) -> Counter[Stall]:
        """The cycles in which its waves do not issue, summed over them, by cause."""
        return sum(self.stalls_by_address.values(), Counter[Stall]())

    @cached_property
    def stalls_by_address(self) -> dict[int, Counter[Stall]]:
        """Scaled to all the launch's waves."""
        unit, found = self._steady.unit, dict[int, Counter[Stall]]()
        scale = int(self._lengths.sum()) / _issued(unit.waves)
        for (cause, address), cycles in unit.stalls.items():
            found.setdefault(address, Counter())[cause] = round(cycles * scale)
        return found

    @property
    def stalls_by_line(self) -> dict[Span | None, Counter[Stall]]:
        """Under one span of each line of the source. None stands for the instructions that have no line."""
        spans, found = dict[object, Span | None](), dict[Span | None, Counter[Stall]]()
        for address, stalls in self.stalls_by_address.items():
            span = self._locate(address) if self._locate else None
            found.setdefault(spans.setdefault(span and (span.path, span.line), span), Counter()).update(stalls)
        return found

    @property
    def waves(self) -> list[Wave]:
        """Those that it ran to their end: each has its `simd`, its `steps`, and the cycle when each was `issued`."""
        return [wave for wave in self._steady.unit.waves if not wave.workgroup.running]

    @property
    def traces(self) -> list[Array]:
        """The addresses that each of those waves ran."""
        return [np.array([step.operation.address for step in wave.steps]) for wave in self.waves]

    @cached_property
    def _steady(self) -> _SteadyState:
        """Streams a sample round and round, and measures from when the workgroups have fallen out of step."""
        sample, unit = self._sample(), self._compute_unit(self._units)

        ends = unit.run(itertools.cycle(sample), self.resident)

        def totals_after(workgroups: int, instructions: float = 0) -> Array:
            """Runs on by so many workgroups at a time, until so many instructions have been issued in all."""
            for end in itertools.islice(ends, workgroups - 1, None, workgroups):
                if (issued := _issued(unit.waves)) >= instructions:
                    memory = unit.memory
                    parts = (unit.lds.banks, memory.l1, memory.l2, memory.dram, memory.atomics)
                    busy = (unit.matrix_cycles / SIMDS, unit.vector_cycles / SIMDS, *(part.busy for part in parts))
                    return np.array([end, issued, *busy])
            raise AssertionError("the stream has no end")

        # Workgroups that return at once may end many times over while the others have barely begun.
        least = max(LEAST_MEASURED, sum(len(trace.steps) for traces in sample for trace in traces) / 2)
        warm_up = max(self.resident - 1, len(sample) - MOST_SAMPLED)
        before = totals_after(warm_up) if warm_up else np.zeros(1)
        cycles, instructions, *busy = (totals_after(len(sample), _issued(unit.waves) + least) - before).tolist()
        names = ("matrix", "vector", "LDS", "L1", "L2", "memory", "atomics")
        shares = {name: min(part / cycles, 1.0) for name, part in zip(names, busy, strict=True)}
        return _SteadyState(unit, cycles / instructions, shares)

    def _sample(self) -> list[Sequence[Trace]]:
        """Workgroups at even quantiles of length, in the order of their dispatch."""
        by_length = sorted(self._traces, key=self._lengths.__getitem__)
        mean = int(self._lengths.mean())
        # A few short ones would find their own lines in the L1 when they came round again.
        most = min(BUDGET // mean, max(MOST_SAMPLED, LEAST_MEASURED // mean), len(by_length))
        count = self.resident * max(most // self.resident, 1)
        return [
            self._traces[n] for n in sorted(by_length[int((i + 0.5) * len(by_length) / count)] for i in range(count))
        ]

    def _drain(self, lengths: list[int], active: int) -> float:
        """The cycles that an empty unit takes for workgroups of these lengths. Which of them meet on one unit decides
        what they find in its L1, so a short run is the mean of several."""
        numbers = list(self._traces)
        apart = max(1, len(numbers) // len(lengths))  # dealt round-robin, a unit's workgroups span the grid
        turns = [number for first in range(apart) for number in numbers[first::apart]]

        def most_like(length: int) -> Sequence[Trace]:
            """Equally like ones take turns, or they would all find each other's lines."""
            number = min(turns, key=lambda number: abs(self._lengths[number] - length))
            turns.append(turns.pop(turns.index(number)))
            return self._traces[number]

        runs = max(1, min(BUDGET // 2 // sum(lengths), apart))
        return fmean(max(self._compute_unit(active).run(map(most_like, lengths), self._room)) for _ in range(runs))

    def _compute_unit(self, active: int) -> ComputeUnit:
        chip, lanes = self._chip, self._target.lanes
        memory = Memory(chip, lanes, self._sharers, self._memory_rate * self._units / active)
        return ComputeUnit(chip, Lds(chip, lanes, SIMDS // 2), memory)


def _issued(waves: Iterable[Wave]) -> int:
    return sum(len(wave.issued) for wave in waves)


def _longest_queue(lengths: list[int], units: int) -> list[int]:
    """Each workgroup goes to the unit with the least work. Gives the lengths of those on the one that ends last."""
    loads = [(0, number, list[int]()) for number in range(min(units, len(lengths)))]
    for length in lengths:
        load, number, queue = loads[0]
        queue.append(length)
        heapq.heapreplace(loads, (load + length, number, queue))
    return max(loads)[2] if loads else []
