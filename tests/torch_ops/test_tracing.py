"""The operators under opcheck, torch.compile, torch.export and CUDA graphs."""

from functools import partial

import pytest
import torch

import ckdsl.torch
from ckdsl.torch import scaled_dot_product_attention as sdpa
from torch_support import check, compare, devices, ints, needs_cuda, randn, reference

ops = torch.ops.ckdsl
# On the CPU, inductor spends half a minute trying out its C++ compiler.
compilers = pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=needs_cuda),
    ],
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # That cache's keys tell neither how inputs alias nor that an operator has changed.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def small(*shapes, device):
    """In float32, where the order of dq's sums stays within opcheck's tolerance."""
    return randn(*shapes, dtype=torch.float32, device=device)


@devices
def test_opcheck_attention(device):
    q, k, v, bias, sinks = small((2, 9, 4, 16), (2, 2, 11, 16), (2, 2, 11, 8), (1, 4, 9, 11), (4,), device=device)
    visible, seed = torch.ones(9, 11, dtype=torch.bool, device=device).tril(), torch.tensor(7, device=device)
    tensors = (q.detach().transpose(1, 2).requires_grad_(), k, v, visible, bias, sinks, seed)
    options = {"dropout": 0.25, "window": [5, 0], "softcap": 5.0}
    torch.library.opcheck(ops.attention, tensors, options)
    o, lse = (x.detach() for x in ops.attention(*tensors, **options))
    q, k, v, *others = (x.detach() for x in tensors)
    torch.library.opcheck(ops.attention_backward, (o + 1, q, k, v, o, lse, lse * 0, *others), options | {"dbias": True})


@devices
def test_opcheck_varlen(device):
    starts = ints([0, 3, 10], device)
    q, k, v = small(*[(12, 2, 16)] * 3, device=device)
    torch.library.opcheck(ops.attention_varlen, (q, k, v, starts, starts), {"mask": "b"})
    q, k, v, o, lse = (x.detach() for x in (q, k, v, *ops.attention_varlen(q, k, v, starts, starts)))
    torch.library.opcheck(ops.attention_varlen_backward, (o + 1, q, k, v, starts, starts, o, lse))


@devices
def test_opcheck_pages(device):
    q, new, k_pool, v_pool = (x.detach() for x in small((2, 4, 16), (2, 2, 16), *[(4, 8, 2, 16)] * 2, device=device))
    table, lengths = ints([[3, 0], [1, 2]], device), ints([3, 12], device)
    torch.library.opcheck(ops.attention_paged, (q, k_pool, v_pool, table), {"seqlens_k": lengths})
    torch.library.opcheck(ops.append_kv, (new, k_pool, new + 1, v_pool, table, lengths))


@compilers
def test_one_compiled_graph_serves_every_length(device, backend):
    compiled = torch.compile(partial(sdpa, enable_gqa=True), fullgraph=True, dynamic=True, backend=backend)
    for rows, keys, stance in ((20, 24, "default"), (35, 48, "fail_on_recompile")):
        inputs = randn((2, 4, rows, 32), (2, 2, keys, 32), (2, 2, keys, 32), (rows, keys), device=device)
        with torch.compiler.set_stance(stance):
            compare(compiled, partial(reference, enable_gqa=True), *inputs)


