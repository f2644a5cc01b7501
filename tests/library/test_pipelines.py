"""Each pipeline is right, and has the structure that its name promises."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Copy, Dot, For, TensorAccess, Write
from ckdsl.ir.views import buffer_of, views_of
from support import AMD, BF16, F16, F32, needs_hopper, normal, only_on

from .features import combined
from .reference import E4M3, E4M3FNUZ, E5M2
from .scenarios import Scenario

ANYWHERE = ["qr", "qr_async", "qs", "qr_nwarp_sshuffle", "splitkv", "qr_pagedkv", "batch_prefill_async"]
FITTING = dict.fromkeys(AMD, ANYWHERE) | {"sm_90": [*ANYWHERE, "qr_async_trload"]}
FITTING["gfx950"] = FITTING["cpu"] = [*ANYWHERE, "qr_async_trload", "v3"]
BUILT_BY_DEFAULT = {
    "qr": "gfx942",
    "qr_async": "gfx942",
    "qr_async_trload": "gfx950",
    "v3": "gfx950",
    "qr_nwarp_sshuffle": "gfx1100",
    "batch_prefill_async": "gfx942",
}


def scenario(pipeline, **changes):
    is_paged = pipeline in ("qr_pagedkv", "batch_prefill_async")
    fields = {"size": 128, "dtype": BF16, "heads": 2, "kv_heads": 1, "mask": "bottom_right", "lse": False}
    fields |= {"queries": (150, 40), "keys": (290, 70), "page": 32 if is_paged else None}
    return Scenario(**fields | changes, options={"pipeline": pipeline})


def runs():
    for arch, pipelines in FITTING.items():
        for pipeline in pipelines:
            is_slow = arch in AMD and BUILT_BY_DEFAULT.get(pipeline) != arch
            yield pytest.param(arch, pipeline, marks=[needs_hopper] * (arch == "sm_90") + [pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("arch", "pipeline"), list(runs()))
def test_each_pipeline(arch, pipeline):
    scenario(pipeline).check(arch)
    scenario(pipeline, queries=(40, 20), keys=(0, 17)).check(arch)


@pytest.mark.parametrize(
    ("arch", "pipeline"),
    [
        ("gfx1201", "qr_async"),
        *(("gfx1100", x) for x in ANYWHERE),
        *(pytest.param("sm_90", x, marks=needs_hopper) for x in ANYWHERE),
    ],
)
@pytest.mark.slow
def test_f32_without_a_matrix_instruction(arch, pipeline):
    scenario(pipeline, dtype=F32, queries=(40, 9), keys=(70, 33)).check(arch)


@needs_hopper
@pytest.mark.parametrize("pipeline", FITTING["sm_90"])
@pytest.mark.parametrize(
    "features",
    [
        ("gaps", "sink tokens", "bias", "dropout"),
        ("decode", "sglang", "softcap", "mask_fn"),
        ("vllm", "fp8 cache", "splits", "alibi"),
        ("vectorized", "varlen", "sink logits"),
        ("latent", "vllm", "decode"),
        ("odd sizes", "bshd"),
    ],
    ids=" + ".join,
)
def test_pipelines_with_features(pipeline, features):
    wanted = combined(*features)
    if pipeline in ("qr_pagedkv", "batch_prefill_async") and not wanted.page:
        wanted = combined(*features, page=48)
    wanted.check("sm_90", pipeline=pipeline)


def lowered(arch, pipeline, **changes):
    kernel = scenario(pipeline, **changes).kernels(arch)[0]
    return compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant)


def in_loop(function, tensor):
    """The operations of the main loop that read a tensor."""
    loops = [op for op in function.body.find(For) if op.name == "step"]
    inside = dict.fromkeys(op for loop in loops for op in loop.blocks[0].walk())
    return [op for op in inside if isinstance(op, TensorAccess) and op.tensor.name == tensor]


def test_no_pipeline_is_another_in_disguise():
    sources = []
    for pipeline in FITTING["gfx950"]:
        kernel = scenario(pipeline, page=32).kernels("gfx950")[0]
        source = compiler.generate(kernel.function, kernel.schedule, "gfx950", kernel.variant)
        sources.append(re.sub(r"//.*", "", source))
    assert len(set(sources)) == len(sources)


@pytest.mark.parametrize(
    ("pipeline", "copied"),
    [
        ("qr", ""),
        ("qs", ""),
        ("qr_async", "k"),
        ("qr_async_trload", "qkv"),
        ("v3", "kv"),
        ("batch_prefill_async", "kv"),
    ],
)
def test_what_is_copied_without_registers(pipeline, copied):
    function = lowered("gfx950", pipeline)
    assert {op.tensor.name for op in function.body.find(Copy)} == set(copied)


def test_qr_async_trload_turns_v_as_it_reads_it():
    assert "ds_read_b64_tr_b16" in compiler.disassemble(scenario("qr_async_trload").kernels("gfx950")[0].build)


def test_v3_has_eight_waves_and_makes_its_first_scores_before_the_loop():
    function = lowered("gfx950", "v3")
    inside = {op for loop in function.body.walk() if isinstance(loop, For) for op in loop.blocks[0].walk()}
    assert function.waves == 8 and any(isinstance(op, Dot) and op not in inside for op in function.body.walk())


def test_qr_nwarp_sshuffle_passes_scores_through_shared_memory():
    assert "scores" in {buffer.name for buffer in lowered("gfx942", "qr_nwarp_sshuffle").buffers()}


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx942", E4M3FNUZ), ("gfx950", E4M3), ("gfx1201", E5M2), ("sm_90", E4M3)]
)
def test_a_targets_own_fp8_is_multiplied_natively(arch, dtype):
    dots = [op for op in lowered(arch, None, dtype=dtype, descales="block").body.walk() if isinstance(op, Dot)]
    assert {op.operands[0].dtype.numpy for op in dots} == {dtype}


@pytest.mark.parametrize(
    ("arch", "length", "mask", "rows"),
    [
        ("gfx1100", 1024, None, 128),
        ("gfx1100", 1024, "causal", 64),
        ("gfx1100", 8192, "causal", 128),
        ("gfx1100", 130, None, 64),
        ("gfx942", 1024, "causal", 128),
        ("sm_90", 8192, "causal", 192),
        ("sm_90", 1024, "causal", 128),
    ],
)
def test_the_tile_follows_the_dots_that_it_would_waste(arch, length, mask, rows):
    q = np.empty((4, 16, length, 64), F16)
    (kernel,) = ckdsl.attention.plan(q, q, q, mask=mask, arch=arch).kernels()
    assert {op.result.shape[0] for op in kernel.function.body.find(Dot)} == {rows}


@pytest.mark.parametrize("arch", AMD)
def test_amd_takes_a_short_tile_for_a_few_keys_if_it_fills_the_gpu(arch):
    def schedule(heads, keys):
        q, k = np.empty((1, heads, 1024, 80), F16), np.empty((1, heads, keys, 80), F16)
        return ckdsl.attention.plan(q, k, k, arch=arch).plan.steps[0].schedule

    assert schedule(16, 77) == schedule(16, 20) == "short"
    assert "short" not in {schedule(1, 77), schedule(16, 128), schedule(16, 1025)}


@pytest.mark.parametrize(("arch", "expected"), [("gfx90a", True), ("gfx942", True), ("gfx950", False)])
def test_many_features_take_a_short_tile_which_batch_invariance_keeps_in_decode(arch, expected):
    def is_short(queries, **options):
        q, k = np.empty((1, 8, queries, 128), F16), np.empty((1, 8, 2048, 128), F16)
        return "short" in {
            x.schedule for x in ckdsl.attention.plan(q, k, k, softcap=20.0, arch=arch, **options).plan.steps
        }

    features = {"alibi": np.ones(8, np.float32), "batch_invariant": True}
    assert is_short(1, **features) == is_short(2048, **features) == expected
    assert not is_short(2048)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_cdna_takes_a_tall_tile_for_large_heads_if_it_fills_the_gpu(arch):
    def schedule(heads, length, size=256, **options):
        q = np.empty((1, heads, length, size), F16)
        return ckdsl.attention.plan(q, q, q, arch=arch, **options).kernels()[0].schedule.name

    assert schedule(16, 2048) == "tall"
    assert schedule(1, 512) == schedule(64, 64) == schedule(16, 2048, softcap=30.0) == "default"
    assert schedule(16, 2048, 128) == "wide"


@only_on("gfx942", "gfx950")
@pytest.mark.slow
def test_a_tall_tile_with_heads_that_are_no_power_of_two(arch):
    scenario = Scenario(queries=(250,), keys=(330,), heads=16, kv_heads=1, size=192, dtype=BF16)
    assert scenario.kernels(arch)[0].schedule.name == "tall"
    scenario.check(arch)


# Each type, head size and pair of lengths, with the schedule that Hopper gives it.
LARGER_TILES = [
    (BF16, 64, 380, 1000, "tall"),
    (F16, 40, 256, 1000, "long"),
    (BF16, 96, 250, 950, "long"),
    (E4M3, 64, 380, 950, "tall"),
    (E5M2, 48, 250, 1000, "long"),
    (E4M3, 128, 380, 1000, "long"),
    (E4M3, 192, 250, 500, "long"),
    (E4M3, 256, 250, 500, "long"),
]


def larger(dtype, size, queries, keys, **changes):
    fields = {"queries": (queries,) * 4, "keys": (keys,) * 4, "heads": 36, "kv_heads": 3, "size": size, "dtype": dtype}
    return Scenario(**fields | changes, descales="tensor", options={"num_splits": 1})


@pytest.mark.parametrize(("dtype", "size", "queries", "keys", "schedule"), LARGER_TILES, ids=str)
def test_hopper_takes_a_larger_tile_where_the_softmax_is_long(dtype, size, queries, keys, schedule):
    assert larger(dtype, size, queries, keys).kernels("sm_90")[-1].schedule.name == schedule
    assert larger(dtype, size, queries, keys, softcap=30.0).kernels("sm_90")[-1].schedule.name == "default"


@needs_hopper
@pytest.mark.parametrize(("dtype", "size", "queries", "keys"), [row[:4] for row in LARGER_TILES], ids=str)
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"mask": "bottom_right", "tokens_first": True, "sink_logits": True, "keys": (4100,) * 4},
        {"mask": "bottom_right", "window": (3000, 5), "sink_tokens": 9, "keys": (7000,) * 4},
    ],
    ids=["full", "causal", "window"],
)
def test_larger_tiles(dtype, size, queries, keys, features):
    replace(larger(dtype, size, queries, keys), **features).check("sm_90")


@needs_hopper
@pytest.mark.parametrize("splits", [1, 3])
def test_long_tiles_over_uneven_sequences(splits):
    options = {"num_splits": splits, "max_seqlen_q": 1024, "max_seqlen_k": 4096}
    uneven = Scenario(queries=(700, 0, 1, 260, 90), keys=(700, 40, 0, 1030, 255), packed=True, options=options)
    for mask in (None, "bottom_right"):
        assert replace(uneven, mask=mask).kernels("sm_90")[0].schedule.name == "long"
        replace(uneven, mask=mask).check("sm_90")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("pipeline", [None, "qr_async", "batch_prefill_async"])
def test_vectorized_keys_are_reshaped_in_registers(arch, pipeline):
    function = lowered(arch, pipeline, page=16, vectorized=True)
    (loop,) = (op for op in function.body.find(For) if any(isinstance(x, Dot) for x in op.walk()))
    filled = [op.operands[0].op.buffer for op in loop.walk() if isinstance(op, Write)]
    assert len(filled) == 2 and all(buffer.staging for buffer in filled)


def test_only_qs_reads_q_again():
    assert in_loop(lowered("gfx942", "qs"), "q") and not in_loop(lowered("gfx942", "qr"), "q")


@pytest.mark.parametrize(
    ("pipeline", "page", "per_tile"),
    [("qr_pagedkv", 128, True), ("pagedkv", 48, True), ("qr_pagedkv", 5, False), ("batch_prefill_async", 128, False)],
)
def test_a_page_is_looked_up_for_each_tile_or_for_each_token(pipeline, page, per_tile):
    lookups = in_loop(scenario(pipeline, page=page).kernels("gfx942")[0].function, "table")
    assert {not op.result.shape for op in lookups} == {per_tile}


@pytest.mark.parametrize("pipeline", ["qr", "qr_async"])
def test_the_weights_stay_in_registers_and_nothing_spills(pipeline):
    loop = lowered("gfx942", pipeline).body.find(For)[-1]
    assert {buffer_of(view).name for op in loop.walk() for view in views_of(op)} == {"kt", "vt"}
    assert scenario(pipeline).kernels("gfx942")[0].resources.spilled_bytes == 0


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_90"])
def test_mla_reads_its_cache_once(arch):
    mla = Scenario((1, 1), (90, 40), heads=16, kv_heads=1, size=576, value_size=512, latent=True, page=16)
    (kernel,) = mla.kernels(arch)
    reads = in_loop(compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant), "k")
    assert kernel.constants["PACK"] and len(reads) == 1
    assert "v" not in kernel.function.signature.tensors


@pytest.mark.parametrize(("arch", "pipeline"), [("gfx942", "qr_async_trload"), ("gfx1201", "v3"), ("sm_90", "v3")])
def test_a_pipeline_that_lacks_its_hardware_names_those_that_fit(arch, pipeline):
    q = normal(0, F16, (1, 1, 4, 64))
    with pytest.raises(ckdsl.ArgumentError, match=rf"runs on gfx950.* not on {arch}; these fit: qr, qr_async, qs"):
        ckdsl.attention(q, q, q, pipeline=pipeline, arch=arch)


LAYOUTS = [{"page": None}, {"page": None, "v_by_columns": True}, {"page": 3}, {"page": 128}]
LAYOUTS += [{"page": page, "vectorized": True} for page in (16, 32)]
TYPES = [{}, {"dtype": F32}, {"dtype": E4M3, "descales": "block"}, {"kv_dtype": E4M3, "descales": "tensor"}]
TIGHT = [
    ("gfx942", "batch_prefill_async", {"size": 96, "page": 32, "vectorized": True}),
    ("gfx950", "v3", {"size": 80, "page": 128}),
    ("gfx1201", "batch_prefill_async", {"size": 256, "dtype": F32, "page": 3}),
]


@pytest.mark.parametrize(
    ("arch", "pipeline", "changes"), [TIGHT[0], *(pytest.param(*x, marks=pytest.mark.slow) for x in TIGHT[1:])]
)
def test_head_sizes_that_suit_no_layout(arch, pipeline, changes):
    scenario(pipeline, **changes).check(arch)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[] if n < 12 else pytest.mark.slow) for n in range(2000)])
def test_every_pipeline_is_scheduled_for_any_layout_and_head_size(seed):
    choose = random.Random(seed).choice
    arch = choose([*AMD, "sm_90"])
    pipeline, size = choose([None, *FITTING[arch]]), choose([16, 32, 48, 80, 96, 112, 160, 192, 256])
    layout = choose(LAYOUTS[2:] if pipeline in ("qr_pagedkv", "batch_prefill_async") else LAYOUTS)
    dtypes = choose(TYPES[::3] if pipeline in ("v3", "qr_async_trload") else TYPES)
    kernel = scenario(pipeline, size=size, window=choose([None, (40, 0)]), **layout, **dtypes).kernels(arch)[0]
    assert "__global__" in compiler.generate(kernel.function, kernel.schedule, arch, kernel.variant)
