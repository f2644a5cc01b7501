"""Matrix multiplication."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import F16, F32, DType, Shape, cdiv
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.costs import coarse
from ckdsl.library.function import LibraryFunction
from ckdsl.library.gemm_tiles import MOST_SPLITS, SKINNY, Product, choose
from ckdsl.library.planner import FLOATS, Arguments, Planner, element_type, integer, real
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import concrete, estimate

BATCH_AXES, SCALE_BLOCK = 2, 128  # as in gemm.ckd


@dataclass(frozen=True)
class _Factor:
    """An operand as [E, F, lines, K], where the lines are the rows of a or the columns of b."""

    data: View
    number: float = 1.0
    scales: View | None = None
    lines_per_scale: int = 1

    @property
    def lines(self) -> int:
        return self.data.shape[-2]

    @property
    def has_blocks(self) -> bool:
        return self.scales is not None and self.scales.shape[-1] != 1

    def scales_for(self, blocks: int) -> View | None:
        groups = cdiv(self.lines, self.lines_per_scale)
        return self.scales and self.scales.broadcast((*self.data.shape[:BATCH_AXES], groups, blocks))


@LibraryFunction
def gemm(
    a: Any,
    b: Any,
    out_dtype: Any = None,
    arch: str | None = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    split_k: int | None = None,
    out: Any = None,
    device: str = "auto",
    debug: bool = False,
) -> PlannedCall:
    """(a * a_scale) @ (b * b_scale), summed in f32, over arrays of any strides. Batch axes broadcast.

    The result has the type of `a`, or f16 if that is an fp8.
    """
    planner = Planner([a, b], arch, device, debug)
    left = planner.take("a", a, None, FLOATS)
    right = planner.take("b", b, None, [left.dtype])
    batch = _batch_shape(left, right)
    c = _result(planner, out, out_dtype, left.dtype, (*batch, left.shape[-2], right.shape[-1]))
    batch = (1,) * (BATCH_AXES - len(batch)) + batch
    c = c.broadcast((*batch, *c.shape[-2:]))
    rows, columns = _factor(planner, left, a_scale, batch), _factor(planner, right, b_scale, batch)
    if estimate(rows.lines) <= SKINNY < estimate(columns.lines):
        # A few rows are computed as a few columns, of c.T = b.T @ a.T, so both use the same builds.
        rows, columns, c = columns, rows, _transposed(c)
    _plan_product(planner, rows, columns, c, split_k)
    return planner.finish(c)


def _transposed(view: View) -> View:
    *batch, rows, columns = range(len(view.shape))
    return view.arranged(*batch, columns, rows)


def _batch_shape(a: View, b: View) -> Shape:
    for view in (a, b):
        if not 2 <= len(view.shape) <= 2 + BATCH_AXES:
            raise ArgumentError(
                f"'{view.name}' must be a matrix after at most {BATCH_AXES} batch axes, but its shape is {view.shape}"
            )
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"'a' has {a.shape[-1]} columns and 'b' has {b.shape[-2]} rows; they must agree")
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ArgumentError(f"the batch axes of 'a' {a.shape} and 'b' {b.shape} do not broadcast") from None


def _result(planner: Planner, out: object, out_dtype: object, operands: DType, shape: Shape) -> View:
    asked = None if out_dtype is None else element_type("out_dtype", out_dtype, FLOATS)
    if out is None:
        return planner.make("out", asked or (F16 if operands.size == 1 else operands), shape)
    c = planner.take("out", out, None, [asked] if asked else FLOATS)
    if c.shape != shape:
        raise ArgumentError(f"'out' must have the shape {shape}, not {c.shape}")
    return c


def _factor(planner: Planner, operand: View, scale: object, batch: Shape) -> _Factor:
    def k_last(view: View) -> View:
        batched = view.broadcast((*batch, *(1, 1, *view.shape)[-2:]))
        return batched if operand.name == "a" else _transposed(batched)

    data, name = k_last(operand), f"{operand.name}_scale"
    if not is_array(scale):
        return _Factor(data, 1.0 if scale is None else real(name, scale))
    given = planner.take(name, scale, None, [F32])
    scales = k_last(given)
    (lines, depth), (groups, blocks) = data.shape[-2:], scales.shape[-2:]
    is_ambiguous = len(given.shape) == 1 and given.shape != (1,)
    fits = groups in (1, lines, cdiv(lines, SCALE_BLOCK)) and blocks in (1, cdiv(depth, SCALE_BLOCK))
    if is_ambiguous or not fits:
        line, size = ("row", "M") if operand.name == "a" else ("column", "N")
        raise ArgumentError(
            f"'{name}' has the shape {given.shape}, and '{operand.name}' {operand.shape}; scales keep both matrix "
            f"axes, with one in all or one for each {SCALE_BLOCK} along K, and along {size} also one for each {line}"
        )
    return _Factor(data, 1.0, scales, 1 if groups in (1, lines) else SCALE_BLOCK)


def _plan_product(planner: Planner, rows: _Factor, columns: _Factor, c: View, split_k: int | None) -> None:
    depth, has_blocks = rows.data.shape[-1], rows.has_blocks or columns.has_blocks
    blocks = cdiv(depth, SCALE_BLOCK) if has_blocks else 1
    b_scales = columns.scales_for(blocks)
    arguments: Arguments = {
        "a": rows.data,
        "b": _transposed(columns.data),
        "c": c,
        "scale": real("a_scale * b_scale", rows.number * columns.number),
        "a_scales": rows.scales_for(blocks),
        "b_scales": b_scales and _transposed(b_scales),
    }
    asked = None if split_k is None else concrete(integer("split_k", split_k, 1, MOST_SPLITS))
    *batch, height, width = c.shape
    # It is the rows that vary from call to call. If they are few, they have become the columns.
    sides = coarse(height), concrete(estimate(width)) if estimate(width) > SKINNY else SKINNY
    is_aligned = estimate(depth) * rows.data.dtype.size % VECTOR_BYTES == 0
    product = Product(coarse(math.prod(batch), 1), *sides, coarse(depth), rows.data.dtype, has_blocks, is_aligned)
    choice = choose(product, asked, planner.arch, planner.processors)
    schedule, splits = choice.text, choice.splits
    # A skinny tensor gains little from its alignment, and each alignment would be another build.
    skinny = {"a": depth, "b": depth, "c": columns.lines, "parts": columns.lines}
    constants = {
        "A_ROWS": rows.lines_per_scale,
        "B_COLUMNS": columns.lines_per_scale,
        "BLOCKS": has_blocks,
        "general": ("a_scales", "b_scales", *(name for name, side in skinny.items() if estimate(side) <= SKINNY)),
    }
    if splits > 1:
        arguments["parts"] = planner.make("parts", F32, (splits, *c.shape))
    elif schedule in ("narrow", "narrow_and_ragged"):
        # Room for no parts, so that one build serves whether it is split or not.
        arguments["parts"] = planner.make("parts", F32, (0, *c.shape), within=c.name)
    planner.launch("gemm", "gemm", schedule, constants, arguments)
    if splits > 1:
        is_narrow = estimate(columns.lines) <= SKINNY
        hints = {"general": ("parts", "c")} if is_narrow else {}
        adding = None if is_narrow else "long_rows"
        planner.launch("gemm", "sum_parts", adding, hints, {"parts": arguments["parts"], "c": c})
