"""The cost model by which the library chooses tiles and splits: a roofline, with the launch's last partial wave.

It ranks ways to run one call, and predicts no time. Its constants were fitted to an H100, and serve every target.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ckdsl.ir.types import cdiv, round_up
from ckdsl.runtime.symbols import concrete, estimate
from ckdsl.targets import SM_90, TARGETS, Target

SCORE_INSTRUCTIONS = 5  # of a softmax, that the dots do not hide
CHAIN_CYCLES = 830  # of waiting, in an iteration whose dots and vector work need each other in turn
PROGRAM_CYCLES = 1500
MERGED_ROW_CYCLES = 150  # of `combine`, besides its reads
END_RATE = 8  # bytes a cycle, for what a program loads before its loop and stores after it
LAUNCH_CYCLES = 4600
SPARSE_SHARE = 0.25  # of the scores that a block mask shows: a guess at what only the device knows
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


@dataclass(frozen=True)
class Loop:
    """What one program does."""

    tile: tuple[int, int]
    depth: int  # of all an iteration's dots, each counted as one that makes a tile
    itemsize: int
    loaded: int  # bytes in each iteration
    ends: int  # bytes before and after the loop
    has_softmax: bool = False
    shared_bytes: int = 0  # read and written in each iteration, where that may be the bound
    waiting: int = 0  # cycles in each iteration, which only other programs can fill
    vector_instructions: int = 0  # in each iteration, summed over the lanes, apart from a softmax's
    resident: int = 1  # programs on a multiprocessor at once


@dataclass(frozen=True)
class Gpu:
    target: Target
    processors: int

    @staticmethod
    def of(arch: str, processors: int) -> Gpu:
        """The interpreter makes Hopper's choices."""
        return Gpu(TARGETS.get(arch, SM_90), processors)

    def multiply_adds(self, itemsize: int) -> int:
        """In a cycle. Operands that have no instruction are widened to 16 bits."""
        return self.target.rates.multiply_adds.get(itemsize, self.target.rates.multiply_adds[2])

    def cycles(
        self, loop: Loop, programs: int, iterations: float, memory: int, longest: float = 1.0, is_ordered: bool = True
    ) -> float:
        """Of a launch. `memory` is the bytes that miss every cache. The longest program is so many times the mean, and
        if they are ordered it starts early."""
        rates, (rows, columns) = self.target.rates, loop.tile
        grain = 64 if self.target.async_dots else 16
        area = min(round_up(rows, grain) * columns, rows * round_up(columns, grain))
        work = area * loop.depth / self.multiply_adds(loop.itemsize)
        work += (loop.has_softmax * rows * columns * SCORE_INSTRUCTIONS + loop.vector_instructions) / rates.vector_lanes
        # Waves that move their own operands overlap that less well than TMA and wgmma do.
        moves = loop.loaded / rates.cache_rate, loop.shared_bytes / rates.shared_rate
        alone = iterations * _bound(16 if self.target.async_dots else 3, work, *moves) + loop.ends / END_RATE
        start = PROGRAM_CYCLES * loop.has_softmax  # which the first programs all wait for at once

        load = programs / self.processors
        count = rates.partial_wave * math.ceil(load) + (1 - rates.partial_wave) * max(load, 1)
        if longest > 1:
            # The last wave still counts, as far as the shortest programs are long.
            count = max(load + (0 if is_ordered else longest / 2), longest, count * (2 - longest))
        busy = max(start + count * alone, max(count / loop.resident, 1) * (start + alone + iterations * loop.waiting))
        return _bound(3, busy, memory / rates.memory_rate / self.processors)

    def merge_cycles(self, splits: int, nbytes: int) -> float:
        """Of a launch that adds up so many partial results of this size."""
        return (splits > 1) * (LAUNCH_CYCLES + splits * nbytes / self.target.rates.memory_rate / self.processors)

    def split_counts(self, programs: int, resident: int, most: int) -> list[int]:
        """Those worth a look. Among them are the ones that just fill the GPU."""
        filling = (waves * resident * self.processors // max(programs, 1) for waves in (1, 2))
        return sorted({max(min(count, most), 1) for count in (*SPLITS, *filling)})


def with_a_build(cycles: float) -> float:
    """For a tile that takes a build of its own, and so must gain more than the model's error."""
    return 1.02 * cycles + 500


def _bound(sharpness: int, *cycles: float) -> float:
    """A little over the largest, as parts that are nearly as busy sometimes hold it up."""
    return float(sum(part**sharpness for part in cycles) ** (1 / sharpness))


def coarse(length: Any, least: int = 16, bits: int = 4) -> int:
    """Rounded up to a few significant bits, so that one cached plan serves lengths that are near each other."""
    length = estimate(length)
    step = max(1 << max(length.bit_length() - bits, 0), least)
    return int(concrete(cdiv(length, step)) * step)
