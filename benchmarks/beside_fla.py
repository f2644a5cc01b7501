"""The gallery's gated delta rule, forward, beside flash-linear-attention's. The two results are compared.

pip install fla-core==0.6.2
python benchmarks/beside_fla.py
"""

from __future__ import annotations

import statistics
from pathlib import Path

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

import ckdsl
from ckdsl.bench.case import checked_error, normal
from ckdsl.bench.clock import Clock

KERNELS = ckdsl.load(Path(__file__).parents[1] / "examples/gated_delta_rule.ckd")
HEADS, SIZE = 32, 128  # Qwen3-Next's
BATCHES = [(1, 16384), (2, 8192), (4, 4096), (16, 1000)]


def ratio(batch: int, length: int, clock: Clock) -> float:
    q, k, v = (normal((batch, length, HEADS, SIZE), "cuda") for _ in range(3))
    k = torch.nn.functional.normalize(k.float(), dim=-1).bfloat16()
    forget, beta = normal((2, batch, length, HEADS), "cuda", torch.float32).sigmoid()
    g = forget.log() / 16

    def ours() -> tuple[torch.Tensor, ...]:
        return KERNELS["recur"](q, k, *KERNELS["solve"](k, v, g, beta), g, SIZE**-0.5)

    def theirs() -> tuple[torch.Tensor, ...]:
        return chunk_gated_delta_rule(q, k, v, g=g, beta=beta, scale=SIZE**-0.5, output_final_state=True)

    for name, got, expected in zip(("o", "the last state"), ours(), theirs(), strict=True):
        checked_error(name, got, expected.double(), 1.5e-2)
    samples = clock.race({"ours": ours, "theirs": theirs}, "compute", rounds=7, budget=0.3)
    own, other = (1e6 * statistics.median(seconds) for seconds in samples.values())
    print(f"B={batch:<3} S={length:<6} {other / own:5.2f}   ckdsl {own:7.1f}, flash-linear-attention {other:7.1f} us")
    return other / own


if __name__ == "__main__":
    clock = Clock("cuda")
    print(f"geometric mean {statistics.geometric_mean(ratio(*sizes, clock) for sizes in BATCHES):.2f}")
