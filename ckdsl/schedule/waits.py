"""Gives each copy a wait, and sinks that wait, or a write to shared memory, to just before the tile's first reader.

    copy @vt; s = dot(q, k); dot(p, @vt)    ->    copy @vt; s = dot(q, k); wait @vt; dot(p, @vt)

The work in between then hides the load's latency.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import Dependences
from ckdsl.ir import affine
from ckdsl.ir.nodes import Block, Function, Op, Value, users
from ckdsl.ir.ops import Clip, Copy, Elementwise, Wait, Write
from ckdsl.ir.views import buffer_of


def sink_waits(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    for block in function.blocks():
        fills = [
            op for op in block.ops if isinstance(op, Write | Copy) and buffer_of(op.operands[0]).staging is not None
        ]
        if fills:
            _sink_in(block, fills, used_by)
    return function


def _sink_in(block: Block, fills: list[Write | Copy], used_by: dict[Value, list[Op]]) -> None:
    dependences = Dependences(block)
    unread = [fill for fill in fills if not dependences.readers(fill)]
    anchors = {fill: block.ops[dependences.needed_at(fill, block.ops)] for fill in fills if fill not in unread}
    for fill, anchor in anchors.items():
        if isinstance(fill, Copy):
            arrival = [Wait(fill.operands[:1], engine=fill.engine, span=fill.span), *_clips(fill)]
        else:
            arrival = _with_its_arithmetic(fill, block, used_by)
        block.ops = [op for op in block.ops if op not in arrival]
        position = block.ops.index(anchor)
        block.ops[position:position] = arrival
    block.ops = [op for op in block.ops if op not in unread]


def _clips(copy: Copy) -> list[Op]:
    """TMA brings the rows that lie outside a narrowed view too."""
    if copy.boxes:
        return [Clip([copy.operands[0], *copy.operands[2:5]], span=copy.span)]
    axes = zip(copy.indices, copy.tensor.shape, strict=True) if copy.engine == "tma" else ()
    return [
        Clip([copy.operands[0], index.offset, index.lo, index.hi], span=copy.span)
        for index, size in axes
        if index.dim is not None and not affine.spans_axis(index, size)
    ]


def _with_its_arithmetic(write: Op, block: Block, used_by: dict[Value, list[Op]]) -> list[Op]:
    """A write, after whatever only it needs: left behind, that would wait for the load at once."""
    moving = [write]
    for op in reversed(block.ops[: block.ops.index(write)]):
        if isinstance(op, Elementwise) and op.result.shape and all(user in moving for user in used_by[op.result]):
            moving.insert(0, op)
    return moving
