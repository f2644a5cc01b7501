"""Finds the swizzle for a buffer that is written in one pattern and read in another, which no padding can serve."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ckdsl.ir.shared import CHUNK_BYTES, Swizzle
from ckdsl.ir.types import Data

BANK_ROW_BYTES = 128  # one word of each of 32 banks
MOST_SOURCES = 6
MOST_TRIALS = 4096


def best_swizzles(phases: Sequence[tuple[Data, int]], row_bytes: int, size: int) -> tuple[Swizzle, ...]:
    """Lets each bit of the row's number flip one bit of the chunk's, or none, and tries every such choice.

    A phase is the byte offsets of lanes that are served together, and the number of banks that serve them. Rows are a
    power of 2 long, and `size` is an element's.
    """
    period = 4 * max(banks for _, banks in phases)
    changing = int(np.bitwise_or.reduce(np.concatenate([offsets ^ offsets[0] for offsets, _ in phases])))
    lowest = max(row_bytes, BANK_ROW_BYTES).bit_length() - 1
    flips = [0, *(1 << bit for bit in range(lowest) if CHUNK_BYTES <= 1 << bit < period)]
    sources = [bit for bit in range(lowest, changing.bit_length()) if changing >> bit & 1][:MOST_SOURCES]
    while len(flips) ** len(sources) > MOST_TRIALS:
        sources.pop()
    trials = np.array(list(itertools.product(flips, repeat=len(sources))), np.int32)
    clashes = np.count_nonzero(trials, axis=1) / (MOST_SOURCES + 1)  # of equals, the one that flips least
    for offsets, banks in phases:
        places = np.tile(np.unique(offsets // 4 * 4).astype(np.int32), (len(trials), 1))
        for position, bit in enumerate(sources):
            places ^= trials[:, position, None] * (places[0] >> bit & 1)
        clashes += (np.diff(np.sort(places % (4 * banks), axis=1), axis=1) == 0).sum(1)
    masks: dict[int, int] = {}
    for bit, flip in zip(sources, trials[clashes.argmin()].tolist(), strict=True):
        if flip:
            shift = bit + 1 - flip.bit_length()
            masks[shift] = masks.get(shift, 0) | flip // size
    return tuple(Swizzle(mask, shift) for shift, mask in masks.items())
