"""Builds many kernels at once, on any executor."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor

from ckdsl import compiler
from ckdsl.runtime.kernel import Kernel


def local_pool(jobs: int | None = None) -> Executor:
    """Processes on this machine. They are spawned, since a forked one cannot use the GPU."""
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))


def build_all(kernels: Iterable[Kernel], executor: Executor) -> list[BaseException | None]:
    """Builds kernels into the cache. Gives for each the error that stopped it, or None."""
    futures, order = {}, []
    for kernel in kernels:
        order.append(key := (kernel.function, kernel.arch, *kernel.variant.items()))
        if key not in futures:
            futures[key] = executor.submit(
                compiler.build, kernel.function, kernel.schedule, kernel.arch, kernel.variant
            )
    return [futures[key].exception() for key in order]
