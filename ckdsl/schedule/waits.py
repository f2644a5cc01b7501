"""Gives each copy a wait, and sinks that wait, or a write to shared memory, to just before the tile's first reader.

    copy @vt; s = dot(q, k); dot(p, @vt)    ->    copy @vt; s = dot(q, k); wait @vt; dot(p, @vt)

The work in between then hides the load's latency.
"""

from __future__ import annotations

from ckdsl.analysis.context import Context
from ckdsl.analysis.dependences import FILLS, Dependences
from ckdsl.ir import affine
from ckdsl.ir.access import indices_of
from ckdsl.ir.nodes import Block, Function, Op, Value, users
from ckdsl.ir.opcodes import is_elementwise
from ckdsl.ir.views import buffer_of


def sink_waits(function: Function, context: Context) -> Function:
    used_by = users(function.body)
    for block in function.blocks():
        fills = [op for op in block.ops if op.code in FILLS and buffer_of(op.operands[0]).staging is not None]
        if fills:
            _sink_in(block, fills, used_by)
    return function


def _sink_in(block: Block, fills: list[Op], used_by: dict[Value, list[Op]]) -> None:
    dependences = Dependences(block)
    unread = [fill for fill in fills if not dependences.readers(fill)]
    anchors = {fill: dependences.needed_at(fill) for fill in fills if fill not in unread}
    for fill, anchor in anchors.items():
        if fill.code == "copy":
            arrival = [Op("wait", fill.operands[:1], {"engine": fill.attrs["engine"]}, fill.span), *_clips(fill)]
        else:
            arrival = _with_its_arithmetic(fill, block, used_by)
        block.ops = [op for op in block.ops if op not in arrival]
        position = block.ops.index(anchor)
        block.ops[position:position] = arrival
    block.ops = [op for op in block.ops if op not in unread]


def _clips(copy: Op) -> list[Op]:
    """TMA brings the rows that lie outside a narrowed view too."""
    if "boxes" in copy.attrs:
        return [Op("clip", [copy.operands[0], *copy.operands[2:5]], {}, copy.span)]
    axes = zip(indices_of(copy), copy.attrs["tensor"].shape, strict=True) if copy.attrs["engine"] == "tma" else ()
    return [
        Op("clip", [copy.operands[0], index.offset, index.lo, index.hi], {}, copy.span)
        for index, size in axes
        if index.dim is not None and not affine.spans_axis(index, size)
    ]


def _with_its_arithmetic(write: Op, block: Block, used_by: dict[Value, list[Op]]) -> list[Op]:
    """A write, after whatever only it needs: left behind, that would wait for the load at once."""
    moving = [write]
    for op in reversed(block.ops[: block.ops.index(write)]):
        if is_elementwise(op) and op.result.shape and all(user in moving for user in used_by[op.result]):
            moving.insert(0, op)
    return moving
