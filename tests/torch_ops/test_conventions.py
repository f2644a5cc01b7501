"""ckdsl keeps the rules that torch's own operators keep, inside autograd and outside it."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import ckdsl
import ckdsl.torch
from ckdsl.torch import scaled_dot_product_attention as sdpa
from torch_support import check, devices, ints, needs_cuda, randn, reference, widened

MODULE = ckdsl.loads("""
fn by_head(s, b, h, i, j, *, gains: f32[H]):
    return s * gains[h]

kernel bump(x: f32[N], inout y: f32[N]):
    grid i in range(0, N, 64)
    y[i:i + 64] = y[i:i + 64] + x[i:i + 64]
""")
outside = pytest.mark.parametrize(
    ("arch", "device"), [("cpu", "cpu"), ("gfx942", "cpu"), pytest.param(None, "cuda", marks=needs_cuda)]
)


def plain(*shapes, **options):
    return [torch.randn(shape, **options) for shape in shapes]


@outside
def test_a_call_outside_autograd_refuses_what_needs_a_gradient(arch, device):
    x, y = plain(64, 64, device=device)
    for _ in range(3):  # so that the call is warm
        MODULE["bump"](x, y, arch=arch)
    with pytest.raises(ckdsl.ArgumentError, match=r"'x' needs a gradient.* ckdsl\.torch"):
        MODULE["bump"](x.requires_grad_(), y, arch=arch)
    with forward_ad.dual_level(), pytest.raises(ckdsl.ArgumentError, match="'x' needs a gradient"):
        MODULE["bump"](forward_ad.make_dual(x.detach(), y.clone()), y, arch=arch)
    expected = x + y
    with torch.no_grad():
        MODULE["bump"](x, y, arch=arch)
    assert torch.equal(y, expected)


@devices
def test_the_library_names_the_argument_that_needs_a_gradient(device):
    (x,), learned = plain((1, 1, 16, 16), device=device), randn((1,), dtype=torch.float32, device=device)
    arch = "cpu" if device == "cpu" else None
    for name, call in [
        ("b", lambda: ckdsl.gemm(x, x * learned, arch=arch)),
        ("sink_logits", lambda: ckdsl.attention(x, x, x, sink_logits=learned, arch=arch)),
        ("score_fn.gains", lambda: ckdsl.attention(x, x, x, score_fn=MODULE["by_head"].bind(gains=learned), arch=arch)),
        ("x", lambda: ckdsl.quantize(x * learned, arch=arch)),
    ]:
        with pytest.raises(ckdsl.ArgumentError, match=f"'{name}' needs a gradient"):
            call()


def test_operators_refuse_the_gradients_that_they_would_lose():
    with pytest.raises(ckdsl.ArgumentError, match="'gains' is bound to a fn"):
        ckdsl.torch.Attention(score_fn=MODULE["by_head"].bind(gains=randn((1,), dtype=torch.float32)))
    new, pool = randn((1, 1, 16), dtype=torch.float32), torch.zeros(1, 4, 1, 16)
    with pytest.raises(ckdsl.ArgumentError, match="'k_new' must not need a gradient"):
        ckdsl.torch.append_kv(new, None, pool, None, seqlens_k=ints([0], "cpu"))


@outside
def test_writing_a_saved_tensor_is_noticed(arch, device):
    x, y = plain(64, 64, device=device)
    for _ in range(3):
        loss, read = (randn((64,), dtype=torch.float32, device=device) * y).sum(), x._version
        MODULE["bump"](x, y, arch=arch)
        assert x._version == read
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@devices
def test_the_library_bumps_the_version_of_what_it_writes(device):
    arch, (a, out, pool) = "cpu" if device == "cpu" else None, plain((16, 16), (16, 16), (16, 4, 1, 16), device=device)
    lengths = ints([0] * 16, device)
    for _ in range(3):
        before = [x._version for x in (a, out, pool)]
        ckdsl.gemm(a, a, out=out, arch=arch)
        ckdsl.append_kv(a[:, None], None, pool, None, seqlens_k=lengths, arch=arch)
        assert [x._version > version for x, version in zip((a, out, pool), before, strict=True)] == [False, True, True]


@devices
def test_batched_gradients(device):
    inputs = randn(*[(1, 2, 5, 16)] * 3, (5, 5), dtype=torch.float32, device=device)
    wide, seeds = [widened(x) for x in inputs], torch.randn(3, 1, 2, 5, 16, device=device)
    got = torch.autograd.grad(sdpa(*inputs), inputs, seeds, is_grads_batched=True)
    for pair in zip(
        got, torch.autograd.grad(reference(*wide), wide, seeds.double(), is_grads_batched=True), strict=True
    ):
        check(*pair)


def test_vmap_over_no_samples():
    q = randn((0, 1, 2, 4, 16), dtype=torch.float32)
    o = torch.vmap(sdpa)(q, q, q)
    assert o.shape == q.shape and torch.autograd.grad(o.sum(), q)[0].shape == q.shape


def flops(function, *inputs, **options):
    with FlopCounterMode(display=False) as counter:
        o = function(*inputs, **options)
        if o.requires_grad:
            o.sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted_as_torch_counts_its_flash_attention():
    q, k, v = randn((2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8), dtype=torch.float32)
    forward, backward = 2 * 4 * (16 + 8), 2 * 4 * (3 * 16 + 2 * 8)  # for each pair of a query and a key
    assert flops(sdpa, q, k, v, enable_gqa=True) == 2 * 5 * 7 * (forward + backward)
    packed = [x.detach().transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    starts = ints([0, 1, 10], "cpu"), ints([0, 10, 14], "cpu")
    assert flops(ckdsl.torch.attention_varlen, *packed, *starts) == (1 * 10 + 9 * 4) * forward
    pools = [x.detach().transpose(1, 2) for x in (k, v)]
    paged = q.detach(), *pools, ints([[0], [1]], "cpu"), ints([3, 6], "cpu")
    assert flops(ckdsl.torch.attention_paged, *paged) == 5 * (3 + 6) * forward


def test_a_causal_backward_takes_lengths_that_a_hook_has_copied():
    q, starts = randn((6, 1, 16), dtype=torch.float32), ints([0, 6], "cpu")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        o = ckdsl.torch.attention_varlen(q, q, q, starts, starts, mask="causal", window=(2, 2))
    same = ckdsl.torch.attention_varlen(q, q, q, starts, starts, mask="top_left", window=(2, 0))
    assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (o, same)))
