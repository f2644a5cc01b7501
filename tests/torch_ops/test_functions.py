"""The library's functions on tensors: their options and gradients."""

from functools import partial

import pytest
import torch

import ckdsl
import ckdsl.torch
from torch_support import check, compare, devices, ints, randn, reference

FUNCTIONS = ckdsl.loads("""
fn bounded(s, b, h, i, j, *, cap: f32):
    return cap * tanh(s / cap)

fn prefix_lm(b, h, i, j, *, prefix: i32[B]):
    return (j <= i) | (j < prefix[b])
""")


def softmax_attention(q, k, v, visible, cap=None, sinks=None):
    """Gives o and lse."""
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = (scores if cap is None else cap * torch.tanh(scores / cap)).masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1) if sinks is None else torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    return (scores - lse[..., None]).exp() @ v, lse


def band(rows, keys, device, left=None):
    ones = torch.ones(rows, keys, dtype=torch.bool, device=device).tril(keys - rows)
    return ones if left is None else ones.triu(keys - rows - left)


@devices
def test_window_soft_cap_and_sinks(device):
    compare(
        lambda q, k, v, sinks: ckdsl.torch.attention(q, k, v, window=(9, 0), softcap=2.0, sink_logits=sinks),
        lambda q, k, v, sinks: softmax_attention(q, k, v, band(40, 50, device, 9), 2.0, sinks)[0],
        *randn((2, 4, 40, 32), (2, 4, 50, 32), (2, 4, 50, 32), (4,), device=device),
    )


@devices
def test_the_gradient_through_lse(device):
    def merged(q, k, v):
        halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        parts = [ckdsl.torch.attention(q, *half, return_lse=True, out_dtype=torch.float32) for half in halves]
        o, lse = map(torch.stack, zip(*parts, strict=True))
        return (o * lse.softmax(0)[..., None]).sum(0).half()

    q, k, v = randn((1, 2, 30, 32), (1, 2, 64, 32), (1, 2, 64, 32), device=device)
    compare(merged, reference, q, k, v)
    compare(
        lambda q, v: ckdsl.torch.attention(q, k, v, mask="b", return_lse=True)[1].half(),
        lambda q, v: softmax_attention(q, k.double(), v, band(30, 64, device))[1],
        q,
        v.detach(),
    )


@devices
def test_packed_sequences_with_unused_tokens(device):
    queries, keys = [0, 5, 5, 40], [0, 9, 12, 60]

    def one_by_one(q, k, v):
        o = torch.zeros_like(q)
        for b in (0, 2):
            rows, columns = slice(*queries[b : b + 2]), slice(*keys[b : b + 2])
            each = [x.transpose(0, 1) for x in (q[rows], k[columns], v[columns])]
            visible = band(each[0].shape[1], each[1].shape[1], device)
            o[rows] = reference(*each, visible, enable_gqa=True).transpose(0, 1)
        return o

    starts = {"cu_seqlens_q": ints(queries, device), "cu_seqlens_k": ints(keys, device)}
    inputs = randn((48, 4, 32), (64, 2, 32), (64, 2, 32), device=device)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        compare(partial(ckdsl.torch.attention_varlen, **starts, mask="bottom_right"), one_by_one, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)


@devices
def test_appending_to_pages_and_decoding(device):
    q, k, v = (x.detach() for x in randn((2, 4, 32), (2, 2, 40, 32), (2, 2, 40, 32), device=device))
    k_pool, v_pool = torch.full((2, 6, 16, 2, 32), torch.nan, dtype=torch.float16, device=device)
    table, lengths = ints([[5, 0, 3], [1, 4, 2]], device), ints([0, 0], device)
    ckdsl.torch.append_kv(k, v, k_pool, v_pool, table, lengths)
    expected = reference(q[:, :, None].double(), k.double(), v.double(), enable_gqa=True)[:, :, 0]
    check(ckdsl.torch.attention_paged(q, k_pool, v_pool, table, lengths + 40), expected)
    with torch.autocast(device, torch.bfloat16):
        check(ckdsl.torch.attention_paged(q.float(), k_pool, v_pool, table, lengths + 40), expected)
    with pytest.raises(ckdsl.ArgumentError, match="no derivative"):
        ckdsl.torch.attention_paged(q.requires_grad_(), k_pool, v_pool, table, lengths + 40).sum().backward()
    with pytest.raises(ckdsl.ArgumentError, match="no derivative"):
        ckdsl.torch.append_kv(k, v, k_pool, v_pool, table, lengths, q=q, rope="half")


