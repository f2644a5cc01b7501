"""The suites' own logic, on small cases in the interpreter."""

import json
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from click.testing import CliRunner

from ckdsl.bench import serving, sparse
from ckdsl.bench.attention import Shape, backward, forward, fp8_forward
from ckdsl.bench.clock import Clock
from ckdsl.bench.launches import CALLS, launch
from ckdsl.bench.models import Model, latent
from ckdsl.bench.products import experts, four_bits, integers, product
from ckdsl.bench.runner import Runner
from ckdsl.bench.suites import SUITES, select
from ckdsl.bench.variants import KINDS, variant
from ckdsl.cli import main
from support import needs_hopper

SHAPE = Shape(Model("grouped", 4, 2, 64, 64), 2, 150)
ENCODER = Shape(Model("encoder", 2, 2, 32, 32, is_causal=False), 1, 300)
STEP = serving.Step("mixed", SHAPE.model, [1, 3, 40], [700, 20, 150])
SMALL = [
    forward(SHAPE),
    forward(ENCODER, has_bias=True),
    fp8_forward(SHAPE, by_columns=True),
    serving.invariant_case(STEP, is_fp8=True),
    serving.invariant_case(serving.Step("q2", latent(16), [2, 2], [70, 200], page=64), is_fp8=False),
    backward(SHAPE),
    product(300, 32, 144),
    product(1, 32, 144, is_fp8=True),
    experts(5, 32, 64, 40, "small"),
    *(variant(kind, SHAPE) for kind in KINDS),
    *(sparse.case(x, False) for x in (sparse.random_blocks(ENCODER, 25), sparse.near_frames(ENCODER, 40, 1))),
]


def run(case, has_baselines=True, **implementations):
    return Runner("cpu", implementations or {"default": {}}, has_baselines).run(case.name, case, None, 1, 0)


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr("ckdsl.runtime.devices.find_gpu", lambda *_: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.goals[0].name}-{case.name}")
def test_ours_and_the_baseline_both_match_float64(case, on_the_cpu):
    result = run(case)
    for entry in (result.ours["default"], result.baseline):
        assert entry.failure is None and 1e-4 < entry.error < 6e-2


@pytest.mark.parametrize("case", [integers(40, 32, 64, "small"), *(four_bits(16, 96, 256, "small", x) for x in (0, 1))])
def test_quantized_products(case, on_the_cpu):
    result = run(case)
    assert result.ours["default"].error < 1e-2 and result.baseline.failure is None


@pytest.mark.parametrize("name", CALLS)
def test_the_calls_whose_host_time_is_measured(name, on_the_cpu):
    assert run(launch(name), has_baselines=False).ours["default"].error < 1e-2


@pytest.mark.parametrize(
    "case",
    [
        serving.case(STEP, False, None),
        backward(replace(SHAPE, model=SHAPE.model._replace(dropout=0.1))),
        sparse.case(sparse.documents(SHAPE, 3), is_backward=True),
    ],
    ids=lambda case: case.goals[0].name,
)
def test_cases_whose_baselines_need_a_gpu(case, on_the_cpu):
    entry = run(case, has_baselines=False).ours["default"]
    assert entry.failure is None and 1e-4 < entry.error < 1e-2


def test_a_schedule_is_another_implementation(on_the_cpu):
    result = run(backward(SHAPE), False, short={"schedule": "BM = 32"}, wrong={"schedule": "BX = 32"})
    assert result.ours["short"].error < 1e-2 and "'dq_dk_dv' has no constant 'BX'" in result.ours["wrong"].failure


def spoiled_trial(device):
    """Runs the true call, and then `spoil` on its output."""
    trial = forward(SHAPE).trial(device)

    def call(spoil=lambda _: None, runs=True):
        if runs:
            trial.call()
        spoil(trial.outputs[0])

    return replace(trial, call=partial(call), make_operator=None)


def test_wrong_results_are_caught(on_the_cpu):
    result = run(
        replace(forward(SHAPE), trial=spoiled_trial),
        right={},
        lazy={"runs": False},
        scaled={"spoil": lambda o: o.mul_(1.02)},
        later_rows={"spoil": lambda o: o[:, :, 100:].mul_(1.025)},
        last={"spoil": lambda o: o[-1, -1, -1, -1].add_(0.1)},
    )
    failures = [entry.failure for entry in result.ours.values()]
    assert failures[0] is None and not result.is_right
    for failure, cause in zip(
        failures[1:], ["were not written", "RMS error", "RMS error", "1 sampled elements"], strict=True
    ):
        assert cause in failure


def test_selection():
    assert len(select([], [])) == sum(map(len, SUITES.values()))
    assert list(select(["gemm", "fp8"], ["fp8-4096", "vcol"])) == [
        "gemm/fp8-4096x4096x4096",
        "fp8/llama3-8b-b1-s16384-vcol",
    ]


def bench(*words):
    return CliRunner().invoke(main, ["bench", *map(str, words)])


def test_the_report(on_the_cpu, monkeypatch, tmp_path):
    class StandIn:
        """Ours takes 2 us, and the baseline 1 us and then 16."""

        def __init__(self, _):
            self.baselines = iter([1e-6, 16e-6])

        def race(self, works, limit, rounds, budget):
            return {name: [2e-6 if name else next(self.baselines), 0, 1] for name in works}

    cases = [forward(Shape(Model(f"d{size}", 1, 1, size, size, False), 1, 64)) for size in (32, 128)]
    monkeypatch.setitem(SUITES, "forward", cases)
    monkeypatch.setitem(SUITES, "gemm", [product(-1, 32, 32)])
    monkeypatch.setattr("ckdsl.cli.bench._machine", lambda _: ("cpu", {"device": "a stand-in"}))
    monkeypatch.setattr("ckdsl.bench.clock.Clock", StandIn)
    result = bench("-s", "gemm,forward", "--json", tmp_path / "a.json", "--plot", tmp_path / "a.svg")
    assert result.exit_code == 1 and "FAILED: RuntimeError" in result.stdout
    report = json.loads((tmp_path / "a.json").read_text())
    assert [case["ours"]["default"]["ratio"] for case in report["cases"]] == [None, 0.5, 8]
    assert report["cases"][1]["ours"]["default"]["rate"] == pytest.approx(4 * 64 * 64 * 32 / 2e6)
    goals = [(x["goal"]["name"], x["mean"] and round(x["mean"], 6), x["met"]) for x in report["goals"]]
    assert goals == [("skinny GEMM", None, False), ("forward", 2, False)]
    assert "2.00   0.50  1.08, none under 0.95: short" in result.stdout
    assert "forward / torch flash: 2.00" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-s forwad", "did you mean 'forward'"),
        ("-s fp8 -k d64", "no case matches 'd64'"),
        ("--try tile", "NAME=VALUE"),
        ("--plot a.doc", ".png, .svg or .pdf"),
        ("--json no/such/a.json", "there is no folder"),
        ("--rounds 3 gemm", "after 'gemm'"),
    ],
)
def test_mistakes(words, message):
    result = bench(*words.split())
    assert result.exit_code == 1 and message in result.stderr


@needs_hopper
def test_device_time_leaves_out_the_hosts():
    x = torch.zeros(1024, device="cuda")
    works = {"quick": lambda: x.add_(1), "slow host": lambda: (time.sleep(0.002), x.add_(1))}
    for limit in ("compute", "memory"):
        assert all(0 < min(times) < 2e-4 for times in Clock("cuda").race(works, limit, 3, 0.1).values())
    assert min(Clock("cuda").race(works, "host", 1, 0.02)["slow host"]) > 0.002
