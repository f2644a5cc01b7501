"""h[t] = a[t] * h[t - 1] + b[t] along each row, as in Griffin and minGRU."""

import torch
import triton
import triton.language as tl

from . import Draw, Problem, configs

CONFIGS = configs("BN", (512, 1, 1), (512, 2, 2), (1024, 2, 1), (1024, 4, 1), (2048, 4, 1), (2048, 8, 2), (4096, 8, 1))


@triton.jit
def chain(left_gain, left, right_gain, right):
    return left_gain * right_gain, left * right_gain + right


@triton.jit
def kernel(a, b, h, N, BN: tl.constexpr):
    carry, js = 0.0, tl.arange(0, BN)
    for j in range(0, N, BN):
        at, inside = tl.program_id(0) * N + j + js, j + js < N
        steps = tl.load(a + at, inside, 0.0).to(tl.float32), tl.load(b + at, inside, 0.0).to(tl.float32)
        gain, own = tl.associative_scan(steps, 0, chain)
        whole = gain * carry + own
        tl.store(h + at, whole.to(tl.bfloat16), inside)
        carry = tl.sum(tl.where(js == BN - 1, whole, 0.0))


def expected(a: torch.Tensor, b: torch.Tensor) -> dict[str, torch.Tensor]:
    for shift in (1 << bit for bit in range(a.shape[1].bit_length())):
        b[:, shift:] += a[:, shift:] * b[:, :-shift]
        a[:, shift:] *= a[:, :-shift].clone()
    return {"h": b}


def problem(draw: Draw, small: bool) -> Problem:
    m, n = 64 if small else 8192, 8192
    inputs = {"a": draw.normal(m, n).add(3).sigmoid(), "b": draw.normal(m, n)}
    return Problem(inputs, {"h": draw.empty(m, n)}, {"N": n}, lambda _: (m,), expected, is_memory_bound=True)
