"""The graph of tiles that need no layout conversion between them if each takes its neighbour's layout."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import networkx as nx

from ckdsl.ir.nodes import Function, Op, Value, parents, users
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.ops import (
    Arange,
    Atomic,
    Broadcast,
    Concat,
    Dot,
    Elementwise,
    Extract,
    For,
    If,
    Load,
    Pad,
    Reduce,
    Reshape,
    Scan,
)
from ckdsl.ir.registers import Layout
from ckdsl.ir.rewrite import ties
from ckdsl.ir.types import Dims, Shape
from ckdsl.ir.views import constant_array, inverse, is_strided_slice, is_transpose

ITERATIONS_ASSUMED = 16
DEEPEST_FREE = 20  # operations in a chain
MOST_THICKENING = 8  # a slice lends its layout to a tile that has up to so many elements for each of its own


@dataclass(frozen=True)
class Link:
    """A tile has no data to move if it takes its neighbour's layout: projected along `dims`, and cut or reshaped."""

    dims: Dims
    cuts: bool = False
    reshapes: bool = False
    thins: Shape = ()  # along each axis, it has one of so many of its neighbour's elements
    thickens: Shape = ()  # or its neighbour one of so many of its own

    def follow(self, layout: Layout, source: Value, target: Value) -> Layout | None:
        if self.reshapes:
            return layout.reshaped(source.shape, target.shape)
        layout = layout.projected(self.dims)
        for dim, step in enumerate(self.thins):
            if (thinner := layout.thinned(dim, step) if step > 1 else layout) is None:
                return None
            layout = thinner
        for dim, step in enumerate(self.thickens):
            layout = layout.thickened(dim, step)
        return layout.resized(target.shape) if self.cuts else layout


class LayoutGraph:
    """Edges lead from a tile to those whose layouts follow from its own.

    A *free* tile has no layout of its own: it is computed afresh in each layout that is wanted. So a layout passes
    through it to its operands, but not to its other users. A *costly* tile, such as a hash, is too much work to repeat
    in every lane that it is broadcast to. It is computed once, in a layout of its own.
    """

    def __init__(self, function: Function, is_free: Callable[[Op], bool] = lambda op: False) -> None:
        self.edges: nx.DiGraph[Value] = nx.DiGraph()
        self.free: set[Value] = set()
        self.costly: set[Value] = set()
        depths: dict[Value, int] = {}
        self.users = users(function.body)
        self.parents = parents(function.body)
        for op in function.body.walk():
            tiles = [value for value in op.operands if value.shape]
            self.edges.add_nodes_from([*tiles, *(value for value in op.results if value.shape)])
            derived = isinstance(op, Elementwise | Arange | Broadcast | Pad)
            if (is_free(op) or _grows(op) or (derived and self.free.issuperset(tiles))) and op.result.shape:
                depths[op.result] = isinstance(op, Elementwise) + max((depths.get(x, 0) for x in tiles), default=0)
                is_costly = depths[op.result] > DEEPEST_FREE and any(map(_grows, self.users[op.result]))
                (self.costly if is_costly else self.free).add(op.result)
                depths[op.result] *= not is_costly
        self._add_costly_vectors(function)
        for op in function.body.walk():
            for source, target, link in _links(op):
                backwards = source.op is op
                if (
                    source.shape
                    and target.shape
                    and (backwards or source not in self.free)
                    and target not in self.costly
                ):
                    self.edges.add_edge(source, target, link=link)

    def _add_costly_vectors(self, function: Function) -> None:
        """Those that are made from loads alone, such as a decay for each token. No other layout has a claim on them."""
        work: dict[Value, set[Op]] = {}
        for op in function.body.walk():
            tiles = [x for x in op.operands if x.shape and x not in self.free]
            if isinstance(op, Load) and op.result.shape:
                work[op.result] = set()
            elif isinstance(op, Elementwise | Scan) and tiles and all(x in work for x in tiles):
                work[op.result] = {op}.union(*(work[x] for x in tiles))
                if sum(map(_instructions, work[op.result])) > DEEPEST_FREE and any(map(_grows, self.users[op.result])):
                    self.costly.add(op.result)
                    work[op.result] = set()

    def neighbours(self, value: Value) -> Iterator[tuple[Value, Link]]:
        return ((other, edge["link"]) for other, edge in self.edges[value].items())

    def reach(self, start: Value) -> dict[Value, Dims]:
        """Every tile whose layout follows from this one's, with the axes of this one that it lies along."""
        found: dict[Value, Dims] = {start: tuple(range(len(start.shape)))}
        queue = deque([start])
        while queue:
            value = queue.popleft()
            for other, link in self.neighbours(value):
                if other not in found and not (link.cuts or link.reshapes):
                    found[other] = tuple(None if dim is None else found[value][dim] for dim in link.dims)
                    queue.append(other)
        return found

    def loops(self, op: Op) -> list[For]:
        return [outer for outer in self.parents[op] if isinstance(outer, For)]

    def weight(self, op: Op) -> int:
        """A guess at how often an operation runs."""
        return int(ITERATIONS_ASSUMED ** len(self.loops(op)))

    def is_invariant(self, value: Value, user: Op) -> bool:
        """Whether the value is made outside the innermost loop around its user."""
        loops = self.loops(user)
        return bool(loops) and loops[-1] is not value.op and loops[-1] not in self.parents[value.op]


