"""Compiles attention with hipcc, runs it on a language model's activations, and compares with float64."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import ckdsl

HERE = Path(__file__).parent
BOUND = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx942", choices=ckdsl.ARCHS)
    arch = parser.parse_args().arch

    data = np.load(HERE / "data" / "smollm2_layer12.npz")
    q, k, v, expected = (data[name] for name in "qkvo")
    start = time.perf_counter()
    template = ckdsl.load(HERE / "attention.ckd")["attention"]
    kernel = template.compile(arch=arch, schedule="qr_async", D=q.shape[-1], CAUSAL=True)
    print(f"attention for {arch} was ready in {time.perf_counter() - start:.1f} s")

    error = kernel(q, k, v, scale=q.shape[-1] ** -0.5) - expected
    relative = np.linalg.norm(error) / np.linalg.norm(expected)
    print(f"device: {kernel.device}")
    print(f"q {q.shape}, k and v {k.shape}, fp16, causal")
    print(f"error against float64: {relative:.1e} relative RMS, {np.abs(error).max():.1e} at most")
    return 0 if relative < BOUND else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ckdsl.Error as problem:
        sys.exit(f"error: {problem}")
