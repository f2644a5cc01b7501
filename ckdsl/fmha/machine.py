"""What scripts ask of the machine: its GPU, where libraries go, and the compiler's command."""

from __future__ import annotations

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

from ckdsl.builds import cache
from ckdsl.errors import ArgumentError
from ckdsl.runtime.driver import find_gpu
from ckdsl.targets import TARGETS

_PROBES = (("amd-smi", "static", "--asic"), ("rocminfo",))
_PROBE_SECONDS = 20


def detect_gpu_arch(fallback: str = "gfx942") -> str:
    """The target of the first GPU. ROCm's tools are asked too, as building for it needs no driver bindings."""
    if (gpu := find_gpu()) is not None and (gpu.arch in TARGETS or gpu.arch.startswith("gfx")):
        return gpu.arch
    for probe in _PROBES:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            output = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS).stdout
            if found := re.search(rb"\bgfx[1-9][0-9a-f]{2,3}\b", output):
                return found[0].decode()
    return fallback


def get_dispatcher_root() -> Path:
    """Where libraries are built unless `output_dir` is given."""
    return cache.folder().absolute() / "fmha"


def fmha_compile_flags(arch: str, hipcc: str = "", family: str = "") -> list[str]:
    """The command that builds ckdsl's C++ of any family into a code object, up to the names of the files."""
    from ckdsl.backends.ck.backend import flags
    from ckdsl.backends.rocm.toolchain import find_toolchain

    if arch not in TARGETS or TARGETS[arch].vendor != "amd":
        raise ArgumentError(f"hipcc builds for {', '.join(x for x in TARGETS if x.startswith('gfx'))}, not {arch!r}")
    toolchain = find_toolchain()
    words = shlex.split(toolchain.command(arch, flags=flags(arch)))[:-2]
    return [hipcc, *words[len(toolchain.hipcc.launcher) :]] if hipcc else words
