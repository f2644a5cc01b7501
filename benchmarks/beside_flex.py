"""`ckdsl.torch.flex_attention`, not compiled, beside compiled FlexAttention, on attention-gym's functions.

pip install attn-gym
python benchmarks/beside_flex.py [NAME ...]
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import gym
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ckdsl.torch
from ckdsl.bench.case import checked_error, normal
from ckdsl.bench.clock import Clock

BATCH, HEADS, LENGTH, SIZE = 4, 16, 4096, 128
NAMES = list(gym.variants(1, 1, 64, "cpu"))
Work = Callable[[], Any]


def works(name: str, attend: Callable[..., torch.Tensor]) -> tuple[Work, Work]:
    """The forward, and the backward to q, k and v."""
    variant = gym.variants(BATCH, HEADS, LENGTH, "cuda", learns=False)[name]()
    extents = (BATCH, HEADS) if variant.is_per_head else (None, None)
    blocks = variant.mask_mod and create_block_mask(variant.mask_mod, *extents, LENGTH, LENGTH)
    torch.manual_seed(0)
    do, *inputs = (x.requires_grad_() for x in normal((4, BATCH, HEADS, LENGTH, SIZE), "cuda").unbind())
    forward = partial(attend, *inputs, variant.score_mod, blocks)
    return forward, partial(torch.autograd.grad, forward(), inputs, do, retain_graph=True)


def theirs(name: str) -> tuple[Work, Work]:
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):
        return works(name, torch.compile(flex_attention, dynamic=False))


def build(name: str) -> None:
    """Fills both compilers' caches. A failure is met again when the variant is timed."""
    for make in (partial(works, attend=ckdsl.torch.flex_attention), theirs):
        with contextlib.suppress(Exception):
            make(name)[1]()
    torch.cuda.empty_cache()


def ratios(name: str, clock: Clock) -> list[float]:
    found, cells = [], []
    for ours, other in zip(works(name, ckdsl.torch.flex_attention), theirs(name), strict=True):
        results = [torch.stack(x) if isinstance(x, tuple) else x.detach() for x in (ours(), other())]
        checked_error(name, results[0], results[1].double(), 1.5e-2)
        samples = clock.race({"ours": ours, "theirs": other}, "compute", rounds=5, budget=0.08)
        own, flex = (1e6 * statistics.median(seconds) for seconds in samples.values())
        found.append(flex / own)
        cells.append(f"{flex / own:5.2f} ({own:7.0f} / {flex:7.0f} us)")
    print(f"{name:24}", *cells, sep="   ")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join(NAMES))
    names, rows = parser.parse_args().names, []
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 6), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(build, names))
    clock = Clock("cuda")
    print("FlexAttention's time over ours (ours / theirs), forward and backward")
    for name in names:
        try:
            rows.append(ratios(name, clock))
        except torch._dynamo.exc.ShortenTraceback as error:
            print(f"{name:24}   FlexAttention does not compile it: {str(error).splitlines()[0]:.80}")
    print("geometric means:", *(f"{statistics.geometric_mean(side):.2f}" for side in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
