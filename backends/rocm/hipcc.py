"""The two kinds of hipcc, the machine's ROCm and ckdsl's private one, and how either is run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ckdsl.backends.cxx import prelude
from ckdsl.backends.rocm.install import DEVICE_LIBS, HIP, LLVM
from ckdsl.backends.rocm.scratch import Scratch, scratch_folder
from ckdsl.errors import ToolchainError
from ckdsl.targets import TARGETS

log = logging.getLogger(__name__)

# What the machine's hipcc is probed for: one chip of each family.
ARCHS = tuple(name for name, target in TARGETS.items() if target.vendor == "amd" and target.family == name)
PRIVATE_PARTS = (HIP, DEVICE_LIBS, LLVM)
# A source that begins with these lines, after any // comments, is built with a precompiled header.
PRELUDE = "#include <ck_tile/core.hpp>\n#include <ck_tile/ops/gemm/warp/warp_gemm_dispatcher.hpp>\n"
FLAGS = (
    "--genco",
    "--no-gpu-bundle-output",
    "-std=c++17",
    "-O3",
    "-DNDEBUG",  # or CK's asserts link __assert_fail in
    "-fuse-cuid=none",  # with the next, keeps the names of scratch folders out of the binary
    "-ffile-compilation-dir=.",
)

# Nothing else is inherited: CPATH or HIPCC_COMPILE_FLAGS_APPEND would change a binary behind its cache key.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "ROCM_PATH", "HIP_PATH", "HIP_CLANG_PATH", "DEVICE_LIB_PATH")
_PROBE_SECONDS = 300


@dataclass(frozen=True)
class Hipcc:
    path: Path
    launcher: tuple[str, ...]  # the words that start it; file names after them must be absolute
    version: str
    llvm_bin: Path
    is_pinned: bool = False  # it is the private one, which ckdsl is tested with


def run(command: Sequence[str], scratch: Scratch, seconds: float) -> subprocess.CompletedProcess[str]:
    """Runs a hipcc command under a time limit. Its stdout and stderr come back together, as `stdout`."""
    log.debug("%s", shlex.join(command))
    return scratch.run("hipcc", command, {name: os.environ[name] for name in _INHERITED if name in os.environ}, seconds)


def private_hipcc(home: Path) -> Hipcc:
    """Debian's hipcc driving conda-forge's clang, once `PRIVATE_PARTS` are in `home`."""
    hip, device_libs, llvm = (part.folder(home) for part in PRIVATE_PARTS)
    # hipcc escapes its arguments for the shell but not these variables, so they are relative to `home`.
    variables = {
        "HIP_PLATFORM": "amd",
        "HIP_PATH": hip.name,
        "ROCM_PATH": hip.name,
        "HIP_CLANG_PATH": f"{llvm.name}/bin",
        "DEVICE_LIB_PATH": f"{device_libs.name}/lib/amdgcn/bitcode",
    }
    launcher = (
        *("env", "-C", str(home), *(f"{name}={value}" for name, value in variables.items())),
        *("perl", f"{hip.name}/bin/hipcc.pl"),
        "--hipcc-func-supp",  # or it adds -amdgpu-early-inline-all, which takes LLVM minutes on CK
    )
    version = f"HIP {HIP.version}, clang {LLVM.version}, device libraries {DEVICE_LIBS.version}"
    return Hipcc(hip / "bin/hipcc.pl", launcher, version, llvm / "bin", is_pinned=True)


def find_system_hipcc() -> Path | None:
    rocm = os.environ.get("ROCM_PATH")
    folders = [f"{rocm}/bin"] if rocm else [*os.get_exec_path(), "/opt/rocm/bin"]
    found = shutil.which("hipcc", path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def system_hipcc(path: Path, ck_root: Path, ck_version: str, home: Path) -> Hipcc:
    """The hipcc at `path`, if it builds our kernels' parts against this CK. The verdict is remembered in `home`."""
    status = path.stat()
    stamp = repr((path.resolve(), status.st_size, status.st_mtime_ns, ARCHS, ck_version, _probe_source()))
    record = home / f"rocm-{hashlib.sha256(stamp.encode()).hexdigest()[:16]}.json"
    launcher = ("env", "HIP_PLATFORM=amd", str(path))
    try:
        facts = json.loads(record.read_bytes())
    except (OSError, ValueError):
        facts = _probe(launcher, ck_root)
        with contextlib.suppress(OSError):  # a read-only home only costs another probe
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.write_text(json.dumps(facts))
    if "refusal" in facts:
        error = ToolchainError(f"{path} cannot build ckdsl's kernels: {facts['refusal']}")
        error.notes.append(f"to try it again, delete {record}")
        raise error
    return Hipcc(path, launcher, facts["version"], Path(facts["llvm_bin"]))


def _probe_source() -> str:
    """CK's headers and our own helpers, as far as a 16-bit matrix product and an exponential need them."""
    kernel = (resources.files(__package__) / "probe.hip").read_text(encoding="utf-8")
    return "\n\n".join([PRELUDE, *prelude.load("ckdsl.backends.ck", "prelude.hpp").needed_by(kernel), kernel])


def _probe(launcher: Sequence[str], ck_root: Path) -> dict[str, str]:
    with scratch_folder() as scratch:
        source = scratch.path / "probe.hip"
        source.write_text(_probe_source())
        build = [*FLAGS, f"-I{ck_root / 'include'}", str(source), f"--output={scratch.path / 'probe.co'}"]
        for arguments in [
            *([f"--offload-arch={arch}", *build] for arch in ARCHS),
            ["--offload-arch=gfx942", "--version"],
        ]:
            result = run([*launcher, *arguments], scratch, _PROBE_SECONDS)
            if result.returncode:
                return {"refusal": first_error(result.stdout)}
    lines = result.stdout.splitlines()
    folders = [line.removeprefix("InstalledDir: ") for line in lines if line.startswith("InstalledDir: ")]
    if not folders:
        return {"refusal": "its compiler is not clang"}
    return {"version": ", ".join(line for line in lines if " version" in line), "llvm_bin": folders[0]}


def first_error(output: str) -> str:
    lines = output.strip().splitlines() or ["hipcc failed, and said nothing"]
    return next((line for line in lines if "error" in line), lines[0])
