"""Merging partial results of attention."""

from __future__ import annotations

from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import F32
from ckdsl.library.function import LibraryFunction
from ckdsl.library.layouts import BATCH, GROUP, GROUP_STATISTICS, AxisOrder
from ckdsl.library.planner import WIDE_FLOATS, Planner, flag, rank
from ckdsl.runtime.execute import PlannedCall

_BATCH = BATCH.renamed("H", "S")
_PACKED = GROUP.renamed("H", "total"), GROUP_STATISTICS.renamed("H", "total")
_ONE_TOKEN = AxisOrder("B H", (None, 0, 1))  # its heads make a tile's rows


@LibraryFunction
def merge_attention(
    o1: Any,
    lse1: Any,
    o2: Any,
    lse2: Any,
    *,
    packed: bool | None = None,
    out: Any = None,
    lse: Any = None,
    arch: str | None = None,
    device: str = "auto",
) -> PlannedCall:
    """(o, lse) of attention over the keys of both, from two results for the same queries and disjoint keys.

    With three axes, `packed` says whether they are [total, H, Dv] and [H, total], or [B, H, Dv] and [B, H]. It is
    needed only where the shapes cannot tell.
    """
    planner = Planner([o1, o2], arch, device, debug=False)
    outputs, sums = _layouts(planner, o1, lse1, packed)
    first = planner.take("o1", o1, f"{outputs.axes} Dv", WIDE_FLOATS)
    if not planner.sizes["Dv"]:
        raise ArgumentError("a head size cannot be 0")
    arguments = {
        "o1": outputs.rows(first),
        "lse1": sums.rows(planner.take("lse1", lse1, sums.axes, [F32])),
        "o2": outputs.rows(planner.take("o2", o2, f"{outputs.axes} Dv", WIDE_FLOATS)),
        "lse2": sums.rows(planner.take("lse2", lse2, sums.axes, [F32])),
        "o": outputs.rows(
            planner.optional("out", out, f"{outputs.axes} Dv", WIDE_FLOATS)
            or planner.make("out", first.dtype, first.shape)
        ),
        "lse": sums.rows(planner.output("lse", lse, sums.axes, F32)),
    }
    planner.launch("merge", "merge", None, {"general": ("lse1", "lse2", "lse")}, {**arguments})
    return planner.finish(arguments["o"], arguments["lse"])


def _layouts(planner: Planner, o: object, lse: object, packed: bool | None) -> tuple[AxisOrder, AxisOrder]:
    """Of the outputs, and of their log-sum-exps."""
    if packed is not None:
        return _PACKED if flag("packed", packed) else (_ONE_TOKEN,) * 2 if rank(o) == 3 else (_BATCH, _BATCH)
    if rank(o) != 3:
        return _BATCH, _BATCH
    rows, heads, _ = planner.take("o1", o, None, WIDE_FLOATS).shape
    if rows == heads > 1:
        raise ArgumentError(
            f"'o1' has {rows} rows and as many heads, so 'lse1' could be [H, total] or [B, H]; "
            "pass packed=True for the first, or packed=False"
        )
    return (_ONE_TOKEN, _ONE_TOKEN) if planner.take("lse1", lse, None, [F32]).shape == (rows, heads) else _PACKED
