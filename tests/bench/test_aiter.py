"""AITER's hand-written attention runs in the emulator, under its checks, and gets float64's answers."""

import pytest

from ckdsl.backends.emulator import watch
from ckdsl.bench.counts import aiter
from ckdsl.bench.counts.problems import Backward, Decode, Forward
from ckdsl.ir.types import BF16, F16

slow = pytest.mark.slow
both_chips = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])


def solve(problem, chosen):
    with watch() as launches:
        problem.check(chosen.name, aiter.run(problem, chosen))
    (launch,) = launches
    return launch


@both_chips
@pytest.mark.parametrize(
    "problem",
    [
        Forward(BF16, heads=2, kv_heads=1, length=256),
        Forward(BF16, causal=True, heads=1, length=768),
        pytest.param(Forward(BF16, causal=True, heads=16, kv_heads=2, length=1024), marks=slow),
        pytest.param(Forward(BF16, heads=3, length=320), marks=slow),
    ],
    ids=["groups", "causal", "causal in eights", "part of a tile"],
)
def test_forward(problem, arch):
    kernel = solve(problem, aiter.instance(problem, arch)).kernel
    assert (kernel.vgprs, kernel.agprs) == (256, 96)


@both_chips
@pytest.mark.parametrize(
    ("dtype", "causal", "atomic_bits"),
    [
        (BF16, False, 32),
        *(pytest.param(*case, marks=slow) for case in [(BF16, True, 16), (F16, True, 32), (F16, False, 16)]),
    ],
    ids=str,
)
def test_backward(dtype, causal, atomic_bits, arch):
    problem = Backward(dtype, causal=causal, heads=2, kv_heads=1, length=576 if causal else 256)
    solve(problem, aiter.instance(problem, arch, atomic_bits=atomic_bits))


def test_a_file_can_be_named():
    chosen = aiter.named("aiter_meta/hsa/gfx942/fmha_v3_fwd/MI300/fwd_hd128_bf16_rtna.co")
    problem = Forward(BF16, heads=1, length=256)
    assert chosen == aiter.instance(problem, "gfx942", rounding="rtna")
    assert "rtna" in solve(problem, chosen).kernel.name


def test_it_has_no_kernel_for_the_rest():
    assert not any(aiter.instance(problem, "gfx942") for problem in (Forward(F16), Forward(BF16, 64), Decode()))
    assert aiter.instance(Forward(BF16), "gfx90a") is None
