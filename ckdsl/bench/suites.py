"""The cases of each suite."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Sequence

from ckdsl.bench import models, serving, sparse
from ckdsl.bench.attention import Shape, backward, forward, fp8_forward
from ckdsl.bench.case import Case
from ckdsl.bench.launches import CALLS, launch
from ckdsl.bench.products import experts, four_bits, integers, product
from ckdsl.bench.serving import Step, lognormal
from ckdsl.bench.variants import KINDS, variant
from ckdsl.errors import ArgumentError, one_of

_BOTH = (False, True)
_BATCHES = [
    Shape(models.LLAMA_8B, 1, 8192),
    Shape(models.LLAMA_70B, 2, 3001),
    Shape(models.QWEN_7B, 4, 2048),
    Shape(models.QWEN_235B, 1, 4096),
    Shape(models.GEMMA_9B, 2, 4096),
    Shape(models.GEMMA_1B, 2, 8192),
    Shape(models.DEEPSEEK, 1, 4096),
    Shape(models.GPT_OSS, 1, 8192),
    Shape(models.PHI_MINI, 2, 4096),
    Shape(models.STARCODER, 1, 4096),
    Shape(models.VIT_L, 64, 577),
    Shape(models.SIGLIP, 32, 729),
    Shape(models.WAN, 1, 32760),
]
_BIASED = [Shape(models.T5_LARGE, 32, 512), Shape(models.T5_LARGE, 4, 4096), Shape(models.MPT_7B, 4, 2048)]
_FP8 = [Shape(models.LLAMA_8B, 1, 16384), Shape(models.QWEN_7B, 2, 8001), Shape(models.WAN, 1, 32760)]

STEPS = [
    Step("even", models.LLAMA_8B, [1] * 32, lognormal(32, 4096, 0.1)),
    Step("chat", models.LLAMA_70B, [1] * 128, lognormal(128, 1000, 1.0)),
    Step("two-long", models.LLAMA_8B, [1] * 64, [32768] * 2 + lognormal(62, 500, 0.3)),
    Step("few-long", models.QWEN_7B, [1] * 6, lognormal(6, 20000, 0.7)),
    Step("chat", models.GPT_OSS, [1] * 96, lognormal(96, 2000, 0.8)),
    Step("speculative", models.QWEN_7B, [4] * 48, lognormal(48, 3000, 0.8)),
    Step("prefill-and-decode", models.LLAMA_8B, [1] * 96 + [2048], [*lognormal(96, 3000, 0.6), 4096]),
    Step("chunk-and-decode", models.QWEN_235B, [1] * 40 + [472], [*lognormal(40, 5000, 0.9), 12000]),
    Step("all-three", models.LLAMA_70B, [1] * 50 + [3] * 20 + [700, 130], [*lognormal(70, 1500, 1.0), 700, 2500]),
]
LATENT_STEPS = [
    Step(f"q{tokens}", models.latent(heads), [tokens] * 64, lognormal(64, 4096, 0.5), page=64)
    for heads in (16, 32, 64, 128)
    for tokens in (1, 2)
]
_SPARSE = [
    *(sparse.random_blocks(Shape(models.LLAMA_8B, 1, 16384), percent) for percent in (5, 12, 25, 45)),
    sparse.documents(Shape(models.GPT_OSS, 1, 16384), 8),
    sparse.near_frames(Shape(models.WAN, 1, 32760), frame=1560, reach=2),
]
_SKINNY = [
    (*others[:axis], side, *others[axis:])
    for axis, others, side in itertools.product(range(3), [(1000, 333), (1024, 4096), (8192, 8192)], (1, 7, 16))
]


def serving_suites(rival: serving.Rival | None = None) -> dict[str, Sequence[Case]]:
    return {
        "serving": [serving.case(step, is_fp8, rival) for is_fp8 in _BOTH for step in STEPS],
        "mla": [serving.case(step, False, rival) for step in LATENT_STEPS],
    }


SUITES: dict[str, Sequence[Case]] = {
    "forward": [forward(shape) for shape in _BATCHES],
    "backward": [backward(shape) for shape in [*_BATCHES, Shape(models.GPT_2, 16, 1024)]],
    **serving_suites(),
    "invariant": [serving.invariant_case(step, is_fp8) for is_fp8 in _BOTH for step in STEPS],
    "sparse": [sparse.case(pattern, is_backward) for is_backward in _BOTH for pattern in _SPARSE],
    "bias": [forward(shape, has_bias=True) for shape in _BIASED],
    "variants": [
        variant(kind, shape)
        for kind in KINDS
        for shape in (Shape(models.LLAMA_8B, 2, 4096), Shape(models.GPT_OSS, 2, 3001))
    ],
    "fp8": [*map(fp8_forward, _FP8), fp8_forward(_FP8[0], by_columns=True)],
    "gemm": [
        *(product(m, *sizes, layer=name) for name, sizes in models.WEIGHTS.items() for m in (32, 160, 512, 2500, 8192)),
        *(product(side, side, side, is_fp8=True) for side in (4096, 8192)),
    ],
    "quantized": [
        *(four_bits(16, *sizes, name, is_mx) for is_mx in _BOTH for name, sizes in models.LARGE_WEIGHTS.items()),
        *(integers(2500, *models.WEIGHTS[name], name) for name in ("llama3-8b-qkv", "llama3-8b-down")),
    ],
    "experts": [experts(*sizes, rows, name) for name, sizes in models.EXPERTS.items() for rows in (32, 512, 2048)],
    "skinny": [product(*sizes, is_fp8=is_fp8) for is_fp8 in _BOTH for sizes in _SKINNY],
    "host": [launch(name) for name in CALLS],
}


def select(suites: Sequence[str], patterns: Sequence[str]) -> dict[str, Case]:
    """The cases of these suites whose full names, `suite/case`, hold one of the glob patterns. Empty means all."""
    chosen = [one_of("suite", suite, SUITES) for suite in suites or SUITES]
    cases = {f"{suite}/{case.name}": case for suite in chosen for case in SUITES[suite]}
    matches = {pattern: fnmatch.filter(cases, f"*{pattern}*") for pattern in patterns or ["*"]}
    for pattern, names in matches.items():
        if not names:
            raise ArgumentError(f"no case matches '{pattern}'; --list names them")
    return {name: case for name, case in cases.items() if any(name in names for names in matches.values())}
