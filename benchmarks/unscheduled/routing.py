"""A router: the best 8 of 256 experts for each token, their softmax, and each expert's count."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs("BM", (4, 1, 1), (8, 2, 1), (8, 4, 1), (16, 2, 1), (16, 4, 1), (32, 4, 1), (32, 8, 1), (64, 8, 1))


@triton.jit
def kernel(logits, weights, experts, counts, M, E: tl.constexpr, TOP: tl.constexpr, BM: tl.constexpr):
    i, e = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None], tl.arange(0, E)
    # As in triton_kernels, a key holds the value's bits in an order that sorts, and then the position.
    bits = tl.load(logits + i * E + e, i < M, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
    keys = tl.topk((bits ^ (bits >> 15 & 0x7FFF)) << 16 | (E - 1 - e), TOP)
    best = ((keys ^ (keys >> 31 & 0x7FFF0000)) >> 16 << 16).to(tl.float32, bitcast=True)
    odds, chosen = tl.exp(best - tl.max(best, 1, keep_dims=True)), E - 1 - (keys & 0xFFFF)
    at = i * TOP + tl.arange(0, TOP)
    tl.store(weights + at, odds / tl.sum(odds, 1, keep_dims=True), i < M)
    tl.store(experts + at, chosen, i < M)
    counted = tl.histogram(tl.ravel(chosen), E, tl.ravel(tl.broadcast_to(i < M, [BM, TOP])))
    tl.atomic_add(counts + e, counted, sem="relaxed")


def expected(logits: torch.Tensor) -> dict[str, torch.Tensor]:
    best, chosen = (x[:, :8] for x in logits.sort(stable=True, descending=True))
    return {"weights": best.softmax(1), "experts": chosen, "counts": chosen.flatten().bincount(minlength=256)}


def problem(draw: Draw, small: bool) -> Problem:
    m, int32 = 512 if small else 32768, torch.int32
    outputs = {"weights": draw.empty(m, 8, dtype=torch.float32), "experts": draw.empty(m, 8, dtype=int32)}
    return Problem(
        {"logits": draw.normal(m, 256)},
        {**outputs, "counts": draw.empty(256, dtype=int32)},
        {"M": m},
        lambda config: (triton.cdiv(m, config["BM"]),),
        expected,
        {"E": 256, "TOP": 8},
        zeroed=("counts",),
        is_memory_bound=True,
        bound=1e-5,
    )
