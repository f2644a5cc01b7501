"""One GPU, NVIDIA's or AMD's: loading, launching, memory and timing. Streams and addresses are plain integers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import logging
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckdsl.errors import CompilerBug, DeviceError
from ckdsl.runtime.gpu_api import CUDA, HIP, Api, Vendor, open_api
from ckdsl.runtime.hip_runtime import loaded_runtime

log = logging.getLogger(__name__)

_EVENT_DISABLE_TIMING = 2
_STREAM_NON_BLOCKING = 1
_TENSOR_MAP_BYTES = 128
_MOST_PARAMETER_BYTES = 1 << 15
# The values of CUDA's enumerations. Only additions care for a tensor map's type, and those are of f32.
_MAP_TYPES, _SWIZZLES, _L2_PROMOTION_128B = {1: 0, 2: 1, 4: 7, 8: 4}, {0: 0, 32: 1, 64: 2, 128: 3}, 2
_MAP_ARRAYS = [struct.Struct(f"<{n}Q{40 - 8 * n}x{n - 1}Q{48 - 8 * n}x{n}I{20 - 4 * n}x") for n in range(1, 6)]

# A CUlaunchConfig up to its stream, and then whole, with its one attribute: programmatic stream serialisation.
_LAUNCH, _LAUNCH_WITH_ATTRIBUTE = struct.Struct("<7I4xQ"), struct.Struct("<40xQI4xI4xI60x")
_ATTRIBUTE_OFFSET, _PROGRAMMATIC_SERIALIZATION = 56, 6


@dataclass(frozen=True)
class LoadedKernel:
    """A loaded kernel. It stays loaded, because queued work or a captured graph may still name it."""

    name: str
    handle: Any
    binary: bytes = field(repr=False)  # HIP may read it again later
    # Gives a parameter's offset in the argument buffer and its size, by its index. HIP does not say.
    parameter: Callable[[int], Sequence[int]] | None
    dependent_launch: bool = False  # see LaunchConfig

    def start_of(self, nbytes: int) -> int:
        """Where in the buffer to put arguments that take `nbytes` as a C struct, with any tensor maps first.

        ptxas aligns a parameter by its address in the constant bank, where the buffer starts at 0x210. A leading
        64-byte-aligned parameter therefore shifts the rest by 48 bytes; a later one could not be placed.
        """
        if self.parameter is None or not nbytes:
            return 0
        # Asking past the last parameter fails, and compute-sanitizer reports each call that does.
        start, size = self.parameter(0)
        for index in itertools.count(1):
            if size >= nbytes:
                break
            size = sum(self.parameter(index)) - start
        if size != nbytes:
            raise CompilerBug(f"{self.name} takes {size} bytes of arguments, not {nbytes}")
        return start


@dataclass(frozen=True, eq=False)
class DeviceMemory:
    """An allocation that is freed when it is collected, after the device has finished its queued work."""

    address: int
    nbytes: int


class _LaunchOptions(ctypes.Structure):
    """A launch's `extra` list, and after its end the size that it points to."""

    _fields_ = (
        ("buffer_tag", ctypes.c_size_t),
        ("buffer", ctypes.c_size_t),
        ("size_tag", ctypes.c_size_t),
        ("size_address", ctypes.c_size_t),
        ("end", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
    )


class _Scratch(threading.local):
    """Memory in which a thread hands arguments to the driver, which has copied them by the time that it returns."""

    def __init__(self, api: Api) -> None:
        vendor = api.vendor
        self._buffer = ctypes.create_string_buffer(_MOST_PARAMETER_BYTES)
        options = _LaunchOptions(1, ctypes.addressof(self._buffer), 2, 0, vendor.end_of_launch_options, 0)
        options.size_address = ctypes.addressof(options) + _LaunchOptions.size.offset
        self.for_launch = memoryview(self._buffer).cast("B"), options, ctypes.addressof(options)

        if vendor is CUDA:
            config = ctypes.create_string_buffer(_LAUNCH_WITH_ATTRIBUTE.size)
            address = ctypes.addressof(config)
            _LAUNCH_WITH_ATTRIBUTE.pack_into(config, 0, address + _ATTRIBUTE_OFFSET, 1, _PROGRAMMATIC_SERIALIZATION, 1)
            self.for_dependent_launch = config, api.bindings.CUlaunchConfig(address), api.unchecked("LaunchKernelEx")

        # A descriptor, and after it the arrays that describe it: dims, strides, the box, and steps of 1.
        self._map = ctypes.create_string_buffer(3 * _TENSOR_MAP_BYTES)
        skip = -ctypes.addressof(self._map) % 64
        memory = memoryview(self._map).cast("B")[skip:]
        struct.pack_into("<5I", memory, 228, *[1] * 5)
        pointers = [ctypes.c_void_p(ctypes.addressof(self._map) + skip + offset) for offset in (0, 128, 168, 208, 228)]
        self.for_map: tuple[Any, ...] = memory, memory[:_TENSOR_MAP_BYTES], *pointers


class Driver:
    """Works in the device's primary context, as torch does, and leaves each thread's current device as it was."""

    def __init__(self, vendor: Vendor, ordinal: int = 0) -> None:
        self.vendor = vendor
        self.ordinal = ordinal
        self._api = api = open_api(vendor)
        self._scratch = _Scratch(api)
        self._get_context, self._launch = api.unchecked("CtxGetCurrent"), api.unchecked("LaunchKernel")
        self._is_capturing = api.unchecked("StreamIsCapturing")
        if not 0 <= ordinal < (count := api.DeviceGetCount()):
            raise DeviceError(f"there is no device {ordinal} among {count}")
        self.name: str
        self.arch: str
        self.multiprocessors: int
        if vendor is CUDA:
            device = api.DeviceGet(ordinal)
            major, minor, self.multiprocessors = (
                api.DeviceGetAttribute(getattr(api.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
                for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
            )
            self.arch = f"sm_{major}{minor}"
            self.name = api.DeviceGetName(256, device).partition(b"\0")[0].decode()
        else:
            properties = api.GetDeviceProperties(ordinal)
            self.arch = properties.gcnArchName.partition(":")[0]  # gfx942:sramecc+:xnack-
            self.name = properties.name
            self.multiprocessors = properties.multiProcessorCount

    @property
    def number(self) -> int:
        return gpu_number(self.vendor, self.ordinal)

    def __repr__(self) -> str:
        return f"<{self.vendor.name} device {self.ordinal}: {self.name}, {self.arch}>"

    def load(
        self, binary: bytes, kernel_name: str, shared_bytes: int = 0, dependent_launch: bool = False
    ) -> LoadedKernel:
        """Loads a cubin or code object whose kernel will be launched with up to `shared_bytes` of dynamic memory."""
        if self.vendor is HIP:
            loaded_runtime()  # refuses a second one that has come since
        with self.current() as api, self._beside_any_capture():
            try:
                handle = api.ModuleGetFunction(api.ModuleLoadData(binary), kernel_name.encode())
            except DeviceError as error:
                if self.vendor is CUDA and api.DriverGetVersion() < 13000:
                    error.notes.append(
                        "a driver for CUDA 12 cannot load what NVRTC 13 built; use the `cuda12` extra alone"
                    )
                raise
            if self.vendor is HIP:
                return LoadedKernel(kernel_name, handle, binary, None)
            limit = api.bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            api.FuncSetAttribute(handle, limit, shared_bytes)
            parameter = functools.partial(self._parameter, handle)
            return LoadedKernel(kernel_name, handle, binary, parameter, dependent_launch)

    def launch(
        self,
        function: LoadedKernel,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        params: bytes,
        stream: int = 0,
    ) -> None:
        """Queues a kernel. `params` holds its arguments as a C struct would, with any tensor maps first."""
        params = bytes(function.start_of(len(params))) + params
        if 0 not in grid:
            with self.current():
                self.enqueue(function, (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_bytes), params, stream)

    def enqueue(self, function: LoadedKernel, shape: Sequence[int], buffer: bytes, stream: int) -> None:
        """The bare launch, where this device is current. `shape` is the grid, the block and the shared bytes."""
        memory, options, extra = self._scratch.for_launch
        options.size = size = len(buffer)
        memory[:size] = buffer
        if function.dependent_launch:
            config_memory, config, launch = self._scratch.for_dependent_launch
            _LAUNCH.pack_into(config_memory, 0, *shape, stream)
            (status,) = launch(config, function.handle, 0, extra if size else 0)
        else:
            (status,) = self._launch(function.handle, *shape, stream, 0, extra if size else 0)
        if status:
            raise self._api.failure("LaunchKernel", status.name)

    def capture(self, stream: int) -> int | None:
        """The number of the graph capture that the stream is part of, if there is one. This device must be current."""
        status, is_capturing = self._is_capturing(stream)
        if status:
            raise self._api.failure("StreamIsCapturing", status.name)
        return int(self._api.StreamGetCaptureInfo(stream)[1]) if is_capturing else None

    def allocate_zeros(self, nbytes: int) -> DeviceMemory:
        """Waits for no other work, and adds nothing to a graph that is being captured."""
        with self.current() as api, self._beside_any_capture():
            memory, stream = self.allocate(nbytes), api.StreamCreate(_STREAM_NON_BLOCKING)
            api.MemsetD8Async(memory.address, 0, nbytes, stream)
            api.StreamSynchronize(stream)
            api.StreamDestroy(stream)
        return memory

    def allocate(self, nbytes: int) -> DeviceMemory:
        with self.current() as api:
            memory = DeviceMemory(int(api.MemAlloc(max(nbytes, 1))), nbytes)
        weakref.finalize(memory, self._free, memory.address).atexit = False
        return memory

    def upload(self, address: int, source: bytes | np.ndarray, stream: int = 0) -> None:
        """Copies `source` in C order, after the stream's earlier work. Returns when the copy is done."""
        host = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.ascontiguousarray(source)
        if host.nbytes:
            with self.current() as api:
                api.MemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream)
                api.StreamSynchronize(stream)

    def download(self, address: int, out: np.ndarray, stream: int = 0) -> None:
        """Fills `out` in C order, after the stream's earlier work. Returns when the copy is done."""
        host = out if out.flags.c_contiguous and out.flags.writeable else np.empty(out.shape, out.dtype)
        if host.nbytes:
            with self.current() as api:
                api.MemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, stream)
                api.StreamSynchronize(stream)
        if host is not out:
            out[...] = host

    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        """Queues writing `count` copies of a pattern of 1, 2, 4 or 8 bytes."""
        if len(pattern) not in (1, 2, 4, 8):
            raise CompilerBug(f"cannot fill memory with a pattern of {len(pattern)} bytes")
        if count == 0:
            return
        if len(pattern) < 8:
            value = int.from_bytes(pattern, "little", signed=self.vendor.signed_memset and len(pattern) == 4)
            with self.current() as api:
                getattr(api, f"MemsetD{8 * len(pattern)}Async")(address, value, count, stream)
        elif pattern[:4] == pattern[4:]:
            self.fill(address, pattern[:4], 2 * count, stream)
        else:  # no memset is this wide: write one copy, then keep doubling what is there
            self.fill(address, pattern[:4], 1, stream)
            self.fill(address + 4, pattern[4:], 1, stream)
            with self.current() as api:
                for done in (1 << step for step in range((count - 1).bit_length())):
                    api.MemcpyDtoDAsync(address + 8 * done, address, 8 * min(done, count - done), stream)

    def synchronize(self, stream: int = 0) -> None:
        with self.current() as api:
            api.StreamSynchronize(stream)

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work now queued on `earlier`. The host does not wait."""
        with self.current() as api, self._event(_EVENT_DISABLE_TIMING) as event:
            api.EventRecord(event, earlier)
            api.StreamWaitEvent(later, event, 0)

    def time(self, work: Callable[[], object], stream: int = 0) -> float:
        """The seconds that the device spends on what `work()` queues on `stream`."""
        with self.current() as api, self._event() as start, self._event() as end:
            api.EventRecord(start, stream)
            work()
            api.EventRecord(end, stream)
            api.EventSynchronize(end)
            return float(api.EventElapsedTime(start, end)) / 1000

    def tensor_map(
        self,
        address: int,
        element_bytes: int,
        dims: Sequence[int],
        strides_bytes: Sequence[int],
        box: Sequence[int],
        swizzle_bytes: int,
    ) -> bytes:
        """A TMA descriptor that reads zeros outside `dims`. Axes go innermost first, and the first has no stride."""
        if self.vendor is not CUDA:
            raise DeviceError(f"{self.arch} has no tensor maps")
        if not len(dims) == len(box) == len(strides_bytes) + 1:
            raise CompilerBug(f"a tensor map cannot have dims {dims}, strides {strides_bytes} and box {box}")
        if not self.is_current():
            with self.current():
                return self.tensor_map(address, element_bytes, dims, strides_bytes, box, swizzle_bytes)
        memory, descriptor, to, dims_at, strides_at, box_at, steps_at = self._scratch.for_map
        _MAP_ARRAYS[len(dims) - 1].pack_into(memory, _TENSOR_MAP_BYTES, *dims, *strides_bytes, *box)
        element, swizzle = _MAP_TYPES[element_bytes], _SWIZZLES[swizzle_bytes]
        arrays = dims_at, strides_at, box_at, steps_at
        if status := self._encode(
            to, element, len(dims), ctypes.c_void_p(address), *arrays, 0, swizzle, _L2_PROMOTION_128B, 0
        ):
            raise self._api.failure("TensorMapEncodeTiled", self._api.bindings.CUresult(status).name)
        return bytes(descriptor)

    def is_current(self) -> bool:
        return int(self._get_context()[1]) == self._context_number

    @functools.cached_property
    def _encode(self) -> Any:
        """A decode step encodes new maps, and the bindings take many times longer than the driver to do so."""
        return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled

    @functools.cached_property
    def _context_number(self) -> int:
        return int(self._context)

    @functools.cached_property
    def _context(self) -> Any:
        """Made on first use: it takes time and device memory that merely asking for `arch` should not."""
        api = self._api
        return api.DevicePrimaryCtxRetain(api.DeviceGet(self.ordinal)) if self.vendor is CUDA else self.ordinal

    @contextlib.contextmanager
    def current(self) -> Iterator[Api]:
        """Makes this the thread's device for a while."""
        previous = self._api.CtxGetCurrent()
        if int(previous) == int(self._context):
            yield self._api
            return
        self._api.CtxSetCurrent(self._context)
        try:
            yield self._api
        finally:
            self._api.CtxSetCurrent(previous)

    @contextlib.contextmanager
    def _beside_any_capture(self) -> Iterator[None]:
        """Lets this thread allocate and load while a graph is captured. HIP's bindings cannot ask for that."""
        if self.vendor is not CUDA:
            yield
            return
        relaxed = self._api.bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = self._api.ThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            self._api.ThreadExchangeStreamCaptureMode(previous)

    @contextlib.contextmanager
    def _event(self, flags: int = 0) -> Iterator[Any]:
        event = self._api.EventCreate(flags)
        try:
            yield event
        finally:
            with contextlib.suppress(DeviceError):  # after a fault every call fails, and the first error says most
                self._api.EventDestroy(event)

    def _parameter(self, handle: Any, index: int) -> Sequence[int]:
        with self.current() as api:
            return tuple(api.FuncGetParamInfo(handle, index))

    def _free(self, address: int) -> None:
        try:
            with self.current() as api:
                api.CtxSynchronize()
                api.MemFree(address)
        except DeviceError as error:  # nobody can catch it here, and the next call will meet the same fault
            log.debug("could not free device memory: %s", error)


def find_gpu(number: int = 0) -> Driver | None:
    """The machine's GPU of that number, or None. NVIDIA's come first, and then AMD's."""
    found = _search(number)
    return found if isinstance(found, Driver) else None


def require_gpu(number: int = 0) -> Driver:
    """As `find_gpu`, but raises an error that says why each vendor's GPU is out of reach."""
    found = _search(number)
    if isinstance(found, Driver):
        return found
    error = DeviceError("no GPU was found")
    error.notes.extend(found)
    raise error


def all_gpus() -> list[Driver]:
    return [gpu for gpu in itertools.takewhile(bool, map(find_gpu, itertools.count())) if gpu]


def gpu_number(vendor: Vendor, ordinal: int) -> int:
    """The number of a vendor's device. If it is out of reach, so is that number."""
    gpus = all_gpus()
    numbers = (number for number, gpu in enumerate(gpus) if (gpu.vendor, gpu.ordinal) == (vendor, ordinal))
    return next(numbers, max(ordinal, len(gpus)))


@functools.cache
def _search(number: int) -> Driver | list[str]:
    reasons, ordinal = [], number
    for vendor in (CUDA, HIP):
        try:
            if ordinal < (count := open_api(vendor).DeviceGetCount()):
                return Driver(vendor, ordinal)
            ordinal -= count
            reasons.append(f"{vendor.name}: it has {count} devices")
        except DeviceError as error:
            reasons.append(f"{vendor.name}: {'; '.join([error.message, *error.notes])}")
    return reasons
