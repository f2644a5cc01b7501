"""How an access's indices change from one iteration of a loop to the next: by a fixed step, or by a lookup."""

from __future__ import annotations

from ckdsl.ir import affine
from ckdsl.ir.ops import Access, For
from ckdsl.ir.rewrite import varying


def sliding_axis(access: Access, loop: For) -> int | None:
    """An axis with steady bounds, along which each iteration's tile lies a fixed way past the end of the last one's."""
    iteration, changing = loop.body.args[0], varying(loop)
    for axis, index in enumerate(access.indices):
        if index.dim is not None and index.step == 1 and not index.gathers:
            terms = affine.scalar(index.offset).scalars
            is_steady = changing.isdisjoint({*terms, index.lo, index.hi} - {iteration})
            if is_steady and terms.get(iteration, 0) >= access.tile.shape[index.dim]:
                return axis
    return None


def indirect_axes(access: Access, loop: For) -> list[int]:
    """Those whose scalar index changes by no fixed step, as a page's number does."""
    changing = varying(loop) - {loop.body.args[0]}
    return [
        axis
        for axis, index in enumerate(access.indices)
        if index.dim is None and not index.gathers and not changing.isdisjoint(affine.scalar(index.offset).scalars)
    ]
