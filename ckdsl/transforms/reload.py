"""Loads another range of a tile along one axis, so that padding or slicing a loaded tile costs nothing."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from ckdsl.analysis.context import varying_dims
from ckdsl.ir.builder import Builder
from ckdsl.ir.directives import Staging
from ckdsl.ir.nodes import Op, Value, is_zero
from ckdsl.ir.ops import Broadcast, Load
from ckdsl.ir.types import Type
from ckdsl.ir.views import cut


def can_reload(op: Op) -> TypeGuard[Load]:
    """Whether a load gives the same tile at any later point."""
    return isinstance(op, Load) and not op.tensor.writable


def can_extend(op: Op, dim: int) -> TypeGuard[Load]:
    """Whether `reload` may reach past the tile's end, and will give zeros there."""
    if not can_reload(op) or not is_zero(op.operands[0]):
        return False
    along = [index for index in op.indices if dim in varying_dims(index)]
    return len(along) == 1 and not along[0].gathers and along[0].step > 0


def reload(b: Builder, load: Load, dim: int, start: int, extent: int, staging: Staging | None = None) -> Value:
    old = load.result.shape
    shape = (*old[:dim], extent, *old[dim + 1 :])
    indices = []
    for index in load.indices:
        offset, hi = index.offset, index.hi
        if index.gathers:
            offset = _cut_gather(b, offset, dim, start, shape)
        elif index.dim == dim:
            if start + extent > old[dim]:
                hi = b.apply("minimum", hi, b.apply("add", offset, index.step * old[dim]))
            offset = b.apply("add", offset, index.step * start)
        indices.append(replace(index, offset=offset, hi=hi))
    new = replace(load.with_operands(load.leading), staging=staging or load.staging)
    with b.located(load.span):
        result = b.access(new, indices, [Type(load.result.dtype, shape)]).result
    result.name = load.result.name
    return result


def _cut_gather(b: Builder, offsets: Value, dim: int, start: int, shape: tuple[int, ...]) -> Value:
    if not isinstance(offsets.op, Broadcast):
        return cut(b, offsets, dim, start, shape[dim])
    source, dims = offsets.op.operands[0], offsets.op.dims
    if dim in dims:
        source = cut(b, source, dims.index(dim), start, shape[dim])
    return b.broadcast(source, shape, dims)
