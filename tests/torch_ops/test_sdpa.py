"""scaled_dot_product_attention against torch's own."""

import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import ckdsl
from ckdsl.torch import scaled_dot_product_attention as sdpa
from torch_support import check, compare, devices, places, randn, reference


def same_as_torch(*inputs, arch=None, **options):
    return compare(partial(sdpa, arch=arch, **options), partial(reference, **options), *inputs)


def random_mask(shape, device="cpu", seed=0):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.6).to(device)


@places
def test_causal_groups_of_heads(arch, device):
    q, k, v = (x.transpose(1, 2) for x in randn((2, 70, 4, 64), (2, 90, 2, 64), (2, 90, 2, 64), device=device))
    o = same_as_torch(q, k, v, is_causal=True, enable_gqa=True, scale=0.1, arch=arch)
    assert o.transpose(1, 2).is_contiguous()


@devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_types(device, dtype):
    o = same_as_torch(*randn((1, 2, 33, 40), (1, 2, 50, 40), (1, 2, 50, 24), dtype=dtype, device=device))
    assert o.dtype == dtype and o.is_contiguous()


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), False),
        ((2, 4), (4,), (), False),
        ((1, 1), (2, 3), (2, 3), False),
        ((1, 2), (1, 2), (3, 2), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1, 4), (3, 2), (2, 3, 2), True),
        ((1, 6), (1, 2), (1, 3), True),
    ],
)
def test_leading_axes(q, k, v, enable_gqa):
    same_as_torch(*randn((*q, 5, 16), (*k, 7, 16), (*v, 7, 16), dtype=torch.float32), enable_gqa=enable_gqa)


MASK_SHAPES = [(2, 3, 37, 45), (2, 1, 37, 45), (3, 37, 45), (37, 45), (2, 1, 1, 45), (45,)]


@devices
@pytest.mark.parametrize("shape", MASK_SHAPES)
def test_an_additive_mask_and_its_gradient(device, shape):
    same_as_torch(*randn((2, 3, 37, 32), (2, 3, 45, 32), (2, 3, 45, 32), shape, device=device))


@devices
@pytest.mark.parametrize("shape", [*MASK_SHAPES, (37, 1), (2, 1, 1, 1)])
def test_a_boolean_mask(device, shape):
    same_as_torch(*randn((2, 3, 37, 32), (2, 3, 45, 32), (2, 3, 45, 32), device=device), random_mask(shape, device, 1))


@pytest.mark.parametrize("shape", [(3, 1, 5, 7), (2, 1, 1, 5, 7), (1, 1, 2, 1, 7)])
def test_a_mask_over_several_batch_axes(shape):
    *qkv, bias = randn((2, 3, 2, 5, 16), (2, 3, 2, 7, 16), (2, 3, 2, 7, 16), shape, dtype=torch.float32)
    same_as_torch(*qkv, bias)
    same_as_torch(*qkv, random_mask(shape))


def runs_mask(seed, shape):
    """Each row sees one run of keys near its diagonal, which may be empty. Some masks have one hole."""
    generator = torch.Generator().manual_seed(seed)
    *leading, rows, keys = shape
    first = torch.arange(rows) * keys // rows + torch.randint(-20, 20, (*leading, rows), generator=generator)
    end = first + torch.randint(-5, 60, first.shape, generator=generator)
    mask = (first[..., None] <= torch.arange(keys)) & (torch.arange(keys) < end[..., None])
    if seed % 2:
        mask[-1, -1, -1, 0] = True
    return mask


@places
def test_masks_of_runs(arch, device):
    inputs = randn((2, 2, 150, 64), (2, 1, 300, 64), (2, 1, 300, 64), device=device)
    for seed, heads in ((0, 1), (1, 2)):
        same_as_torch(*inputs, runs_mask(seed, (2, heads, 150, 300)).to(device), enable_gqa=True, arch=arch)


