"""Runs one workgroup through a few trips of each loop, with no data, and notes what every step waits for."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckdsl.explain.hardware import LATENCY_CYCLES
from ckdsl.explain.work import Meter, Unit, is_fetch, is_innermost, unit_of
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value
from ckdsl.ir.opcodes import OPCODES, compute
from ckdsl.ir.views import buffer_of
from ckdsl.schedule.dependences import FILLS

FEWEST_TRIPS = 4
Stage = tuple[Buffer, int]


@dataclass(eq=False)
class Event:
    op: Op
    unit: Unit
    role: int  # which of the programs that run side by side
    loop: Op | None  # the innermost one around it
    trip: int
    needs: set[Event] = field(default_factory=set)  # those whose data it takes
    reuses: set[Event] = field(default_factory=set)  # those that must be done with its stage first
    serves: int | None = None  # the trip whose data it handles
    start: int = 0
    end: int | None = None
    arrives: int = 0  # when its result can be used


def trace(function: Function, meter: Meter) -> list[Event]:
    """Every step, in each role's order, with its modelled time."""
    tracer = _Tracer(function, meter)
    tracer.block(function.body)
    tracer.link_roles()
    events = _useful(tracer.events)
    _follow_data(events)
    _time(events, meter)
    return events


class _Tracer:
    def __init__(self, function: Function, meter: Meter) -> None:
        self.meter = meter
        self.events: list[Event] = []
        self.sources: dict[Value, set[Event]] = {}
        self.numbers: dict[Value, Any] = {}
        self.role, self.trip = 0, 0
        self.loop: Op | None = None
        # Enough for a stage to be filled a second time, even if the first trip was taken out of its loop.
        self.trips = max([FEWEST_TRIPS, *(buffer.stages + 2 for buffer in function.buffers())])
        self.assumed = {op.operands[0] for op in function.body.walk() if op.code == "for"}
        self.turns: Counter[tuple[int, Buffer]] = Counter()
        self.fills: dict[Stage, list[Event]] = defaultdict(list)
        self.readers: dict[Stage, list[Event]] = defaultdict(list)
        # Stages that pass between roles: the fills that nobody has waited for yet, and the releases.
        self.handed: dict[Stage, deque[Event]] = defaultdict(deque)
        self.acquired: dict[Stage, list[tuple[Event, Event]]] = defaultdict(list)
        self.acquiring: dict[Stage, Event] = {}
        self.released: dict[Stage, list[tuple[Event, list[Event]]]] = defaultdict(list)

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op.code == "for":
                self._loop(op)
            elif op.code == "if":
                side = self.meter.usual_side(op)
                self.block(side)
                self._tie(op.results, side.yields)
            elif len(op.blocks) == 1:
                self.block(op.blocks[0])
            elif op.blocks:
                for self.role, inner in enumerate(op.blocks):
                    self.block(inner)
            else:
                self._step(op)

    def link_roles(self) -> None:
        for stage, fills in self.acquired.items():
            for (acquire, fill), (release, readers) in zip(fills[1:], self.released[stage], strict=False):
                acquire.needs.add(release)
                fill.reuses.update(readers)

    def _tie(self, new: list[Value], old: list[Value]) -> None:
        carried = [(self.sources.get(value, set()), self.numbers.get(value)) for value in old]
        for value, (sources, number) in zip(new, carried, strict=False):
            self.sources[value], self.numbers[value] = sources, number

    def _loop(self, op: Op) -> None:
        body, outer = op.blocks[0], (self.loop, self.trip)
        carried, start, trips = op.operands[1:], op.attrs.get("start", 0), self.numbers.get(op.operands[0])
        most = self.trips if is_innermost(op) else start + 1
        for trip in range(start, most if trips is None else min(int(trips), most)):
            self.loop, self.trip = op, trip
            self._tie(body.args[1:], carried)
            self.numbers[body.args[0]] = np.int32(trip)
            self.block(body)
            carried = body.yields
        self._tie(op.results, carried)
        self.loop, self.trip = outer

    def _step(self, op: Op) -> None:
        unit, known = unit_of(op), [self.numbers.get(value) for value in op.operands]
        # A wait for a result names the operands too, but only to keep them alive.
        taken = op.operands[:1] if unit == "sync" and op.results else op.operands
        sources = {event for value in taken for event in self.sources.get(value, ())}
        if unit == "sync" and any(number is not None and number.dtype == bool and not number for number in known):
            return
        if unit is not None:
            event = Event(op, unit, self.role, self.loop, self.trip, sources)
            self.events.append(event)
            for view in (value for value in taken if value.type.shared):
                self._touch(event, (buffer_of(view), int(self.numbers.get(view.op.operands[0]) or 0)))
            sources = {event}
        for value in op.results:
            self.sources[value], self.numbers[value] = sources, self._number(op, value, known)

    def _number(self, op: Op, value: Value, known: list[Any]) -> Any:
        if op.code == "const":
            return value.dtype.numpy.type(value.constant)
        if op.code == "turn":
            buffer = op.attrs["buffer"]
            self.turns[self.role, buffer] += 1
            return np.int32((self.turns[self.role, buffer] - 1) % buffer.stages)
        if value in self.assumed:
            return np.int32(self.trips)
        if value.shape or OPCODES[op.code].numpy is None or any(number is None for number in known):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(compute(op.code, known, value.dtype))[()]

    def _touch(self, event: Event, stage: Stage) -> None:
        code = event.op.code
        if code == "acquire":
            self.acquiring[stage] = event
        elif code == "release":
            self.released[stage].append((event, self.readers.pop(stage, [])))
            event.needs.update(self.released[stage][-1][1])
        elif code in FILLS and stage in self.acquiring:
            self.acquired[stage].append((self.acquiring.pop(stage), event))
            self.handed[stage].append(event)
        elif code in FILLS:
            if readers := self.readers.pop(stage, []):
                event.reuses.update(readers)
                self.fills[stage] = []
            self.fills[stage].append(event)
        else:
            if code == "wait" and self.handed[stage]:
                self.fills[stage] = [self.handed[stage].popleft()]
            event.needs.update(self.fills[stage])
            self.readers[stage] += [] if event.unit == "sync" else [event]


