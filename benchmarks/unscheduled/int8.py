"""An int8 linear layer, with a scale for each token and each channel, and a bias."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs
from .triton_helpers import grouped_tile

CONFIGS = configs(
    "BM BN BK",
    *[(128, 256, 128, 8, stages) for stages in (2, 3, 4)],
    *[(128, 128, 128, 4, stages) for stages in (2, 3)],
    (256, 128, 128, 8, 3),
    (128, 128, 256, 8, 3),
    (256, 256, 64, 8, 2),
)


@triton.jit
def kernel(x, w, x_scale, w_scale, bias, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, column = grouped_tile(tl.cdiv(M, BM), tl.cdiv(N, BN))
    i, j, ks = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN), tl.arange(0, BK)
    xs, ws = x + (i % M)[:, None] * K + ks, w + (j % N)[None, :] * K + ks[:, None]
    acc = tl.zeros([BM, BN], tl.int32)
    for k in range(0, K, BK):
        xt, wt = tl.load(xs + k, ks[None, :] < K - k, 0), tl.load(ws + k, ks[:, None] < K - k, 0)
        acc = tl.dot(xt, wt, acc, out_dtype=tl.int32)
    result = acc.to(tl.float32) * tl.load(x_scale + i % M)[:, None] * tl.load(w_scale + j % N) + tl.load(bias + j % N)
    tl.store(y + i[:, None] * N + j, result.to(tl.bfloat16), (i[:, None] < M) & (j < N))


def problem(draw: Draw, small: bool) -> Problem:
    m, n, k = (512, 512, 2048) if small else (4096, 6144, 4096)
    x, w = (draw.integers(-128, 128, lines, k, dtype=torch.int8) for lines in (m, n))
    x_scale, w_scale, bias = (draw.normal(lines, dtype=torch.float32) for lines in (m, n, n))
    return Problem(
        {"x": x, "w": w, "x_scale": x_scale / 512, "w_scale": w_scale / 512, "bias": bias},
        {"y": draw.empty(m, n)},
        {"M": m, "N": n, "K": k},
        lambda config: (triton.cdiv(m, config["BM"]) * triton.cdiv(n, config["BN"]),),
        lambda x, w, x_scale, w_scale, bias: {"y": x.double() @ w.double().T * x_scale[:, None] * w_scale + bias},
    )
