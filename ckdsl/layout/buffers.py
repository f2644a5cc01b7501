"""Chooses each buffer's layout: what the hardware prescribes, or else the padding or swizzle with the fewest bank
conflicts over all of its reads and writes.

    @kt: f16[64, 64], row-major    ->    @kt: f16[64, 64], each row padded by 8 elements
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.ir import shared
from ckdsl.ir.nodes import Buffer, Function, Op, Value, View
from ckdsl.ir.ops import Copy, Dot, Read, Write
from ckdsl.ir.registers import Digit, Layout, with_places
from ckdsl.ir.shared import CHUNK_BYTES, NARROWEST_PANEL_BYTES, SharedLayout, Swizzle, Vectors
from ckdsl.ir.types import Data, Shape, Type, cdiv, round_up
from ckdsl.ir.views import buffer_of, dims_of, in_buffer, views_of
from ckdsl.layout.direct import Runs
from ckdsl.layout.swizzles import BANK_ROW_BYTES, best_swizzles
from ckdsl.targets import Target

PADDINGS = (0, 16, 32, 64, 8, 4)  # bytes between rows
PADDED = 1.15  # about how much they add
SAMPLES = 2  # accesses of each operation whose conflicts are counted


def lay_out_buffers(function: Function, context: Context) -> Function:
    uses: dict[Buffer, list[Op]] = defaultdict(list)
    for op in function.body.walk():
        for buffer in dict.fromkeys(map(buffer_of, views_of(op))):
            uses[buffer].append(op)
    # Whether padding would push the buffers past their share, side by side or one over another.
    sizes = [buffer.stage_bytes * buffer.staging.stages for buffer in uses if buffer.staging]
    budget = context.shared_budget(function.waves)
    is_tight = any(budget < size * PADDED <= budget * PADDED for size in (sum(sizes), max(sizes, default=0)))
    for buffer, accesses in uses.items():
        buffer.layout = _Chooser(buffer, accesses, context).choose(function.waves, is_tight)
    return function


def moved_layout(op: Op) -> Layout:
    """Which elements each lane addresses in a `read`, a `write` or a direct `copy`."""
    if not isinstance(op, Read):
        return op.layout if isinstance(op, Copy) and op.layout else op.operands[1].distribution
    layout = op.result.distribution
    if not op.transposing:
        return layout
    # Each 4 by 4 block of lanes exchanges its elements, after every lane has read four neighbours.
    (across, *lanes), (along, *registers) = layout.lanes, layout.registers
    lanes = [Digit(4, across.dim, 4), Digit(4, along.dim, 1), Digit(across.size // 16, across.dim, 16), *lanes]
    registers = [Digit(4, across.dim, 1), Digit(along.size // 4, along.dim, 4), *registers]
    return replace(layout, lanes=tuple(lanes), registers=tuple(registers))


def coordinates_of(op: Op, threads: int | None = None) -> Data:
    """The buffer coordinates that it touches, as [thread, register, axis]."""
    layout = moved_layout(op)
    return in_buffer(op.operands[0], layout.thread_coordinates()[:threads, None] + layout.register_coordinates())


def vectors_of(op: Op, offsets: Data) -> Vectors:
    view, layout = op.operands[0], moved_layout(op)
    if isinstance(op, Write):  # padding is not written, so no vector may straddle the tile's edge
        coordinates = layout.thread_coordinates()[: len(offsets), None] + layout.register_coordinates()
        offsets = np.where((coordinates < view.shape).all(-1), offsets, offsets + 2**32)
    widest = 1 if view.dtype.kind == "bool" else CHUNK_BYTES // view.dtype.size
    steps = [place for place, _ in with_places(layout.registers)]
    return shared.vectorize(offsets, steps, 4 if isinstance(op, Read) and op.transposing else widest)


def _can_transpose(read: Read, target: Target) -> bool:
    """Whether the lanes lie along the buffer's contiguous axis, and each wants four elements across it."""
    view, layout = read.operands[0], read.result.distribution
    staging, dims, origin = buffer_of(view).staging, dims_of(view), view.made_by(View).origin
    if not (target.transposing_reads and staging and layout.registers and view.dtype.size == 2):
        return False
    across, along = layout.lanes[0], layout.registers[0]
    fits = across.size % 16 == along.size % 4 == origin[staging.inner] % 4 == 0 and across.stride == along.stride == 1
    return fits and across.dim is not None and dims[across.dim] == staging.inner


def _least_factor(padded: int, needed: int) -> int:
    while padded % 2 == 0 and padded // 2 >= max(needed, 16):
        padded //= 2
    return padded


