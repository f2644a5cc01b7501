"""Top-p sampling: many draws from one distribution, beside the shares that they should have."""

import sys
from pathlib import Path

import numpy as np
from checking import normal, run

import ckdsl

DRAWS, VOCABULARY, P = 200, 2500, 0.7


def main(arch: str | None) -> None:
    odds = np.exp(4 * normal(float, VOCABULARY))
    probs = np.broadcast_to((odds / odds.sum()).astype(np.float32), (DRAWS, VOCABULARY))

    tokens = ckdsl.load(Path(__file__).with_suffix(".ckd"))["top_p"](probs, P, seed=1, arch=arch)

    is_kept = (odds > odds[:, None]) @ odds < P * odds.sum()
    if not is_kept[tokens].all():
        sys.exit("error: a token is outside the nucleus")
    shares, counts = odds * is_kept / (odds @ is_kept), np.bincount(tokens, minlength=VOCABULARY)
    distance = abs(np.cumsum(counts / DRAWS - shares)).max()
    print(f"{is_kept.sum()} tokens in the nucleus; Kolmogorov-Smirnov distance {distance:.3f}")
    if distance > 1.63 / np.sqrt(DRAWS):  # as 1% of right samplers would be
        sys.exit("error: the tokens do not follow the distribution")


if __name__ == "__main__":
    run(main, __doc__)
