"""Launches on a GPU: turns a checked call into fills and a launch, and stages any host arrays."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ckdsl.builds.plan import CHECKING, STATUS, Build, TensorMap
from ckdsl.errors import ArgumentError
from ckdsl.frontend import load_text
from ckdsl.ir.directives import Schedule
from ckdsl.ir.host import Number
from ckdsl.ir.types import FROM_NUMPY, DType, cdiv
from ckdsl.runtime import staging
from ckdsl.runtime.arrays import Array, as_numpy
from ckdsl.runtime.binding import Bound, Geometry
from ckdsl.runtime.driver import DeviceMemory, Driver, Function, MapShape, require_gpu
from ckdsl.runtime.overlap import byte_range, is_gapless
from ckdsl.runtime.program import Choice, Program, SourceProgram, check_status
from ckdsl.runtime.queues import RECORDING, Fill, Immediate, Launch, Recording, Unrecordable, queue_for
from ckdsl.runtime.reserve import reserve
from ckdsl.runtime.tracing import plain

# struct's code for each scalar type. Narrow floats go as bytes.
_CODES = {"bool": "?", "i32": "i", "i64": "q", "u8": "B", "u32": "I", "u64": "Q", "f32": "f"}
_OTHER_CODES = {
    "tensor_map": ("128s", 64),
    "address": ("Q", 8),
    "counter": ("Q", 8),
    "stride": ("q", 8),
}  # and alignment
_FILL_ROWS, _FILL_COLUMNS = 16, 128


class GpuLauncher:
    def __init__(self, program: Program, driver: Driver) -> None:
        self.program, self.driver = program, driver
        self._loaded: dict[int, tuple[Function, struct.Struct]] = {}  # by the identity of a build of the program's

    def launch(self, bound: Bound, stream: int, debug: bool = False) -> None:
        arrays, driver, tensors = bound.arrays, self.driver, self.program.signature.tensors
        on_host = {name: array for name, array in arrays.items() if array.gpu is None and 0 not in array.shape}
        if on_host or debug:
            self._check_host_may_wait(on_host, stream)
        fills = {name: tensor.fill for name, tensor in tensors.items() if tensor.fill is not None}
        for name, number in (fills | bound.words).items():
            fill_array(arrays[name], number, stream)
        if not bound.geometry.cells:
            return
        arrays = arrays | {name: staging.upload(driver, array, stream) for name, array in on_host.items()}
        choice = self.program.choose(arrays, bound.geometry.cells)
        status = None
        if debug and choice.build.plan.assertions:
            status = driver.allocate(4)
            driver.fill(status.address, bytes(4), 1, stream)
        queue = queue_for(stream)
        queue.add(driver, self._describe(choice, bound, arrays, status, queue))

        for name, array in on_host.items():
            if tensors[name].writable:
                staging.download(driver, arrays[name], array, stream)
        if status is not None:
            word = np.zeros(1, np.int32)
            driver.download(status.address, word, stream)
            check_status(choice.build.plan, int(word[0]))

    def _check_host_may_wait(self, on_host: Collection[str], stream: int) -> None:
        if RECORDING.get():
            raise Unrecordable
        with self.driver.current():
            capture = self.driver.capture(stream)
        if capture is not None:
            cause = f"'{min(on_host)}' is in host memory" if on_host else "a debug launch waits for its result"
            raise ArgumentError(f"{cause}, so this call cannot be captured in a graph", self.program.span)

    def _describe(
        self,
        choice: Choice,
        bound: Bound,
        arrays: Mapping[str, Array],
        status: DeviceMemory | None,
        queue: Immediate | Recording,
    ) -> Launch:
        driver, plan, tensors = self.driver, choice.build.plan, self.program.signature.tensors
        function, packer = self._load(choice.build)
        values: list[Any] = []
        addresses, tensor_maps, counter = [], [], None
        for position, argument in enumerate(plan.arguments):
            name = argument.name
            value: object = None
            if argument.kind == "tensor_map":
                wanted = plan.tensor_maps[argument.index]
                array, is_written = arrays[wanted.tensor], tensors[wanted.tensor].writable
                shape = _map_shape(wanted, array, choice.strides[wanted.tensor])
                if 0 in array.shape:
                    steps = tuple(map(plain, shape[2]))
                    value = driver.tensor_map(reserve(driver).empty(is_written), *shape[:2], steps, *shape[3:])
                else:
                    tensor_maps.append((position, *queue.place(array, is_written), shape))
            elif argument.kind == "stride":
                value = choice.strides[name][argument.index]
            elif argument.kind == "counter":
                counter = position
            elif argument.kind == "value":
                number = status is not None if name == CHECKING else bound.numbers[name]
                dtype = self.program.dtype_of(name)
                value = np.array(plain(number), dtype.numpy).tobytes() if dtype.is_narrow else number
            elif name == STATUS and status is not None:
                value = status.address
            elif name == STATUS or 0 in arrays[name].shape:
                value = reserve(driver).empty(name != STATUS and tensors[name].writable)
            else:
                addresses.append((position, *queue.place(arrays[name], tensors[name].writable)))
            values.append(value)
        workgroups = plan.workgroups(bound.geometry.cells, driver.multiprocessors)
        extents = (workgroups, 1, 1, plan.threads, 1, 1, plan.dynamic_shared_bytes)
        return Launch(function, extents, packer, tuple(values), tuple(addresses), tuple(tensor_maps), counter)

    def _load(self, build: Build) -> tuple[Function, struct.Struct]:
        if id(build) not in self._loaded:
            layout = ""
            for argument in build.plan.arguments:
                if argument.kind == "value":
                    dtype = self.program.dtype_of(argument.name)
                    code, alignment = _CODES.get(dtype.name, f"{dtype.size}s"), dtype.size
                else:
                    code, alignment = _OTHER_CODES[argument.kind]
                layout += f"{-struct.calcsize(f'<{layout}') % alignment}x{code}"
            reserve(self.driver)
            function = _load(self.driver, build)
            start = function.start_of(struct.calcsize(f"<{layout}"))
            self._loaded[id(build)] = function, struct.Struct(f"<{start}x{layout}")
        return self._loaded[id(build)]


@functools.cache
def _load(driver: Driver, build: Build) -> Function:
    return driver.load(build.binary, build.plan.symbol, build.plan.dynamic_shared_bytes, build.plan.starts_early)


def _map_shape(wanted: TensorMap, array: Array, strides: Sequence[int]) -> MapShape:
    """A map cannot be empty, so an empty tensor's has one element: a zero, which is what lies outside a tensor."""
    size, is_empty = array.dtype.itemsize, 0 in array.shape
    dims = tuple([1 if is_empty else array.shape[axis] for axis in wanted.axes])
    return size, dims, tuple([strides[axis] * size for axis in wanted.axes[1:]]), wanted.box, wanted.swizzle_bytes


