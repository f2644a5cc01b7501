"""A mixture-of-experts layer in five launches, none of which waits for the host."""

from pathlib import Path

import numpy as np
from checking import check, normal, run
from ml_dtypes import bfloat16

import ckdsl

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 150, 192, 80, 12, 3


def main(arch: str | None) -> None:
    kernels = ckdsl.load(Path(__file__).with_suffix(".ckd"))
    x = normal(bfloat16, TOKENS, WIDTH)
    shapes = (EXPERTS, WIDTH), (EXPERTS, 2 * HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    router, up, down = ((normal(float, *shape) / np.sqrt(shape[-1])).astype(bfloat16) for shape in shapes)

    experts, weights, places, counts = kernels["gate"](x, router, TOP=TOP, arch=arch)
    queued, slots, starts = kernels["dispatch"](x, experts, places, counts, arch=arch)
    hidden = kernels["swiglu"](queued, up, starts, arch=arch)
    answers = ckdsl.gemm(hidden, down.swapaxes(1, 2), cu_rows=starts, arch=arch)
    y = kernels["combine"](answers, slots, weights, arch=arch)

    x, router, up, down = (array.astype(float) for array in (x, router, up, down))
    odds, both = np.exp(x @ router.T), x @ up.swapaxes(1, 2)
    odds *= odds >= np.sort(odds)[:, [-TOP]]
    each = both[..., 0::2] / (1 + np.exp(-both[..., 0::2])) * both[..., 1::2] @ down.swapaxes(1, 2)
    check("y", y, np.einsum("te,etd->td", odds / odds.sum(1, keepdims=True), each), 1e-2)


if __name__ == "__main__":
    run(main, __doc__)
