"""Hands the TMA copies of loops to a producer wave, which runs as far ahead as there are free stages."""

from __future__ import annotations

from ckdsl.errors import CompileError
from ckdsl.ir import views
from ckdsl.ir.nodes import Block, Buffer, Function, Op, Value, parents
from ckdsl.ir.rewrite import Rewriter, needed, prune
from ckdsl.ir.types import BOOL
from ckdsl.passes.context import Context
from ckdsl.schedule.dependences import Dependences

TEAM = 4  # registers move from the producer to the consumers in teams of this many waves
MOST_CONSUMERS = 16


def choose_producer(function: Function, context: Context) -> Function:
    """Marks the copies that the producer will make, and brackets each use of a stage by `acquire` and `release`."""
    setting, enclosing = context.schedule.producer, parents(function.body)
    staged = [op for op in function.body.walk() if op.code == "copy" and op.attrs["engine"] == "tma"]
    copies = [op for op in staged if _stages(op) > 1 and any(outer.code == "for" for outer in enclosing[op])]
    if setting is not None and not setting.value:
        return function
    if obstacle := _obstacle(function, copies):
        if setting is not None and context.target.has_tma and copies:
            raise CompileError(f"there can be no producer wave: {obstacle}", setting.span)
        function.notes += [f"there is no producer wave: {obstacle}"] if setting else []
        return function
    return _Handover(function, set(copies)).run()


def split_roles(function: Function, context: Context) -> Function:
    return _Splitter(function).run() if any(map(_is_producers, function.body.walk())) else function


def _stages(copy: Op) -> int:
    staging = views.buffer_of(copy.operands[0]).staging
    return staging.stages if staging else 1


def _is_producers(op: Op) -> bool:
    return op.code == "acquire" or bool(op.attrs.get("producer"))


def _exits(body: Block) -> list[Op]:
    return [op for op in body.walk() if op.code == "return"]


def _obstacle(function: Function, copies: list[Op]) -> str | None:
    if not copies:
        return "no loop has a TMA copy with stages"
    if function.waves % TEAM or function.waves > MOST_CONSUMERS:
        return f"it needs a multiple of {TEAM} other waves, and at most {MOST_CONSUMERS}"
    for item in needed(function.body, [*copies, *_exits(function.body)]):
        if isinstance(item, Value) and item.op.code != "view":
            written = item.op.code == "load" and item.op.attrs["tensor"].writable
            if item.shape or written or views.views_of(item.op):
                line = item.op.span.line if item.op.span else "?"
                return f"its copies depend on line {line}, which only the other waves can compute"
    return None


class _Handover(Rewriter):
    def __init__(self, source: Function, copies: set[Op]) -> None:
        super().__init__(source)
        self.copies = copies
        self.buffers = {views.buffer_of(copy.operands[0]) for copy in copies}
        self.trips: list[Value] = []
        self.slots: dict[Buffer, Value] = {}
        self.releases: dict[Op, list[Op]] = {}
        for block in (block for op in source.body.walk() for block in op.blocks):
            if own := [op for op in block.ops if op in copies]:
                dependences = Dependences(block)
                for copy in own:
                    self.releases.setdefault(dependences.readers(copy)[-1], []).append(copy)
                    views.buffer_of(copy.operands[0]).stages = _stages(copy)

    def visit(self, op: Op) -> None:
        b = self.b
        if op.code == "view" and (buffer := op.attrs["buffer"]) in self.buffers:
            # The first view is the copy's, so it is in the loop over which the stages run.
            if buffer not in self.slots:
                self.slots[buffer] = b.apply("mod", self.get(self.trips[-1]), buffer.stages)
            self.define(op.result, b.value("view", [self.slots[buffer]], op.result.type, **{**op.attrs, "ahead": None}))
        elif op in self.copies:
            b.emit("acquire", [self.get(op.operands[0])])
            self.copy(op, producer=True)
        elif op.code == "for":
            self.trips.append(op.blocks[0].args[0])
            self.copy(op)
            self.trips.pop()
        else:
            self.copy(op)
        for copy in self.releases.get(op, []):
            b.emit("release", [self.get(copy.operands[0]), b.const(True, BOOL)])


class _Splitter(Rewriter):
    producing = True

    def run(self) -> Function:
        producer = self.fill(self.source.body, Block())
        prune(producer, needed(producer, [*filter(_is_producers, producer.walk()), *_exits(producer)]))
        self.producing = False
        consumers = self.fill(self.source.body, Block())
        self.b.span = self.source.span
        self.b.emit("roles").blocks = [producer, consumers]
        return self.finish()

    def visit(self, op: Op) -> None:
        if self.producing or not _is_producers(op):
            self.copy(op)
