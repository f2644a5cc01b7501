"""Tensors of e2m1. The IR knows only their bytes, each of which holds two neighbours along the last axis."""

from __future__ import annotations

from dataclasses import replace

from ckdsl.frontend.checked import CheckedBuilder
from ckdsl.ir import affine
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Broadcast, Index
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import E2M1, U8, Shape


def load(b: CheckedBuilder, tensor: Tensor, indices: list[Index], shape: Shape) -> Value:
    *others, last = indices
    if (pairs := _whole_bytes(b, tensor, indices, shape)) is not None and last.dim is not None:
        narrow = (*shape[: last.dim], shape[last.dim] // 2, *shape[last.dim + 1 :])
        return b.bitcast(b.load(tensor, [*_spread(b, others, narrow), pairs], narrow), E2M1, last.dim)
    # Each element fetches its own byte, and picks its half.
    at = b.coordinates(last, shape)
    own = Index(b.apply("floordiv", at, 2), b.const(0), b.host(tensor.shape[-1]))
    shifted = b.apply(
        "shr", b.load(tensor, [*others, own], shape), b.cast(b.apply("mul", b.apply("and", at, 1), 4), U8)
    )
    code = b.apply("where", b.is_inside([last], shape), b.apply("and", shifted, 15), 0)
    return b.apply("bitcast", code, to=E2M1)


def store(b: CheckedBuilder, tensor: Tensor, indices: list[Index], tile: Value) -> None:
    *others, last = indices
    if (pairs := _whole_bytes(b, tensor, indices, tile.shape)) is None or last.dim is None:
        raise b.error(
            f"'{tensor.name}' has two e2m1 in each byte, so along its last axis a store takes a plain slice whose "
            "ends are known to be even, as in [k:k + 64] for k in range(0, K, 64)"
        )
    both = b.bitcast(tile, U8, last.dim)
    b.store(tensor, [*_spread(b, others, both.shape), pairs], both)


def _spread(b: CheckedBuilder, indices: list[Index], shape: Shape) -> list[Index]:
    """With their gathers over the tile of bytes. None of them varies along the sliced axis."""

    def spread(offsets: Value) -> Value:
        return b.broadcast(offsets.op.operands[0], shape, offsets.made_by(Broadcast).dims)

    return [replace(index, offset=spread(index.offset)) if index.gathers else index for index in indices]


def _whole_bytes(b: CheckedBuilder, tensor: Tensor, indices: list[Index], shape: Shape) -> Index | None:
    """The last index in bytes, if the access parts no byte."""
    last = indices[-1]
    if last.dim is None or last.step != 1 or shape[last.dim] % 2:
        return None
    ends = (last.offset, last.lo, last.hi)
    if any(affine.divisor(end, {tensor.packed or 0: 2}) % 2 for end in ends):
        return None
    offset, lo, hi = (b.apply("floordiv", end, 2) for end in ends)
    return replace(last, offset=offset, lo=lo, hi=hi)
