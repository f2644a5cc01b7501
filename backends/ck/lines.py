"""Traces an instruction of an AMD binary back to its .ckd line."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

from ckdsl.backends.ck.backend import flags
from ckdsl.backends.emulator.code_object import CodeObject
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.builds.build import Build
from ckdsl.errors import Span


def source_line(build: Build, address: int) -> Span | None:
    """Line tables slow every build down, so this builds the kernel again with them. They do not change its code."""
    toolchain = find_toolchain()
    usual = flags(build.arch, toolchain.hipcc.is_pinned)
    traced = toolchain.compile(build.source, build.arch, flags=[*usual, "-gline-tables-only"])
    entries = [CodeObject(binary).kernels[build.config.symbol].descriptor.entry for binary in (build.binary, traced)]
    with tempfile.TemporaryDirectory(prefix="ckdsl-") as folder:
        path = Path(folder, "kernel.co")
        path.write_bytes(traced)
        command = [str(toolchain.tool("llvm-symbolizer")), "--output-style=JSON", f"--obj={path}"]
        moved = address - entries[0] + entries[1]
        output = subprocess.run([*command, hex(moved)], capture_output=True, check=True).stdout
    line = json.loads(output)[0]["Symbol"][-1]["Line"]  # the outermost frame is the kernel's own
    return next((span for start, span in reversed(build.config.lines) if start <= line), None)
