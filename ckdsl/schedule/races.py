"""Checks scheduled IR for races, by running its control flow and its shared accesses without any data.

It shares no reasoning with the passes that it checks: slots and guards are computed, buffers are byte ranges, copies
land as late as their waits allow, and a producer runs as far ahead as it may.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckdsl.errors import CompilerBug
from ckdsl.ir import affine
from ckdsl.ir.host import OPERATIONS
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value
from ckdsl.ir.views import buffer_of, views_of
from ckdsl.passes.context import Context

MOST_STEPS = 2_000  # of each run; loops of constant length may be far longer, and only repeat themselves


class Race(CompilerBug):
    pass


def check_races(function: Function, context: Context | None = None) -> Function:
    """Tries every trip count up to two more than the deepest pipeline, with branches all taken and all not."""
    if buffers := function.buffers():
        for trips in range(max(buffer.stages for buffer in buffers) + 3):
            for taken in (False, True):
                _Machine(function, trips, taken).run()
    return function


@dataclass(eq=False)
class _Cell:
    """One stage of one buffer."""

    buffer: Buffer
    start: int
    in_flight: bool = False
    holds: int | None = None  # the trip whose tile it holds
    written: set[object] = field(default_factory=set)  # parts written since the last barrier
    read: bool = False  # since the last barrier or release
    # With groups out of phase, a barrier orders only what came before the one before it.
    older: tuple[set[object], bool] = field(default_factory=lambda: (set(), False))
    taken: bool = False  # acquired by the producer, and not yet released

    def overlaps(self, other: _Cell) -> bool:
        return (
            self.start < other.start + other.buffer.stage_bytes and other.start < self.start + self.buffer.stage_bytes
        )


_Event = tuple[Op, list[tuple[_Cell, int]]]


def _is_event(op: Op) -> bool:
    return op.code in ("barrier", "stagger", "end_chain", "return") or bool(views_of(op))


class _Machine:
    def __init__(self, function: Function, trips: int, taken: bool) -> None:
        self.function, self.trips, self.taken = function, trips, taken
        self.cells = {
            (buffer, slot): _Cell(buffer, buffer.offset + slot * buffer.stage_bytes)
            for buffer in function.buffers()
            for slot in range(buffer.stages)
        }
        self.queue: list[tuple[_Cell, int]] = []  # direct copies in flight, with their instructions, oldest first
        self.producer: Iterator[_Event] = iter(())
        self.blocked: _Event | None = None
        self.staggered = False
        self.multiplying: list[_Cell] = []  # what a dot that is still in flight reads

    def run(self) -> None:
        body = self.function.body
        if roles := next((op for op in body.ops if op.code == "roles"), None):
            self.producer, body = self._events(roles.blocks[0]), roles.blocks[1]
        self._produce()
        for step, (op, cells) in enumerate(self._events(body)):
            if step == MOST_STEPS:
                return
            self._do(op, cells)
        for cell in self.cells.values():
            self._require(not cell.in_flight, None, cell, "is still being copied when the kernel ends")

    # Control flow.

    def _events(self, body: Block) -> Iterator[_Event]:
        counts = [op.operands[0] for op in body.walk() if op.code == "for" and op.operands[0].constant is None]
        known: dict[Value, Any] = {}
        for count in counts:
            least = next((n for n in range(9, 0, -1) if affine.is_nonnegative(affine.scalar(count) - n)), 0)
            known[count] = max(self.trips, least)
        for event in self._block(body, known, set(known), {}):
            if event[0].code == "return":
                return
            yield event

    def _block(
        self, block: Block, known: dict[Value, Any], fixed: set[Value], now: dict[Buffer, int]
    ) -> Iterator[_Event]:
        for op in block.ops:
            if op.blocks and not any(map(_is_event, op.walk())):
                continue
            if op.code == "for":
                for trip in range(known[op.operands[0]]):
                    known[op.blocks[0].args[0]] = trip
                    inner = {**now, **dict.fromkeys(op.attrs.get("rotates", ()), trip)}
                    yield from self._block(op.blocks[0], known, fixed, inner)
            elif op.code == "if":
                yield from self._block(op.blocks[0 if self.taken else 1], known, fixed, now)
            elif op.code == "const":
                known[op.result] = op.attrs["value"]
            elif op.code in ("add", "mod", "lt") and op.result not in fixed and all(x in known for x in op.operands):
                if op.code != "mod" or known[op.operands[1]]:
                    known[op.result] = OPERATIONS[op.code](*(known[x] for x in op.operands))
            elif _is_event(op):
                if (op.code == "release" or (op.code == "copy" and op.attrs["engine"] == "tma")) and not known[
                    op.operands[1]
                ]:
                    continue
                yield op, [self._locate(view, known, now) for view in views_of(op)]

    def _locate(self, view: Value, known: dict[Value, Any], now: dict[Buffer, int]) -> tuple[_Cell, int]:
        buffer = buffer_of(view)
        return self.cells[buffer, known[view.op.operands[0]]], now.get(buffer, 0) + (view.op.attrs["ahead"] or 0)

    def _produce(self) -> None:
        while event := self.blocked or next(self.producer, None):
            op, cells = event
            self.blocked = event if op.code == "acquire" and cells[0][0].taken else None
            if self.blocked:
                return
            self._do(op, cells)

    # Shared memory.

    def _do(self, op: Op, cells: list[tuple[_Cell, int]]) -> None:
        if op.code in ("dot", "end_chain"):
            self.multiplying = [cell for cell, _ in cells if op.attrs.get("chained")]
        if op.code == "stagger":
            self.staggered = op.attrs["begins"]
        for cell in self.cells.values() if op.code in ("barrier", "stagger") else ():
            cell.older = (cell.written, cell.read) if self.staggered and op.code == "barrier" else (set(), False)
            if op.code == "barrier":
                cell.written, cell.read = set(), False
        for cell, trip in cells:
            if op.code in ("write", "copy"):
                self._fill(op, cell, trip)
            elif op.code == "wait":
                self._wait(op, cell)
            elif op.code == "acquire":
                cell.taken = True
            elif op.code == "release":
                self._require(cell not in self.multiplying, op, cell, "is released while a dot reads it")
                cell.taken, cell.holds = False, None
                self._produce()
            else:
                self._require(not cell.in_flight, op, cell, "is read before its copy has landed")
                self._require(
                    not (cell.written or cell.older[0]), op, cell, "is read with no barrier after it was written"
                )
                self._require(cell.holds == trip, op, cell, "does not hold the tile that is read")
                cell.read = True

    def _fill(self, op: Op, cell: _Cell, trip: int) -> None:
        part = op.operands[0].op.attrs["origin"]
        if op.attrs.get("producer"):
            self._require(cell.taken and cell.holds is None, op, cell, "is filled before it is free")
            cell.read = False
        for other in filter(cell.overlaps, self.cells.values()):
            self._require(not other.in_flight, op, other, "is overwritten while a copy into it is in flight")
            self._require(
                not (other.read or other.older[1]), op, other, "is overwritten with no barrier after it was read"
            )
            written = other.written | other.older[0]
            rewritten = written if other is not cell else part in written
            self._require(not rewritten, op, other, "is overwritten with no barrier after it was written")
            other.holds = None
        cell.holds, cell.in_flight = trip, op.code == "copy"
        if op.code == "write":
            cell.written.add(part)
        elif op.attrs["engine"] == "direct":
            self.queue.append((cell, op.attrs["instructions"]))

    def _wait(self, op: Op, cell: _Cell) -> None:
        if op.attrs["engine"] == "tma":
            self._require(cell.in_flight, op, cell, "is waited for, but no copy is on its way")
            cell.in_flight, cell.read = False, True
            return
        while self.queue and sum(count for _, count in self.queue[1:]) >= op.attrs["pending"]:
            landed, _ = self.queue.pop(0)
            landed.in_flight, landed.written = False, {(0,) * len(landed.buffer.shape)}

    def _require(self, holds: object, op: Op | None, cell: _Cell, problem: str) -> None:
        if not holds:
            where = f"{op.code} at {op.span}" if op else self.function.name
            raise Race(f"{where}: buffer '{cell.buffer.name}' {problem}, in loops of {self.trips} trips")
