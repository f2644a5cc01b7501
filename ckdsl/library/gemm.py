"""Matrix multiplication."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import BF16, F16, F32, I8, I32, DType, Shape, cdiv
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.costs import coarse
from ckdsl.library.function import LibraryFunction
from ckdsl.library.gemm_factors import BATCH_AXES, SCALE_BLOCK, Factor, take_factor, take_operands, transposed
from ckdsl.library.gemm_tiles import MOST_SPLITS, SKINNY, Choice, Product, choose
from ckdsl.library.planner import FLOATS, WIDE_FLOATS, Arguments, Planner, element_type, integer, real
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import concrete, estimate


@LibraryFunction
def gemm(
    a: Any,
    b: Any,
    out_dtype: Any = None,
    arch: str | None = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    b_format: str | None = None,
    b_zero: Any = None,
    bias: Any = None,
    cu_rows: Any = None,
    split_k: int | None = None,
    out: Any = None,
    device: str = "auto",
    debug: bool = False,
) -> PlannedCall:
    """(a * a_scale) @ ((b - b_zero) * b_scale) + bias, over arrays of any strides. Batch axes broadcast.

    An operand of u8 holds two 4-bit elements in each byte, along K. With `cu_rows`, the rows of `a` from cu_rows[g] to
    cu_rows[g + 1] are multiplied by b[g]. The result has the type of `a`, or f16 if that is narrower; a plain product
    of i8 is i32.
    """
    planner = Planner([a, b], arch, device, debug)
    left, right = take_operands(planner, a, b)
    starts = planner.optional_indices("cu_rows", cu_rows, None)
    batch = _batch_shape(left, right) if starts is None else ()
    padded = (1,) * (BATCH_AXES - len(batch)) + batch
    weights = padded if starts is None else (1, _group_count(left, right, starts))
    rows = take_factor(planner, left, padded, a_scale)
    columns = take_factor(planner, right, weights, b_scale, b_format, b_zero)
    if columns.group and left.dtype not in (F16, BF16):
        raise ArgumentError(f"4-bit integers, and scales for groups, need an 'a' of f16 or bf16, not {left.dtype}")
    if columns.group and rows.exponents:
        raise ArgumentError("'a_scale' may be e8m0 only if 'b' is a float with no scales for groups")
    columns = replace(columns, bias=_bias(planner, bias, weights, columns.lines))

    is_exact = left.dtype is I8 and bias is None and not (rows.is_scaled or columns.is_scaled)
    usual = I32 if is_exact else F16 if left.dtype.size == 1 else left.dtype
    c = _result(planner, out, out_dtype, usual, (*batch, rows.lines, columns.lines), fill=starts and 0)
    c = c.broadcast((*padded, *c.shape[-2:]))
    if estimate(rows.lines) <= SKINNY < estimate(columns.lines) and rows.is_plain and columns.is_plain and not starts:
        # A few rows are computed as a few columns, of c.T = b.T @ a.T, so both use the same builds.
        rows, columns, c = columns, rows, transposed(c)
    _launch(planner, rows, columns, c, starts, _choice(planner, rows, columns, starts, split_k))
    return planner.finish(c)


def _batch_shape(a: View, b: View) -> Shape:
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ArgumentError(f"the batch axes of 'a' {a.shape} and 'b' {b.shape} do not broadcast") from None


def _group_count(a: View, b: View, starts: View) -> int:
    if len(a.shape) != 2 or len(b.shape) != 3 or starts.shape != (b.shape[0] + 1,):
        raise ArgumentError(
            "with 'cu_rows' of G + 1 elements, 'a' is [M, K] and 'b' is [G, K, N]; "
            f"their shapes are {starts.shape}, {a.shape} and {b.shape}"
        )
    return b.shape[0]


def _bias(planner: Planner, bias: object, batch: Shape, columns: int) -> View | None:
    given = planner.optional("bias", bias, None, WIDE_FLOATS)
    if given and given.shape[-1:] != (columns,):
        raise ArgumentError(f"'bias' must end in one element for each of the {columns} columns, not {given.shape}")
    return given and given.broadcast((*batch, columns))


def _result(planner: Planner, out: object, out_dtype: object, usual: DType, shape: Shape, fill: int | None) -> View:
    allowed = [*FLOATS, *[I32] * (usual is I32)]
    asked = None if out_dtype is None else element_type("out_dtype", out_dtype, allowed)
    if out is None:
        return planner.make("out", asked or usual, shape, fill)
    c = planner.take("out", out, None, [asked] if asked else allowed)
    if c.shape != shape:
        raise ArgumentError(f"'out' must have the shape {shape}, not {c.shape}")
    return c


def _choice(planner: Planner, rows: Factor, columns: Factor, starts: View | None, split_k: int | None) -> Choice:
    asked = None if split_k is None else concrete(integer("split_k", split_k, 1, MOST_SPLITS))
    if starts and asked not in (None, 1):
        raise ArgumentError("ragged groups are not split along K; leave out 'split_k'")
    batch, width = math.prod(columns.data.shape[:BATCH_AXES]), estimate(columns.lines)
    product = Product(
        batch=coarse(batch, 1),
        # It is the rows that vary from call to call. If they are few, they may have become the columns.
        rows=coarse(estimate(rows.lines) // max(estimate(batch), 1) if starts else rows.lines),
        columns=concrete(width) if width > SKINNY else SKINNY,
        depth=coarse(rows.depth),
        dtype=rows.nibble or rows.data.dtype,
        has_blocks=rows.has_blocks or columns.has_blocks,
        is_aligned=all(estimate(x.data.shape[-1]) * x.data.dtype.size % VECTOR_BYTES == 0 for x in (rows, columns)),
        packed_bits=0 if rows.is_plain and columns.is_plain else 4 if columns.nibble else columns.data.dtype.bits,
        is_ragged=starts is not None,
    )
    return choose(product, 1 if starts else asked, planner.arch, planner.processors)


def _launch(planner: Planner, rows: Factor, columns: Factor, c: View, starts: View | None, choice: Choice) -> None:
    has_blocks = rows.has_blocks or columns.has_blocks
    blocks = cdiv(rows.depth, SCALE_BLOCK) if has_blocks else 1
    of_b = {
        "b": columns.data,
        "b_scales": columns.scales_for(blocks),
        "b_exponents": columns.exponents,
        "b_steps": columns.steps,
        "b_zeros": columns.zeros,
    }
    arguments: Arguments = {
        "a": rows.data,
        "c": c,
        "scale": real("a_scale * b_scale", rows.number * columns.number),
        "a_scales": rows.scales_for(blocks),
        "a_exponents": rows.exponents,
        "row_bias": rows.bias,
        "column_bias": columns.bias,
        "starts": starts,
        **{name: view and transposed(view) for name, view in of_b.items()},
    }
    # A skinny tensor gains little from its alignment, and each alignment would be another build.
    skinny = {"a": rows.depth, "b": rows.depth, "c": columns.lines, "parts": columns.lines}
    # Autotuning results are stored by the constants, so those that a call does not use are left out.
    optional = {"T": rows.nibble, "NIBBLE": columns.nibble, "GROUP": columns.group}
    constants = {
        "A_ROWS": rows.lines_per_scale,
        "B_COLUMNS": columns.lines_per_scale,
        "BLOCKS": has_blocks,
        **{name: value for name, value in optional.items() if value},
        "general": ("a_scales", "b_scales", *(name for name, side in skinny.items() if estimate(side) <= SKINNY)),
    }
    sums = I32 if c.dtype is I32 else F32
    if choice.splits > 1:
        arguments["parts"] = planner.make("parts", sums, (choice.splits, *c.shape))
    elif choice.text in ("narrow", "narrow_and_ragged"):
        # Room for no parts, so that one build serves whether it is split or not.
        arguments["parts"] = planner.make("parts", sums, (0, *c.shape), within=c.name)
    planner.launch("gemm", "gemm", choice.text, constants, arguments)
    if choice.splits > 1:
        is_narrow = estimate(columns.lines) <= SKINNY
        hints = {"general": ("parts", "c")} if is_narrow else {}
        adding = None if is_narrow else "long_rows"
        planner.launch("gemm", "sum_parts", adding, hints, {"parts": arguments["parts"], "c": c})
