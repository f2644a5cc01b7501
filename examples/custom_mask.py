"""Causal attention within packed documents, with a mask written in custom_mask.ckd."""

from pathlib import Path

import numpy as np
from checking import check, exact_attention, normal, run

import ckdsl


def main(arch: str | None) -> None:
    functions = ckdsl.load(Path(__file__).with_suffix(".ckd"))
    q, k, v = (normal(np.float16, 1, 2, 400, 64) for _ in range(3))

    # The second packing binds another array, and builds nothing.
    for lengths in ([150, 30, 220], [390, 10]):
        begin = np.repeat(np.cumsum(lengths) - lengths, lengths).astype(np.int32)[None]
        mask_fn, keys_fn = (functions[name].bind(begin=begin) for name in ("same_document", "document_keys"))

        o = ckdsl.attention(q, k, v, mask="top_left", mask_fn=mask_fn, keys_fn=keys_fn, arch=arch)

        seen = (begin == begin.T) & np.tri(400, dtype=bool)
        check(f"documents of {lengths} tokens", o, exact_attention(q, k, v, seen), 1e-3)


if __name__ == "__main__":
    run(main, __doc__)
