"""Chooses how many programs of the backward share the rows that see a tile of keys."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckdsl.ir.types import cdiv
from ckdsl.library.costs import CHAIN_CYCLES, SPARSE_SHARE, Gpu, Loop

MOST_SPLITS = 128
FEWEST_ITERATIONS = 8  # of a split
# Programs of uneven lengths fall out of step. They lose so much if the rows that one reads outgrow its part of the L2.
CACHED_BYTES, UNCACHED = 8 << 20, 1.12


class Walk(NamedTuple):
    groups: int  # of heads, in the whole batch
    group: int
    queries: int  # of a mean sequence
    keys: int
    sizes: tuple[int, int]  # of the keys' heads and of the values'
    itemsize: int
    tile: tuple[int, int]
    has_dq: bool
    is_triangle: bool
    is_sparse: bool
    is_ragged: bool


def choose_splits(walk: Walk, gpu: Gpu) -> int:
    (rows, keys), channels, dq_channels = walk.tile, sum(walk.sizes), walk.sizes[0] * walk.has_dq
    token_bytes = channels * walk.itemsize
    loop = Loop(
        walk.tile,
        2 * channels + dq_channels,
        walk.itemsize,
        loaded=rows * token_bytes,
        ends=keys * token_bytes,
        has_softmax=True,
        waiting=CHAIN_CYCLES,
    )
    is_ordered = not (walk.is_sparse or walk.is_ragged)
    longest = 2.0 if not is_ordered or (walk.is_triangle and walk.queries <= walk.keys) else 1.0
    iterations = (
        walk.group * cdiv(walk.queries, rows) * (SPARSE_SHARE if walk.is_sparse else 1 / (1 + walk.is_triangle))
    )
    programs = walk.groups * cdiv(walk.keys, keys)

    def cycles(splits: int) -> float:
        own = gpu.cycles(loop, programs * splits, iterations / splits, 0, longest, is_ordered)
        heads = walk.group // math.gcd(walk.group, splits)
        if longest > 1 and heads > 1 and heads * walk.queries * (token_bytes + 4 * dq_channels) > CACHED_BYTES:
            own *= UNCACHED
        return own + gpu.merge_cycles(splits, 2 * walk.groups * walk.keys * token_bytes)

    most = min(MOST_SPLITS, int(iterations) // FEWEST_ITERATIONS)
    return min(sorted({max(min(walk.group, most), 1), *gpu.split_counts(programs, 1, most)}), key=cycles)
