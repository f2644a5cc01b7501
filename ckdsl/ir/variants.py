"""Stride and alignment variants: what a build may assume about each tensor.

A tensor is *dense* along its last or second-to-last axis, or else *general*. A dense tensor has stride 1 along that
axis; its address, its other strides and that axis's extent (unless it is a constant) are multiples of 16 bytes; rows
of one tile do not overlap; and no tile spans 2 GiB. Nothing is assumed about a general tensor.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from ckdsl.ir.host import Expr
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import TensorAccess
from ckdsl.ir.signature import Signature, Tensor
from ckdsl.ir.types import round_up

VECTOR_BYTES = 16
# Layouts pad a tile, and its padding has addresses too.
PADDING_ALLOWANCE = 256

# For each tensor, its dense axis, or None if it is general.
Variant = Mapping[str, int | None]
# For each tensor that is accessed in tiles and may be dense: the most that one tile spans along each of its axes.
TileExtents = Mapping[str, tuple[int, ...]]


def usual_variant(signature: Signature) -> Variant:
    """The variant of contiguous arrays with round sizes."""

    def dense_axis(tensor: Tensor) -> int | None:
        if not tensor.shape:
            return None
        last = tensor.shape[-1]
        ragged_rows = len(tensor.shape) > 1 and isinstance(last, int) and last * tensor.dtype.size % VECTOR_BYTES
        return None if ragged_rows else len(tensor.shape) - 1

    return {name: dense_axis(tensor) for name, tensor in signature.tensors.items()}


def size_divisors(signature: Signature, variant: Variant) -> dict[Expr, int]:
    """What the variant and the kernel's `require`s guarantee to divide run-time numbers."""
    divisors: dict[Expr, int] = {}

    def learn(expr: Expr, divisor: int) -> None:
        if isinstance(expr, str | tuple):
            divisors[expr] = math.lcm(divisors.get(expr, 1), divisor)
        match expr:
            case ("mul", int(factor), other) | ("mul", other, int(factor)):
                learn(other, divisor // math.gcd(divisor, factor))

    def assume(condition: Expr) -> None:
        match condition:
            case ("eq", ("mod", expr, int(divisor)), 0) if divisor > 0:
                learn(expr, divisor)
            case ("and", first, second) | ("where", first, second, False):
                assume(first)
                assume(second)

    for name, tensor in signature.tensors.items():
        if (axis := variant.get(name)) is not None:
            learn(tensor.shape[axis], VECTOR_BYTES // tensor.dtype.size)
    for requirement in signature.requirements:
        assume(requirement.condition)
    return divisors


def tile_extents(function: Function, general: Collection[str] = ()) -> TileExtents:
    found: dict[str, list[int]] = {}
    for op in function.body.find(TensorAccess):
        if op.tensor.name not in general and (shape := op.tile.shape):
            extents = found.setdefault(op.tensor.name, [0] * len(op.axes))
            for axis, index in enumerate(op.indices):
                if index.dim is not None:
                    extents[axis] = max(extents[axis], abs(index.step) * (2 * shape[index.dim] + PADDING_ALLOWANCE))
    return {name: tuple(extents) for name, extents in found.items()}


def classify(
    tensor: Tensor, extents: Sequence[int] | None, address: int, shape: Sequence[int], strides: Sequence[int]
) -> tuple[int | None, tuple[int, ...]]:
    """An array's dense axis or None, and the strides to pass to the kernel. Strides count elements."""
    vector = VECTOR_BYTES // tensor.dtype.size
    if extents is None or (address % VECTOR_BYTES and 0 not in shape):
        return None, tuple(strides)
    for axis in reversed(range(len(shape))[-2:]):
        # No address depends on the stride of a unit axis or of an empty tensor, so lengths alone change nothing.
        pitch = round_up(max(shape[axis], 1), vector)
        chosen = [
            stride if extent > 1 and 0 not in shape else 1 if other == axis else pitch
            for other, (extent, stride) in enumerate(zip(shape, strides, strict=True))
        ]
        others = [(chosen[other], extents[other]) for other in range(len(shape)) if other != axis]
        if (
            chosen[axis] == 1
            and (isinstance(tensor.shape[axis], int) or shape[axis] % vector == 0)
            and all(stride % vector == 0 and stride >= (shape[axis] if span else 0) for stride, span in others)
            and sum(stride * span for stride, span in zip(chosen, extents, strict=True)) * tensor.dtype.size < 2**31
        ):
            return axis, tuple(chosen)
    return None, tuple(strides)
