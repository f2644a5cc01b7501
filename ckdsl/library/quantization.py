"""fp8: rounding to it, and the descales that attention takes with it."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from ckdsl.errors import ArgumentError, one_of
from ckdsl.ir.types import DTYPES, F32, I32, DType, cdiv
from ckdsl.library.function import LibraryFunction
from ckdsl.library.layouts import BATCH, GROUP, GROUP_STATISTICS, AxisOrder, Keys, take_starts
from ckdsl.library.options import Options
from ckdsl.library.planner import FP8, WIDE_FLOATS, Arguments, Planner, element_type, rank, real
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View
from ckdsl.targets import TARGETS

SCALE_BLOCK = 128  # as in attention.ckd
_POOL = AxisOrder("pages page Hk", (0, 2, 1))


@LibraryFunction
def quantize(
    x: Any,
    dtype: Any = None,
    *,
    per: str = "tensor",
    cu_seqlens: Any = None,
    arch: str | None = None,
    device: str = "auto",
) -> PlannedCall:
    """Rounds `x` to fp8, by default to the target's own e4m3, and gives (rounded, descale).

    There is one descale `per` "tensor", or for each head one per "block" of 128 tokens or per "page" of a pool.
    Blocks of [total, H, D] need `cu_seqlens`, and then each sequence's first block is a third result.
    """
    planner = Planner([x], arch, device, debug=False)
    one_of("granularity", per, ("tensor", "block", "page"))
    layout = _POOL if per == "page" else (GROUP if rank(x) == 3 else BATCH).renamed("H", "S")
    source = planner.take("x", x, f"{layout.axes} D", WIDE_FLOATS)
    if (cu_seqlens is not None) != (per == "block" and len(source.shape) == 3):
        raise ArgumentError("'cu_seqlens' goes with per='block' and an array [total, H, D], and those need it")
    starts = None if cu_seqlens is None else take_starts(planner, "cu_seqlens", cu_seqlens)
    narrow = native_fp8("e4m3", planner.arch) if dtype is None else element_type("dtype", dtype, FP8)
    rounded = planner.make("rounded", narrow, source.shape, None if starts is None else 0)

    entries, heads, tokens, _ = layout.rows(source).shape
    size, block_starts = SCALE_BLOCK, None
    if per == "page":
        size, descales = max(tokens, 1), planner.make("descale", F32, (entries, heads)).arranged(0, 1, None)
    elif starts is None:
        descales = planner.make("descale", F32, (entries, heads, cdiv(tokens, size)))
    else:
        blocks = tokens // size + starts.shape[0]
        descales = planner.make("descale", F32, (heads, blocks)).arranged(None, 0, 1)
        block_starts = planner.make("block_starts", I32, starts.shape)

    shared: Arguments = {"x": layout.rows(source), "size": size, "starts": starts}
    largest = float(ml_dtypes.finfo(narrow.numpy).max)  # type: ignore[no-untyped-call]
    measured: Arguments = {"largest": largest, "descales": descales, "block_starts": block_starts}
    planner.launch("quantize", "measure", None, {}, shared | measured)
    if per == "tensor":
        descale = planner.make("tensor_descale", F32, ())
        arguments: Arguments = {"descales": descales, "descale": descale}
        planner.launch("quantize", "widest", None, {"general": ("descales",)}, arguments)
        descales = descale.broadcast(descales.shape)
    planner.launch("quantize", "shrink", None, {}, shared | {"descales": descales, "y": layout.rows(rounded)})
    return planner.finish(rounded, descales, block_starts)


def native_fp8(name: str, arch: str) -> DType:
    """The kind of e4m3 or e5m2 that the target multiplies."""
    fnuz = DTYPES[f"{name}fnuz"]
    return fnuz if arch in TARGETS and any(unit.dtype is fnuz for unit in TARGETS[arch].instructions) else DTYPES[name]


def take_descale(planner: Planner, name: str, descale: object) -> View | float:
    """A number, or an array. One that holds a single number loses its axis."""
    if rank(descale) is None:
        return 1.0 if descale is None else real(name, descale)
    view = planner.take(name, descale, None, [F32])
    return view.arranged() if view.shape == (1,) else view


def descale_arguments(planner: Planner, options: Options, q: View, is_group: bool, keys: Keys) -> Arguments:
    """The scale and the descales. Numbers are folded together here, so that they need no memory on a GPU."""
    arguments: Arguments = {}
    numbers = dict.fromkeys("qkv", 1.0)
    for name, given in (("q", options.q_descale), ("k", options.k_descale), ("v", options.v_descale)):
        descale = take_descale(planner, f"{name}_descale", given)
        side = "q" if name == "q" else "k"
        if not isinstance(descale, View):
            numbers[name] = descale
        elif not descale.shape:
            arguments[f"{name}_descale"] = descale
        elif side == "k" and keys.page_size is not None:
            arguments[f"{name}_descales"] = planner.take(descale.name, given, "pages Hk", [F32]).arranged(0, 1, None)
        elif is_group:
            heads = "H" if side == "q" else "Hk"
            packed = planner.take(descale.name, given, f"{heads} blocks_{side}", [F32])
            arguments[f"{name}_descales"] = GROUP_STATISTICS.rows(packed)
            option = f"block_starts_{side}"
            if (starts := getattr(options, option)) is None:
                raise ArgumentError(f"with a descale for each block, '{option}' must give each sequence's first block")
            arguments[option] = take_starts(planner, option, starts)
        else:
            entries, heads_count, tokens, _ = (q if side == "q" else keys.k).shape
            if descale.shape != (expected := (entries, heads_count, cdiv(tokens, SCALE_BLOCK))):
                raise ArgumentError(
                    f"'{descale.name}' must be one number, or one for each {SCALE_BLOCK} tokens of each head, "
                    f"{expected}; its shape is {descale.shape}"
                )
            arguments[f"{name}_descales"] = descale
    for option in ("block_starts_q", "block_starts_k"):
        if getattr(options, option) is not None and option not in arguments:
            raise ArgumentError(f"'{option}' is only for packed sequences with a descale for each block")

    scale = max(q.shape[3], 1) ** -0.5 if options.scale is None else real("scale", options.scale)
    arguments["scale"] = real("scale * q_descale * k_descale", scale * numbers["q"] * numbers["k"])
    if options.out_scale is not None or (options.v_descale is not None and rank(options.v_descale) is None):
        out_scale = 1.0 if options.out_scale is None else real("out_scale", options.out_scale)
        arguments["out_scale"] = real("out_scale * v_descale", out_scale * numbers["v"])
    return arguments
