"""Every family builds to one file, which serves any lengths with no compiler."""

import numpy as np
import pytest

from ckdsl import compiler
from ckdsl.fmha import FmhaRunner, setup_fmha_dispatcher
from support import needs_hopper

from .trials import FAMILIES, Trial, config, problem

QUICK = {("fwd", "gfx950"), ("prefill", "gfx942"), ("appendkv", "gfx942")}


def marks(name, arch):
    return needs_hopper if arch == "sm_90" else () if arch == "cpu" or (name, arch) in QUICK else pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "arch"),
    [pytest.param(name, a, marks=marks(name, a)) for a in ("cpu", "gfx942", "gfx950", "sm_90") for name in FAMILIES],
)
def test_family(name, arch, tmp_path, monkeypatch):
    built = config(arch, **FAMILIES[name])
    setup = setup_fmha_dispatcher(built, tmp_path)
    assert setup.success, setup.error
    assert [str(path) for path in tmp_path.iterdir()] == [setup.library_path]

    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("the library lacks a kernel"))
    runner = FmhaRunner.from_library(setup.library_path)
    others = {}
    if built.mask == "generic" or (built.sink and built.mask != "no"):
        others |= {"window_left": 9, "window_right": 2} | ({"sink_tokens": 3} if built.sink else {})
    if "splitkv" in built.family:
        others["num_splits"] = 1
    for seed, (rows, keys, keywords) in enumerate([(37, 45, {}), (3, 136, others)]):
        result = Trial(built, problem(built, rows, keys), seed, keywords).run_any(runner)
        assert result.time_ms > 0
        assert {"cpu": "interpreter", "sm_90": "(sm_90)"}.get(arch, f"{arch} emulator") in result.device


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 100))])
def test_random_mixture(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    family = pick("fwd", "fwd_splitkv", "fwd_pagedkv", "batch_prefill", "bwd_dq_dk_dv")
    bias, is_stored = pick("no", "bias", "alibi"), pick(False, False, True)
    built = config(
        "cpu",
        family=family,
        data_type=pick("fp32", "fp16", "bf16"),
        mode=pick("batch", "group"),
        vlayout=pick("r", "c"),
        hdim_q=pick(16, 24),
        hdim_v=pick(8, 24),
        mask=pick("no", "top_left", "bottom_right", "generic"),
        bias=bias,
        dbias=bias == "bias" and "bwd" in family,
        dropout=is_stored or pick(False, True),
        dropout_variant="dropout_wg16_storerandval" if is_stored else "",
        page_size=pick(1, 5, 16),
        kv_memory_layout=pick("linear", "vectorized"),
        kv_lookup_table=pick("vllm", "sglang"),
        **{flag: pick(False, True) for flag in ("lse", "logits", "sink", "paged_kv", "deterministic")},
    )
    sizes = problem(built, pick(7, 40, 70), pick(8, 33, 70), batch=3)
    window = pick({}, {"window_left": 5, "window_right": pick(-1, 0, 3), "sink_tokens": pick(0, 2)})
    keywords = {} if built.mask == "no" else window
    keywords |= pick({}, {"scale": 0.3})
    keywords |= pick({}, {"seqlens_q": [sizes.seqlen_q, 0, 5], "seqlens_k": [7, sizes.seqlen_k, pick(0, 3)]})
    trial = Trial(built, sizes, seed, keywords)
    if bias == "bias":
        full = (*sizes.q_shape()[:3], sizes.seqlen_k)
        trial.keywords["bias"] = trial.draw(pick(full, full[2:], (3, 1, 1, full[3])))
    trial.run_any(setup_fmha_dispatcher(built).runner)
