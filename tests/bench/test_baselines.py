"""Each baseline, and the library, gets the answer to each kind of problem."""

from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl.bench.counts import implementations, stock_ck, triton_baseline
from ckdsl.bench.counts.problems import PROBLEMS, Backward, Forward, Gemm
from ckdsl.ir.types import BF16, E4M3

SMALL = {"heads": 4, "kv_heads": 2, "length": 384}
CASES = {
    "fp8": Forward(E4M3, **SMALL),
    "pages of 16": Forward(BF16, page=16, **SMALL),
    "pages of 128": Forward(BF16, page=128, **SMALL),
    "bias": Forward(BF16, bias=True, **SMALL),
    "d256": Forward(BF16, 256, **SMALL),
    "causal backward": Backward(BF16, causal=True, **SMALL),
    "oblong gemm": Gemm(256, 512, 192),
}


def cases(*quick):
    return [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow) for name, case in CASES.items()
    ]


@pytest.mark.parametrize("problem", cases("fp8", "pages of 16"))
def test_triton(problem):
    problem.check("Triton", triton_baseline.run(problem, "gfx942", triton_baseline.settings(problem, "gfx942")[0]))


@pytest.mark.parametrize("problem", cases())
def test_stock_ck(problem):
    problem.check("stock CK", stock_ck.run(problem, stock_ck.instance(problem, "gfx942")))


@pytest.mark.parametrize("problem", cases())
def test_the_library(problem):
    implementations.our_launches(problem, "gfx942")


@pytest.mark.slow
def test_stock_cks_qr_runs_without_a_bias():
    problem = Forward(BF16, **SMALL)
    problem.check("stock CK", stock_ck.run(problem, stock_ck.instance(problem, "gfx950", pipeline="qr")))


def test_stock_cks_pipelines_by_name():
    names = [stock_ck.instance(Forward(), "gfx950", pipeline).name for pipeline in (None, "qr_async", "qr")]
    assert names == ["qr_async_trload", "qr_async", "qr"]
    assert stock_ck.instance(Forward(bias=True), "gfx950", "qr_async") is None
    assert stock_ck.instance(Backward(), "gfx950", "qr") is None


def test_fp8s_tolerance_refuses_a_wrong_scale():
    problem = replace(PROBLEMS["forward-fp8-d128"], heads=1, length=128)
    with pytest.raises(ckdsl.Error, match="wrong 'o'"):
        problem.check("nobody", {"o": 0.7 * problem.answers["o"]})


def test_a_row_of_zeros_is_still_checked():
    problem = Backward(BF16, causal=True, heads=1, length=64)
    results = {name: answer.copy() for name, answer in problem.answers.items()}
    np.testing.assert_allclose(results["dq"][0, 0, 0], 0, atol=1e-14)
    results["dq"][0, 0, 0] = 0.05
    with pytest.raises(ckdsl.Error, match="wrong 'dq'"):
        problem.check("nobody", results)
