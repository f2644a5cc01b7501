"""Instruction scheduling: spreads vector work and memory instructions among a loop's matrix instructions.

A wave issues in order, and a matrix instruction leaves it idle for several slots. LLVM seldom fills them well.

                                    slot    0  1  2  3  4  5  6  7  8  9 10
    p = exp2 x                      p       e  e  e  e  e  e  e  e
    v = read @vt            ->      v       r  r  r  r  r  r  r  r
    acc = dot v, p, acc             acc              M  M  M  M  M  M  M  M

Each operation becomes a stream of instructions at an even pace, in the order in which its results are needed. Their
first slots are the least that keep every dependence, and then the LDS's are made as late as they can be, since what is
read early holds registers. So is the vector work, where no other wave's dots would hide what ran ahead of this wave's.
A slot only orders instructions, so an empty one costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ckdsl.analysis.context import Context
from ckdsl.analysis.liveness import peak_registers
from ckdsl.backends.ck.occupancy import UNCOUNTED_REGISTERS
from ckdsl.backends.ck.ops import Interleave, Pace, PackedCast, Priority
from ckdsl.backends.ck.streams import Stream, before_renaming, is_bound_by_loads, is_matrix, is_renaming, streams_of
from ckdsl.backends.cxx.memory import tile_of
from ckdsl.backends.cxx.values import MANY_REGISTERS
from ckdsl.ir import ops
from ckdsl.ir.nodes import Block, Function, Op, Value, View
from ckdsl.ir.registers import count
from ckdsl.ir.types import Data, cdiv
from ckdsl.targets import LATENCY_CYCLES, Target

Kinds = tuple[type[Op], ...]

LDS_CYCLES = 2.5  # for each lane: from a read to its use, with other waves' reads ahead of it
RESULT_CYCLES = 64  # from a matrix instruction to the use of its result
EARLY_REGISTERS = 24  # for what is read ahead
_NEVER = 1 << 20
_GLOBAL = (ops.Load, ops.Copy, ops.Atomic)
_LATE = (ops.Read, ops.Write, ops.Wait, ops.Barrier)
# The kinds of operation that keep their order, whatever they touch.
_ORDERED: tuple[tuple[Kinds, Kinds], ...] = (
    ((ops.Dot,), (ops.Dot,)),
    ((ops.Barrier, ops.Wait), (*_LATE, ops.Copy, Priority)),
    (_LATE, (ops.Barrier,)),
    ((*_GLOBAL, Priority), (*_GLOBAL, Priority, ops.Wait)),  # each wait has counted the copies after its own
)


def interleave(function: Function, context: Context) -> Function:
    target = context.target
    late = (*_LATE, ops.Elementwise, ops.Reduce) if target.delays_vector_work else _LATE
    if not (target.overlaps_vector_work or (target.risks_spills and _has_room(function, target))):
        return function
    for loop in function.body.find(ops.For):
        if loop.body.find(ops.For) or is_bound_by_loads(loop, target.rates):
            continue
        is_short = sum(map(target.rates.dot_cycles, loop.body.find(ops.Dot))) < 2 * LATENCY_CYCLES
        for block in (x for op in [loop, *loop.body.find(ops.If)] for x in op.blocks):
            _sink_dots(block)
            if target.delays_vector_work:
                _sink_past_branches(block)
            runs = [list(run) for _, run in itertools.groupby(block.ops, _may_interleave)]
            block.ops = [op for run in runs for op in _interleaved(run, loop, late, is_short)]
    return function


def _has_room(function: Function, target: Target) -> bool:
    """Where vector work cannot overlap, only latency is hidden. That is worth no spill, and not the third workgroup."""
    held = peak_registers(function)
    without, with_ = (
        target.resident(held + UNCOUNTED_REGISTERS + early, function.shared_bytes, function.waves)
        for early in (0, EARLY_REGISTERS)
    )
    return held + EARLY_REGISTERS <= target.most_registers(function.waves) and not with_ < 3 <= without


def _sink_dots(block: Block) -> None:
    """A dot that its ping-pong phase does not need goes to the phase's end, past any branches, to the vector work."""
    for dot in list(filter(is_matrix, block.ops)):
        moved, passed = [dot], list[Op]()
        for op in block.ops[(start := block.ops.index(dot)) + 1 :]:
            if isinstance(op, ops.Barrier) and op.phase:
                block.ops[start : block.ops.index(op)] = passed + moved
            needs_it = any(x.op in moved for x in op.inputs())
            if isinstance(op, ops.Barrier | ops.Dot) or (needs_it and not is_renaming(op)):
                break
            (moved if needs_it else passed).append(op)


