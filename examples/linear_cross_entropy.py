"""Fused linear cross-entropy, forward and backward."""

from pathlib import Path

import numpy as np
from checking import check, normal, run
from ml_dtypes import bfloat16

import ckdsl

TOKENS, WIDTH, VOCABULARY = 140, 96, 600


def main(arch: str | None) -> None:
    kernels = ckdsl.load(Path(__file__).with_suffix(".ckd"))
    x, w = normal(bfloat16, TOKENS, WIDTH), (normal(float, VOCABULARY, WIDTH) / np.sqrt(WIDTH)).astype(bfloat16)
    labels, dloss = np.random.default_rng(0).integers(0, VOCABULARY, TOKENS, np.int32), normal(np.float32, TOKENS)
    labels[::7] = -100

    loss, lse, _, _ = kernels["forward"](x, w, labels, Z=3, arch=arch)
    dx, dw = kernels["backward"](x, w, labels, lse, dloss, arch=arch)

    x, w, is_right = x.astype(float), w.astype(float), labels[:, None] == np.arange(VOCABULARY)
    log_p = x @ w.T - np.logaddexp.reduce(x @ w.T, 1, keepdims=True)
    dlogits = (np.exp(log_p) - is_right) * (dloss * (labels >= 0))[:, None]
    check("loss", loss, -(log_p * is_right).sum(1), 1e-5)
    check("dx", dx, dlogits @ w, 1e-2)
    check("dw", dw, dlogits.T @ x, 1e-2)


if __name__ == "__main__":
    run(main, __doc__)
