"""The operations that only Hopper has."""

from __future__ import annotations

from typing import Literal

from ckdsl.ir.nodes import Buffer
from ckdsl.ir.ops import Effect, Write
from ckdsl.ir.registers import Layout
from ckdsl.ir.verifier import RULES

MBARRIER_BYTES = 8


class Mbarriers(Effect):
    """Creates one for each of a buffer's stages, or the tile scheduler's, from byte `offset` of shared memory."""

    role: Literal["full", "free", "tile_scheduler"]
    buffer: Buffer | None
    offset: int
    arrivals: int


class StoreMatrices(Write):
    """A `Write` by stmatrix. In `layout`, each lane names a row of one of four 8 by 8 matrices."""

    layout: Layout


RULES[Mbarriers] = lambda op: op.offset % MBARRIER_BYTES == 0 and (op.buffer is None) == (op.role == "tile_scheduler")
RULES[StoreMatrices] = lambda op: RULES[Write](op) and op.operands[1].dtype.bits == 16
