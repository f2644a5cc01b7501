"""The map of shared memory, and the banks in which each buffer's rows fall."""

from __future__ import annotations

from xml.etree.ElementTree import Element

import numpy as np

from ckdsl.explain.explanation import Explanation
from ckdsl.explain.markup import add, box, colour, picture
from ckdsl.explain.summary import contents
from ckdsl.ir.nodes import Buffer
from ckdsl.ir.shared import CHUNK_BYTES
from ckdsl.targets import KIB

_LEFT, _WIDTH, _ROW, _GAP = 260, 890, 22, 6
_CELL, _ROWS, _CHUNKS = 18, 8, 16


def draw_map(parent: Element, explanation: Explanation) -> None:
    limit, uses = explanation.target.shared_bytes, explanation.buffers
    bottom, scale = len(uses) * (_ROW + _GAP), _WIDTH / limit
    svg = picture(parent, _LEFT + _WIDTH + 30, bottom + 24, "map of shared memory")
    step = (8 if limit <= 64 * KIB else 32) * KIB
    for offset in [*range(0, limit - step // 2, step), limit]:
        add(svg, "path", d=f"M{_LEFT + offset * scale:.1f} 0V{bottom}", kind="rule")
        add(svg, "text", f"{offset // KIB} KiB", x=_LEFT + offset * scale, y=bottom + 12, kind="inside faint")
    for number, use in enumerate(uses):
        buffer, top = use.buffer, number * (_ROW + _GAP)
        add(svg, "text", f"{buffer.name[:14]}: {contents(buffer)}", x=0, y=top + _ROW / 2)
        for stage in range(buffer.stages):
            start = buffer.offset + stage * buffer.stage_bytes
            place = (_LEFT + start * scale, top, max(buffer.stage_bytes * scale, 2.0), _ROW)
            tip = f"{buffer.name}: bytes {start} to {start + buffer.stage_bytes}, {use.purpose}"
            kind = colour(stage if buffer.staging else None)
            box(svg, place, kind, str(stage) if buffer.stages > 1 else "", tip, buffer.span)


def draw_banks(parent: Element, buffer: Buffer, banks: int) -> None:
    """The first bank of each 16 bytes, for the first rows of a buffer of two axes."""
    inner, size = buffer.layout.innermost.dim, buffer.dtype.size
    rows = range(min(buffer.shape[1 - inner], _ROWS))
    columns = range(0, buffer.shape[inner], CHUNK_BYTES // size)[:_CHUNKS]
    svg = picture(parent, _CELL * len(columns) + 1, _CELL * len(rows) + 1, "banks")
    for row in rows:
        for number, column in enumerate(columns):
            place = np.array([[row, column] if inner else [column, row]])
            bank = (buffer.offset + int(buffer.layout.offsets(place)[0]) * size) // 4 % banks
            box(svg, (number * _CELL, row * _CELL, _CELL, _CELL), colour(bank // 4), str(bank))
