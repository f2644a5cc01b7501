"""Warp specialization: a producer wave issues the TMA copies, and the consumer warpgroups compute.

    for j:                          producer:   for j: acquire @kt[s]; copy @kt[s], k[j]
        copy @kt, k[j]      ->      consumers:  for j: wait @kt[s]; dot(q, @kt[s]); release @kt[s]
        wait @kt; dot(q, @kt)

`s` is each partition's own position in the ring of stages, and the producer runs as far ahead as there are free ones.
`choose_producer` marks the copies, and `warp_specialize` later splits the kernel in two. In a persistent kernel both
partitions loop over programs, so the next program's tiles arrive during this one's epilogue.

If registers allow, the producer also makes the gathers that TMA cannot, with `cp.async` from all four of its waves.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from dataclasses import replace

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import Dependences, line_of
from ckdsl.analysis.liveness import peak_registers
from ckdsl.errors import CompileError
from ckdsl.ir import views
from ckdsl.ir.directives import Engine, Staging
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, View, parents
from ckdsl.ir.ops import (
    Acquire,
    Arange,
    Broadcast,
    Copy,
    Elementwise,
    For,
    If,
    Load,
    NextStage,
    PersistentLoop,
    Release,
    Return,
    Wait,
    WarpSpecialize,
)
from ckdsl.ir.rewrite import Rewriter, drop_unused, needed, prune
from ckdsl.ir.types import BOOL, I32, Type
from ckdsl.schedule.allocate import planned_bytes
from ckdsl.targets import Target

WARPGROUP = 4  # registers move from the producer to the consumers in warpgroups of this many waves
MOST_CONSUMERS = 16
LEAST_REGISTERS = 24  # of a producer's lane
GATHERING_REGISTERS = 88  # of one that also holds the addresses of some rows
SPARE_REGISTERS = 16  # beside a lane's tiles: for addresses, counters and temporaries


def choose_producer(function: Function, context: Context) -> Function:
    """Marks the copies that the producer will make, and brackets each use of a stage by `acquire` and `release`."""
    setting, enclosing = context.schedule.producer, parents(function.body)
    copies = function.body.find(Copy)
    single = [op for op in copies if not any(isinstance(outer, For) for outer in enclosing[op])]
    streamed = [op for op in copies if op not in single and _staging(op).stages > 1]
    single = [op for op in single if op.engine == "tma"]
    streamed = [op for op in streamed if op.engine == "tma" or _can_gather(function, op, context.target)]
    if setting is not None and not setting.value:
        return _without_persistence(function, context, "there is no producer wave")
    if obstacle := _obstacle(function, streamed):
        if setting is not None and context.target.has_tma and streamed:
            raise CompileError(f"there can be no producer wave: {obstacle}", setting.span)
        if setting:
            function.notes.append(f"there is no producer wave: {obstacle}")
        elif streamed:
            function.lose(streamed[0].span, "there is no producer wave", obstacle)
        return _without_persistence(function, context, "there is no producer wave")

    if not (obstacle := _obstacle_to_persistence(function, context)):
        single = [op for op in single if not _obstacle(function, [op])]
        persistent = _ProducerCopies(replace(function, persistent=True), streamed, single).run()
        if planned_bytes(persistent) <= context.target.shared_bytes:
            return persistent
        obstacle = "its buffers fit only if they share their bytes"
    if not context.schedule.persistent and any(programs != 1 for programs in function.signature.grid):
        function.lose(function.span, "the workgroups are not persistent", obstacle)
    return _without_persistence(_ProducerCopies(function, streamed, []).run(), context, obstacle)


def warp_specialize(function: Function, context: Context) -> Function:
    return _Splitter(function).run() if any(map(_is_producers, function.body.walk())) else function


def register_shares(target: Target, waves: int, producer: int, workgroups: int = 1) -> tuple[int, int]:
    """The registers of a producer's lane, which needs so many, and of a consumer's."""
    granule, everyone = target.processor.granule, waves + WARPGROUP
    pool = target.most_registers(workgroups * everyone) // granule * granule * everyone
    consumer = min((pool - WARPGROUP * producer) // waves, target.processor.most_registers) // granule * granule
    return (pool - consumer * waves) // WARPGROUP // granule * granule, consumer


def producer_registers(function: Function) -> int:
    """The fewest that a lane of the producer can do with."""
    return GATHERING_REGISTERS if producer_gathers(function) else LEAST_REGISTERS


def producer_gathers(function: Function) -> bool:
    return any(op.engine == "warpgroup" for op in function.body.find(Copy))


def register_limit(function: Function, target: Target) -> int:
    """What a lane that computes may have."""
    if function.body.find(WarpSpecialize):
        return register_shares(target, function.waves, producer_registers(function))[1]
    return target.most_registers(max(function.waves, target.resident_waves)) // 8 * 8


def produced_buffers(body: Block) -> dict[Buffer, Op]:
    """Those that the producer fills, each with the operation that takes its next stage."""
    return {op.buffer: op for op in body.find(NextStage)}


def _without_persistence(function: Function, context: Context, reason: str) -> Function:
    if (setting := context.schedule.persistent) and setting.value:
        function.notes.append(f"the workgroups are not persistent: {reason}")
    return function


def _staging(copy: Copy) -> Staging:
    staging = views.buffer_of(copy.tile).staging
    assert staging is not None
    return staging


def _engine(op: Copy | Wait) -> Engine:
    staging = views.buffer_of(op.operands[0]).staging
    return (staging and staging.engine) or op.engine


def _is_producers(op: Op) -> bool:
    return isinstance(op, Acquire) or (isinstance(op, Copy) and op.producer)


def _can_gather(function: Function, copy: Copy, target: Target) -> bool:
    """A third consumer warpgroup leaves too few registers to overlap with."""
    if not target.has_tma or function.waves > 2 * WARPGROUP or _obstacle(function, [copy]):
        return False
    share = register_shares(target, function.waves, GATHERING_REGISTERS)[1]
    return peak_registers(function, only_at_dots=True) + 3 * SPARE_REGISTERS <= share


def _obstacle(function: Function, copies: list[Copy]) -> str | None:
    if not copies:
        return "no loop has a TMA copy with stages"
    if function.waves % WARPGROUP or function.waves > MOST_CONSUMERS:
        return f"it needs a multiple of {WARPGROUP} other waves, and at most {MOST_CONSUMERS}"
    gathers = any(op.engine != "tma" for op in copies)
    for item in needed(function.body, [*copies, *function.body.find(Return)]):
        if isinstance(item, Value) and not isinstance(item.op, View):
            written = isinstance(item.op, Load) and item.op.tensor.writable
            is_in_its_lane = gathers and isinstance(item.op, Elementwise | Broadcast | Arange | Load | For | If)
            if (item.shape and not is_in_its_lane) or written or views.views_of(item.op):
                return f"its copies depend on {line_of(item.op)}, which only the other waves can compute"
    return None


def _obstacle_to_persistence(function: Function, context: Context) -> str | None:
    if (setting := context.schedule.persistent) and not setting.value:
        return "the schedule says so"
    if all(programs == 1 for programs in function.signature.grid):
        return "the grid has one program"
    enclosing = parents(function.body)
    clear = set(itertools.takewhile(lambda op: not views.views_of(op), function.body.walk()))
    for op in function.body.find(Return):
        if op not in clear or any(isinstance(outer, For) for outer in enclosing[op]):
            return "a program may return from a loop, or after it has used shared memory"
    return None


class _ProducerCopies(Rewriter):
    """Buffers whose depth the schedule leaves open start as shallow as they can; `choose_stage_counts` adds to them."""

    def __init__(self, source: Function, streamed: list[Copy], single: list[Copy]) -> None:
        super().__init__(source)
        self.copies = {*streamed, *single}
        self.buffers = {views.buffer_of(copy.tile) for copy in self.copies}
        self.slots: dict[Buffer, Value] = {}
        self.releases: dict[Op, list[Op]] = defaultdict(list)
        for block in (block for block in source.blocks() if not self.copies.isdisjoint(block.ops)):
            dependences = Dependences(block)
            for copy in (op for op in block.ops if op in self.copies):
                self.releases[dependences.readers(copy)[-1]].append(copy)
        for copy in self.copies:
            asked = _staging(copy)
            buffer = views.buffer_of(copy.tile)
            buffer.stages = asked.stages if asked.demanded else 1 + (copy in streamed)
            buffer.staging = replace(asked, engine="tma" if copy.engine == "tma" else "warpgroup")

    def visit(self, op: Op) -> None:
        b = self.b
        if isinstance(op, View) and (buffer := op.buffer) in self.buffers:
            if buffer not in self.slots:  # the first view is the copy's
                self.slots[buffer] = b.value(NextStage([], buffer=buffer), Type(I32))
                self.slots[buffer].name = f"{buffer.name}_stage"
            self.define(op.result, b.value(replace(op.with_operands([self.slots[buffer]]), ahead=None), op.result.type))
        elif isinstance(op, Copy) and op in self.copies:
            b.emit(Acquire([self.get(op.operands[0])]))
            self.copy(replace(op, producer=True, engine=_engine(op)))
        elif isinstance(op, Wait):
            self.copy(replace(op, engine=_engine(op)))
        else:
            self.copy(op)
        for copy in self.releases.get(op, []):
            b.emit(Release([self.get(copy.operands[0]), b.const(True, BOOL)]))


class _Splitter(Rewriter):
    producing = True

    def run(self) -> Function:
        producer = self._partition()
        prune(producer, needed(producer, [*filter(_is_producers, producer.walk()), *producer.find(Return)]))
        _fold_layouts(producer)
        self.producing = False
        consumers = self._partition()
        self.b.span = self.source.span
        self.b.emit(WarpSpecialize([])).blocks = [producer, consumers]
        return drop_unused(self.b.function)

    def _partition(self) -> Block:
        b = self.b
        if not self.source.persistent:
            return self.fill(self.source.body, Block())
        with b.inside(Block()) as partition:
            b.span = self.source.span
            count = functools.reduce(functools.partial(b.apply, "mul"), map(b.host, self.source.signature.grid))
            b.emit(PersistentLoop([count])).blocks = [self.fill(self.source.body, Block())]
        return partition

    def visit(self, op: Op) -> None:
        if self.producing or not _is_producers(op):
            self.copy(op)


def _fold_layouts(producer: Block) -> None:
    """Its tiles were laid out for the consumers' waves."""
    for op in producer.walk():
        for value in [*op.results, *(arg for block in op.blocks for arg in block.args)]:
            value.layout = value.layout and value.layout.folded(WARPGROUP)
        if isinstance(op, Copy):
            op.layout = op.layout and op.layout.folded(WARPGROUP)
