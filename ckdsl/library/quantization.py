"""fp8: rounding to it, and the descales that attention takes with it."""

from __future__ import annotations

from typing import Any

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
    measured: Arguments = {"largest": narrow.largest, "descales": descales, "block_starts": block_starts}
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
    return fnuz if arch in TARGETS and TARGETS[arch].multiplies(fnuz) else DTYPES[name]


def take_descale(planner: Planner, name: str, descale: object) -> View | float:
    """A number, or an array. One that holds a single number loses its axis."""
    if rank(descale) is None:
        return 1.0 if descale is None else real(name, descale)
    view = planner.take(name, descale, None, [F32])
    return view.arranged() if view.shape == (1,) else view


def descale_arguments(
    planner: Planner, options: Options, q: View, is_group: bool, keys: Keys
) -> tuple[dict[str, object], Arguments]:
    """The scale and the descales, with their constants. Numbers are folded together, and so need no memory on a GPU."""
    constants: dict[str, object] = {}
    arguments: Arguments = {}
    numbers = dict.fromkeys("qkv", 1.0)
    for name, given in (("q", options.q_descale), ("k", options.k_descale), ("v", options.v_descale)):
        descale = take_descale(planner, f"{name}_descale", given)
        side, heads = ("q", "H") if name == "q" else ("k", "Hk")
        is_paged, starts = side == "k" and keys.page_size is not None, getattr(options, f"block_starts_{side}")
        is_packed = is_group and not is_paged
        if not isinstance(descale, View):
            numbers[name] = descale
        elif not (axes := len(descale.shape)):
            arguments[f"{name}_descale"] = descale
        elif axes == 4 - is_packed:
            layout = _POOL if is_paged else GROUP if is_packed else BATCH
            arguments[f"{name}_descales"] = _for_each_token(descale, layout, q if side == "q" else keys.k)
            constants[f"{name.upper()}_EACH"] = True
        elif axes == 1 or (axes == 3 if is_paged else axes == 2 and starts is None):
            arguments[f"{name}_head_descales"] = _for_each_head(planner, descale, heads, is_packed)
        elif is_paged:
            arguments[f"{name}_descales"] = planner.take(descale.name, given, "pages Hk", [F32]).arranged(0, 1, None)
        elif is_packed:
            packed = planner.take(descale.name, given, f"{heads} blocks_{side}", [F32])
            arguments[f"{name}_descales"] = GROUP_STATISTICS.rows(packed)
            arguments[f"block_starts_{side}"] = take_starts(planner, f"block_starts_{side}", starts)
        else:
            entries, heads_count, tokens, _ = (q if side == "q" else keys.k).shape
            if descale.shape != (expected := (entries, heads_count, cdiv(tokens, SCALE_BLOCK))):
                raise ArgumentError(
                    f"'{descale.name}' has the shape {descale.shape}; with blocks it must hold one for each "
                    f"{SCALE_BLOCK} tokens of each head, {expected}"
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
    return constants, arguments


def _for_each_head(planner: Planner, descale: View, heads: str, is_packed: bool) -> View:
    """As [B, heads]. Queries may have one for each KV head."""
    batch, counts = planner.sizes["B"], (planner.sizes[heads], planner.sizes["Hk"])
    for count in counts:
        if descale.shape in ((count,), (batch, count), (batch, count, 1)):
            return descale.arranged(*range(min(len(descale.shape), 2))).broadcast((batch, count))
    hint = f". With one for each block, 'block_starts_{'q' if heads == 'H' else 'k'}' must give each sequence's first"
    raise ArgumentError(
        f"'{descale.name}' has the shape {descale.shape}; one for each head is [{counts[0]}], or "
        f"[{batch}, {counts[0]}] with each sequence's own{hint * is_packed}"
    )


def _for_each_token(descale: View, layout: AxisOrder, tensor: View) -> View:
    """As [entries, heads, tokens]. The caller's is shaped like its tensor, with one channel."""
    rows = layout.rows(descale)
    tokens = tensor.shape[3 if len(tensor.shape) == 5 else 2]  # of a vectorized pool
    if rows.shape != (*tensor.shape[:2], tokens, 1):
        raise ArgumentError(
            f"'{descale.name}' has the shape {descale.shape}; one for each token has its tensor's shape, with a last "
            "axis of 1"
        )
    return rows.arranged(0, 1, 2)
