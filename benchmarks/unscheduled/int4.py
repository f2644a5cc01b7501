"""Decoding 16 tokens through 4-bit weights: the gate and up projections of Llama 70B."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs(
    "BN", (32, 2, 2), (32, 4, 3), (64, 4, 1), (64, 4, 2), (64, 4, 4), (128, 4, 2), (128, 4, 4), (128, 8, 3)
)


@triton.jit
def kernel(x, w, scales, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    i, j = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    xs, ws = x + (i % M)[None, :] * K + tl.arange(0, 128)[:, None], w + (j % N)[:, None] * (K // 2) + tl.arange(0, 64)
    acc = tl.zeros([BN, BM], tl.float32)  # transposed, so that the weights are the operand in registers
    for block in range(K // 128):
        packed = tl.load(tl.multiple_of(ws + block * 64, [1, 16]))
        codes = tl.interleave(packed & 15, packed >> 4).to(tl.float16)
        acc = tl.dot((codes - 8) * tl.load(scales + block * N + j % N)[:, None], tl.load(xs + block * 128), acc)
    tl.store(y + i[None, :] * N + j[:, None], acc.to(tl.float16), (i < M) & (j[:, None] < N))


def problem(draw: Draw, small: bool) -> Problem:
    m, (n, k), half = 16, (1024, 2048) if small else (57344, 8192), torch.float16

    def expected(x: torch.Tensor, w: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        codes = torch.stack([w & 15, w >> 4], -1).flatten(1).double()
        return {"y": x @ ((codes.T - 8) * scales.repeat_interleave(128, 0))}

    w = draw.integers(0, 256, n, k // 2, dtype=torch.uint8)
    return Problem(
        {"x": draw.normal(m, k, dtype=half), "w": w, "scales": draw.normal(k // 128, n, dtype=half)},
        {"y": draw.empty(m, n, dtype=half)},
        {"M": m, "N": n, "K": k},
        lambda config: (triton.cdiv(n, config["BN"]), triton.cdiv(m, 16)),
        expected,
        {"BM": 16},
        is_memory_bound=True,
        bound=2e-3,
    )
