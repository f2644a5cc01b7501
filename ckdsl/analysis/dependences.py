"""The dependence graph of one block, with four kinds of edge.

value: from a definition to its use, also across iterations. buffer: from a fill of shared memory to its reader. reuse:
from ckdsl.ir.ops import Read
from ckdsl.ir.ops import Write
from ckdsl.ir.ops import Extract
from ckdsl.ir.ops import Copy
from ckdsl.ir.ops import Store
from ckdsl.ir.ops import Dot
from ckdsl.ir.ops import Load
from ckdsl.ir.ops import Return
from that reader to the next fill, which must not overwrite it. tensor: from a store to a load of the same tensor.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from pathlib import PurePath

import networkx as nx

from ckdsl.ir.nodes import Block, Buffer, Op, Value
from ckdsl.ir.ops import Copy, Dot, Extract, Load, Read, Return, Store, Write
from ckdsl.ir.views import buffer_of, views_of

Node = Op | Value
FILLS = ("write", "copy")
# What may stand between the start of a matrix phase and its first dot.
_FRAGMENTS = ("view", "const", "read", "permute", "broadcast")


class Dependences:
    """Nodes are the block's operations and arguments. Each edge's key is its kind."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.order = {op: position for position, op in enumerate(block.ops)}
        self.graph: nx.MultiDiGraph[Node] = nx.MultiDiGraph()
        self.graph.add_nodes_from([*block.args, *block.ops])
        source: dict[Value, Node] = {value: op for op in block.ops for value in op.results}
        source.update({arg: arg for arg in block.args})
        for op in block.ops:
            for value in dict.fromkeys(op.inputs()):
                if value in source:
                    self.graph.add_edge(source[value], op, "value")
        for arg, value in zip(block.args[1:], block.yields, strict=False):
            if value in source:
                self.graph.add_edge(source[value], arg, "value")
        self._add_memory_edges()

    def _add_memory_edges(self) -> None:
        readers: dict[Buffer, list[Op]] = defaultdict(list)
        loads: dict[str, list[Op]] = defaultdict(list)
        for op in self.block.ops:
            for inner in op.walk():
                for view in views_of(inner) if isinstance(inner, Read | Extract | Dot) else ():
                    readers[buffer_of(view)].append(op)
                if isinstance(inner, Load | Copy):
                    loads[inner.tensor.name].append(op)
        for op in self.block.ops:
            if isinstance(op, Write | Copy):
                buffer = buffer_of(op.operands[0])
                for reader in readers[buffer]:
                    self.graph.add_edge(op, reader, "buffer")
                    self.graph.add_edge(reader, op, "reuse")
            for store in (inner for inner in op.walk() if isinstance(inner, Store)):
                for load in loads[store.tensor.name]:
                    self.graph.add_edge(op, load, "tensor")

    @cached_property
    def _without_reuse(self) -> nx.MultiDiGraph[Node]:
        graph = self.graph.copy()
        graph.remove_edges_from([edge for edge in graph.edges(keys=True) if "reuse" in edge[2:]])
        return graph

    def readers(self, fill: Op) -> list[Op]:
        found = [op for op in self.graph.pred[fill] if isinstance(op, Op) and self.graph.has_edge(op, fill, "reuse")]
        return sorted(found, key=self.order.__getitem__)

    def needed_at(self, fill: Op) -> Op:
        """The operation before which a fill must be complete: where the phase that first reads it begins, so that
        one barrier serves all of that phase's buffers. Nothing may be in flight at a `return`."""
        ops, after = self.block.ops, self.order[fill] + 1
        exits = [op for op in ops[after:] if any(isinstance(inner, Return) for inner in op.walk())]
        position = min(self.order[op] for op in [*self.readers(fill), *exits])
        while position > after and ops[position - 1].code in _FRAGMENTS:
            position -= 1
        return ops[position]

    def inputs(self, op: Node) -> set[Node]:
        """Everything in this and earlier iterations that the operation depends on."""
        return set(nx.ancestors(self._without_reuse, op))

    def obstacle(self, op: Op) -> str | None:
        """Why an operation cannot run iterations ahead of the rest, together with its inputs."""
        everything = [inner for top in self.block.ops for inner in top.walk()]
        if leaves := next((inner for inner in everything if isinstance(inner, Return)), None):
            return f"the loop may be left early, on {line_of(leaves)}"
        nearest_first = nx.single_source_shortest_path_length(self._without_reuse.reverse(copy=False), op)
        for node in nearest_first:
            for inner in node.walk() if isinstance(node, Op) and node is not op else ():
                if isinstance(inner, Store):
                    return f"it depends on the store to '{inner.tensor.name}' on {line_of(inner)}"
                if isinstance(inner, Dot):
                    return f"it depends on the dot on {line_of(inner)}"
                if views_of(inner) or inner.effect == "writes":
                    return f"it depends on {line_of(inner)}, which passes through shared memory"
        return None


def line_of(op: Op) -> str:
    """For a message that points at a schedule, which may be in another file."""
    return f"line {op.span.line} of {PurePath(op.span.path).name}" if op.span else "another line"
