"""Lowers a checked call to GPU commands: memsets, tensor maps and launches.

Their operands are host expressions over the call's numbers and its arrays' addresses. So the same commands serve
other addresses and, if the call was planned with symbols, other shapes.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckdsl.builds.build import CHECKING, STATUS, Build, LaunchConfig, TensorMap
from ckdsl.frontend import load_text
from ckdsl.ir.directives import Schedule
from ckdsl.ir.host import Number
from ckdsl.ir.types import DType, Shape, cdiv
from ckdsl.runtime.aliasing import byte_range, is_gapless
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.binding import Launch
from ckdsl.runtime.device_pool import device_pool
from ckdsl.runtime.driver import DeviceMemory, Driver, LoadedKernel
from ckdsl.runtime.evaluator import Evaluator, Reader, Slots
from ckdsl.runtime.plan import View
from ckdsl.runtime.specialization import SourceSpecialization, Specialization, check_status
from ckdsl.runtime.symbols import concrete

Issue = Callable[[int], None]  # queues one command on a stream, in a thread where its device is current

# struct's code for each scalar type. Narrow floats go as bytes.
_CODES = dict(zip(["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32"], "?bhiqBHIQf", strict=True))
_FILL_ROWS, _FILL_COLUMNS = 16, 128


class Fill(NamedTuple):
    view: View
    number: Number


class Commands:
    def __init__(
        self,
        gpu: Driver,
        work: Iterable[Fill | Launch],
        arrays: Mapping[str, Array],
        numbers: int = 0,
        checks_asserts: bool = False,
    ) -> None:
        """The evaluator's inputs are so many `numbers`, then an address for each array, then a work counter."""
        self.gpu, self.needs_counter = gpu, False
        self.evaluator = Evaluator(numbers + len(arrays) + 1)
        self._first_address = numbers
        self._addresses = {name: f"n{slot}" for slot, name in enumerate(arrays, numbers)}
        self._counter = f"n{numbers + len(arrays)}"
        self._maps: list[tuple[int, Callable[..., bytes], Reader]] = []
        self._commands: list[Callable[[Slots], Issue]] = []
        self._statuses: list[tuple[LaunchConfig, DeviceMemory]] | None = [] if checks_asserts else None
        for item in work:
            if isinstance(item, Fill):
                self._fill(item, arrays)
            elif item.programs:
                self._launch(item, arrays)

    def counter(self, stream: int) -> int:
        return device_pool(self.gpu).counter(stream) if self.needs_counter else 0

    def pack(self, slots: Slots, addresses: Sequence[int], counter: int) -> list[Issue]:
        """`slots` is what the evaluator gave for the call's numbers. It is left as it is."""
        slots = slots.copy()
        slots[self._first_address : self._first_address + len(addresses) + 1] = *addresses, counter
        for slot, encode, read in self._maps:
            slots[slot] = encode(*read(slots))
        return [command(slots) for command in self._commands]

    def run(self, arrays: Mapping[str, Array], stream: int) -> None:
        """For commands with no symbols."""
        with self.gpu.current():
            for issue in self.pack(self.evaluator(()), [x.address for x in arrays.values()], self.counter(stream)):
                issue(stream)

    def check_asserts(self, stream: int) -> None:
        for config, status in self._statuses or ():
            self.gpu.download(status.address, word := np.zeros(1, np.int32), stream)
            check_status(config, int(word[0]))

    def _fill(self, fill: Fill, arrays: Mapping[str, Array]) -> None:
        view, array, gpu = fill.view, fill.view.of(arrays[fill.view.name]), self.gpu
        if 0 in view.shape:
            return
        if not is_gapless(array):
            self._launch(_fill_by_a_kernel(fill, array, gpu.arch), arrays)
            return
        pattern = np.array(concrete(fill.number), view.dtype.numpy).tobytes()
        read = self.evaluator.reader([self._addresses[view.name], byte_range(array)[0], math.prod(view.shape)])

        def memset(slots: Slots) -> Issue:
            address, offset, count = read(slots)
            return functools.partial(gpu.fill, address + offset, pattern, count)

        self._commands.append(memset)

    def _launch(self, launch: Launch, arrays: Mapping[str, Array]) -> None:
        gpu, specialization = self.gpu, launch.specialization
        given = {name: view.of(arrays[view.name]) for name, view in launch.views.items()}
        build, strides = specialization.choose(given, launch.programs)
        config, pool = build.config, device_pool(gpu)
        pointers: dict[str, Any] = {STATUS: pool.empty(False)}
        for name, tensor in specialization.signature.tensors.items():
            is_empty = 0 in given[name].shape
            pointers[name] = pool.empty(tensor.writable) if is_empty else self._addresses[launch.views[name].name]
        numbers = {**launch.numbers, CHECKING: 0}
        if self._statuses is not None and config.assertions:
            self._statuses.append((config, status := gpu.allocate(4)))
            self._commands.append(lambda _: functools.partial(gpu.fill, status.address, bytes(4), 1))
            pointers[STATUS], numbers[CHECKING] = status.address, 1

        values: list[Any] = []
        for argument in config.arguments:
            name = argument.name
            if argument.kind == "tensor_map":
                name = (wanted := config.tensor_maps[argument.index]).tensor
                values.append(self._tensor_map(wanted, given[name], strides[name], pointers[name]))
            elif argument.kind == "value" and (dtype := specialization.dtype_of(name)).is_narrow:
                values.append(np.array(numbers[name], dtype.numpy).tobytes())
            elif argument.kind == "counter":
                values.append(self._counter)
                self.needs_counter = True
            elif argument.kind == "stride":
                values.append(strides[name][argument.index])
            else:
                values.append(numbers[name] if argument.kind == "value" else pointers[name])
        function, packer = _load(gpu, build, _argument_layout(specialization, config))
        workgroups = config.workgroups(launch.programs, gpu.multiprocessors)
        read_shape = self.evaluator.reader([workgroups, 1, 1, config.threads, 1, 1, config.dynamic_shared_bytes])
        read, enqueue = self.evaluator.reader(values), gpu.enqueue
        self._commands.append(
            lambda slots: functools.partial(enqueue, function, read_shape(slots), packer.pack(*read(slots)))
        )

    def _tensor_map(self, wanted: TensorMap, array: Array, strides: Shape, address: Any) -> str:
        """Gives the name of its slot. A map cannot be empty, so an empty tensor's has one element: a zero."""
        size, is_empty = array.dtype.itemsize, 0 in array.shape
        dims = [1 if is_empty else array.shape[axis] for axis in wanted.axes]
        read = self.evaluator.reader([address, *dims, *(strides[axis] * size for axis in wanted.axes[1:])])
        encode = functools.partial(_encode, self.gpu, size, wanted.box, wanted.swizzle_bytes)
        self._maps.append((self.evaluator.slot(name := f"map{len(self._maps)}"), encode, read))
        return name