@devices
def test_fp8_with_numbers_as_descales(device):
    q, k, v = (x.detach().to(torch.float8_e4m3fn) for x in randn(*[(1, 2, 64, 64)] * 3, device=device))
    o = ckdsl.torch.attention(q, k, v, q_descale=0.5, v_descale=3.0)
    expected = reference(0.5 * q.double(), k.double(), 3 * v.double())
    assert o.dtype == torch.bfloat16 and (o - expected).norm() < 0.06 * expected.norm()


@devices
def test_your_own_functions(device):
    mine = ckdsl.torch.Attention(score_fn=FUNCTIONS["bounded"], mask_fn=FUNCTIONS["prefix_lm"])
    prefix = ints([0, 25], device)
    visible = band(40, 40, device) | (torch.arange(40, device=device) < prefix.view(2, 1, 1, 1))
    inputs = randn(*[(2, 2, 40, 32)] * 3, device=device)
    function = partial(mine.attention, cap=1.5, prefix=prefix)
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        compare(each, lambda *qkv: softmax_attention(*qkv, visible, 1.5)[0], *inputs)
    with pytest.raises(ckdsl.ArgumentError, match="'prefix' is missing"):
        mine.attention(*inputs, cap=1.5)


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soft_cap": 1.0}, "did you mean 'softcap'"),
        ({"bias": 1.0}, "'bias' must be a tensor"),
        ({"dropout": 1.0}, "below 1"),
        ({"visible": torch.ones(4, 5, dtype=torch.bool)}, "does not broadcast"),
        ({"visible": torch.ones(5, 5)}, "must be bool"),
        ({"mask": "sideways"}, "no mask"),
        ({"q": X[0]}, "takes 4 axes"),
        ({"alibi": torch.ones(4, requires_grad=True)}, "'alibi' gets no gradient"),
        ({"out_scale": 2.0, "q": X.clone().requires_grad_()}, "for the forward alone"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.torch.attention(**{"q": X, "k": X, "v": X} | options).sum().backward()


@devices
@pytest.mark.parametrize("packed", [False, True])
def test_merging_has_gradients(device, packed):
    def merged(q, k, v):
        halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        (o1, lse1), (o2, lse2) = (ckdsl.torch.attention(q, *half, return_lse=True) for half in halves)
        if not packed:
            return ckdsl.torch.merge_attention(o1, lse1, o2, lse2)[0]
        o, _ = ckdsl.torch.merge_attention(o1[0].transpose(0, 1), lse1[0], o2[0].transpose(0, 1), lse2[0])
        return o.transpose(0, 1)[None]

    compare(merged, reference, *randn((1, 2, 30, 32), (1, 2, 64, 32), (1, 2, 64, 32), device=device))


@devices
@pytest.mark.parametrize("compiles", [False, True])
def test_a_block_mask(device, compiles):
    prefix = ints([40], device)
    mask_fn, mine = FUNCTIONS["prefix_lm"], ckdsl.torch.Attention(mask_fn=FUNCTIONS["prefix_lm"])
    blocks = ckdsl.block_mask(mask_fn.bind(prefix=prefix.cpu().numpy()), 1, 1, 100, 100, 32, "cpu")
    attend = partial(mine.attention, prefix=prefix, block_mask=blocks.to(prefix) if compiles else blocks)
    visible = band(100, 100, device) | (torch.arange(100, device=device) < 40)
    compare(
        torch.compile(attend, fullgraph=True, backend="aot_eager") if compiles else attend,
        lambda q, k, v: softmax_attention(q, k, v, visible)[0],
        *randn(*[(1, 2, 100, 32)] * 3, device=device),
    )