@devices
@pytest.mark.parametrize("seed", range(6))
def test_masks_of_runs_at_random_sizes(device, seed):
    choose = random.Random(seed).choice
    rows, keys = choose([1, 3, 31, 33, 129]), choose([64, 130, 1100])
    inputs = randn((2, 4, rows, 32), (2, 2, keys, 32), (2, 2, keys, 32), device=device, seed=seed)
    mask = runs_mask(seed, (choose([1, 2]), choose([1, 4]), rows, keys)).to(device)
    same_as_torch(*inputs, mask.expand(2, 4, rows, keys) if seed % 3 else mask, enable_gqa=True)


@devices
def test_tiles_that_a_boolean_mask_hides_are_not_read(device):
    q, k, v = (x.detach() for x in randn((1, 2, 40, 32), (1, 2, 1024, 32), (1, 2, 1024, 32), device=device))
    mask = torch.zeros(40, 1024, dtype=torch.bool, device=device)
    mask[:, 300:400] = True
    expected = reference(q.double(), k.double(), v.double(), mask)
    v[:, :, :256] = v[:, :, 512:] = torch.nan
    check(sdpa(q, k, v, mask), expected)


@devices
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_rows_that_see_nothing(device, hidden):
    mask = torch.ones(37, 45, device=device, dtype=torch.bool if hidden is False else torch.float16)
    mask[3:9] = hidden
    inputs = randn((2, 3, 37, 32), (2, 3, 45, 32), (2, 3, 45, 32), device=device)
    assert not same_as_torch(*inputs, mask)[:, :, 3:9].any()


def test_a_mask_of_float32_and_its_lowest_value():
    q, k, v = randn((1, 1, 6, 16), (1, 1, 6, 16), (1, 1, 6, 16))
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu(-1)
    same_as_torch(q, k, v, mask)


def test_a_mask_with_is_causal():
    q, k, v = randn((9, 16), (12, 16), (12, 16))
    mask = random_mask((9, 12))
    compare(partial(sdpa, attn_mask=mask, is_causal=True), partial(reference, attn_mask=mask.tril()), q, k, v)


@pytest.mark.parametrize(("bias", "shift"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_causal_biases(bias, shift):
    band = torch.ones(9, 12, dtype=torch.bool).tril(shift)
    compare(
        partial(sdpa, attn_mask=bias(9, 12)), partial(reference, attn_mask=band), *randn((9, 16), (12, 16), (12, 16))
    )


@pytest.mark.parametrize("empty", ["B", "H", "L", "S", "E", "Ev"])
def test_empty_axes(empty):
    B, H, L, S, E, Ev = (0 if name == empty else 3 for name in ("B", "H", "L", "S", "E", "Ev"))
    inputs = randn((B, H, L, E), (B, H, S, E), (B, H, S, Ev), dtype=torch.float32)
    same_as_torch(*inputs, scale=0.5)
    same_as_torch(*inputs, random_mask((L, S)), scale=0.5)


@devices
def test_jagged_tensors(device):
    starts = torch.tensor([0, 5, 45, 62], device=device)

    def nested(*values):
        q, k, v = (torch.nested.nested_tensor_from_jagged(x, starts).transpose(1, 2) for x in values)
        o = sdpa(q, k, v, is_causal=True)
        assert o.shape == q.shape
        return o.transpose(1, 2).values()

    def one_by_one(*values):
        sequences = zip(*(x.transpose(0, 1).split([5, 40, 17], 1) for x in values), strict=True)
        return torch.cat([reference(*each, is_causal=True) for each in sequences], 1).transpose(0, 1)

    compare(nested, one_by_one, *randn(*[(62, 2, 32)] * 3, device=device))


@devices
def test_autocast(device):
    q, k, v, mask = randn(*[(2, 32, 32)] * 4, dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        o = sdpa(q, k.half(), v, mask)
    assert o.dtype == torch.bfloat16
    check(o, reference(*(x.bfloat16().double() for x in (q, k.half(), v, mask))))
    assert torch.autograd.grad(o.sum(), q)[0].dtype == torch.float32


def dropout_factors(rate, device, **options):
    """With equal scores and V the identity, the result shows what each weight was multiplied by."""
    zeros, eye = torch.zeros(2, 4, 64, 64, device=device).half(), torch.eye(64, device=device).half()
    return sdpa(zeros, zeros, eye, dropout_p=rate, **options).float() * 64


@devices
def test_dropout_follows_the_generator(device):
    torch.manual_seed(1)
    first, second = dropout_factors(0.5, device), dropout_factors(0.5, device)
    torch.manual_seed(1)
    assert torch.equal(dropout_factors(0.5, device), first)
    for other in (second, first.flip(0), first.flip(1)):
        assert (first == other).float().mean().item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.99])
def test_dropout_keeps_the_mean(rate):
    torch.manual_seed(0)
    factors = torch.stack([dropout_factors(rate, "cpu") for _ in range(4)])
    assert (factors == 0).float().mean().item() == pytest.approx(rate, abs=1 / 256)
    assert factors.mean().item() == pytest.approx(1, abs=4 * factors.std().item() / factors.numel() ** 0.5)


@devices
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_backward_drops_what_the_forward_did(device, is_checkpointed):
    torch.manual_seed(2)
    factors = dropout_factors(0.25, device).bool() / 0.75
    torch.manual_seed(2)
    dropped = partial(sdpa, dropout_p=0.25)
    compare(
        partial(checkpoint, dropped, use_reentrant=False) if is_checkpointed else dropped,
        lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * factors) @ v,
        *randn(*[(2, 4, 64, 64)] * 3, device=device),
    )