@compilers
def test_compiled_broadcasting_autocast_and_dropout(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def twice(q, v, mask):
        with torch.autocast(device, torch.float16):
            return [sdpa(q, q[0], v, mask, dropout_p=0.5) for _ in range(2)]

    q, eye = torch.zeros(2, 3, 2, 32, 32, device=device), torch.eye(32, device=device, requires_grad=True)
    mask = torch.ones(32, 32, dtype=torch.bool, device=device).tril()
    torch.manual_seed(3)
    first, second = twice(q, eye, mask)
    assert first.dtype == torch.float16 and not first.triu(1).any() and not torch.equal(first, second)
    check(torch.autograd.grad(first.sum(), eye)[0][:, 0], first.double().sum((0, 1, 2, 3)), torch.float16)
    assert not torch.equal(twice(q, eye, mask)[0], first)
    torch.manual_seed(3)
    assert torch.equal(twice(q, eye, mask)[0], first)


def decode_step(q, k, v, k_pool, v_pool, table, lengths):
    ckdsl.torch.append_kv(k, v, k_pool, v_pool, table, lengths)
    return ckdsl.torch.attention_paged(q, k_pool, v_pool, table, lengths + 1)


# What a compiled function is given of one cache, and how it then finds its two pools.
POOLS = {
    "sliced outside": (lambda cache: cache.unbind(0), lambda k, v: (k, v)),
    "interleaved": (lambda cache: cache.unbind(1), lambda k, v: (k, v)),
    "sliced inside": (lambda cache: [cache], lambda cache: (cache[0], cache[1])),
    "reshaped inside": (lambda cache: cache.flatten(1).unbind(0), lambda *flat: [x.view(2, 16, 2, 32) for x in flat]),
}


@compilers
@pytest.mark.parametrize("way", POOLS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_decoding_writes_the_pools(device, backend, way, mode):
    outside, inside = POOLS[way]
    step = torch.compile(
        lambda q, k, v, parts, *rest: decode_step(q, k, v, *inside(*parts), *rest), fullgraph=True, backend=backend
    )
    q, k, v = (x.detach() for x in randn(*[(2, 2, 3, 32)] * 3, device=device))
    with mode():
        parts = outside(torch.zeros(2, 2, 16, 2, 32, dtype=torch.float16, device=device))
        table = ints([[1], [0]], device)
        steps = [step(q[:, :, i], k[:, :, i], v[:, :, i], parts, table, ints([i, i], device)) for i in range(3)]
    check(torch.stack(steps, 2), reference(q.double(), k.double(), v.double(), is_causal=True))
    assert all(torch.equal(pool[[1, 0], :3].transpose(1, 2), x) for pool, x in zip(inside(*parts), (k, v), strict=True))


@compilers
@pytest.mark.parametrize("is_inside", [False, True])
def test_old_inductor_is_spared_two_inputs_in_one_storage(device, backend, is_inside, monkeypatch):
    monkeypatch.setattr("ckdsl.torch.inductor_fix.COPIES_WRONGLY", True)
    kernel = ckdsl.loads("""
kernel swap(inout x: f32[N], inout y: f32[N]):
    grid i in range(0, N, 64)
    x[i:i + 64], y[i:i + 64] = y[i:i + 64], x[i:i + 64]
""")["swap"]
    swap, both = ckdsl.torch.op(kernel), torch.randn(2, 70, device=device)
    wanted, parts = both.flip(0), both if is_inside else both.unbind(0)
    step = torch.compile(lambda parts: swap(parts[0], parts[1]), fullgraph=True, backend=backend)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(parts)
    assert torch.equal(both, wanted)
    assert any(event.name == "ckdsl::copy" for event in profile.events()) is not is_inside


def test_export_and_meta_tensors():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return sdpa(x, x, x, is_causal=True)

    short, long = randn((1, 2, 9, 16), (1, 2, 30, 16))
    program = torch.export.export(Layer(), (short,), dynamic_shapes=[{2: torch.export.Dim("tokens", min=2)}])
    assert ops.attention.default in [node.target for node in program.graph.nodes]
    compare(program.module(), lambda x: reference(x, x, x, is_causal=True), long)
    assert Layer()(long.to("meta")).shape == long.shape


def captured(function):
    """The graph of a function, and the results that it writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        return graph, function()


@needs_cuda
def test_a_captured_training_step_draws_new_dropout():
    q, k, do = randn(*[(2, 4, 64, 64)] * 3, device="cuda")
    eye = torch.eye(64, dtype=torch.float16, device="cuda", requires_grad=True)
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda")

    def step():
        o = sdpa(q, k, eye, mask, dropout_p=0.25)
        return o.detach(), *torch.autograd.grad(o, (q, k, eye), do.detach())

    graph, (o, *gradients) = captured(step)
    kept = []
    for seed in (5, None, 5):
        if seed:
            torch.manual_seed(seed)
        mask.tril_(20)
        graph.replay()
        kept.append(o != 0)
        wide = [x.detach().double().requires_grad_() for x in (q, k, eye)]
        expected = ((wide[0] @ wide[1].mT / 8).masked_fill(~mask, -torch.inf).softmax(-1) * kept[-1] / 0.75) @ wide[2]
        for got, wanted in zip(
            (o, *gradients), (expected, *torch.autograd.grad(expected, wide, do.double())), strict=True
        ):
            check(got, wanted)
    assert torch.equal(kept[0], kept[2]) and not torch.equal(kept[0], kept[1])


@needs_cuda
def test_a_captured_decode_step_follows_its_lengths():
    q, k, v = (x.detach() for x in randn(*[(2, 2, 3, 32)] * 3, device="cuda"))
    token = torch.zeros(3, 2, 2, 32, dtype=torch.float16, device="cuda")
    pools = torch.zeros(2, 2, 16, 2, 32, dtype=torch.float16, device="cuda")
    table, lengths = ints([[1], [0]], "cuda"), ints([0, 0], "cuda")
    graph, o = captured(lambda: decode_step(*token, *pools, table, lengths))
    expected = reference(q.double(), k.double(), v.double(), is_causal=True)
    for i in range(3):
        token.copy_(torch.stack([q, k, v])[:, :, :, i])
        graph.replay()
        lengths += 1
        check(o, expected[:, :, i])
