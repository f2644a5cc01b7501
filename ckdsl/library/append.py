"""Appending to a KV cache."""

from __future__ import annotations

from typing import Any

from ckdsl.errors import ArgumentError, one_of
from ckdsl.ir.types import F32, I32, I64
from ckdsl.library import masks
from ckdsl.library.function import LibraryFunction
from ckdsl.library.layouts import (
    BATCH,
    GROUP,
    ONE_TOKEN,
    AxisOrder,
    pool_arguments,
    take_pools,
    take_starts,
    take_table,
)
from ckdsl.library.planner import FLOATS, WIDE_FLOATS, Arguments, Planner, rank
from ckdsl.library.quantization import take_descale
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View

_IS_INTERLEAVED = {"inter": True, "interleaved": True, "half": False, "half_rotated": False}
_NO_ROPE = ("none", "no")
_GENERAL = ("table", "slots", "positions", "k_descales", "v_descales")


@LibraryFunction
def append_kv(
    k_new: Any,
    v_new: Any,
    k_pool: Any,
    v_pool: Any,
    block_table: Any = None,
    seqlens_k: Any = None,
    *,
    slot_mapping: Any = None,
    cu_seqlens: Any = None,
    kv_indptr: Any = None,
    cache_batch_idx: Any = None,
    rope: str | None = None,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    q: Any = None,
    mask: str | int | None = None,
    k_descale: Any = None,
    v_descale: Any = None,
    pipeline: str | None = None,
    arch: str | None = None,
    device: str = "auto",
    debug: bool = False,
) -> PlannedCall:
    """Writes new keys and values after the `seqlens_k` tokens that each sequence has. The lengths do not change.

    `k_new` is [B, Hk, S, D], or [B, Hk, D] for one token each, or [total, Hk, D] with `cu_seqlens` or `slot_mapping`.
    With `rope`, the new keys are rotated on their way, and so is `q`, in place.
    """
    planner = Planner([k_new, k_pool], arch, device, debug)
    one_of("pipeline for append_kv", "appendkv" if pipeline is None else pipeline, ["appendkv"])
    is_packed = cu_seqlens is not None or (slot_mapping is not None and rank(k_new) == 3)
    form = GROUP if is_packed else ONE_TOKEN if rank(k_new) == 3 else BATCH
    layout = form.renamed("Hk", "S")
    keys = layout.rows(planner.take("k_new", k_new, f"{layout.axes} D", FLOATS))
    values = planner.optional("v_new", v_new, f"{layout.axes} Dv", [keys.dtype])
    k, v = take_pools(planner, k_pool, v_pool)
    if (values is None) != (v is None):
        raise ArgumentError("'v_new' and 'v_pool' go together; leave both out for a cache of keys alone")
    if k.dtype is not keys.dtype and not k.dtype.size == 1 < keys.dtype.size:
        raise ArgumentError(f"'k_new' is {keys.dtype}, so 'k_pool' must be that or, for wider keys, fp8; not {k.dtype}")

    tokens: Arguments = {"starts": None if cu_seqlens is None else take_starts(planner, "cu_seqlens", cu_seqlens)}
    tokens["lengths"] = planner.optional_indices("seqlens_k", seqlens_k, "B")
    tokens["positions"] = _for_each_token(planner, "positions", positions, form)
    if slot_mapping is None:
        places = _places(planner, block_table, seqlens_k, kv_indptr, cache_batch_idx)
    elif any(other is not None for other in (block_table, kv_indptr, cache_batch_idx)):
        raise ArgumentError("'slot_mapping' says where every token goes, so it takes no table")
    elif not planner.sizes["page"]:
        raise ArgumentError("a page must hold at least one token")
    else:
        places = {"slots": _for_each_token(planner, "slot_mapping", slot_mapping, form, packed_axis="slots")}
        if is_packed and planner.sizes["slots"] > planner.sizes["S"]:
            raise ArgumentError(f"'slot_mapping' has {planner.sizes['slots']} slots, for {planner.sizes['S']} tokens")

    constants: dict[str, object] = {}
    if one_of("rope", "none" if rope is None else rope, [*_IS_INTERLEAVED, *_NO_ROPE]) in _NO_ROPE:
        if any(other is not None for other in (cos, sin, positions, q)):
            raise ArgumentError("'cos', 'sin', 'positions' and 'q' need rope='interleaved' or rope='half'")
    else:
        if positions is None and (seqlens_k is None or (is_packed and cu_seqlens is None)):
            raise ArgumentError("with 'slot_mapping', rope needs 'positions'")
        constants["INTERLEAVED"] = _IS_INTERLEAVED[str(rope)]
        tokens |= _angles(planner, keys, cos, sin)

    arguments = {"k_new": keys, "v_new": values and layout.rows(values), **pool_arguments(k, v), **tokens, **places}
    arguments |= _descales(planner, k.dtype is not keys.dtype, k_descale=k_descale, v_descale=v_descale)
    layout_constants = {"VECTORIZED": len(k.shape) == 5, "general": _GENERAL}
    planner.launch("append", "append", "appendkv", constants | layout_constants, arguments)
    if q is not None:
        # Queries of their own length take their positions from the cache's length alone.
        layout = form.renamed("H", "S" if is_packed or positions is not None else "Sq")
        queries = layout.rows(planner.take("q", q, f"{layout.axes} D", WIDE_FLOATS))
        arguments = tokens | {"q": queries, "stride": int(masks.is_a_mask(mask))}
        planner.launch("append", "rotate", None, constants | {"general": ("positions",)}, arguments)
    return planner.finish()


