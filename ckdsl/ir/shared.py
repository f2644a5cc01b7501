"""The layout of a tile in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckdsl.ir.types import Data, DType, Shape, round_up

CHUNK_BYTES = 16  # the widest access, and so the unit that a swizzle moves
NARROWEST_PANEL_BYTES = 32  # a slice that wgmma reads in place starts at a multiple of this


@dataclass(frozen=True)
class Term:
    """Adds `coordinate[dim] // divisor % size * pitch` to the offset."""

    dim: int
    divisor: int
    size: int
    pitch: int


@dataclass(frozen=True)
class Swizzle:
    """XORs an offset's bits `mask` with those `shift` places higher."""

    mask: int
    shift: int


@dataclass(frozen=True)
class SharedLayout:
    """A mixed-radix map from coordinates to an offset, then swizzles. Everything counts elements."""

    terms: tuple[Term, ...]
    elements: int
    swizzles: tuple[Swizzle, ...] = ()  # none changes the bits that another reads
    alignment: int = CHUNK_BYTES  # in bytes

    def unswizzled(self, coordinates: Data) -> Data:
        offsets = np.zeros(coordinates.shape[:-1], np.int64)
        for term in self.terms:
            offsets += coordinates[..., term.dim] // term.divisor % term.size * term.pitch
        return offsets

    def offsets(self, coordinates: Data) -> Data:
        offsets = self.unswizzled(coordinates)
        for swizzle in self.swizzles:
            offsets = offsets ^ (offsets >> swizzle.shift & swizzle.mask)
        return offsets

    @property
    def flipped(self) -> int:
        """The bits of an offset that the swizzles may change."""
        return int(np.bitwise_or.reduce([0, *(swizzle.mask for swizzle in self.swizzles)]))

    @property
    def innermost(self) -> Term:
        return self.terms[0]

    def __str__(self) -> str:
        terms = " ".join(f"{term.size}:{term.divisor}@{term.dim}*{term.pitch}" for term in self.terms)
        return f"({terms})" + "".join(f" xor {swizzle.mask:#x} << {swizzle.shift}" for swizzle in self.swizzles)


def nested(levels: Sequence[tuple[int, int, int, int]], dtype: DType, *swizzles: Swizzle) -> SharedLayout:
    """Levels (dim, divisor, size, padding) from the innermost out. Padding goes between a level's items."""
    terms, span = [], 1
    for dim, divisor, size, padding in levels:
        pitch = span + (padding if size > 1 else 0)
        terms.append(Term(dim, divisor, size, pitch))
        span = pitch * size
    return SharedLayout(tuple(terms), round_up(span, CHUNK_BYTES // dtype.size), swizzles)


def row_major(shape: Shape, dtype: DType) -> SharedLayout:
    return nested([(dim, 1, shape[dim], 0) for dim in reversed(range(len(shape)))], dtype)


def panels(extents: Shape, inner: int, width: int, dtype: DType) -> SharedLayout:
    """What TMA writes and wgmma reads: columns `width` elements wide, whose chunks are swizzled by row."""
    chunk, rows = CHUNK_BYTES // dtype.size, round_up(extents[1 - inner], 8)
    levels = [(inner, 1, width, 0), (1 - inner, 1, rows, 0), (inner, width, math.ceil(extents[inner] / width), 0)]
    plain, period = nested(levels, dtype), 1024
    swizzles = (Swizzle(width - chunk, 3),) * (width > chunk)
    return SharedLayout(plain.terms, round_up(plain.elements, period // dtype.size), swizzles, period)


@dataclass(frozen=True)
class Vectors:
    """Registers r, r + step, ... go to `width` neighbouring elements, for each r where r // step % width is 0."""

    width: int = 1
    step: int = 1

    def starts(self, registers: int) -> list[int]:
        return [r for r in range(registers) if r // self.step % self.width == 0]


def vectorize(offsets: Data, steps: Sequence[int], widest: int) -> Vectors:
    """The widest aligned vectors that reach these offsets, given as [thread, register]."""
    threads, registers = offsets.shape
    for width in (2**bits for bits in reversed(range(1, widest.bit_length()))):
        for step in steps:
            if registers % (width * step) == 0:
                grouped = offsets.reshape(threads, -1, width, step)
                first = grouped[:, :, :1]
                if not (first % width).any() and (grouped - first == np.arange(width)[:, None]).all():
                    return Vectors(width, step)
    return Vectors()


def bank_cycles(addresses: Data, nbytes: int, banks: int) -> int:
    """Cycles that one wave's access takes: as many lanes as the banks could serve at once, then the next ones."""
    words = addresses[:, None] // 4 + np.arange(max(1, nbytes // 4))
    groups = words.reshape(-1, min(banks, words.size))
    return sum(int(np.bincount(np.unique(group) % banks).max()) for group in groups)
