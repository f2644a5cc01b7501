"""Tensors and comparisons for the tests of ckdsl.torch. The reference is torch's own attention, in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import AMD, BF16, F16, F32, assert_close, needs_hopper

torch.set_num_threads(1)  # tests run in several processes

NUMPY = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and a build of torch for it")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_cuda])])
# An arch, and where its tensors lie.
places = pytest.mark.parametrize(
    ("arch", "device"),
    [
        (None, "cpu"),
        *(pytest.param(arch, "cpu", marks=pytest.mark.slow) for arch in AMD),
        pytest.param(None, "cuda", marks=[needs_cuda, needs_hopper]),
    ],
)


def randn(*shapes, dtype=torch.float16, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    return tensors if len(tensors) > 1 else tensors[0]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check(got, expected, dtype=None):
    assert_close(*(x.detach().double().cpu().numpy() for x in (got, expected)), NUMPY[dtype or got.dtype])


def reference(q, k, v, *arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, *arguments, **options)


def widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def compare(function, expected_function, *inputs):
    """Compares the result, and the gradient of each input that requires one. Gives the result."""
    wide = [widened(x) for x in inputs]
    got, expected = function(*inputs), expected_function(*wide)
    check(got, expected)
    do = randn(got.shape, dtype=got.dtype, device=got.device, seed=99).detach()
    gradients = torch.autograd.grad(got, [x for x in inputs if x.requires_grad], do)
    wanted = torch.autograd.grad(expected, [x for x in wide if x.requires_grad], do.double())
    for gradient, each in zip(gradients, wanted, strict=True):
        check(gradient, each, got.dtype)
    return got
