"""One description for every array that a kernel is given or returns, whichever library owns it."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from ckdsl.errors import ArgumentError
from ckdsl.runtime import dlpack
from ckdsl.runtime.driver import Driver, gpu_number, require_gpu
from ckdsl.runtime.gpu_api import CUDA, HIP

Allocator = Callable[[tuple[int, ...], int], tuple[Any, int]]  # a shape and a stream give an array and its address


@dataclass(slots=True)
class Array:
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; any sign
    address: int  # of the element whose indices are all 0
    gpu: int | None  # the GPU's number, as `find_gpu` takes it, or None on the host
    writable: bool
    owner: object = field(repr=False, compare=False)  # keeps the memory alive


def describe(obj: Any, stream: int = 0) -> Array:
    """Describes `obj` in place, for use on `stream`: nothing is copied, and the host does not wait."""
    if isinstance(obj, Array):
        return obj
    if isinstance(obj, np.ndarray | np.generic):
        x = np.asarray(obj)
        array = Array(x.dtype, x.shape, _strides(x), x.ctypes.data, None, x.flags.writeable, x)
    elif _is_plain_torch(obj, stream):
        gpu = gpu_number(HIP if sys.modules["torch"].version.hip else CUDA, obj.get_device()) if obj.is_cuda else None
        array = Array(_torch_dtype(obj.dtype), tuple(obj.shape), obj.stride(), obj.data_ptr(), gpu, True, obj)
    elif _library_of(obj, "cupy", "ndarray") and current_stream(obj) == stream:
        array = Array(obj.dtype, obj.shape, _strides(obj), obj.data.ptr, _gpu_of(*obj.__dlpack_device__()), True, obj)
    elif hasattr(obj, "__dlpack__"):
        array = _describe_dlpack(obj, stream)
    else:
        raise ArgumentError(f"expected a numpy array or an array with DLPack, not {type(obj).__name__}")
    if array.address % array.dtype.alignment and 0 not in array.shape:
        raise ArgumentError(f"its {array.dtype} data is not aligned to {array.dtype.alignment} bytes; pass a copy")
    return array


def is_array(obj: object) -> bool:
    return hasattr(obj, "__dlpack__") or isinstance(obj, Array)


def as_numpy(array: Array) -> np.ndarray:
    """A view of a host array's memory."""
    if array.gpu is not None:
        raise ArgumentError(f"the array is on GPU {array.gpu}, not in host memory")
    if 0 in array.shape:  # its address may be null, which numpy refuses
        return np.empty(array.shape, array.dtype)
    return _unsigned_view(array).view(array.dtype)


def current_stream(obj: Any) -> int:
    """The stream that the library of `obj` is queueing its work on, or 0, the default stream."""
    if torch := _library_of(obj, "torch", "Tensor"):
        # torch.cuda.current_stream() wraps this in an object, which costs as much as a launch.
        return int(torch._C._cuda_getCurrentRawStream(obj.get_device())) if obj.is_cuda else 0
    if cupy := _library_of(obj, "cupy", "ndarray"):
        return int(cupy.cuda.get_current_stream(obj.device.id).ptr)
    return 0


def stream_of(objects: Iterable[object]) -> int:
    """The current stream of the first array that is on a GPU."""
    for obj in objects:
        if not isinstance(obj, np.ndarray) and not getattr(obj, "is_cpu", False):
            return current_stream(obj)
    return 0


def allocator(example: Any, dtype: np.dtype) -> Allocator:
    """Makes uninitialised C-order arrays on the device of `example`, and from its library if it can.

    It holds no reference to `example`.
    """
    if _library_of(example, "torch", "Tensor"):
        return _torch_allocator(example.device, dtype)
    if _library_of(example, "cupy", "ndarray"):
        return _cupy_allocator(example.device.id, dtype)
    if isinstance(example, Array):
        return _own_allocator(None if example.gpu is None else require_gpu(example.gpu), dtype)
    gpu = None if isinstance(example, np.ndarray | np.generic) else _gpu_of(*example.__dlpack_device__())
    return _own_allocator(None if gpu is None else require_gpu(gpu), dtype)


def _gpu_of(device_type: int, ordinal: int) -> int | None:
    """For a DLPack device."""
    if device_type not in dlpack.GPU_DEVICES:
        return None
    return gpu_number(HIP if device_type == dlpack.ROCM else CUDA, ordinal)


@functools.cache
def _torch_allocator(device: object, dtype: np.dtype) -> Allocator:
    empty, torch_dtype = sys.modules["torch"].empty, getattr(sys.modules["torch"], dtype.name)
    return lambda shape, _: (made := empty(shape, dtype=torch_dtype, device=device), made.data_ptr())


@functools.cache
def _cupy_allocator(ordinal: int, dtype: np.dtype) -> Allocator:
    cupy = sys.modules["cupy"]

    def make(shape: tuple[int, ...], _: int) -> tuple[Any, int]:
        with cupy.cuda.Device(ordinal):
            return (made := cupy.empty(shape, dtype)), made.data.ptr

    return make


