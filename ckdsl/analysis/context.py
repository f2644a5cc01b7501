"""What every pass may ask about the build that it is part of."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ckdsl.ir import affine
from ckdsl.ir.directives import Schedule
from ckdsl.ir.host import Expr
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Atomic, Broadcast, Index, TensorAccess
from ckdsl.ir.variants import VECTOR_BYTES, Variant
from ckdsl.targets import Target

MOST_BOX_AXES = 5


@dataclass(frozen=True)
class Context:
    target: Target
    schedule: Schedule
    variant: Variant
    size_divisors: Mapping[Expr, int]
    # Rises when a kernel overflows shared memory. Level 1 drops extra stages and padding; 2 and up stage in slices.
    fallback: int = 0
    is_roomy: bool = True  # until the first overflow: tiles that no dot reads in place may be staged too

    def shared_budget(self, waves: int) -> int:
        """What one workgroup may take and still leave room for enough others."""
        return self.target.shared_bytes // max(1, self.target.resident_waves // waves)

    def dense_index(self, op: TensorAccess) -> Index | None:
        """The index along which an access runs through neighbouring elements, if there is one."""
        axis, indices = self.variant.get(op.tensor.name), op.indices
        if axis is None or (dense := indices[axis]).step != 1 or dense.gathers:
            return None
        others = indices[:axis] + indices[axis + 1 :]
        return None if any(dense.dim in varying_dims(index) for index in others) else dense

    def is_box(self, op: TensorAccess) -> bool:
        """Whether an access has the shape that TMA moves: two plain slices, which start at a multiple of 16 bytes."""
        indices, dense = op.indices, self.dense_index(op)
        return (
            dense is not None
            and len(indices) <= MOST_BOX_AXES
            and len(op.tile.shape) == 2
            and not any(index.gathers for index in indices)
            and sorted((index.dim, index.step) for index in indices if index.dim is not None) == [(0, 1), (1, 1)]
            and affine.divisor(dense.offset, self.size_divisors) * op.tile.dtype.size % VECTOR_BYTES == 0
        )

    def inner_dim(self, op: TensorAccess) -> int:
        """The tile axis along which an access's addresses are closest, or most likely to be."""
        indices, shape = op.indices, op.tile.shape
        dense = self.variant.get(op.tensor.name)
        ranked = [*(indices[dense : dense + 1] if dense is not None else []), *reversed(indices)]
        return next((dim for index in ranked for dim in varying_dims(index)[::-1] if shape[dim] > 1), len(shape) - 1)

    def vector_width(self, op: TensorAccess) -> int:
        """How many elements along `inner_dim` one lane may move at once: aligned, and all inside or all outside."""
        dense, tile = self.dense_index(op), op.tile
        if dense is None or dense.dim is None or tile.dtype.kind == "bool":
            return 1
        widest = VECTOR_BYTES
        if isinstance(op, Atomic):
            widest = self.target.atomic_bytes if op.only_adds and tile.dtype.is_float else tile.dtype.size
        edges = (affine.divisor(value, self.size_divisors) for value in (dense.offset, dense.lo, dense.hi))
        return math.gcd(widest // tile.dtype.size, tile.shape[dense.dim], *edges)


Pass = Callable[[Function, Context], Function]


def varying_dims(index: Index) -> list[int]:
    """The tile axes along which an index may change."""
    offset = index.offset
    dims = offset.op.dims if isinstance(offset.op, Broadcast) else range(len(offset.shape))
    return sorted({dim for dim in (*dims, index.dim) if dim is not None})
