"""Every rule is exact, special values included, and equal spellings of attention reach the same code."""

import numpy as np
import pytest
from programs.rules import EXAMPLES, HEAD
from programs.spellings import SPELLINGS, attention

import ckdsl
from ckdsl import compiler, interpreter
from ckdsl.explain import Explanation, to_summary
from ckdsl.ir.ops import Elementwise, For
from ckdsl.transforms.canonicalize import RULES, Canonicalizer
from support import F16, assert_close, every, normal, on, poisoned, reference_attention

FLOATS = [0.0, -0.0, 1.5, -3.25, 1e-42, 3e38, np.inf, -np.inf, np.nan]


def test_each_rule_has_an_example():
    assert list(EXAMPLES) == [rule.before for rule in RULES]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.before)
def test_a_rule_changes_no_bit(rule):
    source = f"""
kernel f(xs: f32[36, 36], ys: f32[36, 36], n: i32) -> (out: f32[36, 36]):
    x, y, i, j = xs[:], ys[:], arange(36)[:, None] + n, arange(36)[None, :]
    {HEAD}
    out[:] = broadcast(f32({EXAMPLES[rule.before]}), [36, 36])
"""
    function = ckdsl.loads(source)["f"].specialize(arch="cpu").function
    canonicalizer = Canonicalizer(function)
    canonical, random = canonicalizer.run(), np.random.default_rng(0)
    assert rule in canonicalizer.fired
    for n in (-7, 0, 5):
        xs, ys = random.choice(np.float32(FLOATS), (2, 36, 36))
        before, after = poisoned((2, 36, 36), np.float32)
        interpreter.run(function, {"xs": xs, "ys": ys, "n": n, "out": before})
        interpreter.run(canonical, {"xs": xs, "ys": ys, "n": n, "out": after})
        np.testing.assert_array_equal(before, after)
        assert np.array_equal(np.signbit(before[before == 0]), np.signbit(after[before == 0]))


@pytest.mark.parametrize("use", ["x + 0.0", "x + where(arange(64) < 9, 0.0, -inf)", "exp(1.0 / (x + 0.0))"])
def test_a_zero_keeps_its_sign_where_that_can_be_seen(use):
    source = f"kernel f(xs: f32[64]) -> (y: f32[64]):\n    x = xs[:]\n    y[:] = {use}"
    canonicalizer = Canonicalizer(ckdsl.loads(source)["f"].specialize(arch="cpu").function)
    canonicalizer.run()
    assert not canonicalizer.fired


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_an_interior_tile_takes_the_same_work_in_every_spelling(name, arch):
    kernel = attention(name).specialize(arch=arch)
    loop = compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant).body.find(For)[-1]
    on_scores = [op.code for op in loop.body.ops if isinstance(op, Elementwise) and op.result.shape == (128, 64)]
    assert on_scores == {"gfx942": ["mul", "add", "exp2", "cast"], "sm_90": ["scaled_exp", "cast"]}[arch]


@on("gfx942", "sm_90")
@pytest.mark.parametrize("name", every(13, list(SPELLINGS)[::-1]))
def test_a_spelling_gives_attention_for_any_scale(arch, name):
    q, k, v = normal(0, F16, (1, 1, 200, 64), (1, 1, 150, 64), (1, 1, 150, 64))
    # A kernel that takes its maximum before it scales is right only for a positive scale.
    for scale in (0.125, 8.0, 2.0**-70, *(-0.125, 0.0) * ("where(seen, x * " in SPELLINGS[name] or name == "BERT")):
        got = attention(name)(q, k, v, scale, 1 / scale if scale else np.inf, o=poisoned(q.shape, F16), arch=arch)
        assert_close(got, reference_attention(q, k, v, scale=scale, offset=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_are_within_3_percent_in_instructions(name):
    def counts(name):
        kernel = attention(name).compile(arch="gfx942")
        kernel(*normal(0, F16, *[(1, 1, 1024, 128)] * 3), 0.088, 1 / 0.088)
        return np.array([kernel.report.instructions["vector"], sum(kernel.report.instructions.values())])

    assert np.abs(counts(name) / counts("plain") - 1).max() < 0.03


@pytest.mark.parametrize("start", ["k // 2", "k >> 1", "(k + 256) // 2", "(k // 128) << 6", "k // 2 % 1024"])
def test_alignment_survives_division(start):
    source = f"""
kernel f(a: bf16[64, K], w: u8[128, _K2]) -> (c: f32[64, 128]):
    acc = zeros([64, 128])
    for k in range(0, K, 128):
        at, packed = a[:, k:k + 128], w[:, {start}:({start}) + 64]
        acc += dot(at, bf16(reshape((packed[:, :, None] >> u8(4 * arange(2))) & 15, [128, 128])).T)
    c[:] = acc
schedule default for f:
    at, packed in shared, async, stages 2
"""
    assert "multiples of 16" not in to_summary(Explanation(ckdsl.loads(source)["f"].specialize(arch="sm_90")))
    unaligned = source.replace(f"{start}:({start})", "k // 16:k // 16")
    assert "multiples of 16" in to_summary(Explanation(ckdsl.loads(unaligned)["f"].specialize(arch="sm_90")))