@functools.cache
def _own_allocator(driver: Driver | None, dtype: np.dtype) -> Allocator:
    if driver is None:
        return lambda shape, _: (host := np.empty(shape, dtype), host.ctypes.data)
    return lambda shape, stream: (made := DeviceArray(driver, shape, dtype, stream), made.address)


class DeviceArray:
    """A C-order GPU array, written on `stream`, that any library can take over with `from_dlpack`."""

    def __init__(self, driver: Driver, shape: Sequence[int], dtype: npt.DTypeLike, stream: int = 0) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self._driver, self._stream = driver, 0 if stream == 1 else stream
        self._memory = driver.allocate(math.prod(self.shape) * self.dtype.itemsize)
        self.address = self._memory.address

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, gpu={self._driver.ordinal})"

    def to_numpy(self) -> np.ndarray:
        """A copy on the host."""
        host = np.empty(self.shape, self.dtype)
        self._driver.download(self._memory.address, host, self._stream)
        return host

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA if self._driver.vendor is CUDA else dlpack.ROCM, self._driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only exported in place; to_numpy() copies it to the host")
        consumer = 0 if stream is None or stream == 1 else stream  # -1 asks for no ordering
        if consumer not in (-1, self._stream):
            self._driver.order(self._stream, consumer)
        # numpy makes the capsule, never touching the data, and we correct its device and type. Its deleter is
        # written in C, and so is safe on any thread and at exit, where a ctypes callback is not.
        memory = self._memory
        array = Array(self.dtype, self.shape, c_strides(self.shape), memory.address, None, True, memory)
        capsule = _unsigned_view(array).__dlpack__(max_version=max_version)
        tensor, _ = dlpack.read(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = dlpack.CODES[self.dtype]
        return capsule


def _strides(array: Any) -> tuple[int, ...]:
    """Those of a numpy or CuPy array, in elements."""
    dtype, size, steps = array.dtype, array.itemsize, array.strides
    if dtype not in dlpack.CODES:
        if not dtype.isnative:
            raise ArgumentError(f"its bytes are swapped ({dtype.str}); convert it with astype('={dtype.str[1:]}')")
        raise ArgumentError(f"unsupported element type {dtype}")
    # numpy gives any stride at all to an axis that is never stepped along.
    is_uneven = math.gcd(*steps) % size and array.size
    if is_uneven and any(step % size and extent > 1 for step, extent in zip(steps, array.shape, strict=True)):
        raise ArgumentError(f"its strides of {steps} bytes are not whole {dtype} elements; pass a copy")
    return tuple([step // size for step in steps])


def _is_plain_torch(obj: Any, stream: int) -> bool:
    """Whether to ask torch directly. Its DLPack export is slower, and refuses parameters and other devices' tensors."""
    torch = sys.modules.get("torch")
    if torch is None or type(obj) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if obj.layout is not torch.strided or obj.is_nested or obj.is_neg():
        raise ArgumentError("sparse, nested and lazily negated torch tensors are not supported")
    return bool(obj.is_cpu or (obj.is_cuda and current_stream(obj) == stream))


def _describe_dlpack(obj: Any, stream: int) -> Array:
    obj = obj.detach() if _library_of(obj, "torch", "Tensor") else obj  # or torch refuses a parameter
    try:
        device_type, ordinal = obj.__dlpack_device__()
        if device_type not in dlpack.HOST_DEVICES + dlpack.GPU_DEVICES:
            raise ArgumentError(f"it is on DLPack device type {int(device_type)}, which is not the CPU, CUDA or ROCm")
        capsule = dlpack.request(obj, device_type, stream)
    except (BufferError, RuntimeError, ValueError) as cause:
        raise ArgumentError(f"it cannot be shared through DLPack: {cause}") from cause
    tensor, writable = dlpack.read(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else c_strides(shape)
    address = tensor.data + tensor.byte_offset
    return Array(tensor.dtype, shape, strides, address, _gpu_of(device_type, ordinal), writable, capsule)


def _library_of(obj: object, module: str, array_class: str) -> Any:
    """The module, if `obj` is one of its arrays. Whoever made such an array has already imported it."""
    library = sys.modules.get(module)
    return library if library and isinstance(obj, getattr(library, array_class)) else None


@functools.cache
def _torch_dtype(torch_dtype: object) -> np.dtype:
    if str(torch_dtype) == "torch.float4_e2m1fn_x2":  # the bytes of an e2m1 tensor
        return np.dtype(np.uint8)
    for dtype in dlpack.CODES:
        if str(torch_dtype) == f"torch.{dtype.name}":
            return dtype
    raise ArgumentError(f"unsupported element type {torch_dtype}")


def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _unsigned_view(array: Array) -> np.ndarray:
    """The memory as unsigned integers, since numpy's array interface cannot name bf16 or fp8."""
    size = array.dtype.itemsize
    interface = {
        "version": 3,
        "typestr": f"=u{size}",
        "shape": array.shape,
        "strides": tuple(step * size for step in array.strides),
        "data": (array.address, not array.writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array.owner))
