"""Times attention from .ckd to code object, beside one stock CK instance, with the same hipcc."""

import argparse
import os
import tempfile
import time

import stock_ck

import ckdsl
from ckdsl.backends.ck.toolchain import find_toolchain
from ckdsl.library.sources import library_file


def seconds(arch: str, schedule: str, size: int) -> tuple[float, ckdsl.Kernel]:
    library_file.cache_clear()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["CKDSL_CACHE"] = empty
        start = time.perf_counter()
        kernel = library_file("attention")["attention"].compile(arch=arch, schedule=schedule, D=size, DV=size)
        return time.perf_counter() - start, kernel


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="gfx942", choices=list(stock_ck.PIPELINES))
    target = parser.parse_args().arch
    print(f"{find_toolchain().hipcc.version}; {target}, fp16, head size 128")
    seconds(target, "qr", 32)  # makes the precompiled header, which every later build shares
    rival = stock_ck.build_seconds(target)
    print(f"stock CK        {rival:5.1f} s")
    for name in ("qr", "qr_async"):
        own, built = seconds(target, name, 128)
        print(f"ckdsl {name:9} {own:5.1f} s  {own / rival:.2f} of that  {built.resources}")
