"""What a run's arguments mean. The interpreter serves, since no kernel is in question."""

from dataclasses import replace

import numpy as np
import pytest
from library.reference import E4M3, E4M3FNUZ, assert_near, rope, vectorized

from ckdsl import alibi_slopes, fmha
from ckdsl.fmha import FmhaValidator, setup_fmha_dispatcher
from support import BF16, F16, F32, reference_attention, wide

from .trials import STORED, Trial, config, problem

PLAIN = config("cpu")
SIZES = problem(PLAIN)


@pytest.fixture(scope="module")
def runner():
    return setup_fmha_dispatcher(PLAIN).runner


def trial(sizes=SIZES, keywords=(), **fields):
    return Trial(replace(PLAIN, **fields), sizes, keywords=dict(keywords))


def run(runner, t, *positional, **keywords):
    result = runner.run(t.q, t.k, t.v, t.problem, *positional, **keywords)
    assert result.success, result.error
    return result


@pytest.mark.parametrize("family", ["fwd", "splitkv", "pagedkv", "batch_prefill", "no such family"])
@pytest.mark.parametrize(("code", "mask"), [(1, "top_left"), (2, "bottom_right"), (3, "generic")])
def test_a_mask_with_no_window_is_causal(runner, family, code, mask):
    t = trial(mask=mask)
    result = run(runner, t, code, api_family=family, window_left=-1, window_right=-1)
    t.check(result)
    assert result.tflops == pytest.approx(SIZES.num_ops / result.time_ms / 1e9)


def test_a_run_overrides_the_config():
    masked = setup_fmha_dispatcher(replace(PLAIN, mask="causal", lse=True, data_type="bf16")).runner
    t = trial(replace(SIZES, hdim_q=24))
    t.check(run(masked, t, 0, has_lse=0, data_type="fp16", window_right=0))


def test_data_switches_its_feature_on_under_either_name(runner):
    t = trial(bias="alibi", logits=True, sink=True, dropout=True, mask="generic", keywords={"window_left": 8})
    t.run(runner)
    names = {"alibi": "alibi_slopes", "softcap": "logits_soft_cap", "dropout": "p_drop", "seed": "drop_seed"}
    t.check(run(runner, t, **{names.get(name, name): value for name, value in t.keywords.items()}))


def test_features_with_no_data(runner):
    t = trial()
    t.check(run(runner, t, bias_type=1, has_logits=1, has_sink=1, has_skip=1, qscale="blockscale", is_group_mode=1))
    t = trial(keywords={"alibi": alibi_slopes(4), "dropout": 0.2})
    t.check(run(runner, t, bias_type=2, has_dropout=1))
    t = trial(dbias=True)
    t.keywords["bias"] = np.zeros((2, 4, 37, 45))
    without = runner.run_bwd(t.q, t.k, t.v, *t.expected(), t.do, SIZES, bias_type=1, has_dbias=1)
    assert np.array_equal(without.dbias, t.run_backward(setup_fmha_dispatcher(t.config).runner).dbias)


@pytest.mark.parametrize("size", [32, 45], ids=["ambiguous", "plain"])
@pytest.mark.parametrize(("perm", "axes", "v_axes"), [(1, "bhsd", "bhds"), (0, "bshd", "bshd"), (0, "bshd", "bdhs")])
def test_layouts(runner, perm, axes, v_axes, size):
    t = trial(replace(SIZES, seqlen_k=size))
    q, k, v = (np.einsum(f"bhsd->{to}", x).copy() for x, to in ((t.q, axes), (t.k, axes), (t.v, v_axes)))
    keywords = {"perm": perm, "is_v_rowmajor": v_axes.endswith("d")}
    result = runner.run(q, k, v, t.problem, **keywords)
    t.check(replace(result, output=np.einsum(f"{axes}->bhsd", result.output)))
    if size != t.problem.hdim_v:
        t.check(run(runner, t, **keywords))


