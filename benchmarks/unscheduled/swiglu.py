"""Two products with one input, gated: the first half of Llama's MLP."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs
from .triton_helpers import grouped_tile

CONFIGS = configs(
    "BM BN BK",
    *[(128, 128, 64, 8, stages) for stages in (2, 3, 4)],
    *[(128, 64, 64, 4, stages) for stages in (2, 3, 4)],
    (256, 64, 64, 8, 4),
    (128, 128, 32, 8, 2),
)


@triton.jit
def kernel(x, gate, up, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, column = grouped_tile(tl.cdiv(M, BM), tl.cdiv(N, BN))
    i, j, ks = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN), tl.arange(0, BK)
    xs, ws = x + (i % M)[:, None] * K + ks, (j % N)[None, :] * K + ks[:, None]
    g, u = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    for k in range(0, K, BK):
        xt = tl.load(xs + k, ks[None, :] < K - k, 0.0)
        g = tl.dot(xt, tl.load(gate + ws + k, ks[:, None] < K - k, 0.0), g)
        u = tl.dot(xt, tl.load(up + ws + k, ks[:, None] < K - k, 0.0), u)
    tl.store(y + i[:, None] * N + j, (g * tl.sigmoid(g) * u).to(tl.bfloat16), (i[:, None] < M) & (j < N))


def problem(draw: Draw, small: bool) -> Problem:
    m, n, k = (256, 512, 1024) if small else (4096, 14336, 4096)
    return Problem(
        {"x": draw.normal(m, k), "gate": draw.normal(n, k) / k**0.5, "up": draw.normal(n, k) / k**0.5},
        {"y": draw.empty(m, n)},
        {"M": m, "N": n, "K": k},
        lambda config: (triton.cdiv(m, config["BM"]) * triton.cdiv(n, config["BN"]),),
        lambda x, gate, up: {"y": torch.nn.functional.silu(x @ gate.T) * (x @ up.T)},
    )
