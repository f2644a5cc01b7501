"""Attention backward. AMD builds are slow, so there many features share each one."""

import itertools
from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl.ir.ops import Atomic
from ckdsl.targets import TARGETS
from support import AMD, BF16, F16, F32, assert_close, every, needs_hopper, normal, on, wide

from . import reference
from .backward_scenarios import BackwardTrial, assert_gradient, functions
from .features import BACKWARD_FEATURES, combined
from .reference import E4M3
from .scenarios import Scenario, integers

PAIRS = [pair for pair in itertools.combinations(BACKWARD_FEATURES, 2) if combined(*pair)]
both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["atomic", "deterministic"])
cheaply = on("cpu", "sm_90")


@cheaply
@both_modes
@pytest.mark.parametrize("feature", BACKWARD_FEATURES)
def test_each_feature(arch, deterministic, feature):
    BackwardTrial(combined(feature)).check(arch, deterministic=deterministic)


@pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_90", marks=[needs_hopper, pytest.mark.slow])])
@pytest.mark.parametrize("pair", every(4, PAIRS), ids=" + ".join)
def test_each_pair(arch, pair):
    number = PAIRS.index(pair)
    scenario = combined(*pair, heads=2, kv_heads=1, keys=(90, 20))
    BackwardTrial(scenario, dlse=number % 3 == 0).check(arch, deterministic=number % 2 == 0)


MIXTURES = {
    "gfx90a": (("bf16", "gaps", "sink tokens", "alibi", "softcap"), False),
    "gfx942": (("bshd", "bottom right", "dropout", "mask_fn"), True),
    "gfx950": (("bf16", "top left", "score_fn", "sink logits"), False),
    "gfx1100": (("odd sizes", "varlen", "window"), False),
    "gfx1201": (("bias", "bottom right"), False),
}
QUICK_MIXTURE = ("gfx950", "gfx1100")


@pytest.mark.parametrize(
    ("arch", "mixture"),
    [
        pytest.param(*case, marks=needs_hopper if case[0] == "sm_90" else [pytest.mark.slow] * (case != QUICK_MIXTURE))
        for case in itertools.product([*AMD, "sm_90"], MIXTURES)
    ],
)
def test_mixtures(arch, mixture):
    features, deterministic = MIXTURES[mixture]
    BackwardTrial(combined(*features, heads=2, kv_heads=1)).check(arch, deterministic=deterministic)


@cheaply
@both_modes
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [*((BF16, size, size) for size in (40, 59, 72, 104, 128, 256)), (F16, 192, 128), (F32, 128, 256), (F32, 256, 256)],
    ids=str,
)
def test_head_sizes(arch, deterministic, dtype, size, value_size):
    scenario = Scenario((133,), (133,), 2, 2, size, value_size, dtype, mask="top_left")
    BackwardTrial(scenario).check(arch, deterministic=deterministic)


@cheaply
@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
@pytest.mark.parametrize("kept", ["q k", "h q k", "k", "h k", "q", "b k", "b q k", "h"])
def test_dbias_has_the_shape_of_the_bias(arch, packed, kept):
    full = {"b": 1, "h": 4, "q": 103, "k": 150} if packed else {"b": 2, "h": 4, "q": 70, "k": 150}
    shape = tuple(itertools.dropwhile(lambda extent: extent == 1, [full[x] if x in kept else 1 for x in "bhqk"]))
    # Without dlse, a bias that is the same for every key would have no gradient.
    BackwardTrial(Scenario(packed=packed, mask="generic", window=(70, 9)), shape, dlse=True).check(arch)


@cheaply
@pytest.mark.parametrize("keys", [5, 12, 13])
def test_a_misaligned_bias_and_q(arch, keys):
    trial = BackwardTrial(Scenario((3,), (keys,), 1, 1, bias=0))
    q, *others = trial.arguments
    shifted = np.concatenate([q.ravel()[:1], q.ravel()])[1:].reshape(q.shape)
    trial.arguments = (shifted, *others)
    trial.check(arch)


@cheaply
@both_modes
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario((0, 5), (7, 5), packed=True),
        Scenario((2, 3, 1), (4, 0, 5), packed=True),
        Scenario((0, 0), (0, 9), packed=True),
        Scenario((9,), (0,)),
        Scenario((0,), (9,)),
        Scenario((200, 0), (40, 130), mask="bottom_right"),
        Scenario((40,), (300,), mask="top_left", window=(3, 0)),
    ],
    ids=lambda s: f"{s.queries} {s.keys}",
)
def test_what_sees_nothing_or_is_not_seen_has_zero_gradient(arch, deterministic, scenario):
    BackwardTrial(scenario).check(arch, deterministic=deterministic)


