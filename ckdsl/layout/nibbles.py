"""Widens both halves of a byte straight from the byte, where the layout has left them in one pair of registers.

    paired widen, (q & 15, q >> 4)      ->      paired widen, (q, q), from_bytes

One multiplication then puts them 16 bits apart. The registers are traced one by one, so any spelling is found.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir.nodes import Function, Op, Value
from ckdsl.ir.ops import Broadcast, Paired, Permute
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.types import E2M1, U8, Type
from ckdsl.ir.views import constant_array


class _Bits(NamedTuple):
    """A register of a tile of bytes, shifted right and then masked."""

    tile: Value
    register: int
    shift: int = 0
    mask: int = 0xFF


def fuse_nibbles(function: Function, context: Context) -> Function:
    return _Fuser(function).run() if function.body.find(Paired) else function


class _Fuser(Rewriter):
    def __init__(self, source: Function) -> None:
        super().__init__(source)
        self.constants = functools.cache(_constants)

    def visit(self, op: Op) -> None:
        if not (isinstance(op, Paired) and op.operation == "widen" and (lows := self._bytes(op.operands[0]))):
            return self.copy(op)
        tile, sources = op.result, tuple((0, low.register) for low in lows for _ in range(2))
        twice = self.b.value(Permute([self.get(lows[0].tile)], sources), Type(U8, tile.shape), tile.layout)
        fused = replace(op.with_operands([twice]), from_bytes=True)
        return self.define(tile, self.b.value(fused, tile.type, tile.layout))

    def _bytes(self, tile: Value) -> list[_Bits]:
        """For each pair of its registers, the byte whose halves they are; or none."""
        traced = [self._traced(tile, r) for r in range(tile.distribution.size)]
        lows = [low for low in traced[::2] if low and (low.shift, low.mask) == (0, 15)]
        are_halves = [low._replace(shift=4) for low in lows] == traced[1::2] and 2 * len(lows) == len(traced)
        return lows if are_halves and len({low.tile for low in lows}) == 1 else []

    def _traced(self, tile: Value, r: int) -> _Bits | None:
        op = tile.op
        if isinstance(op, Permute):
            return self._traced(op.operands[op.sources[r][0]], op.sources[r][1])
        if isinstance(op, Broadcast) and op.operands[0].shape and None not in op.dims:
            at, inner = tile.distribution.register_coordinates()[r].tolist(), op.operands[0]
            own = [at[dim] for dim in op.dims]
            return self._traced(inner, inner.distribution.register_coordinates().tolist().index(own))
        if op.code in ("cast", "bitcast") and not op.operands[0].dtype.is_float and tile.dtype.bits in (4, 16, 32):
            return self._traced(op.operands[0], r) if tile.dtype is E2M1 or tile.dtype.is_integer else None
        is_by_constant = op.code in ("and", "shr") and op.operands[0].shape and self.constants(op.operands[1], tile)
        if is_by_constant and (bits := self._traced(op.operands[0], r)):
            number = self.constants(op.operands[1], tile)[r]
            if op.code == "and":
                return bits._replace(mask=bits.mask & number)
            return bits._replace(shift=bits.shift + number, mask=bits.mask >> number) if 0 <= number < 8 else None
        return _Bits(tile, r) if tile.dtype is U8 else None


def _constants(value: Value, like: Value) -> list[int]:
    """What each register holds, if all threads have the same constant there."""
    layout, array = like.distribution, constant_array(value)
    if array is None:
        return []
    coordinates = layout.thread_coordinates()[:, None] + layout.register_coordinates()
    inside = np.minimum(coordinates, np.array(like.shape) - 1)
    held = np.broadcast_to(array, like.shape)[np.unstack(inside, axis=-1)]
    return [int(number) for number in held[0]] if (held == held[0]).all() else []
