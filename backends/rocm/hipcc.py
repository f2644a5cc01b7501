"""The two kinds of hipcc, the machine's ROCm and ckdsl's private one, and how either is run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckdsl.backends.rocm.install import DEVICE_LIBS, HIP, LLVM
from ckdsl.errors import ToolchainError

log = logging.getLogger(__name__)

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
PRIVATE_PARTS = (HIP, DEVICE_LIBS, LLVM)

# Nothing else is inherited: CPATH or HIPCC_COMPILE_FLAGS_APPEND would change a binary behind its cache key.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "ROCM_PATH", "HIP_PATH", "HIP_CLANG_PATH", "DEVICE_LIB_PATH")
_PROBE = '#include <hip/hip_runtime.h>\nextern "C" __global__ void probe(float* x) { *x = expf(*x); }\n'
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Hipcc:
    path: Path
    launcher: tuple[str, ...]  # the words that start it; file names after them must be absolute
    version: str
    llvm_bin: Path


def run(command: Sequence[str], scratch: Path, seconds: float) -> subprocess.CompletedProcess[str]:
    """Runs a hipcc command under a time limit. Its stdout and stderr come back together, as `stdout`."""
    log.debug("%s", shlex.join(command))
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        command,
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise ToolchainError(f"hipcc did not finish in {seconds:g} s") from None
        finally:
            if process.returncode is None:  # the work is done by a grandchild, so end the whole group
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, output)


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
    return Hipcc(hip / "bin/hipcc.pl", launcher, version, llvm / "bin")


def rocm_hipcc(home: Path) -> Hipcc | None:
    """The machine's own hipcc, if it builds for every target. The verdict is remembered in `home`."""
    rocm = os.environ.get("ROCM_PATH")
    folders = [f"{rocm}/bin"] if rocm else [*os.get_exec_path(), "/opt/rocm/bin"]
    found = shutil.which("hipcc", path=os.pathsep.join(folders))
    if found is None:
        return None
    path = Path(found).absolute()
    status = path.stat()
    stamp = repr((path.resolve(), status.st_size, status.st_mtime_ns, ARCHS))
    record = home / f"rocm-{hashlib.sha256(stamp.encode()).hexdigest()[:16]}.json"
    try:
        facts = json.loads(record.read_bytes())
    except (OSError, ValueError):
        facts = _probe(path)
        with contextlib.suppress(OSError):  # a read-only home only costs another probe
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.write_text(json.dumps(facts))
    if "refusal" in facts:
        log.info("not using %s (delete %s to try it again): %s", path, record, facts["refusal"])
        return None
    return Hipcc(path, _rocm_launcher(path), facts["version"], Path(facts["llvm_bin"]))


def _rocm_launcher(path: Path) -> tuple[str, ...]:
    return ("env", "HIP_PLATFORM=amd", str(path))


def _probe(path: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="ckdsl-") as folder:
        scratch = Path(folder)
        source = scratch / "probe.hip"
        source.write_text(_PROBE)
        targets = [f"--offload-arch={arch}" for arch in ARCHS]
        trial = ["--genco", "--no-gpu-bundle-output", *targets, "-fsyntax-only", str(source)]
        for arguments in (trial, [targets[0], "--version"]):
            result = run([*_rocm_launcher(path), *arguments], scratch, _PROBE_SECONDS)
            if result.returncode:
                return {"refusal": "\n".join(result.stdout.splitlines()[:5])}
    lines = result.stdout.splitlines()
    folders = [line.removeprefix("InstalledDir: ") for line in lines if line.startswith("InstalledDir: ")]
    if not folders:
        return {"refusal": "its compiler is not clang"}
    return {"version": ", ".join(line for line in lines if " version" in line), "llvm_bin": folders[0]}
