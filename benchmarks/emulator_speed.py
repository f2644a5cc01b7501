"""Times the emulator on Triton's fp16 attention: python benchmarks/emulator_speed.py [ARCH...]

These are seconds spent emulating on the CPU. They say nothing about how fast the kernel is on a GPU.
"""

from __future__ import annotations

import sys
import tracemalloc
from pathlib import Path

import numpy as np

from ckdsl.backends.emulator.core.targets import TARGETS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/backends/emulator"))

from triton_kernels import reference_attention, run_attention

SHAPES = ((2, 8, 128), (1, 4, 1024))  # batch, heads, length; the head size is 128
REPEATS = 3


def inputs(heads: int, length: int) -> np.ndarray:
    """q, k, v, and an output full of NaN."""
    arrays = np.random.default_rng(0).standard_normal((4, heads, length, 128)).astype(np.float16)
    arrays[3] = np.nan
    return arrays


def best_seconds(arch: str, arrays: np.ndarray, check: bool) -> float:
    return min(run_attention(arch, *arrays, check=check)[1].seconds for _ in range(REPEATS))


def peak_megabytes(arch: str, heads: int) -> float:
    arrays = inputs(heads, 128)
    tracemalloc.start()
    run_attention(arch, *arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main(arches: list[str]) -> None:
    print(f"{'target':8} {'shape':14} {'checked':>9} {'unchecked':>10} {'max error':>10}")
    for arch in arches:
        for batch, heads, length in SHAPES:
            arrays = inputs(batch * heads, length)
            checked, unchecked = best_seconds(arch, arrays, True), best_seconds(arch, arrays, False)
            error = np.abs(arrays[3] - reference_attention(*arrays[:3])).max()
            print(f"{arch:8} {f'B{batch} H{heads} S{length}':14} {checked:7.2f} s {unchecked:8.2f} s {error:10.1e}")
    for heads in (64, 512):
        print(f"{arches[0]}, {heads} heads of S128: {peak_megabytes(arches[0], heads):.0f} MB at the peak")


if __name__ == "__main__":
    main(sys.argv[1:] or list(TARGETS))
