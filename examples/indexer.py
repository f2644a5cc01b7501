"""An indexer that chooses each query's keys, as `key_indices` of sparse attention takes them."""

import sys
from pathlib import Path

import numpy as np
from checking import check, normal, run
from ml_dtypes import bfloat16

import ckdsl

QUERIES, HEADS, SIZE, TOP = 5, 64, 128, 48


def main(arch: str | None) -> None:
    indexer = ckdsl.load(Path(__file__).with_suffix(".ckd"))["indexer"]
    q, weights = normal(bfloat16, QUERIES, HEADS, SIZE), normal(np.float32, QUERIES, HEADS)
    for length in (700, TOP + 2):
        k = normal(bfloat16, length, SIZE)

        chosen = indexer(q, weights, k, TOP=TOP, arch=arch)

        scores = np.einsum("qh,qhs->qs", weights, np.maximum(q.astype(float) @ k.astype(float).T, 0))
        scores[~np.tri(QUERIES, length, length - QUERIES, bool)] = -np.inf
        best, is_key = np.sort(scores)[:, ::-1][:, :TOP], chosen >= 0
        if (is_key != np.isfinite(best)).any():
            sys.exit("error: a query has too many keys, or too few")
        check(f"the best of {length} keys", np.take_along_axis(scores, chosen, 1)[is_key], best[is_key], 1e-5)


if __name__ == "__main__":
    run(main, __doc__)
