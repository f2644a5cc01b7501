"""The dependence graph of one block. In a loop's body, each edge has a distance in iterations.

    for j:
        copy @kt, k[j]              copy -> dot, distance 0: the dot reads what the copy wrote
        acc = dot(q, @kt, acc)      dot -> dot, distance 1: it takes the last iteration's sum
                                    dot -> copy, distance `stages`: the copy reuses a stage that the dot read

An edge's latency is the iterations that should pass along it. It is 0 until `assign_stages` sets it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

import networkx as nx

from ckdsl.ir import affine
from ckdsl.ir.nodes import Block, Buffer, Const, Function, Op, Value, View, parents
from ckdsl.ir.ops import (
    Access,
    Atomic,
    Broadcast,
    Dot,
    DotWait,
    Extract,
    For,
    Permute,
    Read,
    Release,
    Return,
    Store,
    TensorAccess,
)
from ckdsl.ir.rewrite import varying
from ckdsl.ir.views import buffer_of, views_of

EVERY_TENSOR = "*"  # what an ordered atomic counts as writing


class Dependences:
    """`flow` has the true dependences, through values and memory. `reuse` has the anti-dependences."""

    def __init__(self, block: Block) -> None:
        self.order = {op: position for position, op in enumerate(block.ops)}
        self.flow: nx.MultiDiGraph[Op] = nx.MultiDiGraph()
        self.reuse: nx.MultiDiGraph[Op] = nx.MultiDiGraph()
        self.flow.add_nodes_from(block.ops)
        self.reuse.add_nodes_from(block.ops)
        self.following = dict(zip(block.args[1:], block.yields, strict=False))  # each carried value's next
        for op in block.ops:
            for maker, distance in dict.fromkeys(map(self.source, op.inputs())):
                if maker in self.order and (distance or maker is not op):
                    self.flow.add_edge(maker, op, distance=distance, latency=0)
        self._add_memory_edges()
        # The true dependences within one iteration.
        self.within = nx.subgraph_view(self.flow, filter_edge=lambda *edge: not self.flow.edges[edge]["distance"])

    def source(self, value: Value) -> tuple[Op, int]:
        """The operation that makes a value, and how many iterations earlier it does."""
        distance = 0
        while value in self.following and distance <= len(self.following):
            value, distance = self.following[value], distance + 1
        return value.op, distance

    def _add_memory_edges(self) -> None:
        accesses: dict[Buffer | str, dict[Op, bool]] = defaultdict(dict)
        for op in self.order:
            for place, writes in _accesses(op):
                accesses[place][op] = writes or accesses[place].get(op, False)
        for place, writes_it in accesses.items():
            for first, second in itertools.combinations(writes_it, 2):
                if writes_it[first] or writes_it[second]:
                    is_true = writes_it[first] and not isinstance(second, Release)
                    (self.flow if is_true else self.reuse).add_edge(first, second, distance=0, latency=0)
                    # A buffer is filled anew on each iteration, but a tensor keeps what was stored.
                    back = self.flow if isinstance(place, str) and writes_it[second] else self.reuse
                    back.add_edge(second, first, distance=1 if isinstance(place, str) else place.stages, latency=0)

    def readers(self, fill: Op) -> list[Op]:
        buffer = buffer_of(fill.operands[0])
        readers = (op for op in self.flow.succ[fill] if (buffer, False) in _accesses(op))
        return sorted(readers, key=self.order.__getitem__)

    def inputs(self, op: Op) -> list[Op]:
        """What it needs from this and earlier iterations, the nearest first, and itself if it is on a recurrence."""
        found = list(nx.single_source_shortest_path_length(self.flow.reverse(copy=False), op))
        return found[1:] + [op] * any(self.flow.has_edge(op, other) for other in found)

    def needed_at(self, fill: Op, ops: list[Op]) -> int:
        """Where among `ops` a fill must be complete: at the start of the phase that first reads it, so that one barrier
        serves all of that phase's buffers. Nothing may be in flight at a `return`."""
        after = ops.index(fill) + 1
        exits = [op for op in ops[after:] if any(isinstance(inner, Return) for inner in op.walk())]
        position = min(map(ops.index, [*self.readers(fill), *exits]))
        while position > after and isinstance(ops[position - 1], View | Const | Read | Permute | Broadcast):
            position -= 1
        return position


def _accesses(op: Op) -> Iterator[tuple[Buffer | str, bool]]:
    """The buffers and the writable tensors that it touches, and whether it changes each."""
    for inner in op.walk():
        for view in views_of(inner):
            yield buffer_of(view), not isinstance(inner, Read | Extract | Dot | DotWait)
        if isinstance(inner, TensorAccess) and inner.tensor.writable:
            yield inner.tensor.name, inner.effect == "writes"
            yield EVERY_TENSOR, isinstance(inner, Atomic) and inner.is_ordered


def sliding_axis(access: Access, loop: For) -> int | None:
    """An axis with steady bounds, along which each iteration's tile lies a fixed way past the end of the last one's."""
    iteration, changing = loop.body.args[0], varying(loop)
    for axis, index in enumerate(access.indices):
        if index.dim is not None and index.step == 1 and not index.gathers:
            terms = affine.scalar(index.offset).scalars
            is_steady = changing.isdisjoint({*terms, index.lo, index.hi} - {iteration})
            if is_steady and terms.get(iteration, 0) >= access.tile.shape[index.dim]:
                return axis
    return None


def indirect_axes(access: Access, loop: For) -> list[int]:
    """Those whose scalar index changes by no fixed step, as a page's number does."""
    changing = varying(loop) - {loop.body.args[0]}
    return [
        axis
        for axis, index in enumerate(access.indices)
        if index.dim is None and not index.gathers and not changing.isdisjoint(affine.scalar(index.offset).scalars)
    ]


def line_of(op: Op) -> str:
    """For a message that points at a schedule, which may be in another file."""
    return f"line {op.span.line} of {PurePath(op.span.path).name}" if op.span else "another line"


def distinct_stores(function: Function) -> set[Store]:
    """Those that write no element twice in one program, whatever loops they are in."""
    enclosing, changing = parents(function.body), functools.cache(varying)

    def moves_on(store: Store, loop: For) -> bool:
        counter = loop.body.args[0]
        for index in (index for index in store.indices if not index.gathers):
            terms = affine.scalar(index.offset).scalars
            span = 1 if index.dim is None else abs(index.step) * store.tile.shape[index.dim]
            if abs(terms.get(counter, 0)) >= span and changing(loop).intersection(terms) == {counter}:
                return True
        return False

    stores = (op for op in function.body.find(Store) if not isinstance(op, Atomic))
    return {op for op in stores if all(moves_on(op, x) for x in enclosing[op] if isinstance(x, For))}