def _useful(events: list[Event]) -> list[Event]:
    """Without the work for trips past the end."""
    users: dict[Event, list[Event]] = defaultdict(list)
    bits = {op: 1 << number for number, op in enumerate(dict.fromkeys(event.op for event in events))}
    ancestors: dict[Event, int] = defaultdict(int)  # as bits, since sets would take quadratic memory
    for event in events:
        for needed in event.needs:
            ancestors[event] |= bits[needed.op] | ancestors[needed]
        for needed in event.needs if event.unit != "sync" or event.op.results else ():
            users[needed].append(event)
    recurrent = {event.op for event in events if bits[event.op] & ancestors[event]}
    # What feeds no later copy of itself, and is used in some trip, is worth nothing in a trip where it is not.
    feeders = {event.op for event in events if is_fetch(event.op) or (users[event] and event.op not in recurrent)}
    dropped: set[Event] = set()
    for event in reversed(events):  # a producer's events come before all their users too
        if dropped.issuperset(users[event]) and (users[event] or event.op in feeders):
            dropped.add(event)
    for event in events:
        event.needs -= dropped
        event.reuses -= dropped
    return [event for event in events if event not in dropped]


def _follow_data(events: list[Event]) -> None:
    """A loop's nth load of a tile is for its nth trip, wherever it was moved to. Other work is for the latest trip
    whose data it takes."""

    def source(event: Event) -> Hashable:
        return event.op.span, event.op.code

    inside = [event for event in events if event.loop is not None and is_innermost(event.loop)]
    homes = {source(event): event.loop and event.loop.span for event in inside}
    in_one_trip = Counter(source(event) for event in {event.op: event for event in inside}.values())
    loads: Counter[Hashable] = Counter()
    followed: dict[Event, int] = {}
    for event in (event for event in events if source(event) in homes):
        key = source(event)
        earlier = [followed[needed] for needed in event.needs & followed.keys() if homes[source(needed)] == homes[key]]
        if event.unit == "global" and is_fetch(event.op):
            earlier = [loads[key] // in_one_trip[key]]
            loads[key] += 1
        if earlier:
            followed[event] = max(earlier)
        event.serves = followed.get(event, event.trip)


def _time(events: list[Event], meter: Meter) -> None:
    """Each role issues its steps in order. It goes on past a transfer from or to global memory, and past a dot that
    is marked as left in flight; any other step holds it up."""
    queues: dict[int, deque[Event]] = defaultdict(deque)
    for event in events:
        queues[event.role].append(event)
    clocks: dict[int, int] = defaultdict(int)
    free: dict[Unit, int] = defaultdict(int)

    def earliest(event: Event) -> tuple[bool, int]:
        blocked = any(needed.end is None for needed in event.needs)
        return blocked, max([clocks[event.role], *(needed.arrives for needed in event.needs)])

    while heads := [queue[0] for queue in queues.values() if queue]:
        event = min(heads, key=earliest)
        queues[event.role].popleft()
        issued = earliest(event)[1]
        if event.unit == "sync":
            event.start, event.end = clocks[event.role], issued
        else:
            event.start = max(issued, free[event.unit])
            event.end = free[event.unit] = event.start + meter.op(event.op).cycles[event.unit]
        event.arrives = event.end + (LATENCY_CYCLES if event.unit == "global" and is_fetch(event.op) else 0)
        in_flight = event.unit == "matrix" and any(value is True for value in event.op.attrs.values())
        clocks[event.role] = issued if event.unit == "global" or in_flight else event.end
