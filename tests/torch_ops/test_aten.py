"""torch's own flash attention operators, with our kernels activated."""

import pytest
import torch
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn

import ckdsl.torch
from torch_support import check, compare, devices, ints, needs_cuda, randn, reference


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    seen, kernel = [], ckdsl.attention
    monkeypatch.setattr(ckdsl, "attention", lambda **given: (seen.append(given), kernel(**given)))
    attention.activate_flash_attention_impl("ckdsl")
    yield seen
    attention.restore_flash_attention_impl()


@devices
def test_the_operator_and_its_derivative(device):
    operator = torch.ops.aten._scaled_dot_product_flash_attention
    inputs = randn((2, 4, 40, 64), (2, 2, 40, 64), (2, 2, 40, 64), device=device)
    compare(
        lambda *x: operator(*x, is_causal=True, scale=0.2)[0],
        lambda *x: reference(*x, is_causal=True, scale=0.2, enable_gqa=True),
        *inputs,
    )


@needs_cuda
@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile])
def test_torchs_sdpa_calls_ours(calls, wrap):
    def attend(*inputs):
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

    compare(wrap(attend), lambda *x: reference(*x, is_causal=True), *randn(*[(2, 2, 40, 64)] * 3, device="cuda"))
    assert len(calls) == 1


def test_the_backward_drops_the_same_weights():
    q, k = randn((1, 1, 16, 16), (1, 1, 16, 16), dtype=torch.float32)
    v = torch.eye(16)[None, None].requires_grad_()
    kept = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.5)[0]
    kept.backward(v.detach())
    assert 0.3 < (kept == 0).float().mean() < 0.7
    check(v.grad, kept.mT)


@devices
def test_torchs_varlen_attn(device):
    starts = ints([0, 9, 30], device)

    def expected(*inputs):
        parts = zip(*(x.transpose(0, 1).split([9, 21], 1) for x in inputs), strict=True)
        return torch.cat([reference(*part, is_causal=True) for part in parts], 1).transpose(0, 1)

    inputs = randn(*[(30, 2, 64)] * 3, device=device)
    compare(lambda *x: varlen_attn(*x, starts, starts, 21, 21, window_size=(-1, 0)), expected, *inputs)


def test_restoring_takes_ours_away(calls):
    attention.restore_flash_attention_impl()
    with pytest.raises(NotImplementedError):
        torch.ops.aten._scaled_dot_product_flash_attention(*randn(*[(1, 1, 4, 16)] * 3))
