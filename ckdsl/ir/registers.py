"""The layout of a tile in registers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ckdsl.ir.types import Data, Dims, Shape, cdiv

WAVE_STEPS = 4  # shuffles that cost as much as an exchange between waves
BROADCAST_STEPS = 0.5  # likewise for a register of a loaded tile that is broadcast


@dataclass(frozen=True)
class Digit:
    """One digit of a wave, lane or register number. It moves `stride` along `dim`; with none, it picks a replica."""

    size: int
    dim: int | None = None
    stride: int = 0

    def __str__(self) -> str:
        return f"{self.size}:{'*' if self.dim is None else f'{self.stride}@{self.dim}'}"


Digits = tuple[Digit, ...]


def _merged(digits: Iterable[Digit]) -> Digits:
    merged: list[Digit] = []
    for digit in digits:
        if merged and (merged[-1].dim, merged[-1].stride * merged[-1].size) == (digit.dim, digit.stride):
            merged[-1] = replace(merged[-1], size=merged[-1].size * digit.size)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def with_places(digits: Sequence[Digit]) -> list[tuple[int, Digit]]:
    """Each digit, with what one step of it adds to the number."""
    return [(count(digits[:position]), digit) for position, digit in enumerate(digits)]


@dataclass(frozen=True)
class Layout:
    """A mixed-radix map from (wave, lane, register) to tile coordinates. Digits run from least to most significant.

    Along each axis the digits count from 0 to `extents[axis] - 1` without gaps. That may be more than the tile
    holds: the rest is padding, whose values mean nothing. Equal maps are equal values.
    """

    rank: int
    waves: Digits = ()
    lanes: Digits = ()
    registers: Digits = ()
    _projections: dict[Dims, Layout] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for part in ("waves", "lanes", "registers"):
            object.__setattr__(self, part, _merged(getattr(self, part)))

    @property
    def digits(self) -> Digits:
        return self.waves + self.lanes + self.registers

    @cached_property
    def extents(self) -> Shape:
        return tuple(count(digit for digit in self.digits if digit.dim == dim) for dim in range(self.rank))

    @property
    def size(self) -> int:
        """Elements that each lane holds."""
        return count(self.registers)

    def covers(self, shape: Shape) -> bool:
        return len(shape) == self.rank and all(have >= need for have, need in zip(self.extents, shape, strict=True))

    def projected(self, dims: Sequence[int | None]) -> Layout:
        """The layout of a tile whose axis i lies along this one's axis dims[i], and that is constant along the rest."""

        def moved(digits: Digits) -> Digits:
            axes = {dim: axis for axis, dim in enumerate(dims) if dim is not None}
            return tuple(Digit(d.size, axes[d.dim], d.stride) if d.dim in axes else Digit(d.size) for d in digits)

        if (key := tuple(dims)) not in self._projections:
            registers = tuple(digit for digit in moved(self.registers) if digit.dim is not None)
            self._projections[key] = Layout(len(dims), moved(self.waves), moved(self.lanes), registers)
        return self._projections[key]

    def resized(self, shape: Shape) -> Layout:
        """The same lanes and waves over another shape: each axis's top register digit shrinks, grows or appears."""
        registers = list(self.registers)
        for dim, extent in enumerate(self.extents):
            tops = [i for i, d in enumerate(registers) if d.dim == dim and d.size * d.stride == extent]
            if tops:
                registers[tops[0]] = replace(registers[tops[0]], size=cdiv(shape[dim], registers[tops[0]].stride))
            else:
                registers.append(Digit(cdiv(shape[dim], extent), dim, extent))
        return replace(self, registers=tuple(registers))

    def reshaped(self, old: Shape, new: Shape) -> Layout | None:
        """The same map with its elements read in row-major order as another shape, if no digit straddles its axes."""
        if self.extents[1:] != old[1:]:
            return None
        units = [math.prod(new[dim + 1 :]) for dim in range(len(new))]

        def split(digit: Digit) -> list[Digit]:
            if digit.dim is None:
                return [digit]
            size, step, parts = digit.size, digit.stride * math.prod(old[digit.dim + 1 :]), []
            while size > 1:
                dim = next(dim for dim, unit in enumerate(units) if unit <= step)
                taken = min(size, units[dim - 1] // step) if dim else size
                if step % units[dim] or taken < 2 or size % taken or (dim and units[dim - 1] % (taken * step)):
                    raise ValueError
                parts.append(Digit(taken, dim, step // units[dim]))
                size, step = size // taken, step * taken
            return parts

        try:
            parts = [tuple(x for d in digits for x in split(d)) for digits in (self.waves, self.lanes, self.registers)]
        except ValueError:
            return None
        return Layout(len(new), *parts)

    def thinned(self, dim: int, step: int) -> Layout | None:
        """For every `step`th element along an axis. Lanes and waves that told those apart become replicas."""
        extents = self.extents
        if extents[dim] % step:
            return None
        parted = self.reshaped(extents, (*extents[:dim], extents[dim] // step, step, *extents[dim + 1 :]))
        return parted and parted.projected([axis for axis in range(self.rank + 1) if axis != dim + 1])

    def thickened(self, dim: int, step: int) -> Layout:
        """The reverse: each element becomes `step` neighbours in its lane."""
        waves, lanes, registers = (
            tuple(replace(d, stride=d.stride * step) if d.dim == dim else d for d in digits)
            for digits in (self.waves, self.lanes, self.registers)
        )
        return Layout(self.rank, waves, lanes, (Digit(step, dim, 1), *registers))

    def folded(self, waves: int) -> Layout:
        """For fewer waves, each of which takes over the elements of several."""
        kept, registers = list[Digit](), list(self.registers)
        for digit in self.waves:
            low = math.gcd(digit.size, waves // count(kept))
            kept.append(replace(digit, size=low))
            registers += [] if digit.dim is None else [Digit(digit.size // low, digit.dim, digit.stride * low)]
        return Layout(self.rank, tuple(kept), self.lanes, tuple(registers))

    def same_threads(self, other: Layout) -> bool:
        """Whether each lane holds the same elements under both, perhaps in other registers."""
        return (self.waves, self.lanes) == (other.waves, other.lanes)

    def joined_halves(self) -> Layout | None:
        """What a wave of 32 holds once each half has the other's elements too, interleaved with its own."""
        if count(self.lanes) != 32 or (half := self.lanes[-1]).size != 2 or half.dim is None:
            return None
        return Layout(self.rank, self.waves, (*self.lanes[:-1], Digit(2)), (half, *self.registers))

    def reaches(self, other: Layout) -> bool:
        """Whether a tile gets there with no shared memory. gfx11's operands need both halves of a result."""
        joined = self.joined_halves()
        return self.same_threads(other) or (joined is not None and joined.same_threads(other))

    def run(self, dim: int, *, across_lanes: bool = False) -> int:
        """How many neighbours along an axis one lane holds, or one wave's lanes between them in one access."""
        length = next((d.size for d in self.registers if (d.dim, d.stride) == (dim, 1)), 1)
        for digit in sorted(self.lanes, key=lambda digit: digit.stride) if across_lanes else ():
            length *= digit.size if (digit.dim, digit.stride) == (dim, length) else 1
        return length

    def run_at_once(self, dim: int, width: int) -> int:
        """The neighbours that one instruction of a wave reaches, if each lane moves up to `width` of them."""
        return self.run(dim, across_lanes=True) if self.run(dim) <= width else math.gcd(self.run(dim), width)

    def lane_masks(self, dim: int) -> tuple[int, ...]:
        """The bits of a lane's number that move along an axis."""
        along = [(place, digit) for place, digit in with_places(self.lanes) if digit.dim == dim]
        return tuple(place << bit for place, digit in along for bit in range(digit.size.bit_length() - 1))

    def coordinates(self, digits: Digits) -> Data:
        """What each value of these digits adds to the coordinates, as [value, axis]."""
        numbers = np.arange(count(digits))
        table = np.zeros((len(numbers), self.rank), np.int64)
        for place, digit in with_places(digits):
            if digit.dim is not None:
                table[:, digit.dim] += numbers // place % digit.size * digit.stride
        return table

    def thread_coordinates(self) -> Data:
        return self.coordinates(self.lanes + self.waves)

    def register_coordinates(self) -> Data:
        return self.coordinates(self.registers)

    def __str__(self) -> str:
        parts = {"waves": self.waves, "lanes": self.lanes, "registers": self.registers}
        return " ".join(f"{name}({' '.join(map(str, digits))})" for name, digits in parts.items())


def blocked(
    shape: Shape, order: Sequence[int], runs: Mapping[int, int], waves: int, lanes: int, shrinks: bool = True
) -> Layout:
    """A layout for moving a tile: each lane holds `runs[axis]` neighbours, and lanes lie side by side along order[0].

    Runs may shrink until every thread has work.
    """
    runs = dict(runs)
    while shrinks and math.prod(runs.values()) * waves * lanes > math.prod(shape) and max(runs.values(), default=1) > 2:
        runs[max(runs, key=lambda dim: runs[dim])] //= 2
    inner = [dim for dim in order if shape[dim] > 1]
    if not inner:
        return Layout(len(shape), (Digit(waves),), (Digit(lanes),))

    def cost(layout: Layout) -> float:
        return layout.size * (1 + 2 / math.pow(layout.run(inner[0], across_lanes=True), 0.75))

    widths = [2**bits for bits in reversed(range(lanes.bit_length()))]
    return min((_spread(shape, inner, runs, waves, lanes, width) for width in widths), key=cost)


@dataclass
class AxisUses:
    """How often the tiles of one shape meet smaller ones, and memory."""

    accesses: int = 0
    folds: Counter[int] = field(default_factory=Counter)  # reductions, scans and exchanges, by their axis
    broadcasts: Counter[tuple[int, ...]] = field(default_factory=Counter)  # of loads, by the axes that they have


def folding(usual: Layout, shape: Shape, order: Sequence[int], uses: AxisUses, shortest: int, narrowest: int) -> Layout:
    """A `blocked` layout, rearranged so that few lanes and waves lie along the axes that will be reduced or scanned.

    A wave still accesses runs of `shortest` elements, and a lane vectors of `narrowest`.
    """
    inner, folds = [dim for dim in order if shape[dim] > 1], uses.folds
    if len(inner) < 2 or not folds:
        return usual
    run, waves, lanes = usual.run(inner[0]), count(usual.waves), count(usual.lanes)
    least = min(shortest, usual.run(inner[0], across_lanes=True))

    def cost(layout: Layout) -> float:
        total = sum(BROADCAST_STEPS * times * layout.projected(dims).size for dims, times in uses.broadcasts.items())
        for dim, times in folds.items():
            rows = layout.size / count(digit for digit in layout.registers if digit.dim == dim)
            total += times * rows * (len(layout.lane_masks(dim)) + WAVE_STEPS * any(d.dim == dim for d in layout.waves))
        return total + uses.accesses * layout.size / min(run, layout.run(inner[0]))

    widths = [2**bits for bits in reversed(range(lanes.bit_length()))]
    ways = [(width, last, False) for width in widths for last in ((), [*folds])]
    ways += [(width, [*folds], True) for width in widths]
    # A shorter vector holds fewer columns, each of which has its own shuffles.
    runs = [run, run // 2] if inner[0] not in folds and run % 2 == 0 and run // 2 >= narrowest else [run]
    others = (_spread(shape, inner, {inner[0]: each}, waves, lanes, *way) for each in runs for way in ways)
    fitting = (x for x in others if x.size <= usual.size and x.run(inner[0], across_lanes=True) >= least)
    return min([usual, *fitting], key=cost)


def in_lines(shape: Shape, order: Sequence[int], runs: Mapping[int, int], waves: int, lanes: int) -> Layout:
    """`blocked`, but only 8 lanes wide, which fills a cache line. A step along a row needs no address register."""
    usual = blocked(shape, order, runs, waves, lanes)
    if min(shape) == 1:
        return usual
    narrow = _spread(shape, list(order), {dim: math.gcd(usual.run(dim), runs[dim]) for dim in runs}, waves, lanes, 8)
    return usual if narrow.size > usual.size else narrow


def transposing(shape: Shape, order: Sequence[int], runs: Mapping[int, int], waves: int, lanes: int) -> Layout:
    """For a tile that is loaded along order[0] and written to shared memory along order[1].

    Each 16 lanes form a square: four in a line load together, and four across write side by side, into different banks.
    """
    square = in_lines(shape, order, runs, waves, lanes)
    along, across, *rest = (*square.lanes, Digit(1))
    if (along.dim, across.dim) != tuple(order) or along.size % 4 or across.size % 4:
        return square
    low = (replace(along, size=4), replace(across, size=4))
    high = (replace(digit, size=digit.size // 4, stride=digit.stride * 4) for digit in (along, across))
    return replace(square, lanes=(*low, *high, *rest))


def _spread(
    shape: Shape,
    order: list[int],
    runs: Mapping[int, int],
    waves: int,
    lanes: int,
    width: int,
    last: Sequence[int] = (),
    waves_first: bool = False,
) -> Layout:
    turns = sorted(order[1:] + order[:1], key=last.__contains__)
    covered = [runs.get(dim, 1) for dim in range(len(shape))]

    def take(size: int, dim: int | None) -> Digit:
        if dim is None:
            return Digit(size)
        covered[dim] *= size
        return Digit(size, dim, covered[dim] // size)

    def share(total: int) -> Digits:
        """Gives each prime factor to the axis that it pads least, the innermost axis and those in `last` last."""
        digits = []
        for factor in prime_factors(total):
            left = {dim: cdiv(shape[dim], covered[dim]) for dim in turns if covered[dim] < shape[dim]}
            digits.append(take(factor, min(left, key=lambda dim: -left[dim] % factor / left[dim], default=None)))
        return tuple(digits)

    first = [Digit(runs[dim], dim, 1) for dim in order if dim in runs]
    line, wave_digits = take(width, order[0]), share(waves) if waves_first else ()
    lane_digits = (line, *share(lanes // width))
    wave_digits = wave_digits or share(waves)
    repeats = [take(cdiv(shape[dim], covered[dim]), dim) for dim in order]
    return Layout(len(shape), wave_digits, lane_digits, (*first, *repeats))


def prime_factors(number: int) -> list[int]:
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if factor is None else [factor, *prime_factors(number // factor)]
