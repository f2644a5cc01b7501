"""What the examples share: their command line, their data, and a float64 answer to compare with."""

import argparse
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

import ckdsl

_RANDOM = np.random.default_rng(0)


def normal(dtype: DTypeLike, *shape: int) -> np.ndarray:
    return _RANDOM.standard_normal(shape).astype(dtype)


def exact_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, seen: np.ndarray | bool = True) -> np.ndarray:
    """Over [..., H, S, D], where row i sees key j if seen[..., i, j]."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = np.where(seen, q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def check(what: str, got: np.ndarray, expected: np.ndarray, bound: float) -> None:
    error = np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)
    print(f"{what}: relative RMS error {error:.1e} against float64")
    if not error < bound:
        sys.exit(f"error: that is over the bound of {bound}")


def run(main: Callable[[str | None], None], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--arch", choices=ckdsl.ARCHS, help="by default this machine's GPU, or else the interpreter")
    try:
        main(parser.parse_args().arch)
    except ckdsl.Error as problem:
        sys.exit(f"error: {problem}")
