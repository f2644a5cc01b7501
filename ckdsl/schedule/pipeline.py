"""Software pipelining with multi-buffering: a loop fetches the tiles of later iterations while it works on this one.

    for j:                          copy @kt[0], k[0]                               the prologue
        copy @kt, k[j]              for j:
        wait @kt            ->          wait @kt[j % 2]
        dot(q, @kt)                     copy @kt[(j + 1) % 2], k[j + 1]
                                        dot(q, @kt[j % 2])

A fetch's addresses are computed a second time for the later iteration, so only the tile itself is carried. A fetch past
the last iteration is predicated off. So the loop needs no epilogue, and may be shorter than its pipeline.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import Dependences
from ckdsl.analysis.induction import indirect_axes, sliding_axis
from ckdsl.errors import CompileError
from ckdsl.ir import affine, views
from ckdsl.ir.access import Index, flatten
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, View, look_through
from ckdsl.ir.ops import Access, Copy, Dot, For, Load, Wait, Write
from ckdsl.ir.rewrite import Rewriter
from ckdsl.ir.staging import Staging
from ckdsl.ir.types import BOOL
from ckdsl.schedule.pingpong import shifts_phases


def pipeline_loops(function: Function, context: Context) -> Function:
    for loop in function.body.find(For):
        _prefetch_before_exchanges(loop.blocks[0], function.notes)
    return Pipeliner(function, context).run()


def _prefetch_before_exchanges(body: Block, notes: list[str]) -> None:
    """A tile whose lanes exchange it through shared memory on its way to its buffer cannot be written iterations ahead.
    Its loads run ahead instead."""
    for write in [op for op in body.ops if isinstance(op, Write) and _stages(op) > 1]:
        inputs = [op for op in Dependences(body).inputs(write) if isinstance(op, Op)]
        buffer = views.buffer_of(write.operands[0])
        assert buffer.staging is not None
        loads = [
            op for op in inputs if isinstance(op, Load) and (own := _staging(op)) and own.name == buffer.staging.name
        ]
        if loads and {"read", "dot"} & {op.code for op in inputs} == {"read"}:
            buffer.staging = replace(buffer.staging, stages=1)
            for load in loads:
                load.staging = load.staging and replace(load.staging, prefetch=1, demanded=None)
            notes.append(f"'{buffer.staging.name}' has one stage: it is rearranged through shared memory on its way")


@dataclass(eq=False)
class Stream:
    """A fill of a buffer with stages, or a tile in registers, that runs `lead` iterations ahead."""

    op: Op
    lead: int
    buffer: Buffer | None
    inputs: list[Op]
    carried: list[int]  # which of the loop's carried values the inputs need
    state: list[Value] = field(default_factory=list)  # those values, as far ahead as the stream is
    queue: list[Value] = field(default_factory=list)  # in registers: the tiles of this iteration and the next ones


def _staging(op: Op) -> Staging | None:
    return views.buffer_of(op.operands[0]).staging if isinstance(op, Write | Copy) else op.staging


def _is_direct(op: Op) -> bool:
    return isinstance(op, Copy) and op.engine == "direct"


def _stages(op: Op) -> int:
    staging = _staging(op)
    return staging.stages if staging else 0


class Pipeliner(Rewriter):
    def __init__(self, source: Function, context: Context) -> None:
        super().__init__(source)
        self.in_groups, self.in_prologue = shifts_phases(context), False
        self.is_amd = context.target.checks_bounds
        self.slots: dict[Buffer, Value] = {}
        self.when: Value | None = None  # while building ahead: whether that iteration exists
        self.loop: Op | None = None  # the one that was last fetched for
        self.served: set[Op] = set()

    def visit(self, op: Op) -> None:
        if isinstance(op, View) and op.buffer in self.slots:
            slot = self.slots[op.buffer]
            self.define(op.result, self.b.value(op.with_operands([slot]), op.result.type))
        elif isinstance(op, Load) and self.when is not None:
            indices = self._predicated_cheaply(op) or self._predicated(op)
            operands = [self.get(op.operands[0]), *flatten(indices)[0]]
            self.define(
                op.result,
                self.b.value(
                    replace(op.with_operands(operands), **self.changes_ahead(op)), op.result.type, op.result.layout
                ),
            )
        elif isinstance(op, For) and self.when is None and (streams := self._streams(op)):
            self._pipeline(op, *streams)
        else:
            if self.lead(op) and op not in self.served and not isinstance(op, Copy) and self.when is None:
                self.give_up(op, "it is not made on every iteration of a loop")
            self.copy(op if self.when is None else replace(op, **self.changes_ahead(op)))

    @staticmethod
    def lead(op: Op) -> int:
        if (staging := _staging(op)) is None:
            return 0
        if not isinstance(op, Write | Copy):
            return staging.prefetch
        return max(staging.stages - 1, staging.prefetch if isinstance(op, Copy) else 0)

    def obstacle(self, op: Op, dependences: Dependences) -> str | None:
        is_last = isinstance(op, Copy) and dependences.block.ops[-1] in dependences.readers(op)
        return (
            "nothing follows its last reader" if is_last and self.lead(op) == _stages(op) else dependences.obstacle(op)
        )

    def give_up(self, op: Op, reason: str) -> None:
        staging = _staging(op)
        assert staging is not None
        if staging.demanded is not None:
            raise CompileError(f"'{staging.name}' cannot be fetched iterations ahead: {reason}", staging.demanded)

    def start(self, stream: Stream, dependences: Dependences) -> Op:
        """The operation before which the next fetch starts."""
        ops = dependences.block.ops
        fills = [op for op in ops if isinstance(op, Write | Copy) and _staging(op) is not None]
        if stream.buffer is not None and stream.buffer.stages == 1:
            # Its only buffer is free after its last reader. The barrier of the next phase, if there is one, says so.
            free = dependences.order[dependences.readers(stream.op)[-1]] + 1
            phases = [dependences.order[dependences.needed_at(fill)] for fill in fills]
            return ops[min((phase for phase in phases if phase >= free), default=free)]
        if _is_direct(stream.op):
            # After this iteration's loads into registers, which can then be waited for while the copy stays in flight.
            return min(map(dependences.needed_at, fills), key=dependences.order.__getitem__)
        # A tile that waits in registers makes room for the next by moving to its buffer.
        written = [fill for fill in fills if stream.buffer is None and _staging(fill) is _staging(stream.op)]
        if written and self.is_amd and isinstance(fills[-1], Write):
            written = fills[-1:]  # and so takes over the registers of the last tile to do so
        if not written and self.is_amd and isinstance(stream.op, Load) and stream.lead == 1:
            # Between two dots, once its own have read it. Any sooner, it would need a second set of registers.
            dots = [op for op in ops if isinstance(op, Dot)]
            sources = {dot: [look_through(x, "broadcast", "permute", "cast") for x in dot.operands[:2]] for dot in dots}
            own = [dot for dot in dots if stream.op.result in sources[dot]]
            if own and own[-1] is not dots[-1]:
                return ops[dependences.order[own[-1]] + 1]
        return dependences.needed_at(written[0]) if written else ops[0]

    def changes_ahead(self, op: Op) -> dict[str, Any]:
        """The attributes that an operation's copy for a later iteration has instead."""
        return {}

    def _streams(self, loop: Op) -> tuple[list[Stream], Dependences] | None:
        body = loop.blocks[0]
        wanted = [op for op in body.ops if self.lead(op) and not (isinstance(op, Copy) and op.producer)]
        if not wanted:
            return None
        dependences, streams = Dependences(body), []
        for op in wanted:
            if reason := self.obstacle(op, dependences):
                self.give_up(op, reason)
                continue
            inputs = dependences.inputs(op)
            carried = [position for position, arg in enumerate(body.args[1:]) if arg in inputs]
            buffer = views.buffer_of(op.operands[0]) if isinstance(op, Write | Copy) else None
            ops = [other for other in body.ops if other in inputs and other is not op and not isinstance(other, View)]
            streams.append(Stream(op, self.lead(op), buffer, ops, carried))
        return (streams, dependences) if streams else None

    def _pipeline(self, loop: For, streams: list[Stream], dependences: Dependences) -> None:
        b, body = self.b, loop.blocks[0]
        iterations, *initial = map(self.get, loop.operands)
        for stream in streams:
            stream.state = [initial[position] for position in stream.carried]
            if stream.buffer is not None and stream.buffer.staging is not None:
                stream.buffer.stages = stream.buffer.staging.stages
        # The prologue is the fetches of iterations -lead to -1, in the order that the loop would make them.
        self.in_prologue = True
        for iteration in range(-max(stream.lead for stream in streams), 0):
            for stream in streams:
                if (ahead := iteration + stream.lead) >= 0:
                    self._finish(stream, self._fetch(loop, stream, b.const(ahead), ahead))
        self.in_prologue = False
        for stream in filter(self._waits_early, streams):
            self._wait(stream, b.const(0), 0)

        b.span = loop.span
        new = b.loop(For([iterations, *initial, *(value for s in streams for value in s.state + s.queue)], loop.name))
        new.rotates = tuple(stream.buffer for stream in streams if stream.buffer is not None)
        args = iter(new.blocks[0].args)
        for old in body.args:
            self.define(old, next(args))
        for stream in streams:
            stream.state, stream.queue = [next(args) for _ in stream.state], [next(args) for _ in stream.queue]
        with b.inside(new.blocks[0]) as block:
            self._body(loop, streams, dependences)
            block.yields = [*map(self.get, body.yields), *(value for s in streams for value in s.state + s.queue)]
        for old, result in zip(loop.results, new.results, strict=False):
            self.define(old, result)
        for stream in streams:
            if _is_direct(stream.op):
                self._wait(stream, b.const(0), None)  # fetches past the end still write their zeros

    def _waits_early(self, stream: Stream) -> bool:
        """Groups out of phase need two barriers between a wait and a read, so they wait an iteration before."""
        return self.in_groups and _is_direct(stream.op) and stream.lead > 1

    def _wait(self, stream: Stream, iteration: Value, ahead: int | None) -> None:
        assert stream.buffer is not None
        b = self.b
        b.span = stream.op.span
        b.emit(
            Wait(
                [views.whole(b, stream.buffer, b.apply("mod", iteration, stream.buffer.stages), ahead)], engine="direct"
            )
        )

    def _body(self, loop: Op, streams: list[Stream], dependences: Dependences) -> None:
        b, body = self.b, loop.blocks[0]
        iteration = self.get(body.args[0])
        skipped = {stream.op for stream in streams}
        for stream in streams:
            if stream.buffer is None:
                self.new[stream.op.result] = stream.queue.pop(0)
                continue
            self.slots[stream.buffer] = b.apply("mod", iteration, stream.buffer.stages)
            if _is_direct(stream.op):
                # One counter covers all of a wave's loads, so it waits before any younger load has started.
                early = int(self._waits_early(stream))
                self._wait(stream, b.apply("add", iteration, early), early)
                skipped |= {op for op in body.ops if isinstance(op, Wait) and op.operands == stream.op.operands[:1]}
        starts: dict[Op, list[Stream]] = defaultdict(list)
        for stream in streams:
            starts[self.start(stream, dependences)].append(stream)
        fetched = {}
        for op in body.ops:
            for stream in starts[op]:
                fetched[stream] = self._fetch(loop, stream, b.apply("add", iteration, stream.lead), stream.lead)
            if op not in skipped:
                self.served.add(op)
                self.visit_all([op])
        for stream in streams:
            self._finish(stream, fetched[stream])

    def _fetch(self, loop: Op, stream: Stream, iteration: Value, ahead: int) -> list[Value]:
        """Starts the stream's transfer for an iteration. Gives the operands of the write that ends it, if one does."""
        b, body, op = self.b, loop.blocks[0], stream.op
        b.span, self.loop = op.span, loop
        present, self.when = self.new, b.apply("lt", iteration, self.get(loop.operands[0]))
        carried = {body.args[1 + position]: value for position, value in zip(stream.carried, stream.state, strict=True)}
        self.new = ChainMap({body.args[0]: iteration, **carried}, present)
        self.visit_all(stream.inputs)
        b.span, write = op.span, []
        if stream.buffer is None:
            self.visit(op)
            stream.queue.append(self.get(op.result))
        else:
            view = views.whole(b, stream.buffer, b.apply("mod", iteration, stream.buffer.stages), ahead)
            if isinstance(op, Copy) and (indices := self._predicated_cheaply(op)):
                b.emit(op.with_operands([view, b.const(True, BOOL), *flatten(indices)[0]]))
            elif isinstance(op, Copy):
                b.emit(op.with_operands([view, self.when, *map(self.get, op.operands[2:])]))
            else:
                write = [view, self.get(op.operands[1])]
        stream.state = [self.get(body.yields[position]) for position in stream.carried]
        self.new, self.when = present, None
        return write

    def _finish(self, stream: Stream, write: list[Value]) -> None:
        if write:
            self.b.span = stream.op.span
            self.b.emit(Write(write))

    def _predicated_cheaply(self, access: Access) -> list[Index] | None:
        """On AMD: indices that touch nothing past the last iteration, by a bound that each iteration checks anyway."""
        loop, indices = self.loop, self.indices(access)
        if not self.is_amd or loop is None or all(index.dim is None for index in indices):
            return None
        if (axis := sliding_axis(access, loop)) is not None:
            form = affine.scalar(access.indices[axis].offset)
            past = affine.Linear(form.constant)
            for term, factor in form.scalars.items():
                past += affine.scalar(self.get(loop.operands[0] if term is loop.blocks[0].args[0] else term)) * factor
            indices[axis] = replace(indices[axis], hi=self.b.apply("minimum", indices[axis].hi, self.b.linear(past)))
            return indices
        indirect = indirect_axes(access, loop)
        return self._emptied(indices, indirect[:1]) if indirect else None

    def _predicated(self, load: Load) -> list[Index]:
        """Empties one axis, and every narrowed one: its bounds may have been simplified for iterations that exist."""
        indices, shape = self.indices(load), load.tensor.shape
        sliced = [axis for axis, index in enumerate(indices) if index.dim is not None]
        narrowed = [axis for axis, index in enumerate(indices) if not affine.spans_axis(index, shape[axis])]
        return self._emptied(indices, sorted({*sliced[:1], *narrowed}))

    def _emptied(self, indices: list[Index], axes: list[int]) -> list[Index]:
        assert self.when is not None
        for axis in axes:
            index = indices[axis]
            lo = index.lo if index.lo.constant == 0 else self.b.apply("where", self.when, index.lo, 0)
            indices[axis] = replace(index, lo=lo, hi=self.b.apply("where", self.when, index.hi, 0))
        return indices
