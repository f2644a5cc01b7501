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

CELLS = 3  # that a persistent workgroup takes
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
    sending: bool = False  # TMA may be reading it from now on
    taken: bool = False  # acquired by the producer, and not yet released

    def overlaps(self, other: _Cell) -> bool:
        return (
            self.start < other.start + other.buffer.stage_bytes and other.start < self.start + self.buffer.stage_bytes
        )


_Event = tuple[Op, list[tuple[_Cell, int]]]
_Known = dict[Value | Buffer, Any]  # scalars, and the slot that each buffer last gave


def _is_event(op: Op) -> bool:
    return op.code in ("barrier", "stagger", "baton", "end_chain", "return", "turn") or bool(views_of(op))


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
        self.staggered = self.has_baton = False
        self.multiplying: list[tuple[Op, list[_Cell]]] = []  # dots in flight with what they read, oldest first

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
        if self.blocked:
            self._require(False, self.blocked[0], self.blocked[1][0][0], "is never released")

    # Control flow.

    def _events(self, body: Block) -> Iterator[_Event]:
        counts = [op.operands[0] for op in body.walk() if op.code == "for" and op.operands[0].constant is None]
        known: _Known = {}
        for count in counts:
            least = next((n for n in range(9, 0, -1) if affine.is_nonnegative(affine.scalar(count) - n)), 0)
            known[count] = max(self.trips, least)
        for event in self._block(body, known, set(counts), {}):
            if event[0].code == "return":
                return
            yield event

    def _block(self, block: Block, known: _Known, fixed: set[Value], now: dict[Buffer, int]) -> Iterator[_Event]:
        for op in block.ops:
            if op.blocks and not any(map(_is_event, op.walk())):
                continue
            if op.code == "for":
                yield from self._loop(op, known, fixed, now)
            elif op.code == "cells":
                for _ in range(CELLS):
                    yield from self._block(op.blocks[0], known, fixed, now)
            elif op.code == "if":
                guards_a_loop = any("start" in inner.attrs for inner in op.blocks[0].ops)
                side = op.blocks[0 if (known[op.operands[0]] if guards_a_loop else self.taken) else 1]
                yield from self._block(side, known, fixed, now)
            elif op.code == "turn":
                buffer = op.attrs["buffer"]
                known[buffer] = known[op.result] = (known.get(buffer, -1) + 1) % buffer.stages
            elif op.code == "const":
                known[op.result] = op.attrs["value"]
            elif op.code in ("add", "mod", "lt") and op.result not in fixed and all(x in known for x in op.operands):
                if op.code != "mod" or known[op.operands[1]]:
                    known[op.result] = OPERATIONS[op.code](*(known[x] for x in op.operands))
            elif _is_event(op):
                is_guarded = op.code == "release" or (op.code == "copy" and op.attrs["engine"] == "tma")
                if not is_guarded or known[op.operands[1]]:
                    yield op, [self._locate(view, known, now) for view in views_of(op)]

    def _loop(self, loop: Op, known: _Known, fixed: set[Value], now: dict[Buffer, int]) -> Iterator[_Event]:
        def assign(targets: list[Value], sources: list[Value]) -> None:
            known.update({x: known[y] for x, y in zip(targets, sources, strict=True) if y in known and x not in fixed})

        (counter, *carried), body = loop.blocks[0].args, loop.blocks[0]
        assign(carried, loop.operands[1:])
        for trip in range(loop.attrs.get("start", 0), known[loop.operands[0]]):
            known[counter] = trip
            yield from self._block(body, known, fixed, {**now, **dict.fromkeys(loop.attrs.get("rotates", ()), trip)})
            assign(carried, body.yields)
        assign(loop.results, carried)

    def _locate(self, view: Value, known: _Known, now: dict[Buffer, int]) -> tuple[_Cell, int]:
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
        if not op.attrs.get("producer") and op.code != "acquire":
            self._check_baton(op)
        if op.code in ("dot", "finish", "end_chain"):
            self._multiply(op, [cell for cell, _ in cells])
        if op.code == "stagger":
            self.staggered = op.attrs["begins"]
        for cell in self.cells.values() if op.code in ("barrier", "stagger") else ():
            cell.older = (cell.written, cell.read) if self.staggered and op.code == "barrier" else (set(), False)
            if op.code == "barrier":
                cell.written, cell.read = set(), self._is_multiplied(cell)
        for cell, trip in cells:
            if op.code in ("write", "copy"):
                self._fill(op, cell, trip)
            elif op.code == "wait":
                self._wait(op, cell)
            elif op.code == "send":
                self._send(op, cell)
            elif op.code == "acquire":
                cell.taken = True
            elif op.code == "release":
                self._require(not self._is_multiplied(cell), op, cell, "is released while a dot reads it")
                cell.taken, cell.holds = False, None
                self._produce()
            else:
                self._require(not cell.in_flight, op, cell, "is read before its copy has landed")
                self._require(
                    not (cell.written or cell.older[0]), op, cell, "is read with no barrier after it was written"
                )
                self._require(cell.holds == trip, op, cell, "does not hold the tile that is read")
                cell.read = True

    def _check_baton(self, op: Op) -> None:
        """Its holder may only wait for tiles and dots, which are on their way whatever the other team does."""
        if op.code == "baton" and op.attrs["takes"] != self.has_baton:
            self.has_baton = op.attrs["takes"]
        elif op.code == "baton" or (self.has_baton and op.code not in ("wait", "finish")):
            raise Race(f"{op.code} at {op.span}: a team may wait for the baton for ever")

    def _multiply(self, op: Op, cells: list[_Cell]) -> None:
        if op.code == "dot":
            self.multiplying.append((op, cells))
        if not op.attrs.get("in_flight"):
            pending = op.attrs.get("pending", int(op.attrs.get("chained", False)))
            del self.multiplying[: max(len(self.multiplying) - pending, 0)]
        if op.code == "finish" and any(dot is op.operands[0].op for dot, _ in self.multiplying):
            raise Race(f"the dot at {op.span} is still in flight when its result is used")

    def _is_multiplied(self, cell: _Cell) -> bool:
        return any(cell in cells for _, cells in self.multiplying)

    def _send(self, op: Op, cell: _Cell) -> None:
        for own in (other for other in self.cells.values() if other.buffer is cell.buffer):
            for other in (other for other in self.cells.values() if other is not own and own.overlaps(other)):
                is_busy = other.in_flight or other.read or other.written
                self._require(not is_busy, op, other, "is overwritten while it may be in use")
                other.holds = None
            own.sending = True

    def _fill(self, op: Op, cell: _Cell, trip: int) -> None:
        part = op.operands[0].op.attrs["origin"]
        if op.attrs.get("producer"):
            self._require(cell.taken and cell.holds is None, op, cell, "is filled before it is free")
            cell.read = False
        for other in filter(cell.overlaps, self.cells.values()):
            self._require(not other.sending, op, other, "is overwritten while it may be being sent")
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
