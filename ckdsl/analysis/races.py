"""An independent race check. It runs the scheduled IR's control flow and shared-memory accesses, with no data.

It shares no reasoning with the passes that it checks. Stage numbers are computed, buffers are byte ranges, a copy
completes as late as its wait allows, and a producer runs as far ahead as it may. A race is a bug in the compiler:

    write @kt; read @kt     ->     Race: buffer 'kt' is read with no barrier after it was written
"""

from __future__ import annotations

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
        return -other.buffer.stage_bytes < other.start - self.start < self.buffer.stage_bytes


_Uses = list[tuple[_Stage, int | None]]  # the stage of each of an operation's views, and the iteration that it is for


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
        self.usual_count, self.taken = trip_count, taken

    def trip_count(self, loop: ops.For) -> int:
        return min(super().trip_count(loop), self.usual_count) if loop.may_end_early else super().trip_count(loop)

    def enters(self, op: Op) -> bool:
        return any(_is_event(inner) or isinstance(inner, ops.NextStage) for inner in op.walk())

    def side(self, branch: Op) -> Block:
        guards_a_loop = any(isinstance(op, ops.For) and op.start for op in branch.blocks[0].ops)
        return branch.blocks[0 if (self.numbers[branch.operands[0]] if guards_a_loop else self.taken) else 1]

    def stage_of(self, view: Value) -> tuple[Buffer, int]:
        return buffer_of(view), self.numbers[view.op.operands[0]]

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
        self.is_shifted = self.is_in_section = False
        self.multiplying: list[tuple[Op, list[_Stage]]] = []  # dots in flight with what they read, oldest first

    def run(self) -> None:
        body = self.function.body
        partitions = next((op.blocks for op in body.ops if isinstance(op, ops.WarpSpecialize)), [Block(), body])
        producer = self._produce(partitions[0])
        stalled = next(producer, None)
        for step, (op, uses) in enumerate(self._events(partitions[1])):
            if step == MOST_STEPS:
                return
            self._check_pingpong(op)
            self._synchronise(op, uses)
            for stage, iteration in uses:
                self._use(op, stage, iteration)
            stalled = next(producer, None)
        for stage in self.stages.values():
            self._forbid(stage.in_flight, None, stage, "is still being copied when the kernel ends")
        if stalled:
            self._forbid(True, *stalled, "is never released")

    def _events(self, body: Block) -> Iterator[tuple[Op, _Uses]]:
        path = _Path(body, self.iterations, self.taken)
        for op in filter(_is_event, path.walk(body)):
            if isinstance(op, ops.Return):
                return
            is_guarded = isinstance(op, ops.Release) or (isinstance(op, ops.Copy) and op.engine != "direct")
            runs = path.numbers.get(op.operands[1]) if is_guarded else True
            if runs is None:
                raise Race(f"{op.code} at {op.span} has a condition that the race check cannot follow")
            if runs:
                yield op, [(self.stages[path.stage_of(view)], path.iteration_of(view)) for view in views_of(op)]

    def _produce(self, body: Block) -> Iterator[tuple[Op, _Stage]]:
        """Each time that it is resumed, the producer runs until it must wait for a stage."""
        for op, uses in self._events(body):
            for stage, iteration in uses:
                while isinstance(op, ops.Acquire) and stage.taken:
                    yield op, stage
                self._use(op, stage, iteration)

    def _check_pingpong(self, op: Op) -> None:
        """Inside the critical section, a warpgroup may wait only for what arrives whatever the other one does."""
        if isinstance(op, ops.PingPong) and op.waits != self.is_in_section:
            self.is_in_section = op.waits
        elif isinstance(op, ops.PingPong) or (self.is_in_section and not isinstance(op, ops.Wait | ops.DotWait)):
            raise Race(f"{op.code} at {op.span}: the ping-pong barriers may deadlock")

    def _synchronise(self, op: Op, uses: _Uses) -> None:
        match op:
            case ops.Barrier():
                for stage in self.stages.values():
                    stage.older = (stage.written, stage.read) if self.is_shifted else (set(), False)
                    stage.written, stage.read = set(), self._is_multiplied(stage)
            case ops.PhaseShift():
                self.is_shifted = op.begins
                for stage in self.stages.values():
                    stage.older = set(), False
            case ops.Dot():
                self.multiplying = [*self.multiplying, (op, [stage for stage, _ in uses])] if op.in_flight else []
            case ops.DotWait():
                self.multiplying = self.multiplying[-op.pending :] if op.pending else []
                if op.results and any(dot is op.operands[0].op for dot, _ in self.multiplying):
                    raise Race(f"the dot at {op.span} is still in flight when its result is used")

    def _is_multiplied(self, stage: _Stage) -> bool:
        return any(stage in stages for _, stages in self.multiplying)

    def _use(self, op: Op, stage: _Stage, iteration: int | None) -> None:
        match op:
            case ops.Write() | ops.Copy():
                self._fill(op, stage, iteration)
            case ops.Wait(engine="tma" | "warpgroup"):
                self._forbid(not stage.in_flight, op, stage, "is waited for, but no copy is on its way")
                stage.in_flight, stage.read = False, True
            case ops.Wait():
                while self.queue and sum(count for _, count in self.queue[1:]) >= (op.pending or 0):
                    landed, _ = self.queue.pop(0)
                    landed.in_flight, landed.written = False, {(0,) * len(landed.buffer.shape)}
            case ops.TmaStore():
                self._tma_store(op, stage.buffer)
            case ops.Acquire():
                stage.taken = True
            case ops.Release():
                self._forbid(self._is_multiplied(stage), op, stage, "is released while a dot reads it")
                stage.taken, stage.holds = False, None
            case _ if not isinstance(op, ops.DotWait):
                self._forbid(stage.in_flight, op, stage, "is read before its copy has landed")
                self._forbid(stage.written or stage.older[0], op, stage, "is read with no barrier after it was written")
                is_other = stage.holds is None or iteration not in (None, stage.holds)
                self._forbid(is_other, op, stage, "does not hold the tile that is read")
                stage.read = True

    def _tma_store(self, op: Op, buffer: Buffer) -> None:
        for own in (self.stages[buffer, slot] for slot in range(buffer.stages)):
            for other in (other for other in self.stages.values() if other is not own and own.overlaps(other)):
                is_busy = other.in_flight or other.read or other.written
                self._forbid(is_busy, op, other, "is overwritten while it may be in use")
                other.holds = None
            own.stored_by_tma = True

    def _fill(self, op: ops.Write | ops.Copy, stage: _Stage, iteration: int | None) -> None:
        part = op.operands[0].made_by(View).origin
        if isinstance(op, ops.Copy) and op.producer:
            self._forbid(not stage.taken or stage.holds is not None, op, stage, "is filled before it is free")
            stage.read = False
        for other in filter(stage.overlaps, self.stages.values()):
            self._forbid(other.stored_by_tma, op, other, "is overwritten while it may be being sent")
            self._forbid(other.in_flight, op, other, "is overwritten while a copy into it is in flight")
            self._forbid(other.read or other.older[1], op, other, "is overwritten with no barrier after it was read")
            written = other.written | other.older[0]
            rewritten = written if other is not stage else part in written
            self._forbid(rewritten, op, other, "is overwritten with no barrier after it was written")
            other.holds = None
        stage.holds, stage.in_flight = iteration or 0, isinstance(op, ops.Copy)
        if isinstance(op, ops.Write):
            stage.written.add(part)
        elif op.engine == "direct":
            self.queue.append((stage, op.instructions))

    def _forbid(self, happens: object, op: Op | None, stage: _Stage, problem: str) -> None:
        if happens:
            where = f"{op.code} at {op.span}" if op else self.function.name
            raise Race(f"{where}: buffer '{stage.buffer.name}' {problem}, in loops of {self.iterations} iterations")
