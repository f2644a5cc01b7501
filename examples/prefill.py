"""Causal prefill of three prompts that lie end to end, with grouped heads and a sliding window."""

import itertools

import numpy as np
from checking import check, exact_attention, normal, run
from ml_dtypes import bfloat16

import ckdsl

WINDOW = 100


def main(arch: str | None) -> None:
    starts = np.cumsum([0, 171, 5, 260], dtype=np.int32)
    q, k, v = (normal(bfloat16, starts[-1], heads, 128) for heads in (4, 2, 2))

    o = ckdsl.attention_varlen(q, k, v, starts, starts, mask="bottom_right", window=(WINDOW, 0), arch=arch)

    for start, end in itertools.pairwise(starts):
        i, j = np.indices((end - start, end - start))
        expected = exact_attention(*(x[start:end].swapaxes(0, 1) for x in (q, k, v)), (j <= i) & (j >= i - WINDOW))
        check(f"prompt of {end - start} tokens", o[start:end].swapaxes(0, 1), expected, 1e-2)


if __name__ == "__main__":
    run(main, __doc__)
