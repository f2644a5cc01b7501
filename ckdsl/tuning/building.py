"""Builds many kernels at once, on any executor. Workers need ckdsl and the compiler, but none of the caller's files."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from concurrent.futures import Executor, Future

from ckdsl import compiler
from ckdsl.builds import cache, saved
from ckdsl.errors import ToolchainError
from ckdsl.runtime.kernel import Kernel


def build_all(kernels: Iterable[Kernel], executor: Executor) -> list[Exception | None]:
    """Builds what the caller's cache lacks, and puts it there. Gives for each the error that stopped it, or None.

    The kernels come from `specialize`, or from a plan's `kernels()`.
    """
    keys: list[str | None] = []
    futures: dict[str | None, Future[cache.Blobs]] = {}
    errors: dict[str | None, Exception] = {}
    try:
        for kernel in kernels:
            key = None if kernel.arch == "cpu" else compiler.cache_key(*kernel.compiler_inputs)
            keys.append(key)
            if key is not None and key not in futures and not cache.has(key):
                futures[key] = executor.submit(_build, packed(kernel), key)
        for key, future in futures.items():
            try:
                cache.get_or_build(str(key), future.result().copy)
            except Exception as error:
                errors[key] = error
    finally:
        for future in futures.values():
            future.cancel()
    return [errors.get(key) for key in keys]


def packed(kernel: Kernel) -> bytes:
    """The compiler's inputs, pickled. Each task gets its own copy, as analyses leave notes on the IR."""
    return pickle.dumps(kernel.compiler_inputs)


def _build(task: bytes, key: str) -> cache.Blobs:
    inputs = pickle.loads(task)
    if compiler.cache_key(*inputs) != key:
        raise ToolchainError("a worker has another version of ckdsl, or of the GPU compiler, than its caller")
    return saved.to_blobs(compiler.build(*inputs))
