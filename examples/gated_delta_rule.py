"""The chunked gated delta rule, as in Gated DeltaNet and Qwen3-Next, beside its recurrence token by token."""

from pathlib import Path

import numpy as np
from checking import check, normal, run
from ml_dtypes import bfloat16

import ckdsl

BATCH, LENGTH, HEADS, SIZE = 1, 150, 2, 128


def main(arch: str | None) -> None:
    kernels, scale = ckdsl.load(Path(__file__).with_suffix(".ckd")), SIZE**-0.5
    q, k, v = normal(float, 3, BATCH, LENGTH, HEADS, SIZE)
    k += k[:, :1]  # keys that resemble each other make the triangular system hard
    q, k, v = (x.astype(bfloat16) for x in (q, k / np.linalg.norm(k, axis=-1, keepdims=True), v))
    forget, beta = 1 / (1 + np.exp(-normal(np.float32, 2, BATCH, LENGTH, HEADS)))
    g = np.log(forget) / 16

    w, u = kernels["solve"](k, v, g, beta, arch=arch)
    o, last = kernels["recur"](q, k, w, u, g, scale, arch=arch)

    state, expected = np.zeros(last.shape), np.zeros(o.shape)
    for t in range(LENGTH):
        qt, kt, vt = (x[:, t, :, None].astype(float) for x in (q, k, v))
        state *= np.exp(g[:, t, :, None, None])
        state += beta[:, t, :, None, None] * kt.swapaxes(-1, -2) * (vt - kt @ state)
        expected[:, t] = scale * (qt @ state)[:, :, 0]
    check("o", o, expected, 1e-2)
    check("the last state", last, state, 1e-2)


if __name__ == "__main__":
    run(main, __doc__)
