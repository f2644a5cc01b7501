"""Runs one workgroup through a few iterations of each loop, with no data, and notes what every step waits for."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ckdsl.analysis.walker import Walker
from ckdsl.explain.work import Unit, is_fetch, is_innermost, unit_of, usual_side
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value
from ckdsl.ir.ops import Copy, DotWait, For, WarpSpecialize, Write
from ckdsl.ir.views import buffer_of

FEWEST_ITERATIONS = 4
Stage = tuple[Buffer, int]


@dataclass(eq=False)
class Event:
    op: Op
    unit: Unit
    partition: int  # under warp specialization, 0 is the producer
    loop: Op | None  # the innermost one around it
    iteration: int
    needs: set[Event] = field(default_factory=set)  # those whose data it takes
    reuses: set[Event] = field(default_factory=set)  # those that must be done with its stage first
    serves: int | None = None  # the iteration whose data it handles
    # The cycles that an `Estimate` gives it.
    start: int = 0
    end: int | None = None
    arrives: int = 0  # when its result can be used


def trace(function: Function) -> list[Event]:
    """Every step, in each partition's order."""
    tracer = _Tracer()
    specialized = next((op for op in function.body.ops if isinstance(op, WarpSpecialize)), None)
    for partition, body in enumerate(specialized.blocks if specialized else [function.body]):
        path = _Path(function)
        for op in path.walk(body):
            tracer.step(op, partition, path)
    tracer.link_partitions()
    events = _useful(tracer.events)
    _follow_data(events)
    return events


class _Path(Walker):
    """Takes each branch's usual side, a few iterations of each innermost loop, and one of any other."""

    def __init__(self, function: Function) -> None:
        # Enough for a stage to be filled a second time, even if the first iteration was peeled.
        self.most = max([FEWEST_ITERATIONS, *(buffer.stages + 2 for buffer in function.buffers())])
        counts = [op.operands[0] for op in function.body.find(For)]
        super().__init__({count: self.most for count in counts if count.constant is None})
        self.sources = dict[Value, set[Event]]()

    def side(self, branch: Op) -> Block:
        return usual_side(branch)

    def trip_count(self, loop: For) -> int:
        return min(super().trip_count(loop), self.most if is_innermost(loop) else int(loop.start) + 1)

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        super().assign(targets, sources)
        self.sources |= {x: self.sources.get(source, set()) for x, source in zip(targets, sources, strict=True)}


class _Tracer:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.fills: dict[Stage, list[Event]] = defaultdict(list)
        self.readers: dict[Stage, list[Event]] = defaultdict(list)
        # Stages that pass between partitions: the fills that nobody has waited for yet, and the releases.
        self.handed: dict[Stage, deque[Event]] = defaultdict(deque)
        self.acquired: dict[Stage, list[tuple[Event, Event]]] = defaultdict(list)
        self.acquiring: dict[Stage, Event] = {}
        self.released: dict[Stage, list[tuple[Event, list[Event]]]] = defaultdict(list)

    def link_partitions(self) -> None:
        for stage, fills in self.acquired.items():
            for (acquire, fill), (release, readers) in zip(fills[1:], self.released[stage], strict=False):
                acquire.needs.add(release)
                fill.reuses.update(readers)

    def step(self, op: Op, partition: int, path: _Path) -> None:
        unit = unit_of(op)
        if unit == "sync" and any(path.numbers.get(value) is False for value in op.operands):
            return
        # A wait for a result names the operands too, but only to keep them alive.
        taken = op.operands[:1] if isinstance(op, DotWait) else op.operands
        sources = {event for value in taken for event in path.sources.get(value, ())}
        if unit is not None:
            loop, iteration = next(reversed(path.iterations.items()), (None, 0))
            self.events.append(event := Event(op, unit, partition, loop, iteration, sources))
            for view in (value for value in taken if value.type.shared):
                self._touch(event, (buffer_of(view), path.numbers.get(view.op.operands[0]) or 0))
            sources = {event}
        path.sources |= dict.fromkeys(op.results, sources)

    def _touch(self, event: Event, stage: Stage) -> None:
        code = event.op.code
        if code == "acquire":
            self.acquiring[stage] = event
        elif code == "release":
            self.released[stage].append((event, self.readers.pop(stage, [])))
            event.needs.update(self.released[stage][-1][1])
        elif isinstance(event.op, Write | Copy) and stage in self.acquiring:
            self.acquired[stage].append((self.acquiring.pop(stage), event))
            self.handed[stage].append(event)
        elif isinstance(event.op, Write | Copy):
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
    """Without the work for iterations past the end."""
    users: dict[Event, list[Event]] = defaultdict(list)
    bits = {op: 1 << number for number, op in enumerate(dict.fromkeys(event.op for event in events))}
    ancestors: dict[Event, int] = defaultdict(int)  # as bits, since sets would take quadratic memory
    for event in events:
        for needed in event.needs:
            ancestors[event] |= bits[needed.op] | ancestors[needed]
        for needed in event.needs if event.unit != "sync" or event.op.results else ():
            users[needed].append(event)
    recurrent = {event.op for event in events if bits[event.op] & ancestors[event]}
    # What feeds no later copy of itself, and is used in some iteration, is worth nothing in an iteration where it is
    # not.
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
    """A loop's nth load of a tile is for its nth iteration, wherever it was moved to. Other work is for the latest
    iteration whose data it takes."""

    def source(event: Event) -> Hashable:
        return event.op.span, event.op.code

    inside = [event for event in events if event.loop is not None and is_innermost(event.loop)]
    loops = {source(event): event.loop and event.loop.span for event in inside}
    in_one_iteration = Counter(source(event) for event in {event.op: event for event in inside}.values())
    loads: Counter[Hashable] = Counter()
    followed: dict[Event, int] = {}
    for event in (event for event in events if source(event) in loops):
        key = source(event)
        earlier = [followed[needed] for needed in event.needs & followed.keys() if loops[source(needed)] == loops[key]]
        if event.unit == "global" and is_fetch(event.op):
            earlier = [loads[key] // in_one_iteration[key]]
            loads[key] += 1
        if earlier:
            followed[event] = max(earlier)
        event.serves = followed.get(event, event.iteration)
