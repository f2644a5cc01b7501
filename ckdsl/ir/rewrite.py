"""The base of most passes. A `Rewriter` builds a new function, so that no analysis of the old one goes stale.

Passes that only reorder operations or insert synchronisation edit their function in place instead.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from dataclasses import replace
from typing import Any

from ckdsl.ir.access import Index, indices_of, leading_operands
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Block, Function, Op, Value
from ckdsl.ir.opcodes import OPCODES, is_elementwise, must_stay


class Rewriter:
    """Copies a function. A pass overrides `visit` for the operations that it changes."""

    def __init__(self, source: Function) -> None:
        self.source = source
        self.b = Builder(replace(source, body=Block(), bindings={}, notes=list(source.notes)))
        self.new: MutableMapping[Value, Value] = {}

    def run(self) -> Function:
        self.visit_all(self.source.body.ops)
        return self.finish()

    def finish(self) -> Function:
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
        placement, maker = old.op.attrs.get("placement"), new.op
        is_pure = OPCODES[maker.code].effect == "none" and not maker.blocks
        if placement and new.shape and is_pure and not {"placement", "staging"} & maker.attrs.keys():
            # Made again, because other users may share the value.
            new = self.b.value(maker.code, maker.operands, new.type, new.layout, **maker.attrs, placement=placement)
        self.new[old] = new
        if new.op.code == old.op.code == "for":  # a new loop names them after their first values, which may be shared
            new.name = old.name or new.name
        elif new.name is None and new.op.code not in ("const", "param"):
            new.name = old.name

    def indices(self, op: Op) -> list[Index]:
        return [replace(i, offset=self.get(i.offset), lo=self.get(i.lo), hi=self.get(i.hi)) for i in indices_of(op)]

    def copy(self, op: Op, **changes: Any) -> None:
        self.b.span = op.span
        results = self._copy_control(op).results if op.blocks else self._copy_plain(op, {**op.attrs, **changes})
        for old, new in zip(op.results, results, strict=True):
            self.define(old, new)

    def _copy_plain(self, op: Op, attrs: dict[str, Any]) -> list[Value]:
        """Through the builder's simplifications, unless the result has been given a place."""
        b, operands = self.b, [self.get(value) for value in op.operands]
        laid_out = any(value.layout for value in [*op.results, *operands])
        if "axes" in attrs and not laid_out:
            attrs.pop("axes")
            leading = operands[: len(leading_operands(op))]
            return b.access(op.code, leading, self.indices(op), [x.type for x in op.results], **attrs).results
        if not op.results:
            return b.emit(op.code, operands, **attrs).results
        if is_elementwise(op) and not laid_out and not attrs:
            return [b.broadcast(b.apply(op.code, *operands, to=op.result.dtype), op.result.shape)]
        if op.code == "broadcast" and not laid_out and len(attrs) == 1:
            return [b.broadcast(operands[0], op.result.shape, attrs["dims"])]
        return [b.value(op.code, operands, op.result.type, op.result.layout, **attrs)]

    def _copy_control(self, op: Op) -> Op:
        operands = [self.get(value) for value in op.operands]
        if op.code == "for":
            loop = self.b.loop(operands[0], operands[1:], op.attrs["name"])
            loop.attrs.update(op.attrs)
            self.fill(op.blocks[0], loop.blocks[0])
            return loop
        blocks = [self.fill(block, Block()) for block in op.blocks]
        self.b.span = op.span
        if op.code == "if":
            return self.b.branch(operands[0], *blocks)
        copied = self.b.emit(op.code, operands, **op.attrs)
        copied.blocks = blocks
        return copied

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
    live = needed(function.body, [op for op in function.body.walk() if not op.blocks and must_stay(op)])
    prune(function.body, live)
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
            work += [owner[item]] if item in owner else []
    return live


def varying(loop: Op) -> set[Value]:
    """The values in a loop that may differ from iteration to iteration."""
    found: set[Value] = set()
    for op in loop.walk():
        if op.blocks or OPCODES[op.code].effect != "none" or not found.isdisjoint(op.operands):
            found.update(op.results, *(block.args for block in op.blocks))
    return found


def ties(value: Value) -> list[Value]:
    """For a result or carried value of a `for` or an `if`: every value that stands for the same variable."""
    op = value.op
    if op.code == "if":
        position = op.results.index(value)
        return [value, *(block.yields[position] for block in op.blocks)]
    if op.code != "for" or value is op.blocks[0].args[0]:
        return []
    body = op.blocks[0]
    position = op.results.index(value) if value in op.results else body.args.index(value) - 1
    return [op.results[position], body.args[position + 1], op.operands[position + 1], body.yields[position]]


def prune(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if not op.blocks:
            continue
        kept = [position for position, result in enumerate(op.results) if result in live]
        op.results = [op.results[position] for position in kept]
        for inner in op.blocks:
            inner.yields = [inner.yields[position] for position in kept]
            prune(inner, live)
        if op.code == "for":
            op.operands[1:] = [op.operands[position + 1] for position in kept]
            op.blocks[0].args[1:] = [op.blocks[0].args[position + 1] for position in kept]