@cheaply
@both_modes
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(F32).min, -1e4])
def test_rows_that_a_bias_hides(arch, deterministic, hidden):
    trial = BackwardTrial(Scenario((70,), (90,), dtype=BF16))
    bias = trial.options["bias"] = np.zeros((70, 90), F32)
    bias[3], bias[40:], bias[:, 80:] = hidden, hidden, hidden
    trial.check(arch, deterministic=deterministic)
    assert wide(trial.results["dq"][:, :, 40:]).any() == np.isfinite(hidden)


def test_the_slope_at_a_hidden_score_is_ignored():
    do, q, k, v = normal(0, F32, *[(1, 1, 8, 16)] * 4)
    bias = np.where(np.tri(8), 0, -np.inf).astype(F32)
    results = []
    for options in ({"bias": bias}, {"mask": "top_left"}):
        options |= {"score_fn": functions()["cubed"], "arch": "cpu"}
        o, lse = ckdsl.attention(q, k, v, return_lse=True, **options)
        results.append(ckdsl.attention_backward(do, q, k, v, o, lse, **options))
    assert np.isfinite(results).all()
    np.testing.assert_array_equal(*results)


@cheaply
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale(arch, scale):
    BackwardTrial(Scenario(options={"scale": scale})).check(arch)


@cheaply
@both_modes
def test_huge_scores(arch, deterministic):
    do, q, k, v = normal(0, BF16, *[(1, 1, 100, 64)] * 4)
    q, k = q * BF16.type(2.5e4), k * BF16.type(2.5e4)
    k[:, :, 70:] = k[:, :, :30]  # so that some rows have two winners
    o, lse = ckdsl.attention(q, k, v, return_lse=True, arch=arch)
    gradients = ckdsl.attention_backward(do, q, k, v, o, lse, arch=arch, deterministic=deterministic)
    assert np.isfinite(wide(*gradients)).all()
    scores = wide(q) @ wide(k).mT
    winners = np.isclose(scores, scores.max(-1, keepdims=True), rtol=1e-12)
    winners = winners / winners.sum(-1, keepdims=True)
    assert_gradient(gradients[2], winners.mT @ wide(do), BF16)


def softmax_gradient_of_v(scores, do):
    return reference.softmax(scores[0])[0].mT[None] @ wide(do)


@on("cpu", "sm_90")
@pytest.mark.parametrize("offset", [300, -1e4, 1e5, 1e6, -1e7, 1e8])
def test_near_ties_under_a_large_bias(arch, offset):
    """The scores are exact in f32, and their log-sum-exp is not."""
    do, k, v = normal(0, F16, *[(1, 1, 40, 64)] * 3)
    q, bias = np.zeros_like(k), (offset + 3 * normal(1, F32, (1, 1, 40, 40))).astype(F32)
    o, lse = ckdsl.attention(q, k, v, bias=bias, return_lse=True, arch="cpu")
    dv = ckdsl.attention_backward(do, q, k, v, o, lse, bias=bias, arch=arch)[2]
    assert_gradient(dv, softmax_gradient_of_v(wide(bias), do), F16)


@on("cpu", "sm_90")
@pytest.mark.parametrize("offset", [0, 300, -1e3, 3e3])
def test_a_block_of_keys_takes_the_statistics_of_all_of_them(arch, offset):
    """As in ring attention. Under the mask, some rows have all their keys in one block, and some none."""
    do, q, k, v = normal(0, F16, *[(1, 1, 40, 64)] * 4)
    bias = np.where(np.tri(40), offset, -np.inf).astype(F32)[None, None]
    o, lse = ckdsl.attention(q, k, v, bias=bias, return_lse=True, arch="cpu")
    blocks = [
        ckdsl.attention_backward(do, q, k[:, :, keys], v[:, :, keys], o, lse, bias=bias[..., keys], arch=arch)
        for keys in (slice(16), slice(16, 40))
    ]
    dv = np.concatenate([block[2] for block in blocks], 2)
    assert_gradient(dv, softmax_gradient_of_v(wide(q) @ wide(k).mT / 8 + bias, do), F16)


@cheaply
def test_a_nan_shows_though_the_forward_did_not_have_it(arch):
    do, q, k, v = normal(0, F16, *[(1, 1, 40, 64)] * 4)
    o, lse = ckdsl.attention(q, k, v, return_lse=True, arch="cpu")
    k[0, 0, 5, 0] = np.nan
    dv = ckdsl.attention_backward(do, q, k, v, o, lse, arch=arch)[2]
    assert np.flatnonzero(np.isnan(dv[0, 0]).all(1)).tolist() == [5]