@pytest.mark.parametrize("perm", [0, 1])
def test_packed_sequences(runner, perm):
    rows, keys = [37, 2], [20, 45]
    t = trial(mask="bottom_right", bias="bias", keywords={"seqlens_q": rows, "seqlens_k": keys}, **STORED)

    def packed(x, lengths=rows, is_operand=True):
        joined = np.concatenate([entry[:, :n] for entry, n in zip(x, lengths, strict=True)], 1)
        return joined.swapaxes(0, 1) if is_operand and not perm else joined

    given = {name: t.keywords[name] for name in ("dropout", "seed", "offset")} | {"mask_type": 2, "perm": perm}
    given |= {"seqstart_q": [0, 37, 39], "cu_seqlens_k": [0, 20, 65]}
    given["bias"] = packed([t.keywords["bias"]] * 2, is_operand=False)
    operands = packed(t.q), packed(t.k, keys), packed(t.v, keys)
    forward = runner.run(*operands, SIZES, has_lse=1, **given)
    out, lse = t.expected()
    assert_near(forward.output, packed(out))
    np.testing.assert_allclose(forward.lse, packed(lse, is_operand=False), atol=1e-4)

    skipped = runner.run(*operands, SIZES, min_seqlen_q=2, **given)
    out[1] = 0
    assert_near(skipped.output, packed(out))

    backward = runner.run_bwd(*operands, forward.output, forward.lse, packed(t.do), SIZES, has_dbias=1, **given)
    padded = t.run_backward(setup_fmha_dispatcher(t.config).runner)
    for got, whole, lengths in zip(backward.output, padded.output, (rows, keys, keys), strict=True):
        assert_near(got, wide(packed(whole, lengths)))
    assert backward.dbias.shape == given["bias"].shape


@pytest.mark.parametrize("is_vectorized", [False, True])
def test_the_callers_own_pools(runner, is_vectorized):
    t = trial(problem(PLAIN, keys=48), {"seqlens_k": [48, 17]})
    table = np.array([[4, 0, 2], [5, 3, 1]])
    pools = [x.swapaxes(1, 2).reshape(6, 16, 2, 32)[np.argsort(table.ravel())].astype(F16) for x in (t.k, t.v)]
    pools = vectorized(*pools) if is_vectorized else pools
    t.check(runner.run(t.q, *pools, t.problem, api_family="pagedkv", block_table=table, seqlens_k=[48, 17]))
    sglang = {"kv_page_indices": table.ravel()[:5], "kv_indptr": [0, 3, 5], "kv_last_page_lens": [16, 1]}
    t.check(runner.run(t.q, *pools, t.problem, api_family="batch_prefill", is_group_mode=1, **sglang))


def test_append_with_no_cache_and_standard_angles(runner):
    t = trial()
    result = run(runner, t, api_family="appendkv", rope_type=2, seqlen_knew=9, paged_kv=1, page_size=4)
    angles = np.outer(np.arange(9), 10000.0 ** (-np.arange(16) / 16))
    assert_near(result.k_cache, rope(t.k[:, :, :9], np.cos(angles), np.sin(angles), np.arange(9), False))
    assert np.array_equal(result.v_cache, t.v[:, :, :9]) and np.array_equal(result.output, t.q)


def test_append_leaves_the_callers_pools_alone(runner):
    t, pool = trial(problem(PLAIN, keys=3)), np.zeros((2, 16, 2, 32), F16)
    given = {"k_cache": pool, "v_cache": pool, "block_table": [[1], [0]], "seqlens_k": [2, 5]}
    result = run(runner, t, api_family="appendkv", **given)
    assert np.array_equal(result.k_cache[1, 2:5], t.k[0].swapaxes(0, 1)) and not pool.any()
    assert np.array_equal(result.v_cache[0, 5:8], t.v[1].swapaxes(0, 1))


def test_bf16_has_its_range_and_rounds_to_nearest(runner):
    t = trial(problem(PLAIN, keys=1))
    t.v = np.full_like(t.v, 1.005859375 * 2.0**100)
    assert (run(runner, t, data_type="bf16").output == 1.0078125 * 2.0**100).all()


