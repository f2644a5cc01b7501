"""Finds the gathers that are really a few boxes: runs of neighbouring rows, such as the pages of a cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ckdsl.analysis.context import MOST_BOX_AXES, Context
from ckdsl.ir import affine
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Arange, Broadcast, Elementwise, Index, Load
from ckdsl.ir.types import I32
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.transforms.reload import can_reload

LOWEST_BOX = 8  # rows: the period of a swizzle
MOST_BOXES = 32


@dataclass(frozen=True)
class _Runs:
    """Within each aligned run of `length` elements, a vector rises by `step` from one to the next."""

    length: int
    step: int


@dataclass(frozen=True)
class _Live:
    """The mask `(begin <= rows) & (rows < end)` on `rows = start + arange`, which sends other indices outside."""

    rows: Value
    begin: Value | None
    end: Value


@dataclass(frozen=True)
class Boxes:
    height: int
    rising: int  # the tensor's axis that a box's rows run along
    live: _Live | None


def find_boxes(load: Load, context: Context) -> Boxes | None:
    tensor, indices, dense = load.tensor, load.indices, context.dense_index(load)
    if dense is None or dense.dim != 1 or len(indices) > MOST_BOX_AXES or not any(index.gathers for index in indices):
        return None
    if affine.divisor(dense.offset, context.size_divisors) * tensor.dtype.size % VECTOR_BYTES:
        return None
    height, rising = load.result.shape[0], []
    masks: set[_Live] = set()
    for axis, index in enumerate(indices):
        if not affine.spans_axis(index, tensor.shape[axis]) or (index.dim == 0 and index.step != 1):
            return None
        rising += [axis] * (index.dim == 0)
        if index.gathers:
            if (vector := _vector(index)) is None or index.dim is not None:
                return None
            vector, live = _unmasked(vector)
            runs = _runs(vector, context)
            if live and runs.step:
                return None
            height, masks = math.gcd(height, runs.length), masks | ({live} if live else set())
            rising += [axis] * runs.step
    suits = height % LOWEST_BOX == 0 and height <= 256 and load.result.shape[0] <= MOST_BOXES * height
    return Boxes(height, rising[0], next(iter(masks), None)) if suits and len(rising) == 1 and len(masks) < 2 else None


def as_boxes(b: Builder, load: Load, boxes: Boxes, scalars: dict[tuple[Value, int], Value]) -> list[Value]:
    """The operands of a `load` with {boxes}: the fill, the first row's number, the range of the live rows, and then an
    access for each box. `scalars` remembers the elements that have been made."""

    def element(vector: Value, position: int) -> Value:
        op = vector.op
        if not vector.shape:
            return vector
        if (vector, position) not in scalars:
            if isinstance(op, Arange):
                made = b.const(position)
            elif isinstance(op, Load):
                made = b.load(op.tensor, [at(index, position) for index in op.indices], (), op.operands[0])
            else:
                operands = [element(operand, position) for operand in op.operands]
                made = operands[0] if isinstance(op, Broadcast) else b.apply(op.code, *operands, to=vector.dtype)
            scalars[vector, position] = made
        return scalars[vector, position]

    def at(index: Index, position: int) -> Index:
        offset = b.apply("add", element(index.offset, position), index.step * position)
        return Index(offset, index.lo, index.hi)

    def of_box(index: Index, first: int) -> Index:
        """A box is fetched if any of its rows is live. The others are zeroed after it lands."""
        vector, live = _unmasked(_vector(index) or index.offset)
        index = at(replace(index, offset=vector), first)
        if live is None:
            return index
        is_live = b.apply("lt", element(live.rows, first), live.end)
        if live.begin is not None:
            is_live = b.apply("and", is_live, b.apply("le", live.begin, element(live.rows, first + boxes.height - 1)))
        return replace(index, offset=b.apply("where", is_live, index.offset, -1))

    rows, live = load.result.shape[0], boxes.live
    row = element(live.rows, 0) if live else b.const(0)
    operands = [load.operands[0], row, (live and live.begin) or row, live.end if live else b.const(rows)]
    for first in range(0, rows, boxes.height):
        for index in load.indices:
            index = index if index.dim == 1 else of_box(index, first)
            operands += [index.offset, index.lo, index.hi]
    return operands


def _vector(index: Index) -> Value | None:
    """The offsets of a gather of whole rows."""
    op = index.offset.op
    return op.operands[0] if isinstance(op, Broadcast) and op.dims == (0,) else None


def _unmasked(vector: Value) -> tuple[Value, _Live | None]:
    op = vector.op
    if op.code != "where" or (op.operands[2].constant or 0) >= 0:
        return vector, None
    mask = op.operands[0].op
    tests = {test.code: test.operands for test in ([x.op for x in mask.operands] if mask.code == "and" else [mask])}
    if tests.keys() != ({"le", "lt"} if mask.code == "and" else {"lt"}):
        return vector, None
    rows, end = tests["lt"]
    begin, bounded = tests.get("le", (None, rows))
    form = affine.linear(rows)
    if form and form.steps == {0: 1} and bounded is rows and not end.shape and not (begin and begin.shape):
        return op.operands[1], _Live(rows, begin, end)
    return vector, None


def _runs(vector: Value, context: Context) -> _Runs:
    """Runs of length 1 where nothing is known. Those of a scalar have length 0, which any length divides."""
    op = vector.op
    if not vector.shape:
        return _Runs(0, 0)
    if (form := affine.linear(vector)) is not None:
        return _Runs(0, form.steps.get(0, 0)) if form.steps.get(0, 0) in (0, 1) else _Runs(1, 0)
    divides = op.code in ("floordiv", "mod") and (op.operands[1].constant or 0) > 0
    if divides and (form := affine.linear(op.operands[0])) and form.steps == {0: 1}:
        factors = (factor * affine.divisor(x, context.size_divisors) for x, factor in form.scalars.items())
        return _Runs(math.gcd(op.operands[1].constant, form.constant, *factors), int(op.code == "mod"))
    is_gather = can_reload(op) and all(index.dim is None for index in op.indices)
    if not (is_gather or (isinstance(op, Elementwise) and not op.is_placed)):
        return _Runs(1, 0)
    parts = [_runs(operand, context) for operand in op.operands]
    steps, length = sum(part.step for part in parts), math.gcd(*(part.length for part in parts))
    return (
        _Runs(length, steps) if not steps or (steps == 1 and op.code == "add" and vector.dtype is I32) else _Runs(1, 0)
    )