def fill_array(array: Array, number: Number, stream: int) -> None:
    if 0 in array.shape:
        return
    if array.gpu is None:
        if RECORDING.get():
            raise Unrecordable
        as_numpy(array)[...] = number
        return
    driver, dtype = require_gpu(array.gpu), FROM_NUMPY[array.dtype]
    if is_gapless(array):
        queue, pattern = queue_for(stream), np.array(number, dtype.numpy).tobytes()
        place, offset = queue.place(array, True)
        queue.add(driver, Fill(place, offset + byte_range(array)[0], pattern, math.prod(array.shape)))
    else:
        # A memset cannot skip gaps, so a kernel does it, over the axes in order of stride.
        axes = sorted(
            zip((1, *array.shape), (0, *array.strides), strict=True), key=lambda axis: (axis[0] > 1, -abs(axis[1]))
        )
        shape, strides = zip(*axes, strict=True)
        sizes: dict[str, Number] = {f"N{axis}": extent for axis, extent in enumerate(shape)}
        cells = math.prod(shape[:-2]) * cdiv(shape[-2], _FILL_ROWS) * cdiv(shape[-1], _FILL_COLUMNS)
        target = Array(array.dtype, shape, strides, array.address, array.gpu, True, array.owner)
        bound = Bound(Geometry(sizes, cells, {}), {"x": target}, {**sizes, "value": number}, [])
        _filler(driver, dtype, len(shape)).launch(bound, stream)


@functools.cache
def _filler(driver: Driver, dtype: DType, rank: int) -> GpuLauncher:
    outer = range(rank - 2)
    source = (
        f"kernel fill(inout x: {dtype}[{', '.join(f'N{axis}' for axis in range(rank))}], value: {dtype}):\n"
        f"    grid c in range(0, N{rank - 1}, {_FILL_COLUMNS}), r in range(0, N{rank - 2}, {_FILL_ROWS})"
        f"{''.join(f', i{axis} in range(N{axis})' for axis in outer)}\n"
        f"    x[{''.join(f'i{axis}, ' for axis in outer)}r:r + {_FILL_ROWS}, c:c + {_FILL_COLUMNS}] = value\n"
    )
    return GpuLauncher(SourceProgram(load_text(source, "<fill>").specialize("fill"), Schedule(), driver.arch), driver)
