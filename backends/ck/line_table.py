"""Traces the instructions of an AMD binary back to their .ckd lines."""

from __future__ import annotations

import bisect
import json
import subprocess
from collections.abc import Collection
from dataclasses import replace

from ckdsl.backends.ck.backend import flags
from ckdsl.backends.ck.wait_states import compile_safely
from ckdsl.backends.emulator.code_object import CodeObject
from ckdsl.backends.rocm.scratch import scratch_folder
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.builds import cache, saved
from ckdsl.builds.build import Build
from ckdsl.errors import Span


def source_lines(build: Build, addresses: Collection[int]) -> dict[int, Span | None]:
    traced, origins = _with_line_tables(build), build.config.lines
    own, other = (CodeObject(binary).kernels[build.config.symbol].descriptor.entry for binary in (build.binary, traced))
    with scratch_folder() as scratch:
        path = scratch.path / "kernel.co"
        path.write_bytes(traced)
        command = [str(find_toolchain().tool("llvm-symbolizer")), "--output-style=JSON", f"--obj={path}"]
        questions = "".join(f"{address - own + other:#x}\n" for address in addresses).encode()
        answers = subprocess.run(command, input=questions, capture_output=True, check=True).stdout.splitlines()

    def span_of(answer: bytes) -> Span | None:
        line = json.loads(answer)["Symbol"][-1]["Line"]  # the outermost frame is the kernel's own
        before = bisect.bisect_right(origins, line, key=lambda origin: origin[0])
        return origins[before - 1][1] if before else None

    return dict(zip(addresses, map(span_of, answers), strict=True))


def _with_line_tables(build: Build) -> bytes:
    """They slow every build down, so this builds the kernel again with them. They do not change its code."""
    toolchain = find_toolchain()
    options = [*flags(build.arch, toolchain.hipcc.is_pinned, build.config.options), "-gline-tables-only"]

    def compile_it() -> cache.Blobs:
        return saved.to_blobs(replace(build, binary=compile_safely(build.source, build.arch, options).binary))

    key = cache.digest(toolchain.identity, build.source, build.binary.hex(), *options)
    return saved.from_blobs(cache.get_or_build(key, compile_it)).binary
