"""Plans attention forward, whatever the layout of its queries and its keys."""

from __future__ import annotations

import math
from functools import partial
from numbers import Integral

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import BF16, DTYPES, F32, U8, DType, Shape, cdiv, round_up
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library import masks, pipelines, scores
from ckdsl.library.blocks import take_blocks
from ckdsl.library.layouts import GROUP_STATISTICS, AxisOrder, Keys, pool_arguments, take_lengths
from ckdsl.library.options import Options
from ckdsl.library.planner import FLOATS, Arguments, Planner, element_type, flag, integer
from ckdsl.library.quantization import descale_arguments
from ckdsl.library.work_list import PARTIAL_EXTRAS, SEGMENT, launch_listed
from ckdsl.runtime.aliasing import is_gapless
from ckdsl.runtime.arrays import is_array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import estimate
from ckdsl.targets import architecture_of

TRANSPOSE_ROWS = 256  # fp8 values that so many rows read are worth transposing first
_FOR_COMBINE = ("starts_q", "lengths_q", "skip_up_to", "sink_logits")
_HEAVY = ("bias", "slopes", "softcap", "drop_rate", "q_descales", "k_descales", "v_descales")  # on registers
# Small tensors whose alignment follows the lengths, and is not worth a build.
_GENERAL = (
    *("lse", "table", "randval", "blocks", "key_indices"),
    *(f"{x}_{kind}" for kind in ("descales", "head_descales") for x in "qkv"),
)
# Each of these would let a row's bits depend on something other than the row.
_NOT_INVARIANT = ("dropout", "pipeline", "tile", "pack_heads", "num_splits", "workspace")