def test_dropping_everything():
    same_as_torch(*randn((5, 16), (7, 16), (7, 16), (5, 7)), dropout_p=1.0)


@devices
def test_deterministic_algorithms(device, monkeypatch):
    asked, backward = [], ckdsl.attention_backward
    monkeypatch.setattr(ckdsl, "attention_backward", lambda **x: (asked.append(x["deterministic"]), backward(**x)))
    inputs = randn(*[(1, 2, 300, 32)] * 3, device=device)
    same_as_torch(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(sdpa(*inputs).sum(), inputs)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False, True, True] and torch.equal(first, second)


def test_a_gradient_for_each_sample():
    q, k, v = (x.detach() for x in randn((3, 2, 5, 16), (2, 3, 7, 16), (2, 7, 16), dtype=torch.float32))

    def each_sample(attention, *inputs):
        gradient = torch.func.grad(lambda *qkv: attention(*qkv, is_causal=True).square().sum(), (0, 1, 2))
        return torch.vmap(gradient, (0, 1, None))(*inputs)

    wide = [x.double() for x in (q, k, v)]
    for got, expected in zip(each_sample(sdpa, q, k, v), each_sample(reference, *wide), strict=True):
        check(got, expected)


def test_other_derivatives_are_refused():
    x = randn((5, 16), dtype=torch.float32)
    (gradient,) = torch.autograd.grad(sdpa(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(ckdsl.ArgumentError, match="no derivative"):
        gradient.sum().backward()
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        sdpa(forward_ad.make_dual(x, x), x, x)


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0, 0, 0], X, X), {}, "at least 2 axes"),
        ((X.numpy(), X, X), {}, "'query' must be a tensor"),
        ((X.double(),) * 3, {}, "not torch.float64"),
        ((X, X.half(), X), {}, "must all be"),
        ((X, X.to("meta"), X), {}, "on one device"),
        ((X, X[..., :4], X), {}, "8 channels, and 'key' has 4"),
        ((X, X, X[:, :, :4]), {}, "5 tokens, and 'value' has 4"),
        ((X, X[:, :2], X[:, :2]), {}, "enable_gqa=True"),
        ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}, "must divide the query's 4"),
        ((X, X, X, torch.zeros(5, 5).int()), {}, "not torch.int32"),
        ((X, X, X, torch.zeros(5, 4)), {}, "does not broadcast"),
        ((X[0], X[0], X[0], torch.zeros(2, 4, 5, 5)), {}, "does not broadcast"),
        ((X, X, X, causal_upper_left(5, 5)), {"is_causal": True}, "is_causal"),
        ((X, X, X), {"dropout_p": 1.5}, "from 0 to 1"),
        ((X, X, X), {"arch": "gfx943"}, "gfx942"),
    ],
)
def test_mistakes(arguments, options, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        sdpa(*arguments, **options)
