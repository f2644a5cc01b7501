"""Finds the gathers that are really a few boxes: runs of neighbouring rows, such as the pages of a cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ckdsl.analysis.context import MOST_BOX_AXES, Context
from ckdsl.ir import affine
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Broadcast, Elementwise, Index, Load
from ckdsl.ir.types import I32
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.transforms.reload import can_reload

LOWEST_BOX = 8  # rows: the period of a swizzle
MOST_BOXES = 32


class _Runs(NamedTuple):
    """Within each aligned run of `length` elements, a vector rises by `step` from one to the next."""

    length: int
    step: int


class _Live(NamedTuple):
    """The mask `(begin <= rows) & (rows < end)` on `rows = start + arange`, which sends other indices outside."""

    rows: Value
    begin: Value | None
    end: Value


class Boxes(NamedTuple):
    height: int
    dim: int  # the tile's axis that the boxes divide
    rising: int  # the tensor's axis that a box's rows run along
    live: _Live | None


def find_boxes(load: Load, context: Context) -> Boxes | None:
    tensor, indices, dense = load.tensor, load.indices, context.dense_index(load)
    if (
        dense is None
        or dense.dim is None
        or len(indices) > MOST_BOX_AXES
        or not any(index.gathers for index in indices)
    ):
        return None
    if affine.divisor(dense.offset, context.size_divisors) * tensor.dtype.size % VECTOR_BYTES:
        return None
    dim = 1 - dense.dim
    height, rising = load.result.shape[dim], []
    masks: set[_Live] = set()
    runs_of: Callable[[Value], _Runs] = functools.cache(lambda vector: _runs(vector, context, runs_of))
    for axis, index in enumerate(indices):
        if not affine.spans_axis(index, tensor.shape[axis]) or (index.dim == dim and index.step != 1):
            return None
        rising += [axis] * (index.dim == dim)
        if index.gathers:
            if (vector := row_offsets(index, dim)) is None or index.dim is not None:
                return None
            vector, live = unmasked(vector)
            runs = runs_of(vector)
            if live and runs.step:
                return None
            height, masks = math.gcd(height, runs.length), masks | ({live} if live else set())
            rising += [axis] * runs.step
    live = masks.pop() if masks else None
    suits = height % LOWEST_BOX == 0 and height <= 256 and load.result.shape[dim] <= MOST_BOXES * height
    return Boxes(height, dim, rising[0], live) if suits and len(rising) == 1 and not masks else None


def row_offsets(index: Index, dim: int) -> Value | None:
    """The offsets of a gather of whole rows."""
    op = index.offset.op
    return op.operands[0] if isinstance(op, Broadcast) and op.dims == (dim,) else None


def unmasked(vector: Value) -> tuple[Value, _Live | None]:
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


def _runs(vector: Value, context: Context, of_operand: Callable[[Value], _Runs]) -> _Runs:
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
    parts = list(map(of_operand, op.operands))
    steps, length = sum(part.step for part in parts), math.gcd(*(part.length for part in parts))
    is_run = not steps or (steps == 1 and op.code == "add" and vector.dtype is I32)
    return _Runs(length, steps) if is_run else _Runs(1, 0)
