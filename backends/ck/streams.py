"""Operations as streams of instructions, and the dependences between single instructions of two streams."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ckdsl.backends.ck.ops import PackedCast, PackedSum
from ckdsl.backends.cxx.expressions import fitted, fragments
from ckdsl.backends.cxx.memory import tile_of
from ckdsl.ir.nodes import Op, Value
from ckdsl.ir.ops import Broadcast, Copy, Dot, Elementwise, For, Load, Pad, Paired, Permute, Read, Reduce
from ckdsl.ir.registers import with_places
from ckdsl.ir.types import Data
from ckdsl.ir.views import buffer_of
from ckdsl.layout.buffers import coordinates_of, vectors_of
from ckdsl.targets import Rates


@dataclass(eq=False)
class Stream:
    """An operation's items, each an instruction or a few. One that cannot be taken apart is a single item."""

    op: Op
    registers: Data  # for each item, those that it works on
    needs: list[Dependence] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.registers)

    @property
    def is_piecemeal(self) -> bool:
        """Whether parts of its result are ready before its last slot."""
        return len(self) > 1 and not isinstance(self.op, Reduce)

    def reads(self, position: int) -> Data:
        """For each item, the registers of this operand that it takes."""
        op, size = self.op, self.op.operands[position].distribution.size
        if isinstance(op, Dot):
            return _fragments(op)[position]
        return self.registers if len(self) > 1 and not isinstance(op, Read) else np.arange(size)[None]

    def makers(self) -> Data:
        """For each register of the result, the last item that writes it."""
        last = np.full(self.op.result.distribution.size, len(self) - 1)
        if self.is_piecemeal:
            for item, registers in enumerate(self.registers):
                last[registers] = item
        return last


@dataclass(frozen=True)
class Dependence:
    """Each of our items comes after the corresponding one of the source's."""

    source: Stream
    theirs: Data
    ours: Data


def is_matrix(op: Op) -> bool:
    return isinstance(op, Dot) and op.planned.instruction.kind != "fma"


def is_bound_by_loads(loop: For, rates: Rates) -> bool:
    """Whether the cache takes over twice as long for its tiles as its dots do. Loads then cannot wait for a slot."""
    tiles = [tile_of(op) for op in loop.body.walk() if isinstance(op, Load | Copy)]
    dot_cycles = sum(rates.dot_cycles(dot) for dot in loop.body.find(Dot))
    return sum(x.type.elements * x.dtype.size for x in tiles) >= 2 * dot_cycles * rates.cache_rate


def is_renaming(op: Op) -> bool:
    """Whether its result is its operand's registers under other numbers."""
    if isinstance(op, Permute):
        return len(op.operands) == 1 and fitted([register for _, register in op.sources], "r") is not None
    return isinstance(op, Broadcast | Pad)


def before_renaming(tile: Value) -> Value:
    return before_renaming(tile.op.operands[0]) if is_renaming(tile.op) else tile


def streams_of(ops: list[Op]) -> list[Stream]:
    streams: dict[Op, Stream] = {}
    for op in (op for op in ops if not is_renaming(op)):
        stream = Stream(op, _items(op))
        for position, operand in enumerate(op.operands):
            if operand.layout and not operand.type.shared:
                origin, registers = _origin(operand, stream.reads(position))
                if source := streams.get(origin.op):
                    theirs = source.makers()[registers]
                    ours = np.broadcast_to(np.arange(len(theirs))[:, None], theirs.shape)
                    stream.needs.append(Dependence(source, theirs.ravel(), ours.ravel()))
        streams[op] = stream
    return list(streams.values())


def _items(op: Op) -> Data:
    width = op.registers if isinstance(op, PackedCast | PackedSum | Paired) else 1
    if isinstance(op, Dot):
        return _fragments(op)[2]
    if isinstance(op, Read):
        vectors = vectors_of(op, buffer_of(op.operands[0]).layout.offsets(coordinates_of(op)))
        return np.add.outer(vectors.starts(op.result.distribution.size), vectors.step * np.arange(vectors.width))
    if isinstance(op, Elementwise):
        return np.arange(op.result.distribution.size).reshape(-1, width)
    if isinstance(op, Reduce) and op.operands[0].distribution.size > op.result.distribution.size:
        return np.arange(op.operands[0].distribution.size).reshape(-1, width)
    return np.zeros((1, 1), int)


def _fragments(dot: Dot) -> list[Data]:
    """The registers of each operand that each matrix instruction takes."""
    unit, counts = dot.planned.instruction, fragments(dot)[0]
    ik, jn, im = np.unravel_index(np.arange(math.prod(counts.values())), list(counts.values()))
    numbers = (im * counts["ik"] + ik, jn * counts["ik"] + ik, jn * counts["im"] + im)
    parts = zip(numbers + numbers[:2], (unit.a.size, unit.b.size, unit.c.size, 1, 1), strict=True)
    return [np.add.outer(number * size, np.arange(size)) for number, size in parts]


def _origin(tile: Value, registers: Data) -> tuple[Value, Data]:
    while is_renaming(op := tile.op) and op.operands[0].shape:
        if isinstance(op, Permute):
            registers = np.array([register for _, register in op.sources])[registers]
        elif isinstance(op, Broadcast):
            kept = [(place, x.size) for place, x in with_places(tile.distribution.registers) if x.dim in op.dims]
            digits = [registers // place % size for place, size in kept]
            registers = np.ravel_multi_index(digits, [size for _, size in kept], order="F") if kept else 0 * registers
        tile = op.operands[0]
    return tile, registers
