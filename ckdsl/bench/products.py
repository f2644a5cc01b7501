"""Matrix products, beside the vendor's library."""

from __future__ import annotations

import math
from functools import partial

import torch

import ckdsl
from ckdsl.bench.case import BF16_BOUND, Case, Goal, Tensor, Trial, checked_error, native_fp8, normal, sample

LAYERS, FP8, SKINNY = Goal("GEMM", 0.97, 0.85), Goal("fp8 GEMM", 0.9), Goal("skinny GEMM", 1.0)
INTEGERS, EXPERTS = Goal("int8 GEMM", 1.0), Goal("experts' GEMM", 0.9)
FOUR_BITS, MICROSCALED = Goal("4-bit weights", 0.75), Goal("MXFP4 weights", 0.75)
EXPERTS_SKEW = 0.3  # the deviation of the logarithm of an expert's share
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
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

        check = partial(_error, a, b, unit=math.sqrt(k))
        amount = a.nbytes + b.nbytes + c.nbytes if is_cold else 2 * m * n * k
        return Trial(partial(ckdsl.gemm, a, b, out=c), [c], check, amount, _vendor(device), lambda: work)

    name = f"{layer}-m{m}" if layer else f"{'fp8' if is_fp8 else 'bf16'}-{m}x{n}x{k}"
    return Case(name, (SKINNY if is_skinny else FP8 if is_fp8 else LAYERS,), trial, "memory" if is_cold else "compute")


def integers(m: int, n: int, k: int, layer: str) -> Case:
    def trial(device: str) -> Trial:
        a, w = (torch.randint(-128, 128, (lines, k), device=device, dtype=torch.int8) for lines in (m, n))
        c = normal((m, n), device, torch.float32)
        check = partial(_error, a, w.T, unit=74**2 * math.sqrt(k))
        work = partial(torch._int_mm, a, w.T)
        return Trial(partial(ckdsl.gemm, a, w.T, out=c), [c], check, 2 * m * n * k, _vendor(device), lambda: work)

    return Case(f"int8-{layer}-m{m}", (INTEGERS,), trial)


def four_bits(m: int, n: int, k: int, layer: str, is_microscaled: bool) -> Case:
    """Integers with a scale for each 128, or MXFP4. The baseline only reads the weights."""
    group = 32 if is_microscaled else 128

    def trial(device: str) -> Trial:
        a, c = normal((m, k), device), normal((m, n), device)
        w = torch.randint(256, (n, k // 2), device=device, dtype=torch.uint8)
        if is_microscaled:
            exponents = torch.randint(124, 128, (n, k // group), device=device, dtype=torch.uint8)
            scales, values = exponents.view(torch.float8_e8m0fnu).T, [*_E2M1, *(-x for x in _E2M1)]
        else:
            scales, values = normal((k // group, n), device) / 4, [*range(-8, 8)]

        def check(got: Tensor) -> float:
            columns = sample(n, SAMPLED_ROWS, device)
            codes = torch.stack([w[columns] & 15, w[columns] >> 4], -1).flatten(1).long()
            b = a.new_tensor(values)[codes].T.double() * scales.float()[:, columns].repeat_interleave(group, 0)
            return _error(a, b, got[:, columns])

        def read() -> None:
            w.view(torch.float32).sum()

        call = partial(ckdsl.gemm, a, w.T, b_scale=scales, b_format="e2m1" if is_microscaled else "u4", out=c)
        return Trial(call, [c], check, w.nbytes, "one read", lambda: read)

    goal = MICROSCALED if is_microscaled else FOUR_BITS
    return Case(f"{'mxfp4' if is_microscaled else 'u4'}-{layer}-m{m}", (goal,), trial, "memory")


def experts(count: int, n: int, k: int, mean_rows: int, layer: str) -> Case:
    """Groups of random lengths. The baseline is a batched product of as many rows, in even groups."""
    m, is_cold = count * mean_rows, mean_rows <= MOST_COLD_ROWS

    def trial(device: str) -> Trial:
        a, w, c = normal((m, k), device), normal((count, n, k), device).mT, normal((m, n), device)
        shares = torch.randn(count, generator=torch.Generator().manual_seed(0)).mul(EXPERTS_SKEW).softmax(0)
        ends = (shares.cumsum(0) * m).round().int().tolist()

        def check(starts: list[int], got: Tensor) -> float:
            groups = {g: slice(*starts[g : g + 2]) for g in sample(count, 4, "cpu").tolist()}
            return max(_error(a[rows], w[g], got.reshape(m, n)[rows]) for g, rows in groups.items())

        call = partial(ckdsl.gemm, a, w, cu_rows=torch.tensor([0, *ends], dtype=torch.int32, device=device), out=c)
        work = partial(torch.bmm, a.view(count, mean_rows, k), w)
        amount = a.nbytes + w.nbytes + c.nbytes if is_cold else 2 * m * n * k
        ragged, even = partial(check, [0, *ends]), partial(check, [*range(0, m + 1, mean_rows)])
        return Trial(call, [c], ragged, amount, _vendor(device), lambda: work, check_baseline=even)

    return Case(f"{layer}-{count}x{mean_rows}", (EXPERTS,), trial, "memory" if is_cold else "compute")


def _error(a: Tensor, b: Tensor, got: Tensor, unit: float | None = None) -> float:
    rows = sample(len(a), SAMPLED_ROWS, a.device)
    return checked_error("c", got[rows], a.bfloat16()[rows].double() @ b.double(), BF16_BOUND, unit)


def _vendor(device: str) -> str:
    return "cuBLAS" if device != "cpu" and not torch.version.hip else "torch"
