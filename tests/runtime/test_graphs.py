"""Warm calls, streams and graphs on a real GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckdsl
from support import BF16, assert_close, needs_hopper, reference_attention

pytestmark = needs_hopper
torch = pytest.importorskip("torch")

ADD = """
kernel add(x: f32[M, N], y: f32[M, N], by: f32 = 1.0) -> (z: f32[M, N]):
    grid i in range(0, M, 8), j in range(0, N, 64)
    z[i:i + 8, j:j + 64] = x[i:i + 8, j:j + 64] + y[i:i + 8, j:j + 64] * by
"""


def random(*shape, count=3):
    return torch.randn(count, *shape, device="cuda", dtype=torch.bfloat16)


def host(*tensors):
    return [tensor.double().cpu().numpy() for tensor in tensors]


def test_tensors_change_between_warm_calls():
    add, memory = ckdsl.loads(ADD)["add"], torch.randn(3, 64, 256, device="cuda")
    for step in range(40):
        rows, start = 1 + step, step // 30
        x, y, z = memory[:, :rows, start : start + 64 + 4 * (step % 3)]
        assert torch.equal(add(x, y, 2.0**step), x + y * 2.0**step)
        assert add(x, x, z=z) is z and torch.equal(z, 2 * x)
        for mistake, message in [({"y": y, "z": y}, "shares memory"), ({"y": torch._neg_view(y), "z": z}, "negated")]:
            with pytest.raises(ckdsl.ArgumentError, match=message):
                add(x, **mistake)


def test_cupy_arrays_change_between_warm_calls():
    cupy = pytest.importorskip("cupy")
    add, memory = ckdsl.loads(ADD)["add"], cupy.asarray(torch.randn(2, 64, 256, device="cuda"))
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for rows in range(1, 20):
            x, y = memory[:, :rows, : 64 + 4 * rows]
            z = add(x, y)
            assert isinstance(z, cupy.ndarray) and (z.get() == x.get() + y.get()).all()


def test_a_decode_whose_keys_grow():
    (q,), (k, v) = random(2, 8, 1, 64, count=1), random(2, 2, 3000, 64, count=2)
    for length in range(1, 3000, 61):
        keys, values = k[:, :, :length].contiguous(), v[:, :, :length]
        assert_close(*host(ckdsl.attention(q, keys, values)), reference_attention(*host(q, keys, values)), BF16)


def test_graphs_and_eager_launches_run_side_by_side():
    """There are more programs than multiprocessors, so launches that shared a work counter would lose some."""
    inputs = [random(4, 16, 1024, 128) for _ in range(3)]
    expected = [ckdsl.attention(*each, mask="top_left") for each in inputs]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(2)], [torch.empty_like(each) for each in expected]
    streams = [torch.cuda.Stream() for _ in range(3)]
    for graph, each, out in zip(graphs, inputs, outputs, strict=False):
        with torch.cuda.graph(graph, stream=streams[2]):
            ckdsl.attention(*each, mask="top_left", out=out)
    work = [*(graph.replay for graph in graphs), lambda: ckdsl.attention(*inputs[2], mask="top_left", out=outputs[2])]
    for _ in range(20):
        for stream, out, run in zip(streams, outputs, work, strict=True):
            with torch.cuda.stream(stream):
                out.fill_(torch.nan)
                run()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs, expected))


def test_threads_on_their_own_default_streams():
    inputs = [random(4, 16, 1024, 128) for _ in range(4)]
    expected = [ckdsl.attention(*each, mask="top_left") for each in inputs]
    # torch's allocator takes this handle for one stream in all threads, so the threads must allocate nothing.
    outputs = [[torch.full_like(right, torch.nan) for _ in range(9)] for right in expected]
    torch.cuda.synchronize()

    def work(each, outs):
        with torch.cuda.stream(stream := torch.cuda.ExternalStream(2)):
            for out in outs:
                ckdsl.attention(*each, mask="top_left", out=out)
            stream.synchronize()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs, outputs))
    for outs, right in zip(outputs, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)


FIRST_CALLS = """
import torch, ckdsl
q, k, v, do = torch.randn(4, 1, 2, 2048, 64, device="cuda", dtype=torch.bfloat16)
a = torch.randn(32, 8192, device="cuda", dtype=torch.bfloat16)

def step():
    o, lse = ckdsl.attention(q, k, v, return_lse=True)
    split = ckdsl.attention(q[:, :, :1], k, v, num_splits=4)
    return o, split, ckdsl.gemm(a, a.T, split_k=4), *ckdsl.attention_backward(do, q, k, v, o, lse)

with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    captured = step()
for _ in range(2):
    q.normal_(), a.normal_()
    graph.replay()
    for got, expected in zip(captured, step(), strict=True):
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-2)
"""


def test_even_the_first_calls_of_a_process_can_be_captured():
    subprocess.run([sys.executable, "-c", FIRST_CALLS], check=True)
