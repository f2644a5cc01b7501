"""Layer norm's backward pass, with the gradients of the weight and the bias summed by atomics."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs(
    "ROWS BM STAGES",
    (16, 1, 1, 4, 1),
    (32, 1, 1, 4, 1),
    (32, 1, 1, 8, 1),
    (32, 1, 3, 8, 1),
    (32, 2, 1, 8, 1),
    (64, 1, 2, 4, 1),
    (64, 1, 3, 8, 1),
    (64, 2, 1, 8, 1),
)


@triton.jit
def kernel(
    x,
    dy,
    weight,
    means,
    rstds,
    dx,
    dweight,
    dbias,
    M,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    BM: tl.constexpr,
    STAGES: tl.constexpr,
):
    first, js = tl.program_id(0) * ROWS, tl.arange(0, N)
    w = tl.load(weight + js).to(tl.float32)[None, :]
    dw, db = tl.zeros([N], tl.float32), tl.zeros([N], tl.float32)
    # A loop with no dot is pipelined only if it asks to be.
    for i in tl.range(first, tl.minimum(first + ROWS, M), BM, num_stages=STAGES):
        rows = i + tl.arange(0, BM)
        at, inside = rows[:, None] * N + js[None, :], rows[:, None] < M
        xt, g = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(dy + at, inside, 0.0).to(tl.float32)
        mean, rstd = tl.load(means + rows, rows < M, 0.0)[:, None], tl.load(rstds + rows, rows < M, 0.0)[:, None]
        normed, wg = (xt - mean) * rstd, w * g
        slope, shift = tl.sum(normed * wg, 1)[:, None] / N, tl.sum(wg, 1)[:, None] / N
        tl.store(dx + at, ((wg - normed * slope - shift) * rstd).to(tl.bfloat16), inside)
        dw += tl.sum(g * normed, 0)
        db += tl.sum(g, 0)
    tl.atomic_add(dweight + js, dw, sem="relaxed")
    tl.atomic_add(dbias + js, db, sem="relaxed")


def expected(
    x: torch.Tensor, dy: torch.Tensor, weight: torch.Tensor, means: torch.Tensor, rstds: torch.Tensor
) -> dict[str, torch.Tensor]:
    normed, wg = (x - means[:, None]) * rstds[:, None], weight * dy
    dx = (wg - normed * (normed * wg).mean(1, keepdim=True) - wg.mean(1, keepdim=True)) * rstds[:, None]
    return {"dx": dx, "dweight": (dy * normed).sum(0), "dbias": dy.sum(0)}


def problem(draw: Draw, small: bool) -> Problem:
    m, n = 256 if small else 16384, 4096
    x = 2 * draw.normal(m, n) + 1
    variances, means = torch.var_mean(x.float(), 1, correction=0)
    # With a weight near 1 and a dy that follows x, both of dx's row means are large enough for the check to see.
    inputs = {"x": x, "dy": draw.normal(m, n) + x / 4, "weight": 1 + draw.normal(n) / 4}
    inputs |= {"means": means, "rstds": (variances + 1e-5).rsqrt()}
    sums = {name: draw.empty(n, dtype=torch.float32) for name in ("dweight", "dbias")}
    return Problem(
        inputs,
        {"dx": draw.empty(m, n)} | sums,
        {"M": m},
        lambda config: (triton.cdiv(m, config["ROWS"]),),
        expected,
        constants={"N": n},
        zeroed=tuple(sums),
        is_memory_bound=True,
    )
