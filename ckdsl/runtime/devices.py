"""Which target a kernel is built for, and what runs it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Literal, TypeAlias

from ckdsl.errors import ArgumentError, DeviceError, one_of
from ckdsl.runtime.driver import Driver, all_gpus, find_gpu, require_gpu
from ckdsl.targets import TARGETS

ARCHS = (*TARGETS, "cpu")
DEVICES = ("auto", "gpu", "emulator")
DEFAULT_EMULATED_ARCH = "gfx942"

Device: TypeAlias = Driver | Literal["interpreter", "emulator"]


def requested_device(device: object) -> str:
    """The caller's choice, or where that is 'auto' the environment's."""
    source = "device"
    if device in (None, "auto"):
        source, device = "CKDSL_DEVICE", os.environ.get("CKDSL_DEVICE") or "auto"
    if not isinstance(device, str) or device not in DEVICES:
        hint = "; the interpreter is arch='cpu'" if device == "cpu" else ""
        raise ArgumentError(f"{source} must be one of {', '.join(DEVICES)}, not {device!r}{hint}")
    return device


def choose_arch(arch: object, device: str, ordinal: int | None = None) -> str:
    """`ordinal` is the GPU that holds the arguments, if one does."""
    if arch is not None:
        return one_of("arch", arch, ARCHS)
    if device == "emulator":
        return DEFAULT_EMULATED_ARCH
    insists = device == "gpu" or ordinal is not None
    gpu = require_gpu(ordinal or 0) if insists else find_gpu()
    if gpu is not None and gpu.arch in TARGETS:
        return gpu.arch
    reason = "no GPU was found" if gpu is None else f"ckdsl has no target for {describe_device(gpu, gpu.arch)}"
    if insists:
        raise DeviceError(f"{reason}; its targets are {', '.join(TARGETS)}")
    _announce(f"{reason}, so kernels run in the numpy interpreter (arch='cpu')")
    return "cpu"


def choose_device(arch: str, device: str, ordinal: int | None = None) -> Device:
    if ordinal is not None:
        return _holder(arch, device, ordinal)
    if arch == "cpu":
        return "interpreter"
    is_amd = TARGETS[arch].vendor == "amd"
    if device == "emulator":
        if not is_amd:
            raise DeviceError(f"the emulator runs AMD targets only, not {arch}")
        return "emulator"
    gpus = all_gpus()
    for gpu in gpus:
        if gpu.arch == arch:
            return gpu
    if is_amd and device == "auto" and not any(gpu.arch.startswith("gfx") for gpu in gpus):
        _announce("this machine has no AMD GPU, so AMD binaries run in the emulator")
        return "emulator"
    found = ", ".join(describe_device(gpu, gpu.arch) for gpu in gpus) or "none"
    error = DeviceError(f"running this needs a {arch} GPU, and this machine has {found}")
    try:
        require_gpu()
    except DeviceError as absence:
        error.notes += absence.notes
    error.notes.append("device='emulator' needs no GPU" if is_amd else "compiling needs no GPU, nor does arch='cpu'")
    raise error


def describe_device(device: Device, arch: str) -> str:
    if device == "interpreter":
        return "the numpy interpreter, on the CPU"
    if device == "emulator":
        return f"the {arch} emulator, on the CPU"
    return f"{device.name} ({device.arch})"


def _holder(arch: str, device: str, ordinal: int) -> Driver:
    if arch == "cpu" or device == "emulator":
        runner = "the interpreter" if arch == "cpu" else "the emulator"
        raise ArgumentError(f"{runner} needs arrays in host memory, and these are on GPU {ordinal}")
    gpu = require_gpu(ordinal)
    if gpu.arch != arch:
        raise DeviceError(f"the kernel is for {arch}, but its arrays are on {describe_device(gpu, gpu.arch)}")
    return gpu


@functools.cache
def _announce(fallback: str) -> None:
    print(f"ckdsl: {fallback}", file=sys.stderr)