def _sink_past_branches(block: Block) -> None:
    """Vector work that a branch does not need, such as a rescaling's, goes on to the dot that follows it."""
    for branch in [op for op in block.ops if isinstance(op, ops.If)]:
        end = block.ops.index(branch)
        if not any(map(is_matrix, block.ops[end:])):
            return
        needed, sunk = {x.op for x in branch.inputs()}, list[Op]()
        for op in itertools.takewhile(lambda op: not (op.blocks or is_matrix(op)), reversed(block.ops[:end])):
            if op not in needed and isinstance(op, ops.Elementwise | ops.Reduce | ops.Broadcast):
                sunk.insert(0, op)
            else:
                needed.update(x.op for x in op.inputs())
        block.ops[: end + 1] = [*(op for op in block.ops[: end + 1] if op not in sunk), *sunk]


def _is_free(op: Op) -> bool:
    """Whether it needs no tile, and makes none in registers."""
    is_scalar = len(op.results) == 1 and not op.blocks and not any(x.shape for x in [*op.operands, *op.results])
    return is_scalar or isinstance(op, View | ops.Arange)


def _may_interleave(op: Op) -> bool:
    if isinstance(op, ops.Barrier | Priority):
        return not (op.phase or (isinstance(op, ops.Barrier) and op.tensors))
    if isinstance(op, ops.Elementwise | ops.Reduce | ops.JoinHalves | ops.Read) and op.result.shape:
        if isinstance(op, ops.Paired):
            return op.registers > 1
        return op.code != "tanh" and not (isinstance(op, PackedCast) and op.result.dtype.is_fp8)  # those branch
    if isinstance(op, ops.Atomic) and not op.only_adds:
        return False
    if isinstance(op, (*_GLOBAL, ops.Write)):
        return bool(_moved(op).shape) or _is_free(op)
    if is_renaming(op):
        return bool(op.result.shape)  # the users of a scalar would be moved ahead of it
    return isinstance(op, ops.Wait) or is_matrix(op) or _is_free(op)


def _interleaved(run: list[Op], loop: ops.For, late: Kinds, is_short: bool) -> list[Op]:
    if not any(map(is_matrix, run)):
        return run
    rest = [op for op in run if not _is_free(op)]
    paces = _Scheduler(streams_of(rest), loop, is_short).paces(late)
    marker = Interleave([], tuple(map(paces.get, rest)), span=next(filter(is_matrix, rest)).span)
    return [*filter(_is_free, run), marker, *rest]


@dataclass
class _Edge:
    """The later stream's first slot is at least `distance` after the earlier one's."""

    earlier: Stream
    later: Stream
    distance: int


