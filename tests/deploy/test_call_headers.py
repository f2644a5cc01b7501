"""A header that holds a whole call of a library function serves other shapes than its example's."""

import numpy as np
import pytest

import ckdsl
from ckdsl.runtime import host_copies
from ckdsl.runtime.arrays import describe
from ckdsl.runtime.driver import find_gpu
from support import F16, F32, assert_close, needs_hopper, normal, poisoned, reference_attention, wide

from .exported import Exported

TARGETS = pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=needs_hopper)])


def exported(call, folder):
    """A function of numpy arrays that runs the header, in the emulator or on the GPU, and gives its error."""
    gpu = find_gpu() if call.plan.arch == "sm_90" else None
    header = Exported(call.kernels(), ckdsl.export_header(call, general=False), folder, is_real=bool(gpu))

    def run(*arrays):
        header.launches, on_host = [], [describe(array) for array in arrays]
        copies = {id(a): host_copies.upload(gpu, x, 0) if gpu else x for a, x in zip(arrays, on_host, strict=True)}
        given = [copies[id(array)] for array in arrays]  # an array that is passed twice stays one
        error = header(0, *given)
        assert not (error and header.launches)
        for copy, original in zip(given, on_host, strict=True) if gpu else ():
            host_copies.download(gpu, copy, original, 0)
        if not gpu:
            header.emulate(arrays)
        return error

    return run


@TARGETS
def test_split_attention(arch, tmp_path):
    q, kv = np.empty((1, 4, 1, 16), F16), np.empty((1, 2, 1024, 16), F16)
    run = exported(ckdsl.attention.plan(q, kv, kv, num_splits=2, arch=arch), tmp_path)
    for batch, heads, queries, keys in [(1, 4, 1, 1024), (3, 6, 20, 77), (2, 2, 1, 1)]:
        q, k, v = normal(keys, F16, (batch, heads, queries, 16), *[(batch, keys, 2, 16)] * 2)
        k, v, o = k.swapaxes(1, 2), v.swapaxes(1, 2), poisoned(q.shape, F16)
        assert run(q, k, v, o) is None
        assert_close(o, reference_attention(q, k, v))
    assert "requirement not met: q.shape[0] == v.shape[0]" in run(q, k, v[:1], o)
    assert "axis 1 of 'out' should be q.shape[1]" in run(q, k, v, o[:, :1])
    assert "'out' is written, and shares memory with 'q'" in run(q, k, v, q)
    # Only the second kernel touches the output, and the first must not have been queued.
    assert "no build for these strides" in run(q, k, v, poisoned((2, 2, 1, 32), F16)[..., ::2])


@pytest.mark.slow
@TARGETS
def test_backward(arch, tmp_path):
    def arguments(queries, keys):
        do, q, k, v = normal(keys, F16, *[(2, 2, queries, 16)] * 2, *[(2, 1, keys, 16)] * 2)
        return do, q, k, v, *ckdsl.attention(q, k, v, mask="b", return_lse=True, arch="cpu")

    run = exported(ckdsl.attention_backward.plan(*arguments(64, 64), mask="b", arch=arch), tmp_path)
    given = arguments(40, 150)
    gradients = [poisoned(x.shape, F16) for x in given[1:4]]
    assert run(*given, *gradients) is None
    exact = ckdsl.attention_backward(*(x.astype(F32) for x in given), mask="b", arch="cpu")
    for got, expected in zip(gradients, exact, strict=True):
        assert_close(got, wide(expected))


@TARGETS
def test_split_k_gemm(arch, tmp_path):
    run = exported(ckdsl.gemm.plan(np.empty((64, 512), F16), np.empty((512, 64), F16), split_k=3, arch=arch), tmp_path)
    a, b = normal(0, F16, (7, 40), (40, 136))
    c = poisoned((7, 136), F16)
    assert run(a, b, c) is None
    assert_close(c, wide(a) @ wide(b))


@TARGETS
def test_a_work_list_with_int64_tables_and_lengths(arch, tmp_path):
    q, pool = normal(0, F16, (2, 2, 3, 16), (60, 16, 2, 16))
    table, lengths, o = np.arange(120).reshape(2, 60) * 7 % 60, np.array([940, 20]), poisoned(q.shape, F16)
    call = ckdsl.attention_paged.plan(q, pool, pool.copy(), table, lengths, work_list=True, arch=arch)
    assert call.plan.steps[0].kernel == "list_work"
    assert exported(call, tmp_path)(q, pool, pool.copy(), table, lengths, o) is None
    for b, length in enumerate(lengths):
        keys = pool[table[b]].reshape(1, -1, 2, 16)[:, :length].swapaxes(1, 2)
        assert_close(o[b : b + 1], reference_attention(q[b : b + 1], keys, keys))