class _Chooser:
    def __init__(self, buffer: Buffer, accesses: list[Op], context: Context) -> None:
        self.buffer, self.context = buffer, context
        self.engine = buffer.staging.engine if buffer.staging else None
        self.survey = cache(self._survey)
        self.moves: list[Op] = [op for op in accesses if isinstance(op, Read | Write)]
        self.reads = [op for op in accesses if isinstance(op, Read)]
        # Each dot that reads it in place, and as which operand.
        self.dots = [(op, i) for op in accesses if isinstance(op, Dot) for i in (0, 1) if self._holds(op.operands[i])]
        corners = [np.array(buffer.shape) - 1]
        for read in self.reads:
            read.transposing = _can_transpose(read, context.target)
            corners.append(in_buffer(read.operands[0], np.array(read.result.distribution.extents) - 1))
        for dot, index in self.dots:
            reach = dot.planned.operand(index, dot.depth).extents
            corners.append(in_buffer(dot.operands[index], np.array(reach) - 1))
        # Padding is read like anything else, so it must lie inside the buffer.
        self.extents: Shape = tuple(int(n) + 1 for n in np.max(corners, 0))
        if not self.dots:
            # Addresses wrap round, so whole repeats of the tile need no room of their own.
            self.extents = tuple(map(_least_factor, self.extents, buffer.shape))

    def _holds(self, value: Value) -> bool:
        return value.type.shared and buffer_of(value) is self.buffer

    def choose(self, waves: int, is_tight: bool) -> SharedLayout:
        buffer, target = self.buffer, self.context.target
        if self.engine == "tma" or self.dots:
            return self._panels()
        if buffer.staging and self.engine == "direct" and not target.direct_scatters:
            runs = Runs.of(Type(buffer.dtype, buffer.shape), buffer.staging.inner, target, waves)
            return min(map(runs.stored, self._paddings()), key=self._cost)
        if len(buffer.shape) < 2 or not self.moves:
            return shared.row_major(self.extents, buffer.dtype)
        return self._best(is_tight)

    def _panels(self) -> SharedLayout:
        buffer = self.buffer
        if buffer.staging and (self.engine or buffer.dtype.size != 2):
            inner = buffer.staging.inner
        elif buffer.dtype.size != 2:  # scratch space, for the b of one dot, which wgmma transposes only in 16 bits
            inner = 0
        else:
            inner = max((1, 0), key=moved_layout(self.moves[0]).run)
        # An operand that runs along the rows must start at the edge of a panel, for every warpgroup and repeat.
        narrowest, extent = NARROWEST_PANEL_BYTES // buffer.dtype.size, self.extents[inner]
        # TMA is slow to fill the narrowest panels, so it is given wider ones, and part of the last stays unused.
        is_odd = self.engine == "tma" and extent > 4 * narrowest and cdiv(extent, narrowest) % 2
        widens = is_odd and self.context.is_roomy
        edges = [round_up(extent, 2 * narrowest) if widens else extent]
        for dot, index in self.dots:
            view, plan = dot.operands[index], dot.planned
            if dims_of(view)[index] == inner:
                edges.append(view.made_by(View).origin[inner])
                if plan.repeats[index] * plan.wave_grid[index] > 1 or not widens:
                    edges.append((plan.instruction.m, plan.instruction.n)[index])
        width = math.gcd(4 * narrowest, *(round_up(edge, narrowest) for edge in edges))
        return shared.panels(self.extents, inner, width, buffer.dtype)

    def _paddings(self) -> list[int]:
        """Direct copies and transposing reads need their rows aligned."""
        size = self.buffer.dtype.size
        unit = CHUNK_BYTES if self.engine or any(read.transposing for read in self.reads) else size
        return [0] if self.context.fallback else [nbytes // size for nbytes in PADDINGS if nbytes % unit == 0]

    def _candidates(self) -> Iterator[SharedLayout]:
        dtype, staging = self.buffer.dtype, self.buffer.staging
        chunk, long = CHUNK_BYTES // dtype.size, [dim for dim, n in enumerate(self.extents) if n > 1] or [0]
        # A staged tile with very short rows may be read by columns.
        is_free = staging is None or (staging.engine is None and self.extents[staging.inner] <= chunk)
        for inner in [staging.inner] if staging and not is_free else reversed(long):
            rows, *rest = [dim for dim in reversed(range(len(self.extents))) if dim != inner]
            others = [(dim, 1, self.extents[dim], 0) for dim in rest]
            for columns in self._column_orders(inner):
                for padding in self._paddings():
                    yield shared.nested([*columns, (rows, 1, self.extents[rows], padding), *others], dtype)
                    for group in (8, 32) if padding == chunk else ():
                        if self.extents[rows] % group == 0:
                            groups = [(rows, 1, group, padding), (rows, group, self.extents[rows] // group, padding)]
                            yield shared.nested([*columns, *groups, *others], dtype)
                chunks, spare = divmod(self.extents[inner], chunk)
                if self.context.fallback and not spare and chunks > 1 and chunks.bit_count() == 1:
                    swizzle = Swizzle((min(chunks, 8) - 1) * chunk, max(chunks, 8).bit_length() - 1)
                    yield shared.nested([*columns, (rows, 1, self.extents[rows], 0), *others], dtype, swizzle)

    def _column_orders(self, inner: int) -> Iterator[list[tuple[int, int, int, int]]]:
        """In their own order; and with two of a reader's short runs side by side, which doubles its vectors."""
        extent, dtype = self.extents[inner], self.buffer.dtype
        yield [(inner, 1, extent, 0)]
        for read in () if self.engine else self.reads:
            dims = dims_of(read.operands[0])
            along = [d for d in moved_layout(read).registers if d.dim is not None and dims[d.dim] == inner]
            if len(along) > 1 and along[0].stride == 1 and 2 * along[0].size * dtype.size <= CHUNK_BYTES:
                run, gap = along[0].size, along[1].stride
                if extent % (2 * gap) == 0:
                    order = [(1, run), (gap, 2), (run, gap // run), (2 * gap, extent // (2 * gap))]
                    yield [(inner, divisor, size, 0) for divisor, size in order]
                    return

    def _best(self, is_tight: bool) -> SharedLayout:
        """A swizzle takes a few registers for addresses, so padding comes first if there is room and it serves."""
        candidates = list(dict.fromkeys(self._candidates()))
        best = min(candidates, key=self._cost)
        if self.context.target.async_dots or len(self.extents) != 2 or not (is_tight or self.survey(best)[1]):
            return best
        unpadded = [x for x in candidates if x.elements == math.prod(self.extents) and not x.swizzles]
        return min([best, *map(self._swizzled, unpadded)], key=self._cost)

    def _swizzled(self, plain: SharedLayout) -> SharedLayout:
        size, phases = self.buffer.dtype.size, []
        row_bytes = self.extents[plain.innermost.dim] * size
        if row_bytes.bit_count() > 1 or plain.elements * size % BANK_ROW_BYTES or not self.survey(plain)[1]:
            return plain
        for op, (coordinates, _) in self.patterns.items():
            offsets = plain.offsets(coordinates)
            nbytes = vectors_of(op, offsets).width * size
            served, banks = as_served(op, offsets, nbytes, self.context.target)
            first = served[:, 0] * size
            phases += [(lanes, banks) for lanes in first.reshape(-1, min(len(first), 4 * banks // max(nbytes, 4)))[:2]]
        return replace(plain, swizzles=best_swizzles(phases, row_bytes, size))

    @cached_property
    def patterns(self) -> dict[Op, tuple[Data, int]]:
        """One of each kind of access: the coordinates that its first wave touches, and how many are like it."""
        kinds: dict[object, list[Op]] = defaultdict(list)
        for op in self.moves:
            kinds[op.code, moved_layout(op), op.operands[0].made_by(View).dims].append(op)
        return {ops[0]: (coordinates_of(ops[0], self.context.target.lanes), len(ops)) for ops in kinds.values()}

    def _survey(self, layout: SharedLayout) -> tuple[int, int]:
        """The instructions and cycles of all accesses, summed; and how many of those cycles are conflicts."""
        target, size, total, conflicts = self.context.target, self.buffer.dtype.size, 0, 0
        for op, (coordinates, copies) in self.patterns.items():
            offsets = layout.offsets(coordinates)
            vectors = vectors_of(op, offsets)
            nbytes, starts = vectors.width * size, vectors.starts(offsets.shape[1])
            offsets, banks = as_served(op, offsets, nbytes, target)
            sampled = [shared.bank_cycles(offsets[:, r] * size, nbytes, banks) for r in starts[:SAMPLES]]
            cycles = sum(sampled) // len(sampled)
            total += copies * len(starts) * (1 + cycles)
            conflicts += cycles - cdiv(target.lanes * max(nbytes, 4), 4 * banks)
        return total, conflicts

    def _cost(self, layout: SharedLayout) -> tuple[int, int]:
        return self.survey(layout)[0], layout.elements


def as_served(op: Op, lanes: Data, nbytes: int, target: Target) -> tuple[Data, int]:
    """The lanes in the order in which the banks serve them, and how many banks. Only wide reads use more than 32."""
    if isinstance(op, Read) and nbytes == CHUNK_BYTES:
        lanes = lanes.reshape(-1, 8, 4, lanes.shape[1])[:, target.wide_read_order].reshape(lanes.shape)
    return lanes, target.banks if isinstance(op, Read) and nbytes >= 8 else 32