def _instructions(op: Op) -> int:
    """For each element, roughly."""
    return DEEPEST_FREE + 1 if isinstance(op, Scan) else 8 if OPCODES[op.code].is_special else 1


def _grows(op: Op) -> bool:
    return isinstance(op, Broadcast) and not is_transpose(op)


def _links(op: Op) -> Iterator[tuple[Value, Value, Link]]:
    def alike(first: Value, others: list[Value], **kind: Any) -> Iterator[tuple[Value, Value, Link]]:
        link = Link(tuple(range(len(first.shape))), **kind)
        for other in others:
            yield first, other, link
            yield other, first, link

    if op.blocks:
        for result in op.results:
            anchor = result if isinstance(op, If) else ties(result)[1]
            yield from alike(anchor, [value for value in ties(result) if value is not anchor])
    elif isinstance(op, Elementwise | Pad | Scan) or (isinstance(op, Atomic) and op.results):
        yield from alike(op.result, op.operands)
    elif isinstance(op, Load):
        yield from ((op.result, x, Link(tuple(range(len(x.shape))))) for x in op.operands)
    elif isinstance(op, Dot):
        yield from alike(op.result, [op.acc])
    elif isinstance(op, Concat):
        yield from alike(op.result, op.operands, cuts=True)
    elif is_strided_slice(op):
        yield from _slice_links(op)
    elif isinstance(op, Extract) and op.result.shape == op.operands[0].shape and _is_constant(op):
        yield from alike(op.result, op.operands[:1])
    elif isinstance(op, Reshape) and not op.through_shared:
        yield from alike(op.result, op.operands, reshapes=True)
    elif isinstance(op, Reduce):
        kept = tuple(dim for dim in range(len(op.operands[0].shape)) if dim != op.axis)
        yield op.operands[0], op.result, Link(kept)
    elif isinstance(op, Broadcast):
        yield op.result, op.operands[0], Link(op.dims)
        if is_transpose(op):
            yield op.operands[0], op.result, Link(inverse(op.dims, len(op.result.shape)))


def _is_constant(gather: Extract) -> bool:
    return all(constant_array(value) is not None for value in gather.operands[1:])


def _slice_links(op: Extract) -> Iterator[tuple[Value, Value, Link]]:
    whole, part, dims = op.operands[0], op.result, tuple(dim for dim, _ in op.axes)
    axes, steps = inverse(dims, len(part.shape)), tuple(abs(step) or 1 for _, step in op.axes)
    yield whole, part, Link(axes, cuts=True, thins=tuple(1 if axis is None else steps[axis] for axis in axes))
    dropped = math.prod(extent for extent, dim in zip(whole.shape, dims, strict=True) if dim is None)
    if dropped * math.prod(steps) <= MOST_THICKENING:
        yield part, whole, Link(dims, cuts=True, thickens=steps)
