"""Inserts the barriers, and counts how many younger copies each wait may leave in flight. Both are dataflow analyses.

write @kt; read @kt                 ->    write @kt; barrier; read @kt
copy @kt; copy @vt; wait @kt        ->    copy @kt; copy @vt; wait @kt, pending=(the instructions of @vt's copy)
"""

from __future__ import annotations

from collections.abc import Collection

from ckdsl.analysis.context import Context
from ckdsl.analysis.dataflow import Dataflow, Facts, Stage
from ckdsl.analysis.dependences import EVERY_TENSOR, distinct_stores
from ckdsl.builds.build import STATUS
from ckdsl.ir import ops
from ckdsl.ir.nodes import Block, Function, Op, View
from ckdsl.ir.views import views_of

MOST_PENDING = 63  # the counter's width
_COMMUTING = ("read", "add", "maximum", "minimum", "tma_store")


def insert_barriers(function: Function, context: Context) -> Function:
    """A loop's first walk does not know what its last iteration leaves, and may place a barrier that a later one, put
    in front of it, makes idle. Those go, and a second walk puts back any that other accesses relied on."""
    distinct = distinct_stores(function)
    first = _Barriers(distinct)
    first.run(function.body, {})
    for barrier, block in first.idle.items():
        block.ops.remove(barrier)
    if _hoist(function.body, first.guards) or first.idle:
        _Barriers(distinct).run(function.body, {})
    return function


def _hoist(block: Block, guards: dict[Op, list[_Access]]) -> bool:
    """Moves a barrier in front of its loop if what it guards conflicts with nothing in the loop. True if any moved."""
    moved = False
    for op in list(block.ops):
        for side in op.blocks:
            moved |= _hoist(side, guards)
        for barrier in [inner for inner in op.blocks[0].ops if inner in guards] if isinstance(op, ops.For) else ():
            accesses = [access for inner in op.walk() for group in _accesses(inner) for access in group]
            if not any(_conflict(old, new) for new in guards[barrier] for old in accesses):
                op.blocks[0].ops.remove(barrier)
                block.ops.insert(block.ops.index(op), barrier)
                moved = True
    return moved


def count_waits(function: Function, context: Context) -> Function:
    _Counter().run(function.body, {})
    for block in function.blocks():
        flying: list[Op] = []  # dots, which complete in order
        for op in block.ops:
            if isinstance(op, ops.Dot) and op.in_flight:
                flying.append(op)
            elif isinstance(op, ops.DotWait):
                del flying[: flying.index(op.operands[0].op) + 1 if op.results else 0]
                op.pending = len(flying)
    return function


class _Barriers(Dataflow):
    """Facts are the accesses that are not yet ordered, each with the barriers that have followed it. Barriers go in
    just before an access that conflicts with one."""

    enough = 1  # barriers, to order two accesses

    def __init__(self, distinct: Collection[Op]) -> None:
        self.distinct = distinct  # stores that need no barrier after themselves
        self.guards: dict[Op, list[_Access]] = {}  # the accesses that each new barrier was put in for
        self.idle: dict[Op, Block] = {}  # those that had nothing to order when they were last passed

    def step(self, op: Op, facts: Facts, block: Block) -> Facts:
        if op in self.guards:
            self.idle.pop(op, None)
            if not any(_conflict(old, new) for new in self.guards[op] for old in facts):
                self.idle[op] = block
        if isinstance(op, ops.PhaseShift):
            self.enough = 2 if op.begins else 1
        elif isinstance(op, ops.Barrier):
            facts = {key: age + (op.tensors or isinstance(key[0], Stage)) for key, age in facts.items()}
        facts = {key: age for key, age in facts.items() if age < self.enough}
        starts, leaves = _accesses(op)
        if isinstance(op, ops.Store) and op in self.distinct:
            starts = leaves = [(tensor, op if op.family is None else op.family) for tensor, _ in starts]
        while conflicts := [new[0] for new in starts for old in facts if _conflict(old, new)]:
            barrier = ops.Barrier([], tensors=any(isinstance(subject, str) for subject in conflicts), span=op.span)
            block.ops.insert(block.ops.index(op), barrier)
            self.guards[barrier] = starts
            facts = self.step(barrier, facts, block)
        return {**facts, **dict.fromkeys(leaves, 0)}


_Access = tuple[Stage | str, object]


def _accesses(op: Op) -> tuple[list[_Access], list[_Access]]:
    """The accesses that an operation starts, and those that later ones must be ordered after."""
    stages = [Stage.of(view) for view in views_of(op)]
    if isinstance(op, ops.Write):
        writes: list[_Access] = [(stages[0], op.operands[0].made_by(View).origin)]
        return writes, writes
    if isinstance(op, ops.Copy):
        return [(stages[0], "write")], []
    if isinstance(op, ops.TmaStore):
        return [(stages[0], "tma_store")], [(stages[0], "tma_store")]
    if isinstance(op, ops.Wait):
        # A wave waits only for its own direct loads. TMA tells every wave, but not again until all have heard.
        return [], [(stages[0], "write" if op.engine == "direct" else "read")]
    accesses: list[_Access] = [(stage, "read") for stage in stages if not isinstance(op, ops.Release)]
    if isinstance(op, ops.TensorAccess) and op.tensor.writable and op.tensor.name != STATUS:
        is_ordered = isinstance(op, ops.Atomic) and op.is_ordered
        kind = "read" if isinstance(op, ops.Load) else op.combine if isinstance(op, ops.Atomic) else op.code
        accesses.append((EVERY_TENSOR, "write") if is_ordered else (op.tensor.name, kind))
    return accesses, accesses


def _conflict(old: _Access, new: _Access) -> bool:
    (first, first_kind), (second, second_kind) = old, new
    if first_kind == second_kind and (first_kind in _COMMUTING or isinstance(first_kind, ops.Store | int)):
        return False
    if isinstance(first, str) or isinstance(second, str):
        return first == second or (EVERY_TENSOR in (first, second) and type(first) is type(second))
    # A write's kind is its origin, and those at different origins of one buffer are the parts of a concatenation.
    parts = first == second and isinstance(first_kind, tuple) and isinstance(second_kind, tuple)
    return first_kind == second_kind if parts else first.may_overlap(second)


class _Counter(Dataflow):
    """Facts are the direct copies in flight, each with the fewest instructions that any path has issued since.

    Loads into registers share the counter, but the C++ compiler may move or merge them. Leaving them out of the count
    can only make a wait longer.
    """

    def step(self, op: Op, facts: Facts, block: Block) -> Facts:
        if not isinstance(op, ops.Copy | ops.Wait) or op.engine != "direct":
            return facts
        stage = Stage.of(op.operands[0])
        if isinstance(op, ops.Copy):
            return {**{key: since + op.instructions for key, since in facts.items()}, (stage, None): 0}
        copies = ((other, since) for (other, _), since in facts.items() if isinstance(other, Stage))
        own = [since for other, since in copies if other.buffer is stage.buffer and other.may_overlap(stage)]
        op.pending = min([*own, MOST_PENDING if op.pending is None else op.pending])
        return {key: since for key, since in facts.items() if since < op.pending}
