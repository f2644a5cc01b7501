"""Chooses how a product runs: its schedule, its tile, and how many ways K is split."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckdsl.ir.types import DType, cdiv, round_up
from ckdsl.library.costs import Gpu, Loop, with_a_build
from ckdsl.library.sources import constants_of
from ckdsl.targets import LATENCY_CYCLES, architecture_of

SKINNY = 16  # a side up to this long gets a tile of this extent
MOST_SPLITS = 128
BROAD_PROGRAMS = 32  # for each multiprocessor
MOST_SUMS = 160  # in a lane of Hopper's two warpgroups
MISSING_ROW = 0.7  # what TMA takes to fill a row with zeros, beyond what it takes to load one
TMA_WRITE = 0.7  # of a read's time in shared memory
LONE_CYCLES = 90  # for each 128 bytes of K, in which a lone warpgroup keeps the matrix units waiting
UNPACKING_INSTRUCTIONS = 3  # for each 4-bit weight
RAGGED_CYCLES = 4000  # of waiting, for tiles that are loaded an element at a time


class Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    has_blocks: bool  # of scales along K
    is_aligned: bool
    packed_bits: int = 0  # of b's elements, if an operand is packed or has MX scales
    is_ragged: bool = False  # the batch is of groups, and `rows` is their mean


class Choice(NamedTuple):
    schedule: str
    tile: dict[str, int]  # the constants that it changes
    splits: int = 1

    @property
    def text(self) -> str:
        """As a call's `schedule`, which a stored autotuning result replaces whole."""
        return "; ".join([self.schedule, *(f"{name} = {value}" for name, value in self.tile.items())])


@functools.lru_cache(maxsize=4096)
def choose(product: Product, splits: int | None, arch: str, processors: int) -> Choice:
    gpu = Gpu.of(arch, processors)
    if product.depth <= SKINNY and not product.packed_bits:
        tiles = product.batch * cdiv(product.rows, 64) * cdiv(product.columns, 64)
        is_broad = architecture_of(arch) == "Hopper" and product.columns > 64 and tiles >= BROAD_PROGRAMS * processors
        schedule = "narrow_and_shallow" if product.columns <= SKINNY else "broad_and_shallow" if is_broad else "shallow"
        return Choice(schedule, {}, splits or 1)
    return min(ranked(product, splits, arch, gpu), key=lambda pair: pair[0])[1]


def ranked(product: Product, splits: int | None, arch: str, gpu: Gpu) -> Iterator[tuple[float, Choice]]:
    batch, rows, columns, depth, dtype, has_blocks, is_aligned, packed_bits, is_ragged = product
    result, has_tma = batch * rows * columns, gpu.target.has_tma and is_aligned
    b_share = (packed_bits or dtype.bits) / dtype.bits  # the size of b's elements, in a's
    memory = int(batch * (rows + b_share * columns) * depth * dtype.bits / 8) + 2 * result
    for choice in _candidates(product, arch):
        tile = {**constants_of("gemm", "gemm", choice.schedule, arch, T=dtype, BLOCKS=has_blocks), **choice.tile}
        height, width, step = tile["BM"], tile["BN"], tile["BK"]
        # A group of random length leaves half a tile empty.
        down = max(batch * (rows + height // 2) // height, batch) if is_ragged else batch * cdiv(rows, height)
        programs, line = down * cdiv(columns, width), step * dtype.bits // 8
        # Only the last tiles lack rows, which matters less the more rounds of programs there are.
        missing = -rows % height / cdiv(programs or 1, gpu.processors) * has_tma * (not is_ragged)
        warpgroups = 2 if max(height, width) >= 128 and min(height, width) >= 64 else 1
        lines_read = _lines_for_wgmma(height, width, warpgroups) if gpu.target.async_dots else 2 * (height + width)
        # Without TMA, loads run one iteration ahead, so its dots hide that much of their latency.
        exposed = max(LATENCY_CYCLES - int(height * width * step / gpu.multiply_adds(dtype.size)), 0)
        waiting = LONE_CYCLES * line // 128 * (warpgroups == 1) if has_tma else exposed
        waiting = waiting if is_aligned else RAGGED_CYCLES
        unpacking = UNPACKING_INSTRUCTIONS * width * step * (b_share < 1)
        is_light = unpacking and height * width <= 16 * 128
        loop = Loop(
            (height, width),
            step,
            dtype.size,
            loaded=int((height + b_share * width + MISSING_ROW * missing) * line),
            ends=2 * height * width,
            shared_bytes=int((lines_read + TMA_WRITE * (height + b_share * width)) * line),
            waiting=waiting,
            vector_instructions=unpacking,
            resident=3 if is_light else 1 if has_tma or height * width > 128 * 128 else 2,
        )
        most = min(MOST_SPLITS, cdiv(depth, step)) if programs < 2 * loop.resident * gpu.processors else 1
        for count in [splits] if splits else gpu.split_counts(programs, loop.resident, most):
            own = replace(loop, ends=2 * loop.ends) if count > 1 else loop
            cycles = gpu.cycles(own, programs * count, cdiv(depth, step * count), memory)
            cycles += gpu.merge_cycles(count, 4 * result)
            is_deep = choice.tile and not packed_bits and warpgroups == 1 and programs * count <= gpu.processors
            is_usual = not choice.tile and height <= rows
            chosen = Choice("deep" if is_deep else choice.schedule, choice.tile, count)
            yield cycles if is_usual else with_a_build(cycles), chosen


def _lines_for_wgmma(height: int, width: int, warpgroups: int) -> int:
    """Each instruction reads 64 lines of one operand, and its own share of the other."""
    tall, wide = min((height, width), (width, height), key=lambda sides: round_up(sides[0], 64) * sides[1])
    return max(cdiv(tall, 64), warpgroups) * 64 + cdiv(tall, 64) * wide


def _candidates(product: Product, arch: str) -> Iterator[Choice]:
    architecture, is_plain = architecture_of(arch), product.dtype.size == 2 and not product.has_blocks
    if product.packed_bits:
        is_short = architecture == "Hopper" and product.rows <= SKINNY and product.packed_bits == 4
        heights = (16, 32, 64, 128)
        yield from [Choice("packed_and_short", {})] if is_short else (Choice("packed", {"BM": x}) for x in heights)
        return
    if product.columns <= SKINNY:
        yield Choice("narrow_and_ragged" if architecture == "Hopper" and not product.is_aligned else "narrow", {})
        return
    yield from (Choice("default", {}), Choice("small", {}))
    if architecture == "CDNA" and is_plain:
        yield Choice("large", {})
    if architecture == "Hopper" and is_plain and product.is_aligned:
        # Tiles that divide a few rows evenly, since TMA is slow to fill in rows that do not exist.
        even = (round_up(cdiv(product.rows, count), 16) for count in (1, 2, 3))
        for height, width in itertools.product(sorted({64, 128, 256, *even}), range(32, 257, 32)):
            is_whole = height % 64 == 0 or width % 64 == 0 or max(height, width) < 64
            if is_whole and height <= 256 and round_up(height, 64) * width <= MOST_SUMS * 256:
                yield Choice("default", {"BM": height, "BN": width, "BK": 128 if height + width <= 128 else 64})