def _for_each_token(planner: Planner, name: str, given: object, form: AxisOrder, packed_axis: str = "S") -> View | None:
    """An array of integers with the axes of the new tokens, as [entries, tokens]."""
    axes, order = {BATCH: ("B S", (0, 1)), GROUP: (packed_axis, (None, 0)), ONE_TOKEN: ("B", (0, None))}[form]
    view = planner.optional(name, given, axes, [I32, I64])
    return view and view.arranged(*order)


def _places(planner: Planner, table: object, lengths: object, kv_indptr: object, cache_batch_idx: object) -> Arguments:
    if lengths is None:
        raise ArgumentError("append_kv needs 'seqlens_k', the lengths before the call, or else 'slot_mapping'")
    if table is not None and cache_batch_idx is not None:
        raise ArgumentError("'cache_batch_idx' picks a row of a dense cache, so it takes no 'block_table'")
    if table is not None or kv_indptr is not None:
        return take_table(planner, table, kv_indptr)
    if cache_batch_idx is not None:
        # A dense cache is a pool with one page for each sequence.
        return {"table": planner.indices("cache_batch_idx", cache_batch_idx, "B").arranged(0, None)}
    if planner.sizes["pages"] < planner.sizes["B"]:
        raise ArgumentError(f"with no 'block_table', the cache needs a row for each of {planner.sizes['B']} sequences")
    return {}


def _angles(planner: Planner, keys: View, cos: object, sin: object) -> Arguments:
    if cos is None or sin is None:
        raise ArgumentError("rope needs the tables 'cos' and 'sin', each [positions, rotary_dim / 2]")
    if keys.dtype.size == 1:
        raise ArgumentError(f"rope takes keys of 16 or 32 bits, not {keys.dtype}; an fp8 cache rounds them afterwards")
    cosines = planner.take("cos", cos, "positions rotary_dim/2", WIDE_FLOATS)
    if not 0 < 2 * cosines.shape[1] <= planner.sizes["D"]:
        raise ArgumentError(f"'cos' rotates {2 * cosines.shape[1]} channels, and a head has {planner.sizes['D']}")
    return {"cos": cosines, "sin": planner.take("sin", sin, "positions rotary_dim/2", [cosines.dtype])}


def _descales(planner: Planner, is_rounded: bool, **given: object) -> Arguments:
    arguments: Arguments = {}
    for name, value in given.items():
        if value is not None and not is_rounded:
            raise ArgumentError(f"'{name}' is for rounding wider keys and values into an fp8 cache")
        descale = take_descale(planner, name, value)
        if not isinstance(descale, View):
            if not descale:
                raise ArgumentError(f"'{name}' cannot be 0")
            arguments[name] = descale
        elif len(descale.shape) > 1:
            arguments[f"{name}s"] = planner.take(name, value, "pages Hk", [F32])
        else:
            arguments[f"{name}s"] = descale.broadcast((planner.sizes["pages"], planner.sizes["Hk"]))
    return arguments
