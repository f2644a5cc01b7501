"""What the runtime and the dispatcher set up for a kernel: its image, its arguments and each wave's first registers."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ckdsl.backends.emulator.code_object import Argument, CodeObject, KernelInfo
from ckdsl.backends.emulator.core import registers
from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.syntax import PRIVATE_APERTURE, SHARED_APERTURE
from ckdsl.backends.emulator.core.targets import Target
from ckdsl.backends.emulator.global_memory import Allocation
from ckdsl.backends.emulator.isa.addressing import SCRATCH_MARK
from ckdsl.errors import ArgumentError
from ckdsl.ir.types import cdiv

Value: TypeAlias = "Array | np.generic[Any] | bytes | None"
Triple: TypeAlias = tuple[int, int, int]

_DYNAMIC_STACK_BYTES = 1024  # HIP's default, for kernels whose stack the compiler could not bound
_PAGE = 4096


@dataclass
class Dispatch:
    code: CodeObject
    kernel: KernelInfo
    target: Target
    grid: Triple
    block: Triple
    args: Sequence[Value]
    dynamic_lds: int

    def __post_init__(self) -> None:
        kernel = self.kernel
        self.entry = kernel.descriptor.entry
        self.lds_bytes = kernel.shared_bytes + self.dynamic_lds
        self.scratch_bytes = kernel.scratch_bytes + (_DYNAMIC_STACK_BYTES if kernel.dynamic_stack else 0)
        self.waves_per_workgroup = cdiv(math.prod(self.block), self.target.lanes)
        self._validate()

        self.allocations: list[Allocation] = []
        self.image_base = self._load_image()
        self._kernarg = self._place("the kernel's arguments", self._pack_arguments())
        self._packet = self._place("the dispatch packet", self._dispatch_packet())

    def initialise(self, v: Array, s: Array, workgroups: list[Triple]) -> int:
        """Fill in what a wave finds in its registers at the start. Returns the set of those registers."""
        lanes = self.target.lanes
        wave = np.tile(np.arange(self.waves_per_workgroup), len(workgroups))
        thread = wave[:, None] * lanes + np.arange(lanes)
        width, height, _ = self.block
        v[0] = thread % width | (thread // width % height) << 10 | thread // (width * height) << 20
        exec_words = np.packbits(thread < math.prod(self.block), axis=1, bitorder="little").view(np.uint32)

        first: dict[int, int | Array] = {registers.EXEC + 1: 0, registers.SCC: 0}
        first |= dict(enumerate(exec_words.T, start=registers.EXEC))
        first[registers.MODE] = self.kernel.descriptor.rsrc1 >> 12 & 0xFF
        first |= dict(enumerate(self._user_registers()))
        ids = np.repeat(np.array(workgroups), self.waves_per_workgroup, axis=0).T
        if self.target.generation >= 12:
            first[registers.TTMP + 9] = ids[0]
            first[registers.TTMP + 7] = ids[1] | ids[2] << 16
            first[registers.TTMP + 8] = wave << 25
        else:
            rsrc2 = self.kernel.descriptor.rsrc2
            system: list[int | Array] = [ids[axis] for axis in range(3) if rsrc2 >> (7 + axis) & 1]
            if self.target.buffer_scratch and rsrc2 & 1:
                system.append(0)  # the wave's offset in scratch: every lane has a window of its own
            first |= dict(enumerate(system, start=rsrc2 >> 1 & 31))

        defined = 1 << registers.SCALARS
        for number, value in first.items():
            s[:, number] = value
            defined |= 1 << number
        return defined

    def _user_registers(self) -> list[int]:
        by_property_bit = (
            [0, 0, 0, SCRATCH_MARK],  # the private segment's buffer resource
            _words(self._packet),
            [0, 0],  # the queue
            _words(self._kernarg),
            [0, 0],  # the dispatch's id
            [0, 0],  # the base of flat scratch
            [self.scratch_bytes],
        )
        properties = self.kernel.descriptor.properties
        return [word for bit, words in enumerate(by_property_bit) if properties >> bit & 1 for word in words]

    def _validate(self) -> None:
        kernel, target, args = self.kernel, self.target, self.args
        if kernel.wave_size != target.lanes:
            raise ArgumentError(f"the emulator runs {target.name} in wave{target.lanes} only")
        if min(self.grid) < 0:
            raise ArgumentError(f"the grid must be three counts of workgroups, not {self.grid}")
        if min(self.block) < 1 or math.prod(self.block) > kernel.max_block_size:
            raise ArgumentError(
                f"the block must be three sizes that make 1 to {kernel.max_block_size} threads, not {self.block}"
            )
        if self.dynamic_lds < 0 or self.lds_bytes > target.lds_bytes:
            raise ArgumentError(
                f"the launch asks for {self.lds_bytes} bytes of LDS; {target.name} has {target.lds_bytes}"
            )
        if len(args) != len(kernel.explicit_arguments):
            raise ArgumentError(f"'{kernel.name}' takes {len(kernel.explicit_arguments)} arguments, not {len(args)}")

    def _pack_arguments(self) -> bytearray:
        # The compiler merges loads of arguments, and the last may run past the end.
        segment = bytearray(self.kernel.kernarg_bytes + 64)
        for number, (slot, value) in enumerate(zip(self.kernel.explicit_arguments, self.args, strict=True)):
            segment[slot.offset : slot.offset + slot.size] = self._encode(number, slot, value)
        hidden = {
            "hidden_grid_dims": 3,
            "hidden_dynamic_lds_size": self.dynamic_lds,
            "hidden_shared_base": SHARED_APERTURE,
            "hidden_private_base": PRIVATE_APERTURE,
        }
        for axis, count, size in zip("xyz", self.grid, self.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        for slot in self.kernel.arguments:
            if slot.kind in hidden:
                segment[slot.offset : slot.offset + slot.size] = hidden[slot.kind].to_bytes(slot.size, "little")
        return segment

    def _encode(self, number: int, slot: Argument, value: Value) -> bytes:
        name = f"argument {number}" + (f" ({slot.name})" if slot.name else "")
        if isinstance(value, np.ndarray):
            self.allocations.append(Allocation(name, value))
            data = struct.pack("<Q", value.ctypes.data)
        elif isinstance(value, bytes):
            data = value
        elif isinstance(value, np.generic):
            data = np.asarray(value).tobytes()
        elif value is None:
            data = bytes(8)
        else:
            raise ArgumentError(f"{name} must be an array, a numpy scalar, bytes or None, not {type(value).__name__}")
        if len(data) != slot.size:
            raise ArgumentError(f"{name} of '{self.kernel.name}' has {slot.size} bytes, but {len(data)} were given")
        return data

    def _dispatch_packet(self) -> bytearray:
        threads = [count * size & 0xFFFF_FFFF for count, size in zip(self.grid, self.block, strict=True)]
        fields = (3, *self.block, *threads, self.scratch_bytes, self.lds_bytes, self._kernarg)
        return bytearray(struct.pack("<2x4H2x5I8xQ16x", *fields))

    def _load_image(self) -> int:
        image = _page_aligned(max(segment.address + len(segment.data) for segment in self.code.segments))
        base = image.ctypes.data
        for segment in self.code.segments:
            part = image[segment.address : segment.address + len(segment.data)]
            part[:] = np.frombuffer(segment.data, np.uint8)
            part.flags.writeable = segment.writable
            self.allocations.append(Allocation("the code object", part, counted=False))
        for place, address in self.code.relocations():
            image[place : place + 8].view(np.uint64)[0] = base + address
        return base

    def _place(self, name: str, data: bytearray) -> int:
        array = _page_aligned(len(data))
        array[:] = np.frombuffer(data, np.uint8)
        array.flags.writeable = False
        self.allocations.append(Allocation(name, array, counted=False))
        return array.ctypes.data


def _page_aligned(size: int) -> Array:
    spare = np.zeros(size + _PAGE, np.uint8)
    start = -spare.ctypes.data % _PAGE
    return spare[start : start + size]


def _words(address: int) -> list[int]:
    return [address & 0xFFFF_FFFF, address >> 32]
