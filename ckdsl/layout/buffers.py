"""Chooses each buffer's layout: what the hardware prescribes, or else the one with the fewest bank conflicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ckdsl.ir.nodes import Buffer, Function, Op, Value
from ckdsl.ir.types import Data, Shape, cdiv, round_up
from ckdsl.ir.views import buffer_of, in_buffer, views_of
from ckdsl.layout.registers import Digit, Layout, count, with_places
from ckdsl.layout.shared import (
    CHUNK_BYTES,
    SharedLayout,
    Swizzle,
    Vectors,
    bank_cycles,
    nested,
    panels,
    row_major,
    vectorize,
)
from ckdsl.passes.context import Context

PADDINGS = (0, 16, 32, 8, 4)  # bytes between rows
SAMPLES = 2  # accesses of each operation whose conflicts are counted


def lay_out_buffers(function: Function, context: Context) -> Function:
    uses: dict[Buffer, list[tuple[Op, Value]]] = defaultdict(list)
    for op in function.body.walk():
        for view in views_of(op):
            uses[buffer_of(view)].append((op, view))
    for buffer, accesses in uses.items():
        _Chooser(buffer, accesses, context, function.waves).choose()
    return function


def moved_tile(op: Op) -> Value:
    """The registers that a `read` fills or a `write` empties."""
    return op.result if op.code == "read" else op.operands[1]


def coordinates_of(op: Op, threads: int | None = None) -> Data:
    """The buffer coordinates that a `read` or `write` touches, as [thread, register, axis]."""
    layout = moved_tile(op).spread
    return in_buffer(op.operands[0], layout.thread_coordinates()[:threads, None] + layout.register_coordinates())


def vectors_of(op: Op, offsets: Data) -> Vectors:
    tile = moved_tile(op)
    layout = tile.spread
    if op.code == "write":  # padding is not written, so no vector may straddle the tile's edge
        coordinates = layout.thread_coordinates()[: len(offsets), None] + layout.register_coordinates()
        offsets = np.where((coordinates < tile.shape).all(-1), offsets, offsets + 2**32)
    widest = 1 if tile.dtype.kind == "bool" else CHUNK_BYTES // tile.dtype.size
    return vectorize(offsets, [place for place, _ in with_places(layout.registers)], widest)


class _Chooser:
    def __init__(self, buffer: Buffer, accesses: list[tuple[Op, Value]], context: Context, waves: int) -> None:
        self.buffer, self.accesses, self.context, self.waves = buffer, accesses, context, waves
        self.moves = [op for op, _ in accesses if op.code in ("read", "write")]
        corners = [np.array(buffer.shape) - 1]
        for op, view in accesses:
            if op.code == "read":
                corners.append(in_buffer(view, np.array(op.result.spread.extents) - 1))
            elif op.code == "dot":
                for index in (i for i in (0, 1) if op.operands[i] is view):
                    reach = op.attrs["plan"].operand(index, op.operands[0].shape[1]).extents
                    corners.append(in_buffer(view, np.array(reach) - 1))
        # Padding is read like anything else, so it must lie inside the buffer.
        self.extents: Shape = tuple(int(n) + 1 for n in np.max(corners, 0))

    def choose(self) -> None:
        buffer, codes = self.buffer, {op.code for op, _ in self.accesses}
        engine = buffer.staging.engine if buffer.staging else None
        if engine == "tma" or "dot" in codes:
            buffer.layout = self._panels()
        elif engine == "direct":
            self._for_direct_copy()
        elif len(buffer.shape) < 2 or not self.moves:
            buffer.layout = row_major(self.extents, buffer.dtype)
        else:
            buffer.layout = min(dict.fromkeys(self._candidates()), key=self._cost)

    def _panels(self) -> SharedLayout:
        buffer = self.buffer
        inner = buffer.staging.inner if buffer.staging else max((1, 0), key=moved_tile(self.moves[0]).spread.run)
        # An operand that runs along the rows must start at the edge of a panel, for every team and repeat.
        edges = [self.extents[inner]]
        for op, view in self.accesses:
            for index in (i for i in (0, 1) if op.code == "dot" and op.operands[i] is view):
                if view.op.attrs["dims"][index] == inner:
                    unit = op.attrs["plan"].instruction
                    edges += [view.op.attrs["origin"][inner], (unit.m, unit.n)[index]]
        narrowest = 2 * CHUNK_BYTES // buffer.dtype.size
        width = math.gcd(4 * narrowest, *(round_up(edge, narrowest) for edge in edges))
        return panels(self.extents, inner, width, buffer.dtype)

    def _for_direct_copy(self) -> None:
        """One instruction fills a run of shared memory. The rows in a run are far apart, so padding between runs
        keeps neighbouring rows in different banks."""
        assert self.buffer.staging is not None
        target, dtype, inner = self.context.target, self.buffer.dtype, self.buffer.staging.inner
        lane, outer = target.direct_bytes // dtype.size, 1 - inner
        columns = round_up(self.extents[inner], max(lane, CHUNK_BYTES // dtype.size))
        width = math.gcd(columns, lane * target.lanes)
        stacked = lane * target.lanes // width
        rows = round_up(cdiv(self.extents[outer], stacked), self.waves)
        levels = [(inner, 1, width, 0), (outer, rows, stacked, 0), (inner, width, columns // width, 0)]
        paddings = [n for n in self._paddings() if n * dtype.size % CHUNK_BYTES == 0]
        self.buffer.layout = min((nested([*levels, (outer, 1, rows, n)], dtype) for n in paddings), key=self._cost)
        lanes = (Digit(width // lane, inner, lane), Digit(stacked, outer, rows))
        repeats = (Digit(columns // width, inner, width), Digit(rows // self.waves, outer, self.waves))
        layout = Layout(2, (Digit(self.waves, outer, 1),), lanes, (Digit(lane, inner, 1), *repeats))
        for op, _ in self.accesses:
            if op.code == "copy":
                op.attrs.update(layout=layout, instructions=count(repeats))

    def _paddings(self) -> list[int]:
        size = self.buffer.dtype.size
        return [0] if self.context.thrift else [nbytes // size for nbytes in PADDINGS if nbytes % size == 0]

    def _candidates(self) -> Iterator[SharedLayout]:
        dtype, staging = self.buffer.dtype, self.buffer.staging
        chunk, long = CHUNK_BYTES // dtype.size, [dim for dim, n in enumerate(self.extents) if n > 1] or [0]
        for inner in [staging.inner] if staging else reversed(long):
            rows, *rest = [dim for dim in reversed(range(len(self.extents))) if dim != inner]
            others = [(dim, 1, self.extents[dim], 0) for dim in rest]
            for columns in self._column_orders(inner):
                for padding in self._paddings():
                    yield nested([*columns, (rows, 1, self.extents[rows], padding), *others], dtype)
                    if padding == chunk and self.extents[rows] % 8 == 0:
                        groups = [(rows, 1, 8, padding), (rows, 8, self.extents[rows] // 8, padding)]
                        yield nested([*columns, *groups, *others], dtype)
                chunks = self.extents[inner] // chunk
                if self.context.thrift and self.extents[inner] % chunk == 0 and chunks.bit_count() == 1:
                    swizzle = Swizzle((min(chunks, 8) - 1) * chunk, max(chunks, 8).bit_length() - 1)
                    yield nested([*columns, (rows, 1, self.extents[rows], 0), *others], dtype, swizzle)

    def _column_orders(self, inner: int) -> Iterator[list[tuple[int, int, int, int]]]:
        """In their own order; and with two of a reader's short runs side by side, which doubles its vectors."""
        extent, dtype = self.extents[inner], self.buffer.dtype
        yield [(inner, 1, extent, 0)]
        for op in self.moves:
            dims = op.operands[0].op.attrs["dims"]
            along = [d for d in moved_tile(op).spread.registers if dims[d.dim] == inner] if op.code == "read" else []
            if len(along) > 1 and along[0].stride == 1 and 2 * along[0].size * dtype.size <= CHUNK_BYTES:
                run, gap = along[0].size, along[1].stride
                if extent % (2 * gap) == 0:
                    order = [(1, run), (gap, 2), (run, gap // run), (2 * gap, extent // (2 * gap))]
                    yield [(inner, divisor, size, 0) for divisor, size in order]
                    return

    def _cost(self, layout: SharedLayout) -> tuple[int, int]:
        target, size, total = self.context.target, self.buffer.dtype.size, 0
        seen: dict[object, int] = {}
        for op in self.moves:
            key = (op.code, moved_tile(op).layout, op.operands[0].op.attrs["dims"])
            if key not in seen:
                offsets = layout.offsets(coordinates_of(op, target.lanes))
                vectors = vectors_of(op, offsets)
                starts = vectors.starts(offsets.shape[1])
                sampled = [
                    bank_cycles(offsets[:, r] * size, vectors.width * size, target.banks) for r in starts[:SAMPLES]
                ]
                seen[key] = len(starts) * (1 + sum(sampled) // len(sampled))
            total += seen[key]
        return total, layout.elements
