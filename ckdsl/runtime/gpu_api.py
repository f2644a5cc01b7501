"""Where CUDA's driver API and HIP differ. Both bindings return `(status, *values)` from every call."""

from __future__ import annotations

import copy
import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ckdsl.errors import DeviceError
from ckdsl.runtime.hip_runtime import preferred_runtime

log = logging.getLogger(__name__)

OLDEST_CUDA = 12080  # as CUDA writes 12.8


@dataclass(frozen=True, eq=False)
class Vendor:
    name: str
    bindings: str
    extra: str
    prefix: str
    renamed: dict[str, str]  # calls go by CUDA's names without the prefix; these are the exceptions
    end_of_launch_options: int
    signed_memset: bool


CUDA = Vendor("CUDA", "cuda.bindings.driver", "cuda", "cu", {}, end_of_launch_options=0, signed_memset=False)
HIP = Vendor(
    "HIP",
    "rocm.bindings.hip",
    "rocm",
    "hip",
    {
        # HIP has deprecated contexts: a device's ordinal stands for its primary context.
        "CtxGetCurrent": "GetDevice",
        "CtxSetCurrent": "SetDevice",
        "CtxSynchronize": "DeviceSynchronize",
        "DeviceGetCount": "GetDeviceCount",
        "EventCreate": "EventCreateWithFlags",
        "LaunchKernel": "ModuleLaunchKernel",
        "MemAlloc": "Malloc",
        "MemFree": "Free",
        "StreamCreate": "StreamCreateWithFlags",
    },
    end_of_launch_options=3,
    signed_memset=True,
)


class Api:
    """A vendor's calls, which return their values or raise: `api.MemAlloc(n)` is cuMemAlloc or hipMalloc."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        try:
            self.bindings: ModuleType = importlib.import_module(vendor.bindings)
        except ImportError as cause:
            raise DeviceError(f"ckdsl's `{vendor.extra}` extra is not installed") from cause
        if vendor is HIP:
            with preferred_runtime():
                self.Init(0)
        elif getattr(self.bindings, "HIP_PYTHON", False):
            raise DeviceError("`cuda.bindings` is hip-python-interop's, which drives no NVIDIA GPU")
        else:
            self.Init(0)
            _check_versions(self.DriverGetVersion(), self.bindings.CUDA_VERSION)

    def unchecked(self, call: str) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.bindings, self._name(call))
        return function

    def failure(self, call: str, status: str) -> DeviceError:
        return DeviceError(f"{self._name(call)} failed with {status}")

    def __getattr__(self, call: str) -> Callable[..., Any]:
        function = self.unchecked(call)

        def checked(*arguments: object) -> Any:
            try:
                status, *values = function(*arguments)
            except (RuntimeError, OverflowError) as cause:  # no such library or symbol; an integer out of range
                raise DeviceError(f"{self._name(call)} failed: {cause}") from cause
            if status:
                raise self.failure(call, status.name)
            return values[0] if len(values) == 1 else values

        setattr(self, call, checked)
        return checked

    def _name(self, call: str) -> str:
        return self.vendor.prefix + self.vendor.renamed.get(call, call)


def _check_versions(driver: int, bindings: int) -> None:
    """The bindings come with an NVRTC of their major version, whose binaries need such a driver."""
    if driver < OLDEST_CUDA:
        remedy = "ckdsl needs 12.8 or later, so upgrade it"
    elif driver // 1000 < bindings // 1000:
        remedy = (
            f"cuda-bindings is for CUDA {bindings // 1000}, so upgrade the driver or install ckdsl's `cuda12` extra"
        )
    else:
        return
    message = f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}; {remedy}"
    log.warning("ckdsl: %s", message)  # a call with host arrays would only say that it found no GPU
    raise DeviceError(message)


def open_api(vendor: Vendor) -> Api:
    """The vendor's initialised API. It is tried once in a process; each later call raises the same reason."""
    if isinstance(api := _api_or_reason(vendor), DeviceError):
        raise copy.copy(api)
    return api


@functools.cache
def _api_or_reason(vendor: Vendor) -> Api | DeviceError:
    try:
        return Api(vendor)
    except DeviceError as error:
        return copy.copy(error)  # a raised one keeps its callers' frames alive, and their arrays
