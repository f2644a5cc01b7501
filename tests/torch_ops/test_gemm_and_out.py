"""The operator for `gemm`, and `out=` on every operator."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ckdsl
import ckdsl.torch as ours
from torch_support import check, compare, ints, places, randn


@places
@pytest.mark.parametrize("shapes", [[(2, 24, 64), (64, 40), (40,)], [(2, 1, 24, 64), (3, 64, 40), (3, 40)]])
def test_gemm_and_its_gradients(arch, device, shapes):
    compare(
        lambda a, b, bias: ours.gemm(a, b, bias=bias, arch=arch),
        lambda a, b, bias: a @ b + bias.unsqueeze(-2),
        *randn(*shapes, device=device),
    )


def test_ragged_groups_and_scales():
    a, b = randn((30, 32), (2, 32, 16))
    starts = ints([0, 9, 25], "cpu")
    expected = lambda a, b: torch.cat([a[:9] @ b[0], a[9:25] @ b[1], a[25:, :16] * 0])  # noqa: E731
    compare(lambda a, b: ours.gemm(a, b, cu_rows=starts), expected, a, b.detach())
    with pytest.raises(ckdsl.ArgumentError, match="only 'a' gets a gradient"):
        ours.gemm(a, b, cu_rows=starts).sum().backward()
    a, b = (a.detach() * 20).to(torch.int8), (b[0].detach() * 20).to(torch.int8)
    assert torch.equal(ours.gemm(a, b), a.int() @ b.int())
    check(ours.gemm(a, b, b_scale=0.01), a.double() @ b.double() * 0.01)


def test_gemm_is_a_well_behaved_operator():
    a, b = randn((3, 8, 32), (32, 16), dtype=torch.float32)
    torch.library.opcheck(torch.ops.ckdsl.gemm, (a, b))
    torch.library.opcheck(torch.ops.ckdsl.gemm_out, (a.detach(), b.detach(), torch.zeros(3, 8, 16)))
    check(torch.vmap(ours.gemm, (0, None))(a, b), a.double() @ b.double())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        ours.gemm(a, b, out=ours.gemm(a, b))
    assert counter.get_total_flops() == 2 * 2 * 3 * 8 * 32 * 16


def calls():
    q, k, v = (x.detach() for x in randn(*[(2, 2, 16, 16)] * 3))
    starts, lse = ints([0, 1, 2], "cpu"), torch.rand(2, 2, 16)
    yield lambda **out: ours.attention(q, k, v, mask="causal", **out)
    yield lambda **out: ours.attention_varlen(q[:, 0], k[:, 0], v[:, 0], starts, starts, return_lse=True, **out)[0]
    yield lambda **out: ours.attention_paged(
        q, k.transpose(1, 2), v.transpose(1, 2), starts[:2, None], starts[1:], **out
    )
    yield lambda **out: ours.merge_attention(q, lse, k, -lse, **out)[0]
    yield lambda **out: ours.gemm(q, k, **out)


@pytest.mark.parametrize("call", [*calls()], ids=["batch", "varlen", "paged", "merge", "gemm"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_out(call, backend):
    expected = call(out=None)
    room = torch.full((*expected.shape[:-1], 32), math.nan, dtype=expected.dtype)
    out = room[..., 16:]
    got = (torch.compile(call, fullgraph=True, backend=backend) if backend else call)(out=out)
    assert got.data_ptr() == out.data_ptr() and torch.equal(out, expected) and room[..., :16].isnan().all()


def test_out_has_no_gradient_and_spoils_none():
    a, b, weight = randn(*[(16, 16)] * 3)
    out = torch.zeros(16, 16, dtype=a.dtype)
    with pytest.raises(ckdsl.ArgumentError, match="'a' must not need a gradient"):
        ours.gemm(a, b, out=out)
    loss = (weight * out).sum()
    ours.gemm(a.detach(), b.detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
