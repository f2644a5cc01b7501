"""SiLU-and-multiply, quantized to MXFP4: two e2m1 values in a byte, and an e8m0 scale for each 32."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import Draw, Problem, configs

CONFIGS = configs(
    "BM BN",
    (1, 1024, 2, 1),
    (1, 2048, 4, 1),
    (2, 2048, 4, 1),
    (4, 512, 4, 1),
    (4, 2048, 8, 1),
    (8, 512, 4, 1),
    (16, 512, 4, 1),
    (32, 256, 8, 1),
)


@triton.jit
def e2m1(x):
    """Adding a power of two whose last place is e2m1's step rounds to even, and leaves the steps in the low bits."""
    size = tl.minimum(tl.abs(x), 6.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127)
    steps = (size + ((exponent + 22) << 23).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return ((steps + 2 * (exponent - 127)) & 7) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit
def kernel(x, values, scales, M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    j, rows = tl.program_id(0), (tl.program_id(1) * BM + tl.arange(0, BM))[:, None]
    js = (j * BN + tl.arange(0, BN))[None, :]
    at, inside = x + rows * 2 * N + js, (rows < M) & (js < N)
    gate, up = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + N, inside, 0.0).to(tl.float32)
    blocks = tl.reshape(libdevice.fast_dividef(gate * up, 1.0 + tl.exp2(gate * -1.442695041)), [BM, BN // 32, 32])
    exponent = tl.maximum((tl.max(tl.abs(blocks), 2).to(tl.int32, bitcast=True) >> 23) - 2, 0)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    low, high = tl.split(tl.reshape(e2m1(blocks * inverse[:, :, None]), [BM, BN // 2, 2]))
    pairs = (j * (BN // 2) + tl.arange(0, BN // 2))[None, :]
    tl.store(values + rows * (N // 2) + pairs, (low | (high << 4)).to(tl.uint8), (rows < M) & (pairs < N // 2))
    groups = (j * (BN // 32) + tl.arange(0, BN // 32))[None, :]
    tl.store(scales + rows * (N // 32) + groups, exponent.to(tl.uint8), (rows < M) & (groups < N // 32))


def expected(x: torch.Tensor) -> dict[str, torch.Tensor]:
    gate, up = x.chunk(2, 1)
    blocks = (torch.nn.functional.silu(gate) * up).unflatten(1, (-1, 32))
    exponent = (blocks.abs().amax(2).log2().floor() - 2).clamp(min=-127)
    scaled = (blocks / exponent.exp2()[..., None]).flatten(1)
    midpoints = x.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])  # silu is irrational, so there are no ties
    codes = torch.bucketize(scaled.abs(), midpoints, out_int32=True) + 8 * scaled.signbit()
    return {"values": codes[:, ::2] + 16 * codes[:, 1::2], "scales": exponent + 127}


def problem(draw: Draw, small: bool) -> Problem:
    m, n = 64 if small else 4096, 14336
    return Problem(
        {"x": draw.normal(m, 2 * n)},
        {"values": draw.empty(m, n // 2, dtype=torch.uint8), "scales": draw.empty(m, n // 32, dtype=torch.uint8)},
        {"M": m},
        lambda config: (triton.cdiv(n, config["BN"]), triton.cdiv(m, config["BM"])),
        expected,
        constants={"N": n},
        is_memory_bound=True,
        bound=2e-3,  # on the bytes: about 3 codes in 10,000 may round the other way, and scales off by one give 8e-3
    )
