"""The gallery's Mamba-2 scan, at the sizes of Mamba-2 2.7B."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs("C", *[(64, 4, stages) for stages in (1, 2, 3)], (64, 8, 2), (32, 4, 1), (32, 4, 3), (128, 8, 2))


@triton.jit
def kernel(x, dt, a, b, c, d, y, last, S, H, P: tl.constexpr, N: tl.constexpr, C: tl.constexpr):
    h, n, ts, ps, ns = tl.program_id(0), tl.program_id(1), tl.arange(0, C), tl.arange(0, P), tl.arange(0, N)
    state, rate, skip = tl.zeros([N, P], tl.float32), tl.load(a + h), tl.load(d + h)
    for i in range(0, S, C):
        token, inside = n * S + i + ts, i + ts < S
        own, common = (token[:, None] * H + h) * P + ps, token[:, None] * N + ns
        xt = tl.load(x + own, inside[:, None], 0.0)
        bt, ct = tl.load(b + common, inside[:, None], 0.0), tl.load(c + common, inside[:, None], 0.0)
        raw = tl.load(dt + token * H + h, inside, float("-inf"))
        step = tl.where(raw > 20, raw, tl.log(1 + tl.exp(raw)))
        total, whole = tl.cumsum(step * rate), tl.sum(step * rate)
        between = tl.exp(tl.where(ts[:, None] >= ts, total[:, None] - total, float("-inf")))
        out = tl.dot(ct, state.to(tl.bfloat16)) * tl.exp(total)[:, None]
        out = tl.dot((tl.dot(ct, bt.T) * between * step).to(tl.bfloat16), xt, out)
        tl.store(y + own, (out + skip * xt).to(tl.bfloat16), inside[:, None])
        state = tl.dot(bt.T, (xt * (step * tl.exp(whole - total))[:, None]).to(tl.bfloat16), state * tl.exp(whole))
    tl.store(last + ((n * H + h) * N + ns[:, None]) * P + ps, state)


def expected(**inputs: torch.Tensor) -> dict[str, torch.Tensor]:
    x, dt, a, b, c, d = inputs.values()
    steps, y, state = torch.nn.functional.softplus(dt)[..., None], d[:, None] * x, 0
    for t in range(x.shape[1]):
        added = b[:, t, None, :, None] * (steps[:, t] * x[:, t])[:, :, None]
        state = state * (steps[:, t] * a[:, None]).exp()[..., None] + added
        y[:, t] += (c[:, t, None, :, None] * state).sum(2)
    return {"y": y, "last": state}


def problem(draw: Draw, small: bool) -> Problem:
    (batch, length, heads), f32 = (1, 512, 8) if small else (8, 2048, 80), torch.float32
    inputs = {
        "x": draw.normal(batch, length, heads, 64),
        "dt": draw.normal(batch, length, heads, dtype=f32) - 3,
        "a": -draw.normal(heads, dtype=f32).exp(),
        "b": draw.normal(batch, length, 128),
        "c": draw.normal(batch, length, 128),
        "d": draw.normal(heads, dtype=f32),
    }
    outputs = {"y": draw.empty(batch, length, heads, 64), "last": draw.empty(batch, heads, 128, 64, dtype=f32)}
    return Problem(inputs, outputs, {"S": length, "H": heads}, lambda _: (heads, batch), expected, {"P": 64, "N": 128})
