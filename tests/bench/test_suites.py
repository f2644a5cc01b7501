"""The suites' own logic, on small cases in the interpreter."""

import pytest
import torch

from ckdsl.bench.attention import Backward, Decode, Forward, Fp8Forward, Shape
from ckdsl.bench.launches import CALLS, Launch
from ckdsl.bench.products import Product
from ckdsl.bench.runner import Runner
from ckdsl.bench.variants import KINDS, Variant

SHAPE = Shape(2, 2, 150, 64, is_causal=True, is_bshd=True)
SMALL = [
    Forward(SHAPE),
    Forward(Shape(1, 2, 128, 32)),
    Fp8Forward(SHAPE, by_columns=True),
    Decode(2, 150, heads=4, kv_heads=2),
    Decode(2, 150, page=16, is_bshd=True, heads=4, kv_heads=2),
    Backward(SHAPE),
    Product(200, 32, 144),
    Product(1, 32, 144, is_fp8=True),
    *(Variant(kind, SHAPE) for kind in KINDS),
]


def run(case, has_rivals=True, **contenders):
    return Runner("cpu", contenders or {"default": {}}, has_rivals).run(case.name, case, None, 1, 0)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr("ckdsl.runtime.devices.find_gpu", lambda *_: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{type(case).__name__}-{case.name}")
def test_ours_and_the_rival_both_match_float64(case):
    result = run(case)
    for entry in (result.ours["default"], result.rival):
        assert entry.failure is None and 1e-4 < entry.error < 6e-2


@pytest.mark.parametrize("name", CALLS)
def test_the_calls_whose_host_time_is_measured(name):
    assert run(Launch(name), has_rivals=False).ours["default"].error < 1e-2


def test_a_schedule_is_another_contender():
    result = run(Backward(SHAPE), False, short={"schedule": "BM = 32"}, wrong={"schedule": "BX = 32"})
    assert result.ours["short"].error < 1e-2 and "'dq_dk_dv' has no constant 'BX'" in result.ours["wrong"].failure
