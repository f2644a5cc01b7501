"""A product whose tiles are shared among programs in the middle of their loops."""

from pathlib import Path

import numpy as np
from checking import check, normal, run

import ckdsl


def main(arch: str | None) -> None:
    stream_k = ckdsl.load(Path(__file__).with_suffix(".ckd"))["stream_k"]
    a, b = normal(np.float16, 200, 424), normal(np.float16, 136, 424)
    for programs in (3, 11):  # on a GPU, as many as it holds at once
        c, _ = stream_k(a, b, np.empty((programs, 2, 128, 128), np.float32), arch=arch)
        check(f"{programs} programs", c, a.astype(float) @ b.astype(float).T, 1e-3)


if __name__ == "__main__":
    run(main, __doc__)
