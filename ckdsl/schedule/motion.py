"""How an access moves through its tensor from one trip of a loop to the next."""

from __future__ import annotations

from ckdsl.ir import affine
from ckdsl.ir.access import accessed, indices_of
from ckdsl.ir.nodes import Op
from ckdsl.ir.rewrite import varying


def sliding_axis(access: Op, loop: Op) -> int | None:
    """An axis with steady bounds, along which each trip's tile lies a fixed way past the end of the last one's."""
    trip, changing = loop.blocks[0].args[0], varying(loop)
    for axis, index in enumerate(indices_of(access)):
        if index.dim is not None and index.step == 1 and not index.gathers:
            terms = affine.scalar(index.offset).scalars
            is_steady = changing.isdisjoint({*terms, index.lo, index.hi} - {trip})
            if is_steady and terms.get(trip, 0) >= accessed(access).shape[index.dim]:
                return axis
    return None


def hopping_axes(access: Op, loop: Op) -> list[int]:
    """Those whose scalar index changes by no fixed step, as a page's number does."""
    changing = varying(loop) - {loop.blocks[0].args[0]}
    return [
        axis
        for axis, index in enumerate(indices_of(access))
        if index.dim is None and not index.gathers and not changing.isdisjoint(affine.scalar(index.offset).scalars)
    ]
