"""A 3x3 convolution in NHWC with padding 1, a bias and ReLU, at a size from Stable Diffusion's VAE decoder."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs(
    "BM BN BK",
    (128, 128, 32, 4, 2),
    (128, 128, 64, 4, 2),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 2),
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (256, 256, 64, 8, 2),
)


@triton.jit
def kernel(x, weight, bias, y, M, H, W, C, N, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    js, pixels = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    row, column, ks = pixels // W % H, pixels % W, tl.arange(0, BK)
    centres, filters = pixels[:, None] * C + ks[None, :], js[None, :] * 9 * C + ks[:, None]
    acc = tl.zeros([BM, BN], tl.float32)
    # One loop over channels and taps, since only an innermost loop is pipelined.
    for step in range(9 * tl.cdiv(C, BK)):
        c, tap = step // 9 * BK, step % 9
        r, s = tap // 3 - 1, tap % 3 - 1
        inside = (pixels < M) & (row + r >= 0) & (row + r < H) & (column + s >= 0) & (column + s < W)
        xt = tl.load(x + (centres + ((r * W + s) * C + c)), inside[:, None] & (ks[None, :] < C - c), 0.0)
        wt = tl.load(weight + (filters + (tap * C + c)), (js[None, :] < N) & (ks[:, None] < C - c), 0.0)
        acc = tl.dot(xt, wt, acc)
    out = tl.maximum(acc + tl.load(bias + js, js < N, 0.0).to(tl.float32)[None, :], 0.0)
    tl.store(y + pixels[:, None] * N + js[None, :], out.to(tl.bfloat16), (pixels[:, None] < M) & (js[None, :] < N))


def expected(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> dict[str, torch.Tensor]:
    (h, w), padded = x.shape[1:3], torch.nn.functional.pad(x, (0, 0, 1, 1, 1, 1))
    taps = (padded[:, r : r + h, s : s + w].contiguous() @ weight[:, r, s].T for r in range(3) for s in range(3))
    return {"y": sum(taps, bias).relu()}


def problem(draw: Draw, small: bool) -> Problem:
    b, side, c, n = (2, 16, 256, 512) if small else (2, 128, 512, 512)
    m, weight = b * side * side, draw.normal(n, 3, 3, c) * (9 * c) ** -0.5
    return Problem(
        {"x": draw.normal(b, side, side, c), "weight": weight, "bias": draw.normal(n)},
        {"y": draw.empty(b, side, side, n)},
        {"M": m, "H": side, "W": side, "C": c, "N": n},
        lambda config: (triton.cdiv(n, config["BN"]), triton.cdiv(m, config["BM"])),
        expected,
    )
