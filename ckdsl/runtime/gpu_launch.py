"""Launches on a GPU. What a geometry fixes is worked out once, so a warm call only packs addresses and scalars."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckdsl.frontend import load_text
from ckdsl.ir.host import Number
from ckdsl.ir.types import FROM_NUMPY, DType, cdiv, round_up
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.runtime import staging
from ckdsl.runtime.arrays import Array, as_numpy
from ckdsl.runtime.binding import Bound, Geometry, remember
from ckdsl.runtime.driver import DeviceMemory, Driver, Function, require_gpu
from ckdsl.runtime.overlap import byte_range, is_gapless
from ckdsl.runtime.plan import CHECKING, STATUS, Build, LaunchPlan, TensorMap
from ckdsl.runtime.program import Program, SourceProgram, check_status
from ckdsl.schedule.directives import Schedule

# struct's code for each scalar type. Narrow floats go as bytes.
_CODES = {"bool": "?", "i32": "i", "i64": "q", "u8": "B", "u32": "I", "u64": "Q", "f32": "f"}
_FILL_ROWS, _FILL_COLUMNS = 16, 128


@dataclass(frozen=True)
class _Prepared:
    """A launch of one geometry. `values` lacks only what the lists after it name, each by its position."""

    plan: LaunchPlan
    function: Function
    strides: Mapping[str, tuple[int, ...]]
    packer: struct.Struct
    values: list[Any]
    addresses: list[tuple[int, str]]
    scalars: list[tuple[int, str, DType]]
    tensor_maps: list[tuple[int, TensorMap]]


class GpuLauncher:
    def __init__(self, program: Program, driver: Driver) -> None:
        self.program, self.driver = program, driver
        tensors = program.signature.tensors.values()
        self._filled = [(tensor, tensor.fill) for tensor in tensors if tensor.fill is not None]
        self._prepared: dict[Hashable, _Prepared] = {}
        self._descriptors: dict[Hashable, bytes] = {}

    def launch(self, bound: Bound, stream: int, debug: bool = False) -> None:
        arrays, driver = bound.arrays, self.driver
        for tensor, fill in self._filled:
            fill_array(arrays[tensor.name], fill, stream)
        if not bound.geometry.cells:
            return
        on_host = {name: array for name, array in arrays.items() if array.gpu is None and 0 not in array.shape}
        if on_host:
            arrays = arrays | {name: staging.upload(driver, array, stream) for name, array in on_host.items()}

        key = (bound.geometry, *[array.address % VECTOR_BYTES == 0 for array in arrays.values()])
        prepared = self._prepared.get(key) or remember(self._prepared, key, self._prepare(arrays, bound.geometry))
        plan, status = prepared.plan, None
        if debug and plan.assertions:
            status = driver.allocate(4)
            driver.fill(status.address, bytes(4), 1, stream)
        parameters = self._pack(prepared, arrays, bound.numbers, status, stream)
        grid = (plan.workgroups(bound.geometry.cells, driver.multiprocessors),)
        driver.launch(prepared.function, grid, (plan.threads,), plan.dynamic_shared_bytes, parameters, stream)

        for name, array in on_host.items():
            if self.program.signature.tensors[name].writable:
                staging.download(driver, arrays[name], array, stream)
        if status is not None:
            word = np.zeros(1, np.int32)
            driver.download(status.address, word, stream)
            check_status(plan, int(word[0]))

    def _prepare(self, arrays: Mapping[str, Array], geometry: Geometry) -> _Prepared:
        choice = self.program.choose(arrays, geometry.cells)
        plan = choice.build.plan
        layout = "<"
        values: list[Any] = []
        addresses, scalars, tensor_maps = [], [], []
        for position, argument in enumerate(plan.arguments):
            name, value = argument.name, None
            if argument.kind == "tensor_map":
                code, alignment = "128s", 64
                tensor_maps.append((position, plan.tensor_maps[argument.index]))
            elif argument.kind == "stride":
                code, alignment, value = "q", 8, choice.strides[name][argument.index]
            elif argument.kind == "counter":
                code, alignment = "Q", 8
            elif argument.kind == "address":
                code, alignment = "Q", 8
                if name != STATUS and 0 in arrays[name].shape:
                    value = _zeros(self.driver, VECTOR_BYTES).address
                else:
                    addresses.append((position, name))
            else:
                dtype = self.program.dtype_of(name)
                code, alignment = _CODES.get(dtype.name, f"{dtype.size}s"), dtype.size
                if name in geometry.sizes:
                    value = int(geometry.sizes[name])
                else:
                    scalars.append((position, name, dtype))
            layout += f"{-struct.calcsize(layout) % alignment}x{code}"
            values.append(value)
        function = _load(self.driver, choice.build)
        return _Prepared(plan, function, choice.strides, struct.Struct(layout), values, addresses, scalars, tensor_maps)

    def _pack(
        self,
        prepared: _Prepared,
        arrays: Mapping[str, Array],
        numbers: Mapping[str, Number],
        status: DeviceMemory | None,
        stream: int,
    ) -> bytes:
        values = prepared.values.copy()
        for position, argument in enumerate(prepared.plan.arguments):
            if argument.kind == "counter":
                values[position] = _counter(self.driver, stream).address
        for position, name in prepared.addresses:
            memory = (status or _zeros(self.driver, VECTOR_BYTES)) if name == STATUS else arrays[name]
            values[position] = memory.address
        for position, name, dtype in prepared.scalars:
            number = status is not None if name == CHECKING else numbers[name]
            values[position] = np.array(number, dtype.numpy).tobytes() if dtype.is_narrow else number
        for position, tensor_map in prepared.tensor_maps:
            name = tensor_map.tensor
            values[position] = self._descriptor(tensor_map, arrays[name], prepared.strides[name])
        return prepared.packer.pack(*values)

    def _descriptor(self, tensor_map: TensorMap, array: Array, strides: Sequence[int]) -> bytes:
        key = (tensor_map, array.address, array.shape, strides)
        if (descriptor := self._descriptors.get(key)) is None:
            size, address = array.dtype.itemsize, array.address
            dims = [max(array.shape[axis], 1) for axis in tensor_map.axes]
            steps = [strides[axis] * size for axis in tensor_map.axes]
            if 0 in array.shape:  # a descriptor cannot be empty, so it describes zeros, which is what lies outside
                reach = size + sum((dim - 1) * step for dim, step in zip(dims, steps, strict=True))
                address = _zeros(self.driver, 1 << (round_up(reach, VECTOR_BYTES) - 1).bit_length()).address
            descriptor = self.driver.tensor_map(
                address, size, dims, steps[1:], tensor_map.box, tensor_map.swizzle_bytes
            )
            remember(self._descriptors, key, descriptor)
        return descriptor


@functools.cache
def _load(driver: Driver, build: Build) -> Function:
    return driver.load(build.binary, build.plan.symbol, build.plan.dynamic_shared_bytes)


@functools.cache
def _zeros(driver: Driver, nbytes: int) -> DeviceMemory:
    """Memory that is never written or freed, for an empty tensor to point at."""
    memory = driver.allocate(nbytes)
    driver.upload(memory.address, bytes(nbytes))
    return memory


@functools.cache
def _counter(driver: Driver, stream: int) -> DeviceMemory:
    """Launches on one stream never overlap, so they can share a work counter."""
    memory = driver.allocate(4)
    driver.upload(memory.address, bytes(4))
    return memory


def fill_array(array: Array, number: Number, stream: int) -> None:
    if 0 in array.shape:
        return
    if array.gpu is None:
        as_numpy(array)[...] = number
        return
    driver, dtype = require_gpu(array.gpu), FROM_NUMPY[array.dtype]
    if is_gapless(array):
        pattern = np.array(number, dtype.numpy).tobytes()
        driver.fill(array.address + byte_range(array)[0], pattern, math.prod(array.shape), stream)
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