@functools.lru_cache(maxsize=4096)
def _encode(gpu: Driver, size: int, box: Shape, swizzle_bytes: int, address: int, *dims_and_strides: int) -> bytes:
    return gpu.tensor_map(address, size, dims_and_strides[: len(box)], dims_and_strides[len(box) :], box, swizzle_bytes)


def _argument_layout(specialization: Specialization, config: LaunchConfig) -> str:
    """A format for `struct`, with each argument aligned as in C."""
    layout = ""
    for argument in config.arguments:
        if argument.kind == "value":
            dtype = specialization.dtype_of(argument.name)
            code, alignment = _CODES.get(dtype.name, f"{dtype.size}s"), dtype.size
        else:
            code, alignment = {"tensor_map": ("128s", 64), "stride": ("q", 8)}.get(argument.kind, ("Q", 8))
        layout += f"{-struct.calcsize(f'<{layout}') % alignment}x{code}"
    return layout


@functools.cache
def _load(gpu: Driver, build: Build, layout: str) -> tuple[LoadedKernel, struct.Struct]:
    config = build.config
    function = gpu.load(build.binary, config.symbol, config.dynamic_shared_bytes, config.dependent_launch)
    return function, struct.Struct(f"<{function.start_of(struct.calcsize(f'<{layout}'))}x{layout}")


def _fill_by_a_kernel(fill: Fill, array: Array, arch: str) -> Launch:
    """A memset cannot skip gaps. The kernel takes the axes in order of stride, and there are at least two."""
    order = sorted(range(len(array.shape)), key=lambda axis: (array.shape[axis] > 1, -abs(array.strides[axis])))
    view = fill.view.arranged(None, *order)
    sizes: dict[str, Number] = {f"N{axis}": extent for axis, extent in enumerate(view.shape)}
    programs = math.prod(view.shape[:-2]) * cdiv(view.shape[-2], _FILL_ROWS) * cdiv(view.shape[-1], _FILL_COLUMNS)
    kernel = _fill_kernel(arch, view.dtype, len(view.shape))
    return Launch(kernel, {"x": view}, sizes | {"value": fill.number}, programs)


@functools.cache
def _fill_kernel(arch: str, dtype: DType, rank: int) -> Specialization:
    outer = range(rank - 2)
    source = (
        f"kernel fill(inout x: {dtype}[{', '.join(f'N{axis}' for axis in range(rank))}], value: {dtype}):\n"
        f"    grid c in range(0, N{rank - 1}, {_FILL_COLUMNS}), r in range(0, N{rank - 2}, {_FILL_ROWS})"
        f"{''.join(f', i{axis} in range(N{axis})' for axis in outer)}\n"
        f"    x[{''.join(f'i{axis}, ' for axis in outer)}r:r + {_FILL_ROWS}, c:c + {_FILL_COLUMNS}] = value\n"
    )
    return SourceSpecialization(load_text(source, "<fill>").specialize("fill"), Schedule(), arch)
