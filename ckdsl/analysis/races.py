"""An independent race check. It runs the scheduled IR's control flow and shared-memory accesses, with no data.

It shares no reasoning with the passes that it checks. Stage numbers are computed, buffers are byte ranges, a copy
completes as late as its wait allows, and a producer runs as far ahead as it may. A race is a bug in the compiler:

    write @kt; read @kt     ->     Race: buffer 'kt' is read with no barrier after it was written
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckdsl.analysis.context import Context
from ckdsl.analysis.walker import Walker
from ckdsl.errors import CompilerBug
from ckdsl.ir import affine, ops
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, View
from ckdsl.ir.views import buffer_of, views_of

MOST_STEPS = 2_000  # of each run; loops of constant length may be far longer, and only repeat themselves


class Race(CompilerBug):
    pass


def check_races(function: Function, context: Context | None = None) -> Function:
    """Tries every trip count up to two more than the deepest pipeline, with branches all taken and all not."""
    if buffers := function.buffers():
        for iterations in range(max(buffer.stages for buffer in buffers) + 3):
            for taken in (False, True):
                _Machine(function, iterations, taken).run()
    return function


@dataclass(eq=False)
class _Stage:
    """One stage of one buffer."""

    buffer: Buffer
    start: int
    in_flight: bool = False
    holds: int | None = None  # the iteration whose tile it holds
    written: set[object] = field(default_factory=set)  # parts written since the last barrier
    read: bool = False  # since the last barrier or release
    # Under AMD's ping-pong, a barrier orders only what came before the one before it.
    older: tuple[set[object], bool] = field(default_factory=lambda: (set(), False))
    stored_by_tma: bool = False  # TMA may be reading it from now on
    taken: bool = False  # acquired by the producer, and not yet released

    def overlaps(self, other: _Stage) -> bool:
        return (
            self.start < other.start + other.buffer.stage_bytes and other.start < self.start + self.buffer.stage_bytes
        )


_Event = tuple[Op, list[tuple[_Stage, int | None]]]


def _is_event(op: Op) -> bool:
    return isinstance(op, ops.Barrier | ops.PhaseShift | ops.PingPong | ops.Return) or bool(views_of(op))


class _Path(Walker):
    """Every loop has the same trip count, unless it provably has more, and every branch goes the same way."""

    programs = 3

    def __init__(self, body: Block, trip_count: int, taken: bool) -> None:
        counts = {}
        for count in (op.operands[0] for op in body.find(ops.For) if op.operands[0].constant is None):
            least = next((n for n in range(9, 0, -1) if affine.is_nonnegative(affine.scalar(count) - n)), 0)
            counts[count] = max(trip_count, least)
        super().__init__(counts)
        self.taken = taken

    def enters(self, op: Op) -> bool:
        return any(_is_event(inner) or isinstance(inner, ops.NextStage) for inner in op.walk())

    def side(self, branch: Op) -> Block:
        guards_a_loop = any(isinstance(op, ops.For) and op.start for op in branch.blocks[0].ops)
        return branch.blocks[0 if (self.numbers[branch.operands[0]] if guards_a_loop else self.taken) else 1]

    def iteration_of(self, view: Value) -> int | None:
        """The iteration whose tile the view is meant to hold, if it says."""
        own = [number - loop.start for loop, number in self.iterations.items() if buffer_of(view) in loop.rotates]
        ahead = view.made_by(View).ahead
        return None if ahead is None else ahead + sum(own)


class _Machine:
    def __init__(self, function: Function, iterations: int, taken: bool) -> None:
        self.function, self.iterations, self.taken = function, iterations, taken
        self.stages = {
            (buffer, slot): _Stage(buffer, buffer.offset + slot * buffer.stage_bytes)
            for buffer in function.buffers()
            for slot in range(buffer.stages)
        }
        self.queue: list[tuple[_Stage, int]] = []  # direct copies in flight, with their instructions, oldest first
        self.producer: Iterator[_Event] = iter(())
        self.blocked: _Event | None = None
        self.is_shifted = self.is_in_section = False
        self.multiplying: list[tuple[Op, list[_Stage]]] = []  # dots in flight with what they read, oldest first

    def run(self) -> None:
        body = self.function.body
        if partitions := next((op for op in body.ops if isinstance(op, ops.WarpSpecialize)), None):
            self.producer, body = self._events(partitions.blocks[0]), partitions.blocks[1]
        self._produce()
        for step, (op, stages) in enumerate(self._events(body)):
            if step == MOST_STEPS:
                return
            self._do(op, stages)
        for stage in self.stages.values():
            self._require(not stage.in_flight, None, stage, "is still being copied when the kernel ends")
        if self.blocked:
            self._require(False, self.blocked[0], self.blocked[1][0][0], "is never released")

    def _events(self, body: Block) -> Iterator[_Event]:
        path = _Path(body, self.iterations, self.taken)
        for op in itertools.takewhile(lambda op: not isinstance(op, ops.Return), filter(_is_event, path.walk(body))):
            is_guarded = isinstance(op, ops.Release) or (isinstance(op, ops.Copy) and op.engine == "tma")
            if is_guarded and path.numbers.get(op.operands[1]) is None:
                raise Race(f"{op.code} at {op.span} has a condition that the race check cannot follow")
            if not is_guarded or path.numbers[op.operands[1]]:
                yield (
                    op,
                    [
                        (self.stages[buffer_of(x), path.numbers[x.op.operands[0]]], path.iteration_of(x))
                        for x in views_of(op)
                    ],
                )

    def _produce(self) -> None:
        while event := self.blocked or next(self.producer, None):
            op, stages = event
            self.blocked = event if isinstance(op, ops.Acquire) and stages[0][0].taken else None
            if self.blocked:
                return
            self._do(op, stages)

    def _do(self, op: Op, stages: list[tuple[_Stage, int | None]]) -> None:
        if not (isinstance(op, ops.Acquire) or (isinstance(op, ops.Copy) and op.producer)):
            self._check_pingpong(op)
        if isinstance(op, ops.Dot | ops.DotWait):
            self._multiply(op, [stage for stage, _ in stages])
        if isinstance(op, ops.PhaseShift):
            self.is_shifted = op.begins
        for stage in self.stages.values() if isinstance(op, ops.Barrier | ops.PhaseShift) else ():
            stage.older = (
                (stage.written, stage.read) if self.is_shifted and isinstance(op, ops.Barrier) else (set(), False)
            )
            if isinstance(op, ops.Barrier):
                stage.written, stage.read = set(), self._is_multiplied(stage)
        for stage, iteration in stages:
            if isinstance(op, ops.Write | ops.Copy):
                self._fill(op, stage, iteration)
            elif isinstance(op, ops.Wait):
                self._wait(op, stage)
            elif isinstance(op, ops.TmaStore):
                self._tma_store(op, stage)
            elif isinstance(op, ops.Acquire):
                stage.taken = True
            elif isinstance(op, ops.Release):
                self._require(not self._is_multiplied(stage), op, stage, "is released while a dot reads it")
                stage.taken, stage.holds = False, None
                self._produce()
            elif not isinstance(op, ops.DotWait):
                self._require(not stage.in_flight, op, stage, "is read before its copy has landed")
                self._require(
                    not (stage.written or stage.older[0]), op, stage, "is read with no barrier after it was written"
                )
                self._require(
                    stage.holds is not None and iteration in (None, stage.holds),
                    op,
                    stage,
                    "does not hold the tile that is read",
                )
                stage.read = True

    def _check_pingpong(self, op: Op) -> None:
        """Inside the critical section, a warpgroup may wait only for what arrives whatever the other one does."""
        if isinstance(op, ops.PingPong) and op.waits != self.is_in_section:
            self.is_in_section = op.waits
        elif isinstance(op, ops.PingPong) or (self.is_in_section and not isinstance(op, ops.Wait | ops.DotWait)):
            raise Race(f"{op.code} at {op.span}: the ping-pong barriers may deadlock")

    def _multiply(self, op: Op, stages: list[_Stage]) -> None:
        if isinstance(op, ops.Dot):
            self.multiplying.append((op, stages))
        if not (isinstance(op, ops.Dot) and op.in_flight):
            pending = op.pending or 0 if isinstance(op, ops.DotWait) else 0
            del self.multiplying[: max(len(self.multiplying) - pending, 0)]
        if isinstance(op, ops.DotWait) and op.results and any(dot is op.operands[0].op for dot, _ in self.multiplying):
            raise Race(f"the dot at {op.span} is still in flight when its result is used")

    def _is_multiplied(self, stage: _Stage) -> bool:
        return any(stage in stages for _, stages in self.multiplying)

    def _tma_store(self, op: Op, stage: _Stage) -> None:
        for own in (other for other in self.stages.values() if other.buffer is stage.buffer):
            for other in (other for other in self.stages.values() if other is not own and own.overlaps(other)):
                is_busy = other.in_flight or other.read or other.written
                self._require(not is_busy, op, other, "is overwritten while it may be in use")
                other.holds = None
            own.stored_by_tma = True

    def _fill(self, op: ops.Write | ops.Copy, stage: _Stage, iteration: int | None) -> None:
        part = op.operands[0].made_by(View).origin
        if isinstance(op, ops.Copy) and op.producer:
            self._require(stage.taken and stage.holds is None, op, stage, "is filled before it is free")
            stage.read = False
        for other in filter(stage.overlaps, self.stages.values()):
            self._require(not other.stored_by_tma, op, other, "is overwritten while it may be being sent")
            self._require(not other.in_flight, op, other, "is overwritten while a copy into it is in flight")
            self._require(
                not (other.read or other.older[1]), op, other, "is overwritten with no barrier after it was read"
            )
            written = other.written | other.older[0]
            rewritten = written if other is not stage else part in written
            self._require(not rewritten, op, other, "is overwritten with no barrier after it was written")
            other.holds = None
        stage.holds, stage.in_flight = iteration or 0, isinstance(op, ops.Copy)
        if isinstance(op, ops.Write):
            stage.written.add(part)
        elif op.engine == "direct":
            self.queue.append((stage, op.instructions))

    def _wait(self, op: ops.Wait, stage: _Stage) -> None:
        if op.engine == "tma":
            self._require(stage.in_flight, op, stage, "is waited for, but no copy is on its way")
            stage.in_flight, stage.read = False, True
            return
        while self.queue and sum(count for _, count in self.queue[1:]) >= (op.pending or 0):
            landed, _ = self.queue.pop(0)
            landed.in_flight, landed.written = False, {(0,) * len(landed.buffer.shape)}

    def _require(self, holds: object, op: Op | None, stage: _Stage, problem: str) -> None:
        if not holds:
            where = f"{op.code} at {op.span}" if op else self.function.name
            raise Race(f"{where}: buffer '{stage.buffer.name}' {problem}, in loops of {self.iterations} iterations")
