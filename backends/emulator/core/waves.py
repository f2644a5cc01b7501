"""The state that an instruction acts on: the registers of many waves at one address, and their memories."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ckdsl.backends.emulator.core.arrays import Array, Update
from ckdsl.backends.emulator.core.registers import EXEC

if TYPE_CHECKING:
    from ckdsl.backends.emulator.core.local_memory import Lds


class Space(Protocol):
    """An address space. Addresses and `active` are [wave, lane]; data is bytes, [wave, lane, size].

    `rows` gives each wave's place in the batch. Idle lanes load zeros, and `active=None` means that none is idle.
    """

    def load(self, rows: Array, address: Array, size: int, active: Array | None) -> Array: ...

    def store(self, rows: Array, address: Array, data: Array, active: Array | None) -> None: ...

    def atomic(
        self, rows: Array, address: Array, size: int, data: Array, update: Update, active: Array | None
    ) -> Array: ...


class GlobalSpace(Space, Protocol):
    def load_scalar(self, rows: Array, address: Array, size: int, active: Array | None) -> Array: ...


@dataclass(frozen=True)
class Spaces:
    memory: GlobalSpace
    lds: Lds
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
