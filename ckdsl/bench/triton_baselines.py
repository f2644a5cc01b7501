# mypy: ignore-errors
"""Triton kernels whose launches are timed. The last two take their namesakes' arguments, and do next to nothing."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, z, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def gemm(a, b, c, m, n, k, a_m, a_k, b_k, b_n, c_m, c_n):
    tl.store(c, tl.load(a))


@triton.jit
def attention(q, k, v, o, heads, queries, keys, q_b, q_h, q_s, k_b, k_h, k_s, v_b, v_h, v_s, o_b, o_h, o_s, scale):
    tl.store(o, tl.load(q))
