"""Copy coalescing, as in a register allocator: a tile and its copy share a variable if never live together."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator

import networkx as nx

from ckdsl.backends.ck.ops import Interleave
from ckdsl.backends.cxx.values import BRANCHING
from ckdsl.ir.nodes import Block, Op, Value, look_through
from ckdsl.ir.ops import Dot, Elementwise, For, If, JoinLanes, Permute


class Coalescer:
    def __init__(self, body: Block, inline: Container[Value]) -> None:
        self.inline, self.copies = inline, list[tuple[Value, Value]]()
        self.conflicts: nx.Graph[Value] = nx.Graph()
        self.carried = {x: y for op in body.find(For) for x, y in zip(op.results, op.body.args[1:], strict=True)}
        self._walk(body, set())
        self.groups = groups = {tile: [tile] for tile in self.conflicts}  # the tiles in the same variable
        for target, source in self.copies:
            ours, theirs = groups[target], groups[source]
            if ours is not theirs and not any(self.conflicts.has_edge(x, y) for x in ours for y in theirs):
                ours += theirs
                groups.update(dict.fromkeys(theirs, ours))

    def _parts(self, values: Iterable[Value]) -> Iterator[Value]:
        """The values, and all that their expressions are written from."""
        for value in values:
            yield self.carried.get(value, value)
            yield from self._parts(value.op.operands if value in self.inline else ())

    def _reads(self, values: Iterable[Value]) -> set[Value]:
        return {x for x in self._parts(values) if x.layout and x not in self.inline}

    def _define(self, tile: Value, live: set[Value], operands: list[Value]) -> None:
        """It is written register by register, each from the same register of the operands."""
        shuffled = [x for x in self._parts(operands) if isinstance(x.op, Permute) and x in self.inline]
        self.conflicts.add_edges_from((tile, x) for x in {tile, *live, *self._reads(shuffled)})

    def _copy(self, targets: list[Value], sources: list[Value], live: set[Value]) -> set[Value]:
        """All at once. Gives what is live before."""
        for target, source in zip(targets, sources, strict=True):
            self._define(target, {*live, *targets, *self._reads(x for x in sources if x is not source)}, [source])
            origin = look_through(source, "broadcast", "pad")
            if origin.layout and origin not in self.inline and origin.layout.size == target.distribution.size:
                self.copies.append((target, self.carried.get(origin, origin)))
        return live - set(targets) | self._reads(sources)

    def _overlaps(self, ops: list[Op]) -> Iterator[tuple[Value, Value]]:
        """An interleaved operation's result conflicts with what an earlier one still reads. A dot's sum is its own."""
        for position, op in enumerate(ops):
            if isinstance(op, Interleave):
                paced = [(x, pace) for x, pace in zip(ops[position + 1 :], op.paces, strict=False) if pace]
                for (reader, own), (later, pace) in itertools.combinations(paced, 2):
                    if pace.first < own.first + own.slots:
                        reads = self._reads(
                            reader.factors + reader.scales if isinstance(reader, Dot) else reader.operands
                        )
                        yield from itertools.product(later.results, reads)

    def _walk(self, block: Block, live: set[Value]) -> set[Value]:
        self.conflicts.add_edges_from(self._overlaps(block.ops))
        for op in reversed(block.ops):
            if isinstance(op, For):
                inside = {self.carried.get(x, x) for inner in op.body.walk() for x in inner.results}
                carried = op.body.args[1:]
                held = live | self._reads([*op.body.yields, *(x for y in op.body.ops for x in y.inputs())]) - inside
                self._walk(op.body, self._copy(carried, op.body.yields, held))
                live = self._copy(carried, op.operands[1:], held)
            elif isinstance(op, If):
                live = {x for side in op.blocks for x in self._walk(side, self._copy(op.results, side.yields, live))}
            elif isinstance(op, Dot | JoinLanes) or (op.code in BRANCHING and op.result.shape):
                others = list(op.operands)
                updated = others.pop(2 if isinstance(op, Dot) else 0)
                live = self._copy(op.results, [updated], live | self._reads(others))
            elif not op.results or op.result not in self.inline:
                read = set() if isinstance(op, Elementwise) else self._reads(op.operands)
                for result in op.results:
                    self._define(result, live | read, op.operands)
                live = live - set(op.results) | self._reads(op.operands)
        return live
