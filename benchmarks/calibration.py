"""Compares the cycle model with published measurements of AITER's own binaries. It takes about a quarter of an hour.

The figures are from op_tests/cpp/mha/README.md of ROCm/aiter at 630f014032, for 8 sequences with 64 heads of 128 in
bf16, and 8 KV heads. Their clock is not known, so each gives the clock at which the modelled cycles would explain it.
Backward's also hold the small kernels before and after the main one, which are taken to run at the speed of memory.
"""

from __future__ import annotations

from dataclasses import replace

from ckdsl.backends.emulator import Timing, watch
from ckdsl.backends.emulator.timing.chips import chip_of
from ckdsl.bench.counts import aiter
from ckdsl.bench.counts.problems import Backward, Forward
from ckdsl.ir.types import BF16

HEADS, SIZE, LENGTHS = 8 * 64, 128, (1024, 8192)
EMULATED_HEADS = (8, 1)  # at each length, with one KV head. They stand for the others
# TFLOP/s at each length, by the target, the bits of backward's atomics, and whether it is causal.
PUBLISHED = {
    ("gfx942", None, False): (466.21, 577.45),
    ("gfx942", None, True): (321.865, 550.67),
    ("gfx942", 32, False): (357.82, 475.07),
    ("gfx942", 32, True): (265.08, 432.715),
    ("gfx942", 16, False): (389.97, 537.04),
    ("gfx942", 16, True): (324.22, 474.02),
    ("gfx950", None, False): (979.93, 1322.77),
    ("gfx950", None, True): (626.57, 1311.955),
    ("gfx950", 32, False): (692.81, 806.58),
    ("gfx950", 32, True): (484.34, 772.605),
    ("gfx950", 16, False): (883.33, 1182.59),
    ("gfx950", 16, True): (576.345, 1067.89),
}
# For each element of Q. Delta reads O and dO. Then dQ is narrowed from f32, or on gfx950 put in order.
SMALL_KERNELS_BYTES = {("gfx942", 16): 4, ("gfx942", 32): 4 + 6, ("gfx950", 16): 4 + 4, ("gfx950", 32): 4 + 6}
BANDWIDTH = {arch: chip_of(arch).memory_efficiency * peak for arch, peak in (("gfx942", 5.3e12), ("gfx950", 8e12))}


def timing_of(arch: str, bits: int | None, causal: bool, length: int, heads: int) -> Timing:
    problem = (Backward if bits else Forward)(BF16, SIZE, causal)
    problem = replace(problem, heads=heads, length=length, kv_heads=1)
    chosen = aiter.instance(problem, arch, atomic_bits=bits or 32, rounding="rtna")
    with watch(check=False, timing=True) as launches:
        aiter.run(problem, chosen)
    return launches[0].report.timing


def main() -> None:
    print("target  kernel               GHz at each length   error of the ratio")
    for (arch, bits, causal), rates in PUBLISHED.items():
        clocks = []
        for length, heads, rate in zip(LENGTHS, EMULATED_HEADS, rates, strict=True):
            seconds = (10 if bits else 4) * HEADS * length**2 * SIZE / (1 + causal) / (rate * 1e12)
            seconds -= HEADS * length * SIZE * SMALL_KERNELS_BYTES.get((arch, bits), 0) / BANDWIDTH[arch]
            cycles = timing_of(arch, bits, causal, length, heads).cycles_of(HEADS // heads)
            clocks.append(cycles / seconds / 1e9)
        name = (f"backward a{bits}" if bits else "forward") + ", causal" * causal
        print(f"{arch}  {name:22} {clocks[0]:.2f}  {clocks[1]:.2f} {clocks[0] / clocks[1] - 1:+16.0%}", flush=True)


if __name__ == "__main__":
    main()
