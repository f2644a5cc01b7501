"""Turns CUDA source into a Hopper cubin with NVRTC, which needs no GPU."""

from __future__ import annotations

import ctypes
import functools
import importlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckdsl.backends.backend import BUILD_SECONDS
from ckdsl.backends.reproducer import rejected
from ckdsl.builds.cancellation import is_cancelled
from ckdsl.errors import CompilerBug, ToolchainError

log = logging.getLogger(__name__)

_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v")
_OLDEST, _FIRST_WITH_A_CACHE = (12, 8), (12, 9)
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_GET_EXTRA = "install ckdsl's `cuda` extra: run pip install '.[cuda]' in its checkout, or '.[cuda12]' for CUDA 12"


@dataclass(frozen=True)
class Compiled:
    binary: bytes
    registers: int  # a thread's at entry, before any setmaxnreg
    spill_bytes: int  # of spill stores
    stack_bytes: int
    remarks: list[str]  # ptxas's C75xx messages: it serialised wgmma or ignored setmaxnreg, and still succeeded


def compile_cuda(source: str, *, flags: Sequence[str] = (), time_limit: float = BUILD_SECONDS) -> Compiled:
    """Builds `source` for sm_90a. With several kernels in it, each figure is the largest of theirs."""

    def bug(summary: str) -> CompilerBug:
        nvcc = ["nvcc", "--cubin", *_OPTIONS, *flags]
        return rejected(summary, "kernel.cu", source, messages, lambda path: shlex.join([*nvcc, str(path)]))

    # ptxas must run every time, as its log is part of the result.
    options = [*_OPTIONS, *["--no-cache"] * (tuple(_call("nvrtcVersion")) >= _FIRST_WITH_A_CACHE), *flags]
    log.debug("nvrtc %s", " ".join(options))
    start = time.perf_counter()
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    is_late = _Callback(lambda *_: time.perf_counter() - start > time_limit or is_cancelled())  # asked between phases
    try:
        _call("nvrtcSetFlowCallback", program, ctypes.cast(is_late, ctypes.c_void_p).value, 0)
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        messages = _fetch("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status and time.perf_counter() - start > time_limit:
            raise ToolchainError(f"NVRTC did not finish in {time_limit:g} s")
        if status.name == "NVRTC_ERROR_COMPILATION":
            raise bug("NVRTC rejected the code generated for sm_90")
        if status:
            raise ToolchainError(f"nvrtcCompileProgram failed with {status.name}: {messages.strip()}")
        binary = _fetch("nvrtcGetCUBIN", program)
    finally:
        _call("nvrtcDestroyProgram", program)
    log.info("NVRTC built sm_90 in %.2f s", time.perf_counter() - start)

    def largest(pattern: str) -> int:
        figures = re.findall(pattern, messages)
        if not figures:
            raise bug("ptxas reported on no kernel in the code generated for sm_90")
        return max(map(int, figures))

    return Compiled(
        binary,
        registers=largest(r"Used (\d+) registers"),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        stack_bytes=largest(r"(\d+) bytes stack frame"),
        remarks=re.findall(r"\(C75\d\d\).*", messages),
    )


@functools.cache
def nvrtc_identity() -> str:
    """Everything besides the source and the caller's flags that decides a cubin."""
    major, minor = _call("nvrtcVersion")
    return f"NVRTC {major}.{minor}; {' '.join(_OPTIONS)}"


def disassemble(binary: bytes) -> str:
    """The SASS of a cubin."""
    wheels = [Path(folder, "nvidia/cu13/bin") for folder in sys.path]
    program = shutil.which("nvdisasm", path=os.pathsep.join(map(str, [*wheels, *os.get_exec_path()])))
    if program is None:
        raise ToolchainError(f"reading SASS needs nvdisasm: put the CUDA toolkit on PATH, or {_GET_EXTRA}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        result = subprocess.run([program, "--print-code", file.name], capture_output=True, errors="replace")
    if result.returncode:
        raise ToolchainError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout


@functools.cache
def _nvrtc() -> Any:
    try:
        bindings = importlib.import_module("cuda.bindings.nvrtc")
        bindings.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as cause:
        raise ToolchainError(f"building for sm_90 needs NVRTC; {_GET_EXTRA}") from cause
    if getattr(bindings, "HIP_PYTHON", False):
        raise ToolchainError("building for sm_90 needs NVIDIA's cuda-bindings, which hip-python-interop has replaced")
    if tuple(bindings.nvrtcVersion()[1:]) < _OLDEST:
        raise ToolchainError(f"building for sm_90 needs NVRTC 12.8 or later; {_GET_EXTRA}")
    return bindings


def _call(name: str, *arguments: object) -> list[Any]:
    status, *values = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise ToolchainError(f"{name} failed with {status.name}")
    return list(values)


def _fetch(getter: str, program: object) -> bytes:
    (size,) = _call(f"{getter}Size", program)
    buffer = bytearray(size)
    _call(getter, program, buffer)
    return bytes(buffer)
