"""The state that an instruction acts on: the registers of many waves at one address, and their memories."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Transfer
from ckdsl.backends.emulator.core.registers import EXEC

# An address space. It takes each wave's row in the batch, the addresses and the active lanes, both [wave, lane], and
# the transfer. It gives the bytes found, [wave, lane, size], with zeros in idle lanes. None means that no lane is idle.
Space = Callable[[Array, Array, Array | None, Transfer], Array]


@dataclass(frozen=True)
class Spaces:
    memory: Space
    lds: Space
    scratch: Space
    image_base: int  # where the code object is loaded


class Waves:
    __slots__ = ("active", "lanes", "rows", "s", "shape", "spaces", "v")

    def __init__(self, rows: Array, v: Array, s: Array, spaces: Spaces) -> None:
        self.rows = rows
        self.v = v  # uint32 [register, wave, lane]
        self.s = s  # uint32 [wave, register], so that a pair can be viewed as 64 bits
        self.spaces = spaces
        self.shape: tuple[int, int] = v.shape[1:]
        self.lanes = self.shape[1]
        self.active: Array | None = None  # EXEC as booleans, or None while every lane is on
        self.refresh_active()

    def lane_mask(self, register: int) -> Array:
        """The scalar register (a pair in wave64) as booleans, [wave, lane]."""
        words = self.s[:, register : register + self.lanes // 32]
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(np.bool_)

    def refresh_active(self) -> None:
        mask = self.lane_mask(EXEC)
        self.active = None if mask.all() else mask