@cheaply
@pytest.mark.parametrize("tile", [(16, 32), (64, 64), (128, 32)], ids=str)
def test_dropout_is_replayed_at_any_tile_size(arch, tile):
    BackwardTrial(Scenario(dropout=0.5, seed_in_memory=True, mask="bottom_right")).check(arch, tile=tile)


@on("cpu", "sm_90")
@pytest.mark.parametrize("splits", [1, 2, 5, 128])
def test_any_number_of_programs_shares_a_tile_of_keys(arch, splits):
    trial = BackwardTrial(combined("gaps", "bottom right", heads=3, kv_heads=1, size=32))
    trial.check(arch, num_splits=splits, atomics=True)


def test_new_results_are_zero_outside_every_sequence():
    trial = BackwardTrial(combined("gaps", "bias", "sink logits")).forward().backward("cpu")
    given = trial.results
    function, arguments, options = trial.call(arch="cpu", dq=None, dk=None, dv=None, dbias=True, dsink=True)
    for new, old in zip(function(*arguments, **options), given.values(), strict=True):
        assert new.dtype == old.dtype
        np.testing.assert_array_equal(new, np.nan_to_num(old))


@needs_hopper
@pytest.mark.parametrize("size", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("features", [("bottom right",), ("varlen", "bias", "dropout", "sink logits")], ids=" + ".join)
def test_deterministic_runs_are_bit_equal(size, features):
    scenario = combined(*features, queries=(600, 128), keys=(1100, 257), size=size)
    trial = BackwardTrial(replace(scenario, bias=scenario.bias and 0))
    trial.check("sm_90", deterministic=True)
    runs = {b"".join(map(np.ndarray.tobytes, trial.results.values()))}
    for _ in range(50):
        runs.add(b"".join(map(np.ndarray.tobytes, trial.backward("sm_90", deterministic=True).results.values())))
    assert len(runs) == 1


def plan_for(length, arch="gfx90a", **options):
    q, lse = np.broadcast_to(F16.type(0), (2, 4, length, 64)), np.broadcast_to(F32.type(0), (2, 4, length))
    return ckdsl.attention_backward.plan(q, q, q, q, q, lse, arch=arch, **options)


@pytest.mark.parametrize("arch", TARGETS)
def test_any_mix_of_features_has_a_plan(arch):
    q, lse = np.empty((1, 2, 256, 128), F16), np.empty((1, 2, 256), F32)
    features = [{"dropout": 0.1, "seed": 1}, {"bias": np.empty((256, 256), F16)}, {"softcap": 9.0}, {"mask": "t"}]
    for chosen in itertools.product(*(({}, feature) for feature in features)):
        options = {"arch": arch, **ChainMap(*chosen)}
        assert ckdsl.attention.plan(q, q, q, **options).plan.steps
        assert ckdsl.attention_backward.plan(q, q, q, q, q, lse, **options).plan.steps


def test_deterministic_kernels_have_no_atomics():
    def has_atomics(deterministic, arch="gfx90a"):
        call = plan_for(256, arch, deterministic=deterministic, bias=np.zeros((256, 256), F16), dbias=True)
        return any(isinstance(op, Atomic) for kernel in call.kernels() for op in kernel.function.body.walk())

    assert has_atomics(False) and not has_atomics(True)
    assert not has_atomics(False, "gfx942") and not has_atomics(False, "gfx950")  # they cost more than they save there


@both_modes
@pytest.mark.parametrize("length", [1000, 64_000])
def test_scratch_memory_is_linear_in_the_length(deterministic, length):
    bias = np.broadcast_to(F16.type(0), (length, length))
    plan = plan_for(length, deterministic=deterministic, bias=bias, dbias=True, dropout=0.1, seed=1).plan
    scratch = sum(buffer.nbytes for name, buffer in plan.buffers.items() if name not in plan.results)
    assert scratch == 2 * 4 * length * 4 * (4 if deterministic else 4 + 64)


@needs_hopper
@both_modes
def test_a_captured_graph_replays_with_other_lengths(deterministic):
    torch = pytest.importorskip("torch")
    do, q, k, v = (torch.tensor(x, device="cuda") for x in normal(0, F16, *[(300, 2, 64)] * 4))
    starts = torch.tensor(integers([0, 100, 300]), device="cuda")

    def step():
        o, lse = ckdsl.attention_varlen(q, k, v, starts, starts, mask="t", return_lse=True)
        options = {"mask": "t", "deterministic": deterministic}
        return ckdsl.attention_varlen_backward(do, q, k, v, o, lse, starts, starts, **options)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = step()
    starts[1] = 230
    graph.replay()
    for part in (slice(0, 230), slice(230, 300)):
        leaves = [x[part].transpose(0, 1).double().requires_grad_() for x in (q, k, v)]
        o = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
        for got, expected in zip(gradients, torch.autograd.grad(o, leaves, do[part].transpose(0, 1)), strict=True):
            assert_gradient(got[part].transpose(0, 1).cpu().numpy(), expected.cpu().numpy(), F16)


def zeros(*shape, dtype=F16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(1, 4, 3, 16, dtype=E4M3)}, "'q' must be .* not e4m3"),
        ({"do": zeros(1, 4, 3, 16, dtype=F32)}, "'do' must be f16"),
        ({"o": zeros(1, 4, 5, 16)}, "'o' has the axes .* Sq is 3"),
        ({"lse": zeros(1, 4, 3)}, "'lse' must be f32"),
        ({"lse": None}, "'lse': expected a numpy array"),
        ({"k": zeros(1, 3, 5, 16), "v": zeros(1, 3, 5, 16)}, "multiple of KV heads, but there are 4 and 3"),
        ({"dk": zeros(1, 4, 5, 16)}, "'dk' has the axes .* Hk is 2"),
        ({"dbias": True}, "'dbias' is the gradient of 'bias', which is not given"),
        ({"bias": zeros(3, 5), "dbias": zeros(4, 3, 5)}, r"the shape of 'bias', \(3, 5\)"),
        ({"dropout": 0.1}, "dropout needs a 'seed'"),
        ({"mask": "causal"}, "'bottom_right' .* or 'top_left'"),
        ({"dsink": True}, "gradient of 'sink_logits'"),
        ({"deterministic": "yes"}, "'deterministic' must be True or False"),
        ({"determinstic": True}, "did you mean 'deterministic'"),
        ({"pack_heads": True}, "it is for the forward alone"),
        ({"num_splits": 129}, "'num_splits'"),
        ({"atomics": True, "deterministic": True}, "do not go with 'deterministic'"),
    ],
)
def test_mistakes(changes, message):
    rows, keys = zeros(1, 4, 3, 16), zeros(1, 2, 5, 16)
    arguments = {"do": rows, "q": rows, "k": keys, "v": keys, "o": rows, "lse": zeros(1, 4, 3, dtype=F32)}
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.attention_backward(**arguments | changes, arch="cpu")