class _Scheduler:
    def __init__(self, streams: list[Stream], loop: ops.For, is_short: bool) -> None:
        self.is_short = is_short  # half of the loop would not hide a load
        self.carried = {new.op: old for new, old in zip(loop.body.yields, loop.body.args[1:], strict=True)}
        self.streams, self.dots = streams, [x for x in streams if isinstance(x.op, ops.Dot)]
        units = [dot.op.planned.instruction for dot in self.dots if isinstance(dot.op, ops.Dot)]
        self.slot_cycles = min(unit.m * unit.n * unit.k // unit.rate for unit in units)
        self.lds_cycles = int(LDS_CYCLES * count(units[0].c.lanes))
        self.length = sum(map(len, self.dots))
        self.due, self.release = self._nominal_times()
        self.order = {x: np.lexsort((self.release[x], self.due[x])) for x in streams}
        self.slots = {x: max(self._slots(x), 1) for x in streams}

    def paces(self, late: Kinds) -> dict[Op, Pace]:
        edges = [edge for stream in self.streams for edge in self._edges_to(stream)]
        first = dict.fromkeys(self.streams, 0)

        def delay() -> None:
            for edge in edges:
                first[edge.later] = max(first[edge.later], first[edge.earlier] + edge.distance)

        delay()
        end = max(first[dot] + len(dot) for dot in self.dots)
        for stream in (x for x in reversed(self.streams) if isinstance(x.op, late)):
            # A copy follows its barrier, and does not hold it back.
            following = [x for x in edges if x.earlier is stream and not isinstance(x.later.op, ops.Copy | Priority)]
            # What is read for the next iteration must have landed by then.
            lead = cdiv(self.lds_cycles, self.slot_cycles) * isinstance(stream.op, ops.Read)
            latest = min([end - self.slots[stream] - lead, *(first[edge.later] - edge.distance for edge in following)])
            first[stream] = max(first[stream], latest)
        delay()
        return {x.op: Pace(first[x], self.slots[x], self._registers_in_order(x)) for x in self.streams}

    def _registers_in_order(self, stream: Stream) -> tuple[int, ...]:
        is_whole = len(stream) == 1 or stream in self.dots
        return () if is_whole else tuple(stream.registers[self.order[stream], 0].tolist())

    def _nominal_times(self) -> tuple[dict[Stream, Data], dict[Stream, Data]]:
        """By when each item is needed, and when it could run, if the matrix instructions ran back to back."""
        starts = itertools.accumulate(map(len, self.dots), initial=0)
        fixed = {dot: start + np.arange(len(dot)) for dot, start in zip(self.dots, starts, strict=False)}
        due = {x: np.full(len(x), _NEVER) for x in self.streams} | fixed
        release = {x: np.zeros(len(x), int) for x in self.streams} | fixed
        for stream in reversed(self.streams):
            for need in (need for need in stream.needs if need.source not in fixed):
                np.minimum.at(due[need.source], need.theirs, due[stream][need.ours])
        for stream in (x for x in self.streams if x not in fixed):
            for need in stream.needs:
                latency = self._latency(need.source, stream) * (need.source in fixed)
                np.maximum.at(release[stream], need.ours, release[need.source][need.theirs] + latency)
        return due, release

    def _slots(self, stream: Stream) -> int:
        op, start = stream.op, int(self.release[stream].min())
        if stream in self.dots:
            return len(stream)
        if isinstance(op, ops.Atomic):
            return self.length - start
        if isinstance(op, ops.Load) and self.is_short:
            return 1
        if isinstance(op, (ops.Load, ops.Copy)):  # all of them share the first half, and so have time to land
            loaded = sum(_bytes(x.op) for x in self.streams if isinstance(x.op, (ops.Load, ops.Copy)))
            return self.length // 2 * _bytes(op) // loaded
        if isinstance(op, ops.Write):  # one that some lanes skip would have a branch in each slot
            return 1 if _is_partial(_moved(op)) else cdiv(_bytes(op), 16) * cdiv(32, self.slot_cycles)
        deadlines = np.unique(self.due[stream][self.due[stream] < _NEVER])
        # The matrix instructions' own pace.
        needed = int(np.ptp(deadlines)) * len(deadlines) // (len(deadlines) - 1) if len(deadlines) > 1 else 0
        if isinstance(op, ops.Read):
            users = [x for x in self.streams if any(need.source is stream for need in x.needs)]
            pace = needed if set(users) & set(self.dots) else min(map(self._slots, users), default=0)
            return pace or cdiv(16 * len(stream), self.slot_cycles)
        if stream.registers.size < MANY_REGISTERS:
            return 1
        return max(needed, (int(deadlines[-1]) if len(deadlines) else self.length) - start)

    def _offsets(self, stream: Stream) -> Data:
        """Each item's slot, counted from the stream's first."""
        return np.asarray(np.argsort(self.order[stream]) * self.slots[stream] // len(stream))

    def _latency(self, source: Stream, user: Stream) -> int:
        if isinstance(source.op, ops.Dot):
            cycles = 0 if user in self.dots and user.op.operands[2].op is source.op else RESULT_CYCLES
        elif isinstance(source.op, ops.Read | ops.Load):
            cycles = self.lds_cycles if isinstance(source.op, ops.Read) else LATENCY_CYCLES
        else:
            cycles = self.slot_cycles * (user in self.dots)
        return cdiv(cycles, self.slot_cycles)

    def _edges_to(self, stream: Stream) -> Iterator[_Edge]:
        for need in stream.needs:
            source, is_sum = need.source, stream in self.dots and need.source.op is stream.op.operands[2].op
            # A sum may be copied as a whole before its dot starts.
            theirs = self._offsets(source)[need.theirs] if source.is_piecemeal else self.slots[source] - 1
            gap = np.max(theirs - (0 if is_sum else self._offsets(stream)[need.ours]))
            yield _Edge(source, stream, int(gap) + self._latency(source, stream))
        for earlier in self.streams[: self.streams.index(stream)]:
            if _stays_before(earlier, stream) or self._holds_back(earlier, stream):
                drains = isinstance(earlier.op, ops.Read | ops.Write) and isinstance(stream.op, ops.Barrier)
                yield _Edge(earlier, stream, self.slots[earlier] + drains * cdiv(self.lds_cycles, 2 * self.slot_cycles))

    def _holds_back(self, earlier: Stream, load: Stream) -> bool:
        if not isinstance(load.op, ops.Load):
            return False
        if last := self.carried.get(load.op):
            # A prefetch that overtook a reader of the last one would be copied at the loop's end, and so waited for.
            return any(before_renaming(x) is last for x in earlier.op.operands)
        # Any sooner, a later slice would queue ahead of the other waves' loads that this barrier waits for.
        return isinstance(earlier.op, ops.Barrier) and bool(load.op.staging and load.op.staging.slices > 1)


def _stays_before(earlier: Stream, later: Stream) -> bool:
    first, second = earlier.op, later.op
    if isinstance(first, ops.Write) and isinstance(second, ops.Load):
        return not earlier.needs  # the load takes over the registers of a tile that was prefetched
    return any(isinstance(first, kinds) and isinstance(second, followers) for kinds, followers in _ORDERED)


def _moved(op: Op) -> Value:
    return tile_of(op) if isinstance(op, ops.Access) else op.operands[1]


def _is_partial(tile: Value) -> bool:
    layout = tile.distribution
    return layout.extents != tile.shape or any(digit.dim is None for digit in (*layout.waves, *layout.lanes))


def _bytes(op: Op) -> int:
    """That each lane moves."""
    return _moved(op).distribution.size * _moved(op).dtype.size
