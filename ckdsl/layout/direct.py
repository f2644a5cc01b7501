"""The shape of AMD's direct loads, each of which fills one run of shared memory, lane after lane."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckdsl.ir.registers import Digit, Layout
from ckdsl.ir.shared import CHUNK_BYTES, SharedLayout, nested
from ckdsl.ir.types import DType, Type, cdiv, round_up
from ckdsl.targets import Target


@dataclass(frozen=True)
class Runs:
    """A run holds `width` columns of `stacked` rows. Those rows are far apart, so padding between the runs puts
    neighbouring rows in different banks."""

    dtype: DType
    inner: int
    per_lane: int
    width: int
    stacked: int
    across: int  # runs along the columns
    down: int  # and along the rows
    waves: int

    @classmethod
    def of(cls, tile: Type, inner: int, target: Target, waves: int) -> Runs:
        per_lane = target.direct_bytes // tile.dtype.size
        columns = round_up(tile.shape[inner], CHUNK_BYTES // tile.dtype.size)
        width = math.gcd(columns, per_lane * target.lanes)
        stacked = per_lane * target.lanes // width
        down = round_up(cdiv(tile.shape[1 - inner], stacked), waves)
        return cls(tile.dtype, inner, per_lane, width, stacked, columns // width, down, waves)

    def loading(self) -> Layout:
        inner, outer = self.inner, 1 - self.inner
        lanes = (Digit(self.width // self.per_lane, inner, self.per_lane), Digit(self.stacked, outer, self.down))
        repeats = (Digit(self.across, inner, self.width), Digit(self.down // self.waves, outer, self.waves))
        return Layout(2, (Digit(self.waves, outer, 1),), lanes, (Digit(self.per_lane, inner, 1), *repeats))

    def stored(self, padding: int) -> SharedLayout:
        inner, outer = self.inner, 1 - self.inner
        run = [(inner, 1, self.width, 0), (outer, self.down, self.stacked, 0)]
        return nested([*run, (inner, self.width, self.across, 0), (outer, 1, self.down, padding)], self.dtype)
