"""A build does not spill where a leaner form of it would not."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.ck.backend import BACKEND, spilled_bytes
from ckdsl.backends.emulator import CodeObject
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.spills import lowerings
from ckdsl.targets import TARGETS
from support import AMD, BF16, F16, F32, SIBLINGS, assert_close, normal, poisoned, wide

E4M3 = ml_dtypes.float8_e4m3fn
SOURCE = """
kernel chain[D = 128, BM = 128, BN = 64](q: f16[S, D], k: f16[N, D], v: f16[N, D]) -> (o: f32[S, D]):
    grid i in range(0, S, BM)
    qt, acc = q[i:i + BM], zeros([BM, D], f32)
    for j in range(0, N, BN):
        acc += dot(f16(dot(qt, k[j:j + BN].T)), v[j:j + BN])
    o[i:i + BM] = acc

kernel gathered(q: e4m3fnuz[S, 64, 128], k: e4m3fnuz[N, 128]) -> (y: f32[S, N]):
    grid i in range(0, S, 2)
    qt = reshape(q[i:i + 2], [128, 128])
    for j in range(0, N, 128):
        y[i:i + 2, j:j + 128] = sum(reshape(maximum(dot(qt, k[j:j + 128].T), 0.0), [2, 64, 128]), 1)

fn same_document(b, h, i, j, *, documents: i32[S]):
    return documents[i] == documents[j]
"""
KERNELS = ckdsl.loads(SOURCE)


def forms(arch, schedule=None, **constants):
    kernel = KERNELS["chain"].specialize(arch=arch, schedule=schedule, **constants)
    found = lowerings(kernel.function, kernel.schedule, TARGETS[arch], kernel.variant)
    return {(form.waves, "qt" in {buffer.name for buffer in form.buffers()}) for form in found}


def test_only_what_the_schedule_leaves_open_is_changed():
    assert forms("gfx1100", D=64) == {(4, False), (4, True), (8, False), (8, True)}
    assert forms("gfx1100", "waves 4", D=64) == {(4, False), (4, True)}
    assert forms("gfx1100", "qt in registers", D=64) == {(4, False), (8, False)}


def test_the_last_form_hoists_nothing():
    kernel = KERNELS["chain"].specialize(arch="gfx1100", D=64)
    first, *_, last = lowerings(kernel.function, kernel.schedule, TARGETS["gfx1100"], kernel.variant)
    sources = [BACKEND.emit(form, TARGETS["gfx1100"], kernel.variant)[0] for form in (first, last)]
    assert ["-disable-machine-licm" in source for source in sources] == [False, True]


def test_a_kernel_that_spills_is_built_again():
    q, k, v = normal(0, F16, (130, 64), (200, 64), (200, 64))
    kernel = KERNELS["chain"].compile(q, k, v, arch="gfx1100")
    assert kernel.resources.spilled_bytes == 0
    assert "so as not to spill" in compiler.lower_as_built(*kernel.compiler_inputs).notes[-1]
    assert_close(kernel(q, k, v, o=poisoned(q.shape, F32)), wide(q) @ wide(k).T @ wide(v), F16)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
@pytest.mark.parametrize(
    ("use", "is_touched"), [("", False), ("words[1] = 1", True), ("*(volatile int*)words = 1", True)]
)
def test_only_scratch_that_is_touched_counts(arch, use, is_touched):
    escape = 'asm volatile("" :: "v"(words) : "memory")'
    source = f'extern "C" __attribute__((global)) void k() {{ int words[16]; {use}; {escape}; }}'
    code = CodeObject(find_toolchain().compile(source, arch))
    assert code.kernels["k"].scratch_bytes and bool(spilled_bytes(code)) == is_touched


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch"), [("chain", "gfx1100"), ("gathered", "gfx942")])
def test_a_plain_kernel_has_no_scratch(name, arch):
    assert KERNELS[name].compile(arch=arch).resources.spilled_bytes == 0


def library_calls(size, dtype):
    q, q8 = np.empty((2, 16, 4096, size), dtype), np.empty((2, 16, 4096, size), E4M3)
    paged = (*[np.empty((512, 16, 2, size), dtype)] * 2, np.empty((2, 256), np.int32), np.empty(2, np.int32))
    gradients = (q, q, q, q, q, np.empty(q.shape[:3], F32))
    features = {"bias": np.empty((4096, 4096), F16), "softcap": 20.0, "dropout": 0.1, "seed": 1}
    features |= {"mask_fn": KERNELS["same_document"].bind(documents=np.empty(4096, np.int32))}
    features |= {"sink_logits": np.empty(16, F32)}
    dropout = {"mask": "top_left", "dropout": 0.1, "seed": 1}
    attend, attend_paged = ckdsl.attention.plan, ckdsl.attention_paged.plan
    return {
        "forward": partial(attend, q, q, q),
        "causal": partial(attend, q, q, q, mask="top_left", return_lse=True),
        "fp8": partial(attend, q8, q8, q8),
        "fp8 cache": partial(attend, q, q8, q8),
        "fp8 decode": partial(attend, q[:, :, :1], q8[:, :2], q8[:, :2], num_splits=2),
        "features": partial(attend, q, q, q, **features),
        "dropout": partial(attend, q, q, q, **dropout),
        **{
            x: partial(attend, q, q, q, pipeline=x, num_splits=1) for x in ("qr", "qr_async", "qs", "qr_nwarp_sshuffle")
        },
        **{x: partial(attend_paged, q, *paged, pipeline=x) for x in ("qr_pagedkv", "batch_prefill_async")},
        "decode": partial(attend_paged, q[:, :, 0], *paged, num_splits=2),
        "dense decode": partial(attend, q[:, :, :1], q[:, :2], q[:, :2], num_splits=2),
        "long pages": partial(attend_paged, q, *[np.empty((64, 128, 2, size), dtype)] * 2, *paged[2:]),
        "backward": partial(ckdsl.attention_backward.plan, *gradients, mask="top_left"),
        "deterministic": partial(ckdsl.attention_backward.plan, *gradients, deterministic=True),
        "backward dropout": partial(ckdsl.attention_backward.plan, *gradients, **dropout),
        "backward features": partial(ckdsl.attention_backward.plan, *gradients, **features, num_splits=1),
        "split backward": partial(ckdsl.attention_backward.plan, *gradients, **dropout, num_splits=2),
        "split features": partial(ckdsl.attention_backward.plan, *gradients, **features, num_splits=2),
    }


def spills(plan):
    return [(kernel.name, size) for kernel in plan.kernels() if (size := kernel.resources.spilled_bytes)]


AVOIDING = [arch for arch in AMD + SIBLINGS if TARGETS[arch].avoids_spills]


@pytest.mark.slow
@pytest.mark.parametrize("arch", AVOIDING)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(64, F16), (128, F16), (128, BF16), (64, F32), (128, F32)],
    ids=["64", "128", "128-bf16", "64-f32", "128-f32"],
)
@pytest.mark.parametrize("call", library_calls(64, F16))
def test_attention_has_no_scratch(call, size, dtype, arch):
    assert not spills(library_calls(size, dtype)[call](arch=arch))


@pytest.mark.slow
@pytest.mark.parametrize("arch", AVOIDING)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(4096, 4096, 4096, F16), (4096, 4096, 128, E4M3), (128, 128, 4096, F16), (4096, 8, 333, F16), (64, 64, 8, F16)],
)
def test_gemm_has_no_scratch(m, n, k, dtype, arch):
    assert not spills(ckdsl.gemm.plan(np.empty((m, k), dtype), np.empty((n, k), dtype).T, arch=arch))