def test_fp8_keeps_its_family_and_floats_saturate(runner):
    t = trial(problem(PLAIN, keys=1))
    for v, expected in ((np.full(t.v.shape, 1e6), 448), (np.full(t.v.shape, 0x7E, np.uint8).view(E4M3FNUZ), 224)):
        output = runner.run(t.q, t.k, v, t.problem, data_type="fp8fp32").output
        assert_near(output, np.full(output.shape, float(expected)))
    assert fmha.arrays.element_type("e4m3", "gfx942", [t.q, t.k.astype(E4M3)]) == E4M3


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seqlen_q": 0}, {"seqlen_k": 0}], ids=str)
@pytest.mark.parametrize("family", ["fwd", "splitkv", "batch_prefill", "appendkv"])
def test_empty_problems(runner, family, sizes):
    t = trial(replace(SIZES, **sizes))
    output = run(runner, t, api_family=family, is_group_mode=family == "batch_prefill").output
    assert np.array_equal(output, t.q if family == "appendkv" else np.zeros(t.problem.o_shape()))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"Q": np.zeros((2, 4, 36, 32))}, "'Q' has the shape (2, 4, 36, 32), and this problem needs (2, 4, 37, 32)"),
        ({"K": None}, "'K' must hold real numbers"),
        ({"V": np.zeros(SIZES.v_shape(), np.uint8), "data_type": "fp8bf16"}, "V.view(ml_dtypes.float8_e4m3fn)"),
        ({"V": np.zeros(SIZES.v_shape(), np.uint16), "data_type": "bf16"}, "V.view(ml_dtypes.bfloat16)"),
        ({"prob": replace(SIZES, batch=-1)}, "'batch' must be an integer"),
        ({"mask_type": 4}, "from 0 to 3"),
        ({"data_type": "fp17"}, "no data_type 'fp17'"),
        ({"bias": np.zeros((3, 45))}, "does not broadcast"),
        ({"softcap": 1, "logits_soft_cap": 2}, "given twice"),
        ({"cos": np.ones((4, 4))}, "'cos' has no use"),
        ({"seqlens_k": [46, 1]}, "a length is negative, or more"),
        ({"seqlens_k": [46, 1], "api_family": "pagedkv"}, "from 0 to seqlen_k"),
        ({"seqlens_k": [2**32, 1]}, "fit in 32 bits"),
        ({"skip_min_seqlen_q": 5}, "min_seqlen_q=5"),
        ({"q_descale": np.ones((2, 4, 1))}, "with qscale 'no', 'q_descale' is one number"),
        ({"qscale": "kv_blockscale"}, "needs a paged family"),
        ({"api_family": "splitkv", "num_splits": 129}, "to 128"),
        ({"api_family": "appendkv", "k_cache": np.zeros((2, 2, 9, 32))}, "go together"),
        ({"api_family": "appendkv", "seqlen_knew": 46}, "from 0 to 45"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_returned(runner, keywords, message):
    t = trial()
    result = runner.run(**{"Q": t.q, "K": t.k, "V": t.v, "prob": SIZES} | keywords)
    assert not result.success and result.output is None and message in result.error, result.error


def test_an_unknown_keyword_is_ignored_with_a_warning(runner):
    t = trial()
    with pytest.warns(UserWarning, match="'soft_cap' is ignored; did you mean 'softcap'") as caught:
        t.check(runner.run(t.q, t.k, t.v, SIZES, soft_cap=1.0))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("code", "offset"), [(0, None), (1, 0), (2, -20)])
def test_references(code, offset):
    t = trial(problem(PLAIN, 40, 20), data_type="fp32", mask=("no", "top_left", "bottom_right")[code])
    expected = reference_attention(t.q, t.k, t.v, offset=offset)
    assert_near(fmha.cpu_attention_fwd(t.q, t.k, t.v, t.problem.scale, code), expected)
    out, weights = fmha.cpu_attention_fwd_with_intermediates(t.q, t.k, t.v, t.problem.scale, code)
    assert_near(out, expected)
    gradients = t.sequence(1)[0].gradients(wide(t.do[1]), 0.0)
    for got, name in zip(
        fmha.cpu_attention_bwd(t.q, t.k, t.v, out, t.do, weights, t.problem.scale), "qkv", strict=True
    ):
        assert_near(got[1], gradients[name])


def test_validator_and_bits():
    assert FmhaValidator().check([1.0, 2.5, -np.inf], [1.0, 2.0, -np.inf]) == (False, 0.5, pytest.approx(0.25))
    assert FmhaValidator(rtol=0.3).check([2.5], [2.0])[0] and not FmhaValidator().check([np.nan], [0.0])[0]
    bits = fmha._float32_to_bf16(np.array([1.005859375, -3.0], F32))
    assert bits.dtype == np.uint16 and list(fmha._bf16_to_float32(bits)) == list(bits.view(BF16)) == [1.0, -3.0]
