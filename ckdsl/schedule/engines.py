"""What can move a tile from global to shared memory without passing it through registers."""

from __future__ import annotations

import math

from ckdsl.analysis.context import Context
from ckdsl.ir import affine
from ckdsl.ir.directives import Engine
from ckdsl.ir.nodes import Op, is_zero
from ckdsl.ir.ops import Load
from ckdsl.layout.direct import Runs
from ckdsl.schedule.gathers import find_boxes
from ckdsl.transforms.reload import can_reload


def choose_engine(op: Op, inner: int, waves: int, context: Context, is_whole: bool = True) -> tuple[Engine | None, str]:
    """The best engine for a tile whose axis `inner` is contiguous in shared memory, and why there is no better."""
    target = context.target
    if not target.direct_bytes:
        return None, f"{target.name} has no copy from global to shared memory"
    if not isinstance(op, Load):
        return None, "it is converted or rearranged on its way to shared memory"
    if len(op.result.shape) != 2 or not is_zero(op.operands[0]):
        return None, "only a load of two axes that fills with zeros can be copied"
    tensor, dense = op.tensor, context.dense_index(op)
    if dense is None:
        return None, f"its rows of '{tensor.name}' are not dense and 16-byte aligned"
    if dense.dim != inner:
        return None, "it is transposed on its way to shared memory"
    if not can_reload(op):
        return None, f"the kernel also writes '{tensor.name}'"
    # TMA clips a box only at its tensor's ends. Other rows can be zeroed afterwards, but not parts of rows.
    is_box = context.is_box(op) and affine.spans_axis(dense, tensor.shape[op.indices.index(dense)])
    if target.has_tma and (is_box or (is_whole and find_boxes(op, context))):
        return "tma", ""
    if context.vector_width(op) * tensor.dtype.size % target.direct_bytes:
        return None, f"its rows do not start and end at multiples of {target.direct_bytes} bytes"
    if context.fallback and not target.has_tma:
        padded = Runs.of(op.result.type, inner, target, waves).loading().extents
        if math.prod(padded) > 2 * op.result.type.elements:
            return None, "its buffer would be mostly padding, and shared memory is short"
    return "direct", _obstacle_to_tma(op, context) if target.has_tma else ""


def _obstacle_to_tma(op: Load, context: Context) -> str:
    if any(index.gathers for index in op.indices):
        return "it is a gather whose rows do not provably come in aligned runs of 8"
    return "its view is narrowed along its rows" if context.is_box(op) else "it is not two slices with a step of 1"
