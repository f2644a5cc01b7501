"""`ckdsl worker`, in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
from click.testing import CliRunner
from library.backward_scenarios import assert_gradient
from library.reference import assert_near, band

from ckdsl.cli import main
from ckdsl.fmha import setup_fmha_dispatcher
from support import F16, needs_hopper, reference_attention, wide

from .trials import BACKWARD, PREFILL, config, problem

MASKED = {"mask": "bottom_right"}
APIS = {
    "fwd": MASKED,
    "splitkv": {"family": "fwd_splitkv", "pipeline": "qr", **MASKED},
    "pagedkv": {"family": "fwd_pagedkv", "pipeline": "qr_pagedkv", "paged_kv": True, "page_size": 16, **MASKED},
    "batch_prefill": {**PREFILL, "page_size": 16, **MASKED},
    "appendkv": {"family": "fwd_appendkv", "pipeline": "appendkv", **MASKED},
    "bwd": {**BACKWARD, **MASKED},
}
SIZES = problem(config("cpu"))


def work(document, *options):
    result = CliRunner().invoke(main, ["worker", *map(str, options)], input=json.dumps(document))
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def check(api, saved):
    q, k, v = wide(saved["Q"], saved["K"], saved["V"])
    shift = SIZES.seqlen_k - SIZES.seqlen_q
    if api == "appendkv":
        assert np.array_equal(saved["k_cache"], k) and np.array_equal(saved["v_cache"], v)
    elif api != "bwd":
        assert_near(saved["output"], reference_attention(q, k, v, offset=shift))
    else:
        # The protocol's O and LSE are random, so the gradients follow from those.
        out, lse, do = wide(saved["out"], saved["LSE"], saved["dO"])
        k, v = k.repeat(2, 1), v.repeat(2, 1)
        weights = np.exp(SIZES.scale * q @ k.mT - lse[..., None])
        weights *= band(SIZES.seqlen_q, SIZES.seqlen_k, shift, -1, 0)
        d_dots = SIZES.scale * weights * (do @ v.mT - np.vecdot(do, out)[..., None])
        assert_gradient(saved["dQ"], d_dots @ k, F16)
        for name, each in (("dK", d_dots.mT @ q), ("dV", weights.mT @ do)):
            assert_gradient(saved[name], each[:, 0::2] + each[:, 1::2], F16)


@pytest.mark.parametrize(
    ("arch", "apis"),
    [
        ("cpu", list(APIS)),
        ("gfx942", ["fwd"]),
        *(pytest.param(arch, list(APIS), marks=pytest.mark.slow) for arch in ("gfx942", "gfx950")),
        pytest.param("sm_90", list(APIS), marks=needs_hopper),
    ],
)
def test_every_family(arch, apis, tmp_path):
    items = []
    for api in apis:
        built = config(arch, **APIS[api])
        cfg = {"api_family": api, "data_type": "fp16", "mode": built.mode, "mask_int": 2, "kernel": built.name}
        items.append({"so_path": setup_fmha_dispatcher(built).library_path, "shape": asdict(SIZES), "cfg": cfg})
    command = [sys.executable, "-m", "ckdsl", "worker", "--save", tmp_path]
    environment = os.environ | {"CKDSL_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, input=json.dumps({"items": items}), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "cache").exists(), "the worker built a kernel"
    for index, (api, line) in enumerate(zip(apis, map(json.loads, done.stdout.splitlines()), strict=True)):
        assert list(line) == ["idx", "ok", "ms", "tflops", "device"], line
        assert (line["idx"], line["ok"]) == (index, True) and arch.replace("cpu", "interpreter") in line["device"]
        assert line["tflops"] == pytest.approx(0 if api == "appendkv" else SIZES.num_ops / line["ms"] / 1e9)
        check(api, np.load(tmp_path / f"{index}.npz"))


@pytest.fixture(scope="module")
def item():
    return {"so_path": setup_fmha_dispatcher(config("cpu")).library_path, "shape": asdict(SIZES), "cfg": {}}


def test_one_item_and_its_inputs(item, tmp_path):
    inside = {"shape": item["shape"] | {"dtype": "fp32"}, "cfg": {"so_path": item["so_path"], "data_type": "fp32"}}
    for document, dtype in ((item, np.float16), (inside, np.float32)):
        [line] = work(document, "--save", tmp_path)
        saved, legacy = np.load(tmp_path / "0.npz"), np.random.RandomState(42)
        assert line["ok"] and saved["output"].dtype == dtype
        for name in "QKV":
            assert np.array_equal(saved[name], (legacy.randn(*saved[name].shape) * 0.1).astype(dtype))


def test_bad_items_leave_the_rest(item):
    bad = {
        "must be a JSON object": 7,
        "No such file": item | {"so_path": "absent.ckdlib"},
        "'so_path' must name": item | {"so_path": None},
        "'shape' must be": {"so_path": item["so_path"]},
        "'hdim_v' must be an integer": item | {"shape": item["shape"] | {"hdim_v": None}},
        "multiple of KV heads": item | {"shape": item["shape"] | {"nhead_k": 3}},
        "no memory": item | {"shape": item["shape"] | {"batch": 2**30, "seqlen_q": 2**30}},
        "no mode 'grope'": item | {"cfg": {"mode": "grope"}},
        "'mask' must be an integer": item | {"cfg": {"mask_int": 9}},
        "not fp8": item | {"cfg": {"api_family": "bwd", "data_type": "fp8"}},
    }
    *failures, last = work({"items": [*bad.values(), item]})
    for index, (message, line) in enumerate(zip(bad, failures, strict=True)):
        assert (line["idx"], line["ok"]) == (index, False) and message in line["error"], line
    assert (last["idx"], last["ok"]) == (len(bad), True)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"items": 3}'])
def test_a_bad_document(text):
    result = CliRunner().invoke(main, ["worker"], input=text)
    assert result.exit_code == 1 and not result.stdout and result.stderr.startswith("error: ")
