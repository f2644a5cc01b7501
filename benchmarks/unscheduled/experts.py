"""The experts' product on gathered rows, at the sizes of Qwen3-235B."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs
from .triton_helpers import grouped_tile

CONFIGS = configs(
    "BN BK",
    *[(256, 64, 8, stages) for stages in (2, 3, 4)],
    *[(128, 64, warps, stages) for warps, stages in ((4, 2), (4, 3), (8, 4))],
    (128, 128, 8, 3),
    (256, 32, 8, 2),
)


@triton.jit
def kernel(x, w, tokens, owners, y, R, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    r, column = grouped_tile(R, tl.cdiv(N, BN))
    i, j, ks = r * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN), tl.arange(0, BK)
    rows = tl.load(tokens + i)[:, None]
    xs, ws = x + rows * K + ks, w + (tl.load(owners + r) * N + j % N)[None, :] * K + ks[:, None]
    acc = tl.zeros([BM, BN], tl.float32)
    for k in range(0, K, BK):
        xt = tl.load(xs + k, (rows >= 0) & (ks < K - k), 0.0)
        acc = tl.dot(xt, tl.load(ws + k, ks[:, None] < K - k, 0.0), acc)
    tl.store(y + i[:, None] * N + j, acc.to(tl.bfloat16), j < N)


def problem(draw: Draw, small: bool) -> Problem:
    count, tiles, n, k = (2, 4, 512, 1024) if small else (32, 256, 3072, 4096)
    tokens = draw.integers(0, tiles * 16, tiles, 128)
    tokens[3::4, 90:] = -1
    owners = draw.integers(0, count, tiles).sort().values

    def expected(x: torch.Tensor, w: torch.Tensor, **_: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "y": torch.cat([x[rows] * (rows >= 0)[:, None] @ w[e].T for rows, e in zip(tokens, owners, strict=True)])
        }

    return Problem(
        {"x": draw.normal(tiles * 16, k), "w": draw.normal(count, n, k), "tokens": tokens.flatten(), "owners": owners},
        {"y": draw.empty(tiles * 128, n)},
        {"R": tiles, "N": n, "K": k},
        lambda config: (tiles * triton.cdiv(n, config["BN"]),),
        expected,
        {"BM": 128},
    )