def plan_forward(
    planner: Planner, options: Options, q: View, layout: AxisOrder, starts_q: View | None, keys: Keys
) -> PlannedCall:
    """`q` has the caller's axes, which `layout` names. With `starts_q`, its sequences lie end to end."""
    q, is_group = layout.rows(q), starts_q is not None
    check_operands(planner, q, keys)
    skip = options.skip_min_seqlen_q
    if skip is not None and not is_group:
        raise ArgumentError("'skip_min_seqlen_q' is for packed sequences, which 'cu_seqlens_q' describes")
    is_latent, has_exact_keys = _is_latent(planner, keys), not is_group and keys.page_size is None
    constants, arguments = scores.user_functions(planner, options)
    arguments |= {
        "q": q,
        "starts_q": starts_q,
        "lengths_q": take_lengths(planner, "seqlens_q", options.seqlens_q),
        "skip_up_to": None if skip is None else integer("skip_min_seqlen_q", skip),
        **keys.arguments,
        **scores.score_arguments(planner, options, q.shape[:3], keys.capacity, has_exact_keys),
        **scores.dropout_arguments(planner, options),
    }
    granularities, descales = descale_arguments(planner, options, q, is_group, keys)
    constants, arguments = constants | granularities, arguments | descales
    is_square = partial(masks.is_square, planner, arguments, q.shape[2], keys.capacity if has_exact_keys else None)
    arguments |= masks.band(options.mask, options.window, options.sink_tokens, is_square)
    results = _results(planner, options, q.dtype, layout, keys, is_group)
    randval = results.pop("randval", None)

    sparsity, lists = _sparsity(planner, options, q, layout, keys, arguments, has_exact_keys)
    constants, arguments = constants | sparsity | _invariance(options, arguments, keys), arguments | lists

    if has_exact_keys and arguments["lengths_q"] is None and arguments.get("lengths_k") is None:
        keys = keys.first(masks.keys_seen(arguments, q.shape[2], keys.capacity)[1])
    arguments |= pool_arguments(keys.k, None if is_latent else keys.v)
    # Values with a descale for each token are multiplied in bf16, which needs no transpose.
    may_transpose = not (is_latent or lists or options.batch_invariant or "V_EACH" in constants)
    problem = _problem(planner, options, q, keys, arguments, may_transpose)
    constants |= {"general": _GENERAL, "DV": problem.value_size}
    constants |= {"PAGE": keys.page_size, "VECTORIZED": keys.is_vectorized, "LATENT": is_latent}
    arguments["randval"] = randval
    if problem.transposes_values:
        constants["TURNED"] = True
        arguments |= {"v": None, "v_turned": _transposed_values(planner, keys.v)}
    choice = pipelines.choose(problem, options, planner.arch, planner.processors)
    constants |= choice.constants
    if options.batch_invariant:
        units = planner.sizes["Hk" if choice.constants["PACK"] else "H"]
        shape = (q.shape[0], units, 0 if lists else q.shape[2] * (q.shape[1] // units))
        arguments["running"] = planner.make("running", F32, (*shape, problem.value_size + PARTIAL_EXTRAS))

    if choice.is_listed and planner.sizes["B"]:
        launch_listed(planner, choice, constants, arguments | results, keys.capacity)
        return planner.finish(*results.values(), randval)
    partials = _partials(planner, options, choice.splits, (*q.shape[:3], problem.value_size + PARTIAL_EXTRAS))
    if partials is None:
        planner.launch("attention", "attention", choice.schedule, constants, arguments | results)
    else:
        final = {name: arguments.get(name) for name in _FOR_COMBINE} | results | {"partials": partials}
        arguments |= {"partials": partials, "sink_logits": None}
        planner.launch("attention", "attention", choice.schedule, constants | {"SPLIT": True}, arguments)
        schedule = pipelines.combining_schedule(problem, partials.shape[0], planner.processors)
        planner.launch("attention", "combine", schedule, {"general": ("lse",)}, final)
    return planner.finish(*results.values(), randval)


def _sparsity(
    planner: Planner, options: Options, q: View, layout: AxisOrder, keys: Keys, given: Arguments, has_exact_keys: bool
) -> tuple[dict[str, object], Arguments]:
    if given["sink_tokens"] is not None and (options.key_indices is not None or options.block_size is not None):
        raise ArgumentError("'sink_tokens' does not go with a block mask or 'key_indices', which can list those keys")
    if options.key_indices is not None:
        has_blocks = keys.page_size is None and any(
            isinstance(x := given.get(name), View) and x.shape[2] != keys.k.shape[2]
            for name in ("k_descales", "v_descales")
        )
        obstacles = {
            "a block mask": options.block_size is not None,
            "dropout": "drop_rate" in given,
            "vectorized pools": keys.is_vectorized,
            "descales for blocks of keys": has_blocks,
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise ArgumentError(f"'key_indices' does not go with {obstacle}")
        tokens = layout.without_heads()
        indices = tokens.rows(planner.indices("key_indices", options.key_indices, f"{tokens.axes} listed_keys"))
        return {}, {"key_indices": indices.arranged(0, 2, 3)}
    if options.block_size is None:
        return {}, {}
    queries = None if given["starts_q"] or given["lengths_q"] else q.shape[2]
    length = keys.capacity if has_exact_keys and not given.get("lengths_k") else None
    by_rows, _, block = take_blocks(planner, options, queries, length)
    return {"BLOCK": block}, {"blocks": by_rows}


def _invariance(options: Options, arguments: Arguments, keys: Keys) -> dict[str, object]:
    if not flag("batch_invariant", options.batch_invariant):
        return {}
    for name in _NOT_INVARIANT:
        if is_array(value := getattr(options, name)) or (value is not None and (value or name == "pack_heads")):
            raise ArgumentError(f"'batch_invariant' does not go with '{name}'")
    if arguments.get("v_descales") and keys.v.dtype is DTYPES["f16"]:
        raise ArgumentError("'batch_invariant' takes only one descale for each head of f16 values")
    return {"SEGMENT": SEGMENT}


def check_operands(planner: Planner, q: View, keys: Keys) -> None:
    heads, kv_heads = planner.sizes["H"], planner.sizes["Hk"]
    if not kv_heads or heads % kv_heads:
        raise ArgumentError(f"query heads must be a multiple of KV heads, but there are {heads} and {kv_heads}")
    if not planner.sizes["D"] or not planner.sizes["Dv"]:
        raise ArgumentError("a head size cannot be 0")
    if keys.k.dtype is not q.dtype and not keys.k.dtype.size == 1 < q.dtype.size:
        raise ArgumentError(
            f"'q' is {q.dtype} and '{keys.k.name}' is {keys.k.dtype}; "
            "they must be of one type, unless the keys are fp8 and the queries are wider"
        )


def _is_latent(planner: Planner, keys: Keys) -> bool:
    """Whether the values are the keys' first channels, so that one read serves for both."""
    k, v = planner.arrays[keys.k.name], planner.arrays[keys.v.name]
    is_narrower = not keys.is_vectorized and v.shape[-1] < k.shape[-1]
    return is_narrower and (k.address, k.gpu, k.strides) == (v.address, v.gpu, v.strides)


def _gains_by_transposing(
    planner: Planner, options: Options, q: View, queries: int, keys: Keys, arguments: Arguments
) -> bool:
    """Whether to run turning.ckd first. It takes memory that a workspace has not promised, and every value: so each
    must be one that some row sees."""
    is_hopper = architecture_of(planner.arch) == "Hopper"
    if not is_hopper or q.dtype.size != 1 or options.pipeline is not None or options.workspace is not None:
        return False
    limits = [keys.page_size, options.keys_fn, options.seqlens_q, *keys.arguments.values()]
    is_whole = all(limit is None for limit in limits) and masks.keys_seen(arguments, q.shape[2], keys.capacity)[0] == 0
    return is_whole and estimate(queries * planner.sizes["H"] // planner.sizes["Hk"]) >= TRANSPOSE_ROWS


def _transposed_values(planner: Planner, v: View) -> View:
    entries, heads, tokens, size = v.shape
    turned = planner.make("turned", v.dtype, (entries, heads, size, round_up(tokens, VECTOR_BYTES)))
    planner.launch("turning", "turn_values", None, {}, {"v": v, "turned": turned})
    return turned


def _results(
    planner: Planner, options: Options, dtype: DType, layout: AxisOrder, keys: Keys, is_group: bool
) -> dict[str, View]:
    """Where the kernel may leave rows alone, a new array shows them as rows that see nothing."""
    statistics = GROUP_STATISTICS.renamed("H", "total_q") if is_group else layout
    has_gaps = is_group or options.seqlens_q is not None
    if options.out_dtype is not None:
        dtype = element_type("out_dtype", options.out_dtype, FLOATS)
    elif options.out is not None:
        dtype = planner.take("out", options.out, None, FLOATS).dtype
    elif dtype.size == 1:
        dtype = BF16
    out = planner.output("out", options.out, f"{layout.axes} Dv", dtype, 0.0 if has_gaps else None)
    results = {"o": layout.rows(out)}
    if flag("return_lse", options.return_lse) or options.lse is not None:
        lse = planner.output("lse", options.lse, statistics.axes, F32, -math.inf if has_gaps else None)
        results["lse"] = statistics.rows(lse)
    given = options.store_randval if is_array(options.store_randval) else None
    if given is not None or flag("store_randval", options.store_randval):
        if given is None and "Sk" not in planner.sizes:
            planner.sizes["Sk"] = _hint("max_seqlen_k", options.max_seqlen_k, keys.capacity)
        results["randval"] = statistics.rows(planner.output("store_randval", given, f"{statistics.axes} Sk", U8, 0))
    return results


def _hint(name: str, given: object, otherwise: int) -> int:
    return otherwise if given is None else integer(name, given)


def _problem(
    planner: Planner, options: Options, q: View, keys: Keys, arguments: Arguments, may_transpose: bool
) -> pipelines.AttentionShape:
    sizes = {name: estimate(size) for name, size in planner.sizes.items()}
    mean = cdiv(estimate(q.shape[0] * q.shape[2]), max(sizes["B"], 1))
    queries = _hint("max_seqlen_q", options.max_seqlen_q, mean)
    length = _hint("max_seqlen_k", options.max_seqlen_k, estimate(keys.typical))
    left, right = arguments["left"], arguments["right"]
    band = left + 1 + right if isinstance(left, Integral) and isinstance(right, Integral) else None
    if band is not None:
        length = min(length, band + queries - 1)
    length, tokens = sizes.get("listed_keys", length), estimate(q.shape[2])
    transposes_values = may_transpose and _gains_by_transposing(planner, options, q, queries, keys, arguments)
    is_ragged = any(arguments.get(name) for name in ("starts_k", "lengths_k", "table"))
    extras = sum(x is not None for x in (options.score_fn, options.mask_fn, *map(arguments.get, _HEAVY)))
    extras += arguments.get("softcap") is not None
    return pipelines.AttentionShape(
        dtype=q.dtype,
        size=int(sizes["D"]),
        value_size=int(sizes["Dv"]),
        batch=sizes["B"],
        heads=sizes["H"],
        kv_heads=sizes["Hk"],
        queries=queries,
        keys=length,
        page_size=keys.page_size and int(keys.page_size),
        has_dropout="drop_rate" in arguments,
        mask_edges=(left is not None) + (right is not None),
        band=band,
        is_plain=(keys.k.dtype.size == 2 or transposes_values) and not extras,
        extras=extras,
        transposes_values=transposes_values,
        kv_dtype=keys.k.dtype,
        mean_queries=mean,
        most_queries=_hint(
            "max_seqlen_q", options.max_seqlen_q, tokens - sizes["B"] + 1 if arguments["starts_q"] else tokens
        ),
        most_keys=_hint("max_seqlen_k", options.max_seqlen_k, estimate(keys.capacity)),
        is_ragged=is_ragged and not masks.is_square(planner, arguments, 0, None),
        block=options.block_size,
        block_heads=sizes.get("mask_H", 1),
        is_latent=arguments.get("v") is None and not keys.is_vectorized,
        lists_keys=options.key_indices is not None,
    )


def _partials(planner: Planner, options: Options, splits: int, shape: Shape) -> View | None:
    """Room for the results of each split, if there is more than one. An automatic count shrinks to fit a workspace."""
    if options.workspace is None:
        return planner.make("partials", F32, (splits, *shape)) if splits > 1 else None
    workspace = planner.take("workspace", options.workspace, None, DTYPES.values())
    array = planner.arrays["workspace"]
    if not (is_gapless(array) or 0 in array.shape) or min(array.strides, default=0) < 0 or array.address % VECTOR_BYTES:
        raise ArgumentError(f"'workspace' must be contiguous, and aligned to {VECTOR_BYTES} bytes")
    if not array.writable:
        raise ArgumentError("'workspace' is written, but the array is read-only")
    room, each = math.prod(workspace.shape) * workspace.dtype.size, math.prod(shape) * F32.size
    if splits > 1 and splits * each > room:
        if options.num_splits:
            raise ArgumentError(f"'workspace' has {room} bytes, and {splits} splits need {splits * each}")
        splits = room // each
    return planner.make("partials", F32, (splits, *shape), within="workspace") if splits > 1 else None
