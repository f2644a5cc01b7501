"""Times attention from .ckd to code object, beside one stock CK instance, with the same hipcc. Times are of the CPU."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial

from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts import stock_ck
from ckdsl.bench.counts.problems import Forward
from ckdsl.library.sources import library_file


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """In this process, and in those that it starts."""
    before = os.times()
    work()
    user, system, children_user, children_system, _ = (b - a for a, b in zip(before, os.times(), strict=True))
    return user + system, children_user + children_system


def build(arch: str, schedule: str, size: int) -> None:
    library_file.cache_clear()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["CKDSL_CACHE"] = empty
        library_file("attention")["attention"].compile(arch=arch, schedule=schedule, D=size, DV=size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx942", choices=["gfx90a", "gfx942", "gfx950", "gfx1201"])
    target = parser.parse_args().arch
    print(f"{find_toolchain().hipcc.version}; {target}, fp16, head size 128")
    build(target, "qr", 32)  # imports the compiler and makes the precompiled header, which every later build shares
    instance = stock_ck.instance(Forward(), target)
    assert instance is not None
    baseline = sum(seconds(partial(instance.compile, instance.source())))
    print(f"stock CK       {baseline:5.1f} s")
    for name in ("wide", "qr", "qr_async"):
        python, hipcc = seconds(partial(build, target, name, 128))
        total = python + hipcc
        print(f"ckdsl {name:8} {total:5.1f} s, {total / baseline:.2f} of that; {python:.2f} s in Python")
