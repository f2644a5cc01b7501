"""Causal attention whose weights are sigmoid(scale * q.k - log(S)), with a sliding window and grouped heads."""

import itertools
import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import Draw, Problem, configs

CONFIGS = configs(
    "BM BN",
    (64, 64, 4, 2),
    (128, 32, 4, 2),
    (128, 64, 4, 1),
    (128, 64, 4, 2),
    (128, 64, 8, 2),
    (128, 64, 8, 3),
    (128, 128, 8, 3),
    (256, 64, 8, 2),
)
WINDOW = 1024


@triton.jit
def attend(
    acc,
    qt,
    k,
    v,
    rows,
    start,
    stop,
    gain,
    S,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BN: tl.constexpr,
    EDGE: tl.constexpr,
):
    for j in range(start, stop, BN):
        js = tl.multiple_of(j, BN) + tl.arange(0, BN)
        at = js[:, None] * D + tl.arange(0, D)[None, :]
        if EDGE:
            kt, vt = tl.load(k + at, js[:, None] < S, 0.0), tl.load(v + at, js[:, None] < S, 0.0)
        else:
            kt, vt = tl.load(k + at), tl.load(v + at)
        # The bias of -log(S) comes out of the exponential as a factor.
        p = libdevice.fast_dividef(1.0, 1.0 + S * tl.exp2(tl.dot(qt, kt.T) * gain))
        if EDGE:
            distance = rows[:, None] - js[None, :]
            p = tl.where((distance >= 0) & (distance < WINDOW), p, 0.0)
        acc = tl.dot(p.to(tl.bfloat16), vt, acc)
    return acc


@triton.jit
def kernel(q, k, v, scale, o, S, GROUP, D: tl.constexpr, WINDOW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    tl.static_assert(BM % BN == 0 and WINDOW % BM == 0)
    i, head = tl.program_id(0) * BM, tl.program_id(1)
    rows, gain = i + tl.arange(0, BM), scale * -1.442695041
    at = (head * S + rows[:, None]) * D + tl.arange(0, D)[None, :]
    qt = tl.load(q + at, rows[:, None] < S, 0.0)
    k, v = k + head // GROUP * S * D, v + head // GROUP * S * D
    # Only the window's far edge and the diagonal need masks.
    first, whole = tl.maximum(i - WINDOW, 0), tl.maximum(i + BM - WINDOW, 0)
    acc = attend(tl.zeros([BM, D], tl.float32), qt, k, v, rows, first, whole, gain, S, D, WINDOW, BN, True)
    acc = attend(acc, qt, k, v, rows, whole, i, gain, S, D, WINDOW, BN, False)
    acc = attend(acc, qt, k, v, rows, i, tl.minimum(i + BM, S), gain, S, D, WINDOW, BN, True)
    tl.store(o + at, acc.to(tl.bfloat16), rows[:, None] < S)


def expected(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> dict[str, torch.Tensor]:
    (batch, heads, s, _), group, o = q.shape, q.shape[1] // k.shape[1], torch.empty_like(q)
    for b, h in itertools.product(range(batch), range(heads)):
        weights = (scale * q[b, h] @ k[b, h // group].T - math.log(s)).sigmoid()
        o[b, h] = weights.tril().triu(1 - WINDOW) @ v[b, h // group]
    return {"o": o}


def problem(draw: Draw, small: bool) -> Problem:
    (b, h, hk, s), d = (1, 2, 1, 1280) if small else (2, 32, 8, 4096), 128
    inputs = {"q": draw.normal(b, h, s, d), "k": draw.normal(b, hk, s, d), "v": draw.normal(b, hk, s, d)}
    return Problem(
        inputs | {"scale": d**-0.5},
        {"o": draw.empty(b, h, s, d)},
        {"S": s, "GROUP": h // hk},
        lambda config: (triton.cdiv(s, config["BM"]), b * h),
        expected,
        constants={"D": d, "WINDOW": WINDOW},
    )
