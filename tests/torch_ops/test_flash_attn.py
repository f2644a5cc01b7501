"""flash-attn's standard of accuracy: at most twice the error of plain torch in the same type, both against float64."""

import importlib.metadata
import inspect
import itertools
import math
import subprocess
import sys

import pytest
import torch

import ckdsl
from ckdsl import flash_attn as fa
from ckdsl.flash_attn import bert_padding, flash_attn_interface
from ckdsl.flash_attn.layers.rotary import apply_rotary_emb
from support import ROOT
from torch_support import check, ints, needs_cuda, places, randn, widened

D = 64


def plain(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, kept=1, **_):
    """One sequence, [S, H, D], in its own type throughout. Gives the result, the log-sum-exp and the weights."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q * (softmax_scale or q.shape[-1] ** -0.5), k)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] + len(q) - len(k)).to(q.device)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[:, None, None] * ahead.abs()).to(q.dtype)
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    weights, lse = torch._safe_softmax(scores, -1), scores.logsumexp(-1)
    return torch.einsum("hij,jhd->ihd", (weights * kept).to(v.dtype), v), lse.nan_to_num(neginf=math.inf), weights


def each_sequence(qs, ks, vs, alibi_slopes=None, kept=None, **options):
    for b, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        slopes = alibi_slopes[b] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        yield plain(q, k, v, alibi_slopes=slopes, kept=1 if kept is None else kept[b, :, : len(q), : len(k)], **options)


def assert_as_accurate(got, rough, exact):
    assert got.shape == exact.shape and got.dtype == rough.dtype
    assert (got - exact).abs().max() <= 2 * (rough - exact).abs().max()


def slopes(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 0.3


OPTIONS = {
    "defaults": {},
    "causal": {"causal": True, "softmax_scale": 0.2, "deterministic": True},
    "window": {"window_size": (9, 4), "softcap": 2.0},
    "causal_window": {"window_size": (9, 4), "causal": True, "softcap": -1.0, "alibi_slopes": slopes(4)},
    "left_window": {"window_size": (5, -1), "alibi_slopes": slopes(2, 4)},
    "dropout": {"dropout_p": 0.25, "causal": True},
}
FORMS = ["", "qkvpacked_", "kvpacked_", "varlen_", "varlen_qkvpacked_", "varlen_kvpacked_"]


def on(device, options):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}


def run(form, options, dtype, arch, device):
    is_packed, is_square = "varlen" in form, "qkv" in form
    lengths_q = [37, 20] if is_packed else [37, 37]
    lengths_k = lengths_q if is_square else [25, 140] if is_packed else [50, 50]
    shapes = [(sum(lengths_q), 4, D), *[(sum(lengths_k), 4 if is_square else 2, D)] * 2]
    inputs, options = randn(*shapes, dtype=dtype, device=device), on(device, options)
    q, k, v = inputs if is_packed else (x.unflatten(0, (2, -1)) for x in inputs)
    tensors = [torch.stack([q, k, v], -3)] if is_square else [q, torch.stack([k, v], -3)] if "kv" in form else [q, k, v]
    sides = [lengths_q] if is_square else [lengths_q, lengths_k]
    packing = [*(ints([0, *itertools.accumulate(x)], device) for x in sides), *map(max, sides)] if is_packed else []
    function = getattr(fa, f"flash_attn_{form}func")
    out, lse, signed = function(*tensors, *packing, **options, return_attn_probs=True, arch=arch)
    assert out.is_contiguous() and out.shape == q.shape
    rate = options.get("dropout_p", 0)
    assert signed.shape == ((2, 4, 128, 256 if 140 in lengths_k else 128) if rate else (0,))
    if not rate:
        assert torch.equal(function(*tensors, *packing, **options, arch=arch), out)
    do, results = randn(shapes[0], dtype=dtype, device=device, seed=9).detach(), []
    for q, k, v in (inputs, [widened(x) for x in inputs]):
        kept = (signed > 0) / (1 - rate) if rate else None
        parts = list(each_sequence(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k), kept=kept, **options))
        o = torch.cat([part[0] for part in parts])
        results.append([o, *torch.autograd.grad(o, (q, k, v), do.to(o.dtype))])
    out = out.reshape(do.shape)
    for trio in zip([out, *torch.autograd.grad(out, inputs, do)], *results, strict=True):
        assert_as_accurate(*trio)
    expected = (torch.cat if is_packed else torch.stack)([part[1] for part in parts], int(is_packed))
    assert torch.allclose(lse.double(), expected, atol=1e-2 if dtype is torch.bfloat16 else 2e-3)
    if rate:
        check(signed[1, :, : lengths_q[1], : lengths_k[1]].abs(), parts[1][2])
        assert abs((signed < 0).sum() / (signed != 0).sum() - rate) < 0.03


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_every_option_of_every_form(form, name):
    run(form, OPTIONS[name], torch.bfloat16 if len(form + name) % 2 else torch.float16, None, "cpu")


@places
@pytest.mark.parametrize(("form", "name"), [("", "causal_window"), ("varlen_kvpacked_", "dropout")])
def test_on_each_target(arch, device, form, name):
    run(form, OPTIONS[name], torch.bfloat16, arch, device)


def test_deterministic_reaches_the_backward(monkeypatch):
    asked, backward = [], ckdsl.attention_backward
    monkeypatch.setattr(ckdsl, "attention_backward", lambda **x: (asked.append(x["deterministic"]), backward(**x)))
    for wanted in (True, False):
        fa.flash_attn_func(*randn(*[(1, 8, 1, 16)] * 3), deterministic=wanted).sum().backward()
    assert asked == [True, False]


def rotated(x, cos, sin, positions, interleaved):
    """By complex numbers, for [S, H, D]."""
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., first].double(), x[..., second].double())
    turned = turned * torch.complex(cos.double(), sin.double())[positions, None]
    result = x.clone()
    result[..., first], result[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result


def angles(device="cpu"):
    angle = torch.rand(64, 16, generator=torch.Generator().manual_seed(2)).to(device) * 2 * math.pi
    return {"rotary_cos": angle.cos().half(), "rotary_sin": angle.sin().half()}


CACHES = {
    "whole": {},
    "an_integer": {"cache_seqlens": 30, "new": 3, "causal": True, "softmax_scale": 0.2, "num_splits": 2},
    "rotary": {"cache_seqlens": [40, 0], "new": 3, **angles(), "softcap": 2.0, "cache_batch_idx": [2, 0]},
    "rotary_causal": {"cache_seqlens": [40, 7], "new": 3, **angles(), "rotary_interleaved": False, "causal": True},
    "rotary_window": {"cache_seqlens": [40, 7], "new": 3, **angles(), "window_size": (6, 1), "paged": True},
    "leftpad": {"cache_seqlens": [40, 21], "cache_leftpad": [17, 20], "causal": True, "alibi_slopes": slopes(2, 4)},
    "leftpad_rotary": {"cache_seqlens": [40, 21], "cache_leftpad": [17, 0], "new": 3, **angles(), "causal": True},
    "paged": {"cache_seqlens": [64, 5], "paged": True, "alibi_slopes": slopes(4)},
    "paged_whole": {"paged": True, "num_splits": 1},
}


@pytest.mark.parametrize("name", CACHES)
@places
def test_with_kvcache(arch, device, name):
    options = {key: ints(x, device) if isinstance(x, list) else x for key, x in on(device, CACHES[name]).items()}
    new, is_paged = options.pop("new", 0), options.pop("paged", False)
    shapes = (2, 3, 4, D), *[(3, 64, 2, D)] * 2, *[(2, new, 2, D)] * 2
    q, k_cache, v_cache, k, v = (x.detach() for x in randn(*shapes, device=device))
    lengths, starts, rows = (
        torch.as_tensor(options.get(key, usual)).expand(2).tolist()
        for key, usual in (("cache_seqlens", 64), ("cache_leftpad", 0), ("cache_batch_idx", [0, 1]))
    )
    for row, start, length in zip(rows, starts, lengths, strict=True):
        for cache in (k_cache, v_cache):
            cache[row, :start], cache[row, length:] = math.nan, math.nan
    queries, keys, values = q.clone(), k_cache.clone(), v_cache.clone()
    for b, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        keys[row, length : length + new], values[row, length : length + new] = k[b], v[b]
        if "rotary_cos" in options:
            rope, steps = (options["rotary_cos"], options["rotary_sin"]), torch.arange(3)
            is_masked, kind = "causal" in options or "window_size" in options, options.get("rotary_interleaved", True)
            keys[row, length : length + new] = rotated(k[b], *rope, length + steps, kind)
            queries[b] = rotated(q[b], *rope, length + steps * is_masked, kind)
    order = torch.randperm(12, generator=torch.Generator().manual_seed(0))
    if is_paged:
        k_cache, v_cache = (x.view(12, 16, 2, D)[order] for x in (k_cache, v_cache))
        options["block_table"] = order.argsort().view(3, 4)[:2].int().to(device)
    given = q.clone()
    out, lse = fa.flash_attn_with_kvcache(
        given, k_cache, v_cache, *((k, v) if new else ()), **options, return_softmax_lse=True, arch=arch
    )
    assert torch.equal(given, q)
    for cache, expected in ((k_cache, keys), (v_cache, values)):
        cache = cache[order.argsort()].view(3, 64, 2, D) if is_paged else cache
        assert torch.allclose(cache, expected, atol=1e-3, rtol=1e-3, equal_nan=True)
    seen = [
        [x[row, start : length + new] for row, start, length in zip(rows, starts, lengths, strict=True)]
        for x in (keys, values)
    ]
    rough, exact = (
        list(each_sequence(*([x.to(dtype) for x in side] for side in (queries, *seen)), **options))
        for dtype in (q.dtype, torch.float64)
    )
    assert_as_accurate(out, *(torch.stack([part[0] for part in parts]) for parts in (rough, exact)))
    assert torch.allclose(lse.double(), torch.stack([part[1] for part in exact]), atol=4e-3)


def test_varlen_over_pages():
    q, k, v = (x.detach() for x in randn((9, 4, D), (4, 16, 2, D), (4, 16, 2, D)))
    starts, table = (ints([0, 2, 9], "cpu"), ints([0, 20, 50], "cpu")), ints([[3, 1], [0, 2]], "cpu")
    out = fa.flash_attn_varlen_func(q, k, v, *starts, 7, 30, causal=True, block_table=table)
    sides = [q.split([2, 7]), *([x[table[0]].flatten(0, 1)[:20], x[table[1]].flatten(0, 1)[:30]] for x in (k, v))]
    exact = each_sequence(*([x.double() for x in side] for side in sides), causal=True)
    check(out, torch.cat([part[0] for part in exact]))


@pytest.mark.parametrize("form", ["batch", "varlen", "cache", "paged"])
def test_flash_attention_3s_descales(form):
    """With as many pages as sequences, [B, Hk] could be mistaken for a descale of each page."""
    stored = [x.detach().to(torch.float8_e4m3fn) for x in randn((2, 16, 4, D), (2, 16, 2, D), (2, 16, 2, D))]
    descales = {f"{name}_descale": torch.tensor([[0.5, 1.0], [1.5, 0.7]]).roll(n) for n, name in enumerate("qkv")}
    q, k, v = stored
    starts = ints([0, 16, 32], "cpu")
    got = {
        "batch": lambda: fa.flash_attn_func(q, k, v, **descales),
        "varlen": lambda: fa.flash_attn_varlen_func(
            *(x.flatten(0, 1) for x in stored), starts, starts, 16, 16, **descales
        ),
        "cache": lambda: fa.flash_attn_with_kvcache(
            q, k.clone(), v.clone(), k[:, 9:], v[:, 9:], cache_seqlens=9, **descales
        ),
        "paged": lambda: fa.flash_attn_with_kvcache(
            q, k[[1, 0]], v[[1, 0]], block_table=ints([[1], [0]], "cpu"), **descales
        ),
    }[form]()
    true = [
        x.double() * s.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, s in zip(stored, descales.values(), strict=True)
    ]
    expected = torch.stack([part[0] for part in each_sequence(*true)])
    assert got.dtype is torch.bfloat16 and (got.view(expected.shape) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("form", ["", "varlen_"])
def test_the_passes_apart(form):
    inputs = q, k, v = randn(*[(20, 2, 16) if form else (2, 10, 2, 16)] * 3, dtype=torch.float32)
    packing, do = [ints([0, 4, 20], "cpu")] * 2 + [16, 16] if form else [], torch.randn(q.shape)
    torch.manual_seed(0)
    expected = getattr(fa, f"flash_attn_{form}func")(q, k, v, *packing, 0.5, 0.3, True, (3, -1), 2.0)
    torch.manual_seed(0)
    options = 0.5, 0.3, True, 3, -1, 2.0, None, False
    out, lse, _, state = getattr(flash_attn_interface, f"_flash_attn_{form}forward")(q, k, v, *packing, *options)
    found = torch.full((3, *q.shape), math.nan)
    backward = getattr(flash_attn_interface, f"_flash_attn_{form}backward")
    assert backward(do, q, k, v, out, lse, *found, *packing, *options, state).shape == lse.shape
    assert torch.equal(out, expected) and torch.allclose(found, torch.stack(torch.autograd.grad(expected, inputs, do)))


def test_compiled():
    q, k, v = (x.detach() for x in randn(*[(2, 12, 2, 16)] * 3))

    def step(q, k_cache, v_cache):
        lengths = torch.full((2,), 4, dtype=torch.int32)
        new = fa.flash_attn_func(q, q, q, causal=True)[:, :1]
        return fa.flash_attn_with_kvcache(
            q, k_cache, v_cache, new, new, cache_seqlens=lengths, cache_leftpad=lengths - 3
        )

    caches = [(k.clone(), v.clone()) for _ in range(2)]
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(q, *caches[0]), step(q, *caches[1]))
    assert torch.equal(caches[0][0], caches[1][0])


def test_padding_and_rotary_helpers():
    x, mask = torch.randn(2, 4, 3, D), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask, mask.flip(1) > mask)
    assert (starts.tolist(), starts.dtype, longest, used.tolist()) == ([0, 2, 6], torch.int32, 4, [2, 3])
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4)[mask > 0], x[mask > 0])
    joined = bert_padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (joined[1].tolist(), joined[2].tolist(), joined[3]) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    rope, offsets = angles().values(), torch.tensor([5, 9])
    got = apply_rotary_emb(x, *rope, seqlen_offsets=offsets)
    assert torch.allclose(got[1], rotated(x[1], *rope, 9 + torch.arange(4), False), atol=1e-6)
    expected = rotated(tokens, *rope, torch.tensor([3, 4, 3, 4, 5, 6]), True)
    apply_rotary_emb(tokens, *rope, interleaved=True, inplace=True, seqlen_offsets=3, cu_seqlens=starts, max_seqlen=4)
    assert torch.allclose(tokens, expected, atol=1e-6)


def test_the_order_of_the_arguments():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    packing = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    leading = ["q k v", "qkv", "q kv", f"q k v {packing}", "qkv cu_seqlens max_seqlen", f"q kv {packing}"]
    for form, first in zip(FORMS, leading, strict=True):
        names = " ".join(inspect.signature(getattr(fa, f"flash_attn_{form}func")).parameters)
        assert names == f"{first} {shared}{' block_table' * (form == 'varlen_')} extras"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.flash_attn_func(x, x, x, attention_chunk=4), "'attention_chunk' is not an argument"),
        (lambda x: fa.flash_attn_func(x[0], x, x), r"'q' must be a tensor with the axes \[B, S, H, D\]"),
        (lambda x: fa.flash_attn_func(x, x, x, window_size=4), "'window_size' must be a pair"),
        (lambda x: fa.flash_attn_qkvpacked_func(x), r"\[B, S, 3, H, D\]"),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, x, x), "pass 'cache_seqlens'"),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, **angles()), "need new keys"),
        (lambda x: fa.flash_attn_with_kvcache(x, x, x, block_table=x, cache_batch_idx=x), "does not go with"),
    ],
)
def test_what_is_refused_is_named(call, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        call(torch.randn(1, 4, 2, 16))


@pytest.fixture
def installed():
    fa.install()
    yield
    fa.uninstall()


def test_only_install_gives_the_name(monkeypatch):
    before = importlib.util.find_spec("flash_attn")
    assert before is None or "ckdsl" not in before.name
    fa.install()
    try:
        from flash_attn.bert_padding import pad_input

        assert pad_input is bert_padding.pad_input and importlib.metadata.version("flash-attn") == fa.__version__
        with pytest.raises(ModuleNotFoundError, match=r"has no 'flash_attn\.ops'"):
            import flash_attn.ops  # noqa: F401
    finally:
        fa.uninstall()
    assert importlib.util.find_spec("flash_attn") == before
    monkeypatch.setitem(sys.modules, "flash_attn", math)
    with pytest.raises(ckdsl.ArgumentError, match="imported already"):
        fa.install()


@needs_cuda
def test_transformers_own_flash_attention_runs_unchanged(installed, device="cuda"):
    import transformers
    from transformers.utils import import_utils

    # It remembers what was installed when it first looked.
    for check_once in (import_utils.is_flash_attn_2_available, import_utils._package_distribution_mapping):
        getattr(check_once, "cache_clear", lambda: None)()
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MistralConfig(**sizes, intermediate_size=32, num_key_value_heads=1, sliding_window=5)
    tokens, mask = torch.arange(24, device=device).view(2, 12), torch.ones(2, 12, dtype=torch.bool, device=device)
    mask[0, :3] = False
    model = transformers.AutoModel.from_config(config, dtype=torch.float16).to(device)
    results = []
    for name in ("flash_attention_2", "eager"):
        model.set_attn_implementation(name)
        results.append(model(tokens, mask).last_hidden_state[mask])
    import_utils.is_flash_attn_2_available.cache_clear()
    assert not torch.equal(*results) and torch.allclose(*results, atol=2e-2)


@pytest.mark.slow
def test_diffusers_runs_unchanged():
    done = subprocess.run([sys.executable, ROOT / "examples/diffusers_flash_attn.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("differs by") == 2
