"""Matrix products, beside the vendor's library."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch

import ckdsl
from ckdsl.bench.case import BF16_BOUND, Goal, Limit, Tensor, Trial, checked_error, native_fp8, normal, sample

LARGE, SKINNY = Goal("GEMM", 0.9), Goal("skinny GEMM", 1.0)
SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Product:
    """A by rows, B by columns, and a bf16 result."""

    m: int
    n: int
    k: int
    is_fp8: bool = False

    @property
    def name(self) -> str:
        return f"{'fp8' if self.is_fp8 else 'bf16'}-{self.m}x{self.n}x{self.k}"

    @property
    def limit(self) -> Limit:
        return "memory" if min(self.m, self.n, self.k) <= 16 else "compute"

    @property
    def goals(self) -> tuple[Goal, ...]:
        return (SKINNY if self.limit == "memory" else LARGE,)

    def trial(self, device: str) -> Trial:
        dtype = native_fp8(device) if self.is_fp8 else torch.bfloat16
        a, b = normal((self.m, self.k), device, dtype), normal((self.n, self.k), device, dtype).T
        c = normal((self.m, self.n), device)
        work = partial(torch.mm, a, b)
        if self.is_fp8:
            one = torch.ones((), device=device)
            work = partial(torch._scaled_mm, a, b, one, one, out_dtype=c.dtype)

        def check(got: Tensor) -> float:
            rows = sample(self.m, SAMPLED_ROWS, device)
            return checked_error(
                "c", got[rows], a.bfloat16()[rows].double() @ b.double(), BF16_BOUND, math.sqrt(self.k)
            )

        amount = a.nbytes + b.nbytes + c.nbytes if self.limit == "memory" else 2 * self.m * self.n * self.k
        baseline = "cuBLAS" if device != "cpu" and not torch.version.hip else "torch"
        return Trial(partial(ckdsl.gemm, a, b, out=c), [c], check, amount, baseline, lambda: work)