@pytest.mark.parametrize(("other", "written", "shared"), [("q", "dq", "q"), ("dk", "dk", "dq")])
def test_a_result_must_not_overlap_another_argument(other, written, shared):
    arguments = {name: zeros(1, 1, 3, 16) for name in ("do", "q", "k", "v", "o", "dk")}
    with pytest.raises(ckdsl.ArgumentError, match=f"'{written}' is written, and shares memory with '{shared}'"):
        ckdsl.attention_backward(**arguments, lse=zeros(1, 1, 3, dtype=F32), dq=arguments[other], arch="cpu")


def test_a_slope_and_a_gradient_of_ones_own():
    functions = ckdsl.loads("""
fn score(s, b, h, i, j, *, gains: f32[_H]):
    return s * gains[h]

fn halved(s, b, h, i, j, *, gains: f32[_H]):
    return gains[h] / 2

fn gradient(ds, s, b, h, i, j, *, inout sums: f32[_H]):
    atomic_add(sums[h], sum(ds * s))
""")
    do, q, k, v = normal(0, F32, *[(2, 2, 70, 16)] * 4)
    gains, sums = np.array([0.5, 2.0], F32), np.zeros(2, F32)
    options = {"score_fn": functions["score"].bind(gains=gains), "mask": "causal", "arch": "cpu"}
    o, lse = ckdsl.attention(q, k, v, return_lse=True, **options)
    usual = ckdsl.attention_backward(do, q, k, v, o, lse, **options)
    options |= {"slope_fn": functions["halved"].bind(gains=gains), "gradient_fn": functions["gradient"].bind(sums=sums)}
    dq, _, dv = ckdsl.attention_backward(do, q, k, v, o, lse, atomics=False, **options)
    assert_close(dq, wide(usual[0]) / 2)
    assert_close(dv, wide(usual[2]))
    # A gain scales the scores as q does.
    assert_close(sums, (wide(usual[0]) * q).sum((0, 2, 3)) / gains)
    with pytest.raises(ckdsl.ArgumentError, match="'score_fn', which is not given"):
        ckdsl.attention_backward(do, q, k, v, o, lse, **options | {"score_fn": None})
