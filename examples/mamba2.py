"""Mamba-2's chunked scan, beside its recurrence token by token."""

from pathlib import Path

import numpy as np
from checking import check, normal, run
from ml_dtypes import bfloat16

import ckdsl

BATCH, LENGTH, HEADS, SIZE, STATE = 1, 150, 3, 64, 128


def main(arch: str | None) -> None:
    x, (b, c) = normal(bfloat16, BATCH, LENGTH, HEADS, SIZE), normal(bfloat16, 2, BATCH, LENGTH, STATE)
    dt, (log_rate, d) = normal(np.float32, BATCH, LENGTH, HEADS) - 3, normal(np.float32, 2, HEADS)
    a = -np.exp(log_rate)

    y, last = ckdsl.load(Path(__file__).with_suffix(".ckd"))["mamba2"](x, dt, a, b, c, d, arch=arch)

    x, b, c, steps = x.astype(float), b.astype(float), c.astype(float), np.logaddexp(dt.astype(float), 0)
    state, expected = np.zeros(last.shape), d[:, None] * x
    for t in range(LENGTH):
        state *= np.exp(steps[:, t] * a)[..., None, None]
        state += np.einsum("bh,bn,bhp->bhnp", steps[:, t], b[:, t], x[:, t])
        expected[:, t] += np.einsum("bn,bhnp->bhp", c[:, t], state)
    check("y", y, expected, 1e-2)
    check("the last state", last, state, 1e-2)


if __name__ == "__main__":
    run(main, __doc__)
