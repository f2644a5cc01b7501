"""Matrix products, beside the vendor's library."""

from __future__ import annotations

import math
from functools import partial

import torch

import ckdsl
from ckdsl.bench.case import BF16_BOUND, Case, Goal, Tensor, Trial, checked_error, native_fp8, normal, sample

LAYERS, FP8, SKINNY = Goal("GEMM", 0.97, 0.85), Goal("fp8 GEMM", 0.9), Goal("skinny GEMM", 1.0)
MOST_COLD_ROWS = 256  # up to here a layer is bound by reading its weights, which a model has no room to cache
SAMPLED_ROWS = 64


def product(m: int, n: int, k: int, *, is_fp8: bool = False, layer: str = "") -> Case:
    """A by rows, B by columns, and a bf16 result."""
    is_skinny = min(m, n, k) <= 16
    is_cold = is_skinny or m <= MOST_COLD_ROWS

    def trial(device: str) -> Trial:
        dtype = native_fp8(device) if is_fp8 else torch.bfloat16
        a, b, c = normal((m, k), device, dtype), normal((n, k), device, dtype).T, normal((m, n), device)
        work = partial(torch.mm, a, b)
        if is_fp8:
            one = torch.ones((), device=device)
            work = partial(torch._scaled_mm, a, b, one, one, out_dtype=c.dtype)

        def check(got: Tensor) -> float:
            rows = sample(m, SAMPLED_ROWS, device)
            return checked_error("c", got[rows], a.bfloat16()[rows].double() @ b.double(), BF16_BOUND, math.sqrt(k))

        amount = a.nbytes + b.nbytes + c.nbytes if is_cold else 2 * m * n * k
        baseline = "cuBLAS" if device != "cpu" and not torch.version.hip else "torch"
        return Trial(partial(ckdsl.gemm, a, b, out=c), [c], check, amount, baseline, lambda: work)

    name = f"{layer}-m{m}" if layer else f"{'fp8' if is_fp8 else 'bf16'}-{m}x{n}x{k}"
    return Case(name, (SKINNY if is_skinny else FP8 if is_fp8 else LAYERS,), trial, "memory" if is_cold else "compute")
