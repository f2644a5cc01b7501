"""The base of most passes. A `Rewriter` builds a new function, so that no analysis of the old one goes stale.

Passes that only reorder operations or insert synchronisation edit their function in place instead.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from dataclasses import replace

from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Block, Const, Function, Op, Value
from ckdsl.ir.ops import Access, Broadcast, Elementwise, For, If, Index, Param


class Rewriter:
    """Copies a function. A pass overrides `visit` for the operations that it changes."""

    def __init__(self, source: Function) -> None:
        self.source = source
        self.b = Builder(replace(source, body=Block(), bindings={}, notes=[*source.notes], lost={**source.lost}))
        self.new: MutableMapping[Value, Value] = {}

    def run(self) -> Function:
        self.visit_all(self.source.body.ops)
        return drop_unused(self.b.function)

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.span = op.span
            self.visit(op)

    def visit(self, op: Op) -> None:
        self.copy(op)

    def get(self, value: Value) -> Value:
        return self.new[value]

    def define(self, old: Value, new: Value) -> None:
        """Replaces a value. The replacement inherits its name, and the schedule's line about it."""
        placement, maker = old.op.placement, new.op
        if placement and new.shape and maker.effect == "none" and not maker.blocks and not maker.is_placed:
            # Made again, because other users may share the value.
            new = self.b.value(replace(maker.with_operands(maker.operands), placement=placement), new.type, new.layout)
        self.new[old] = new
        if isinstance(new.op, For) and isinstance(old.op, For):  # it names them after first values, which may be shared
            new.name = old.name or new.name
        elif new.name is None and not isinstance(new.op, Const | Param):
            new.name = old.name

    def indices(self, op: Access) -> list[Index]:
        return [replace(i, offset=self.get(i.offset), lo=self.get(i.lo), hi=self.get(i.hi)) for i in op.indices]

    def copy(self, op: Op) -> None:
        """`op` may be a changed copy of an old operation, as `dataclasses.replace` makes."""
        self.b.span = op.span
        new = op.with_operands(map(self.get, op.operands))
        results = self._copy_control(op, new).results if op.blocks else self._copy_plain(op, new)
        for old, result in zip(op.results, results, strict=True):
            self.define(old, result)

    def _copy_plain(self, op: Op, new: Op) -> list[Value]:
        """Through the builder's simplifications, unless the result has been given a place."""
        b, laid_out = self.b, any(value.layout for value in [*op.results, *new.operands])
        if isinstance(new, Access) and not laid_out:
            return b.access(new.with_operands(new.leading), new.indices, [x.type for x in op.results]).results
        if not op.results:
            return b.emit(new).results
        if type(new) is Elementwise and not laid_out and not new.parameters():
            return [b.broadcast(b.apply(op.code, *new.operands, to=op.result.dtype), op.result.shape)]
        if isinstance(new, Broadcast) and not laid_out and not new.is_placed:
            return [b.broadcast(new.operands[0], op.result.shape, new.dims)]
        return [b.value(new, op.result.type, op.result.layout)]

    def _copy_control(self, op: Op, new: Op) -> Op:
        if isinstance(new, For):
            self.fill(op.blocks[0], self.b.loop(new).body)
            return new
        new.blocks = [self.fill(block, Block()) for block in op.blocks]
        self.b.span = op.span
        if isinstance(new, If):
            return self.b.branch(new.operands[0], new.blocks[0], new.blocks[1], is_shortcut=new.is_shortcut)
        return self.b.emit(new)

    def fill(self, old: Block, new: Block) -> Block:
        for old_arg, new_arg in zip(old.args, new.args, strict=False):
            new_arg.name = old_arg.name
            self.new[old_arg] = new_arg
        with self.b.inside(new):
            self.visit_all(old.ops)
            new.yields = [self.get(value) for value in old.yields]
        return new


def drop_unused(function: Function) -> Function:
    """Removes, in place, whatever no effect depends on: carried values too."""
    prune(function.body, needed(function.body, [op for op in function.body.walk() if op.effect == "writes"]))
    return function


def needed(body: Block, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """The operations and values that the roots depend on, through data or through control."""
    owner = {inner: op for op in body.walk() for block in op.blocks for inner in block.ops}
    live: set[Op | Value] = set()
    work: list[Op | Value] = list(roots)
    while work:
        if (item := work.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            work += [item.op, *ties(item)]
        else:
            work += item.operands[:1] if item.blocks else item.operands
            work += item.body.args[1:2] if isinstance(item, For) and item.breaks else []
            work += [owner[item]] if item in owner else []
    return live


def varying(loop: Op) -> set[Value]:
    """The values in a loop that may differ from iteration to iteration."""
    found: set[Value] = set()
    for op in loop.walk():
        if op.blocks or op.effect != "none" or not found.isdisjoint(op.operands):
            found.update(op.results, *(block.args for block in op.blocks))
    return found


def ties(value: Value) -> list[Value]:
    """For a result or carried value of a `for` or an `if`: every value that stands for the same variable."""
    op = value.op
    if isinstance(op, If):
        position = op.results.index(value)
        return [value, *(block.yields[position] for block in op.blocks)]
    if not isinstance(op, For) or value is op.body.args[0]:
        return []
    variables = zip(op.results, op.body.args[1:], op.operands[1:], op.body.yields, strict=True)
    return next(list(variable) for variable in variables if value in variable[:2])


def prune(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in (op for op in block.ops if op.blocks):
        kept = [position for position, result in enumerate(op.results) if result in live]
        op.results = [op.results[position] for position in kept]
        for inner in op.blocks:
            inner.yields = [inner.yields[position] for position in kept]
            prune(inner, live)
        if isinstance(op, For):
            op.operands[1:] = [op.operands[position + 1] for position in kept]
            op.body.args[1:] = [op.body.args[position + 1] for position in kept]
