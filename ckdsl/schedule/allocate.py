"""Allocates shared memory by an interference graph, as registers are allocated: buffers that are never live together
may share bytes.

    @qt, dead after the prologue; @kt; @vt    ->    @qt at 0; @kt at 0; @vt at 16384
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import networkx as nx

from ckdsl.analysis.context import Context
from ckdsl.errors import CompileError
from ckdsl.ir.nodes import Buffer, Function, Op, parents
from ckdsl.ir.ops import Copy, For, Write
from ckdsl.ir.types import round_up
from ckdsl.ir.views import buffer_of, views_of

SMALL_BYTES = 256  # not worth the barrier that sharing them would take


class SharedMemoryOverflow(CompileError):
    pass


def allocate_buffers(function: Function, context: Context) -> Function:
    """Buffers of one loop that share bytes need more barriers, so they do so only if that lets more waves run."""
    apart, overlaid = (_place(_interference(function, keep_apart)) for keep_apart in (True, False))
    limit, budget = context.target.shared_bytes, context.shared_budget(function.waves)
    enough = budget if _end(overlaid) <= budget else limit
    offsets = apart if _end(apart) <= enough else overlaid
    if _end(offsets) > limit:
        largest = sorted(offsets, key=lambda buffer: -buffer.bytes)
        need = f"this kernel needs {_end(offsets)} bytes of shared memory, and {context.target.name} has {limit}"
        error = SharedMemoryOverflow(f"{need}; use smaller tiles, fewer stages or slices", largest[0].span)
        error.notes = [_describe(buffer) for buffer in largest[:8]]
        raise error
    for buffer, offset in offsets.items():
        buffer.offset = offset
    function.shared_bytes = _end(offsets)
    return function


def planned_bytes(function: Function) -> int:
    """What the buffers will take, before loops are pipelined."""
    fills = [op for op in function.body.walk() if isinstance(op, Write) or (isinstance(op, Copy) and not op.producer)]
    own = {buffer_of(op.operands[0]) for op in fills}
    growth = sum((x.staging.stages - x.stages) * x.stage_bytes for x in own if x.staging)
    return _end(_place(_interference(function, keep_apart=True))) + growth


def _describe(buffer: Buffer) -> str:
    purpose = f"{buffer.stages} stages of" if buffer.stages > 1 else "holds" if buffer.staging else "rearranges"
    line = f" (line {buffer.span.line})" if buffer.span else ""
    return f"{buffer.bytes} bytes: '{buffer.name}'{line}, {purpose} {buffer.dtype}{list(buffer.shape)}"


def _end(offsets: dict[Buffer, int]) -> int:
    return max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)


def _interference(function: Function, keep_apart: bool) -> nx.Graph[Buffer]:
    ops, enclosing = list(function.body.walk()), parents(function.body)
    position = {op: number for number, op in enumerate(ops)}
    touches: dict[Buffer, list[Op]] = defaultdict(list)
    for op in ops:
        for view in views_of(op):
            touches[buffer_of(view)].append(op)

    def lifetime(buffer: Buffer) -> range:
        if keep_apart and buffer.bytes <= SMALL_BYTES:
            return range(len(ops))
        loops = [[outer for outer in enclosing[op] if isinstance(outer, For)] for op in touches[buffer]]
        around_all = [loop for loop in loops[0] if all(loop in own for own in loops)]
        # A buffer that is filled outside a loop and used in it lives until that loop ends.
        held = [loop for own in loops for loop in own if loop not in around_all]
        if keep_apart and buffer.staging and buffer.staging.slices == 1:
            held += around_all[-1:]
        # The producer may be any way ahead, and a TMA store may be any way behind.
        leads, trails = (any(op.code == code for op in touches[buffer]) for code in ("acquire", "tma_store"))
        if function.persistent and (leads or trails):
            return range(len(ops))
        held += around_all[:1] if leads or trails else []
        points = [position[inner] for op in [*touches[buffer], *dict.fromkeys(held)] for inner in op.walk()]
        return range(0 if leads else min(points), len(ops) if trails else max(points) + 1)

    lifetimes = {buffer: lifetime(buffer) for buffer in touches}
    graph: nx.Graph[Buffer] = nx.Graph()
    graph.add_nodes_from(lifetimes)
    for (first, a), (second, b) in itertools.combinations(lifetimes.items(), 2):
        if a.start < b.stop and b.start < a.stop:
            graph.add_edge(first, second)
    return graph


def _place(interference: nx.Graph[Buffer]) -> dict[Buffer, int]:
    """The largest first, each at the lowest offset that is free of its neighbours."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(interference, key=lambda buffer: -buffer.bytes):
        offset = 0
        for other in sorted(offsets.keys() & interference[buffer], key=offsets.__getitem__):
            if offset + buffer.bytes > offsets[other]:
                offset = max(offset, round_up(offsets[other] + other.bytes, buffer.layout.alignment))
        offsets[buffer] = offset
    return offsets
