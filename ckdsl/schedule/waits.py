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
        fills = [op for op in block.ops if isinstance(op, Write | Copy) and buffer_of(op.operands[0]).staging]
        if not fills:
            continue
        dependences, source = Dependences(block), block.ops
        anchors = {fill: source[dependences.needed_at(fill, source)] for fill in fills if dependences.readers(fill)}
        for fill, anchor in anchors.items():
            arrival = _landing(fill) if isinstance(fill, Copy) else _with_its_arithmetic(fill, block, used_by)
            block.ops = [op for op in block.ops if op not in arrival]
            position = block.ops.index(anchor)
            block.ops[position:position] = arrival
        block.ops = [op for op in block.ops if op in anchors or op not in fills]  # nothing reads the other fills
    return function


def _landing(copy: Copy) -> list[Op]:
    """Its wait, and clips: TMA also brings the rows that lie outside a narrowed view."""
    axes = zip(copy.indices, copy.tensor.shape, strict=True) if copy.engine == "tma" else ()
    narrowed = [[x.offset, x.lo, x.hi] for x, size in axes if x.dim is not None and not affine.spans_axis(x, size)]
    clips = [Clip([copy.tile, *rows], span=copy.span) for rows in ([copy.operands[2:5]] if copy.boxes else narrowed)]
    return [Wait([copy.tile], copy.engine, span=copy.span), *clips]


def _with_its_arithmetic(write: Op, block: Block, used_by: dict[Value, list[Op]]) -> list[Op]:
    """A write, after whatever only it needs: left behind, that would wait for the load at once."""
    moving = [write]
    for op in reversed(block.ops[: block.ops.index(write)]):
        if isinstance(op, Elementwise) and op.result.shape and all(user in moving for user in used_by[op.result]):
            moving.insert(0, op)
    return moving
