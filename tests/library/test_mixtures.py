"""Many features in each AMD build, spread over the targets."""

import pytest

from support import AMD, BF16, F32, needs_hopper

from .features import combined
from .reference import E4M3, E4M3FNUZ

MLA = {"size": 576, "value_size": 512, "latent": True, "heads": 16, "kv_heads": 1}
MIXTURES = [
    ("gfx90a", ("f32", "odd sizes", "gaps", "window", "bias", "sink logits"), {}),
    ("gfx942", ("fp8 blocks", "skip", "top left", "softcap"), {}),
    ("gfx942", ("bf16", "decode", "vllm", "bottom right", "splits"), MLA),
    ("gfx950", ("fp8", "bshd", "cache rows", "alibi"), {"size": 128}),
    ("gfx950", ("vectorized", "varlen", "dropout", "bottom right"), {"seed_in_memory": True}),
    ("gfx1100", ("sglang", "decode", "fp8 cache", "sink tokens", "score_fn"), {"dtype": BF16}),
    ("gfx1201", ("bf8", "v by columns", "mask_fn"), {"size": 72, "value_size": 104, "out_dtype": F32}),
    ("gfx1201", ("varlen", "top left"), {"dtype": E4M3, "descales": "block", "page": 48}),
    ("gfx90a", ("varlen", "sink tokens", "alibi"), {"kv_dtype": E4M3FNUZ, "descales": "tensor", "size": 256}),
]


def runs():
    for number, (home, features, changes) in enumerate(MIXTURES):
        for arch in ["cpu", "sm_90", *AMD]:
            marks = [needs_hopper] * (arch == "sm_90") + [pytest.mark.slow] * (
                arch in AMD and (arch != home or number % 3)
            )
            yield pytest.param(arch, combined(*features, **changes), marks=marks, id=f"{' + '.join(features)}-{arch}")


@pytest.mark.parametrize(("arch", "scenario"), list(runs()))
def test_mixtures(arch, scenario):
    scenario.check(arch)
