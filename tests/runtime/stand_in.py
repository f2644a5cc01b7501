"""A GPU whose memory is the host's."""

import contextlib
import hashlib
import struct
from dataclasses import replace

import numpy as np

from ckdsl import compiler
from ckdsl.backends import emulator
from ckdsl.builds.build import Argument
from ckdsl.runtime import driver
from ckdsl.runtime.gpu_api import CUDA, HIP


class StandIn(driver.Driver):
    """Runs AMD binaries in the emulator, finding each argument where the binary says it is. Others are recorded."""

    def __init__(self, arch):
        self.arch, self.name, self.ordinal, self.multiprocessors = arch, "Stand-in", 0, 4
        self.vendor = HIP if arch.startswith("gfx") else CUDA
        self.memory, self.calls, self.maps = [], [], []
        self.captures = {}

    def bytes_at(self, address, count):
        (block,) = (x for x in self.memory if x.ctypes.data <= address <= x.ctypes.data + x.size - count)
        return block[address - block.ctypes.data :][:count]

    def allocate(self, nbytes):
        block = np.full(nbytes + 512, 0xFF, np.uint8)
        self.memory.append(block[-block.ctypes.data % 256 :][: max(nbytes, 1)])
        return driver.DeviceMemory(self.memory[-1].ctypes.data, nbytes)

    def allocate_zeros(self, nbytes):
        memory = self.allocate(nbytes)
        self.fill(memory.address, b"\0", nbytes)
        return memory

    def is_current(self):
        return True

    def current(self):
        return contextlib.nullcontext()

    def capture(self, stream):
        return self.captures.get(stream)

    def upload(self, address, source, stream=0):
        self.calls.append("upload")
        data = np.frombuffer(source if isinstance(source, bytes) else source.tobytes(), np.uint8)
        self.bytes_at(address, data.size)[:] = data

    def download(self, address, out, stream=0):
        self.calls.append("download")
        out[...] = self.bytes_at(address, out.nbytes).view(out.dtype).reshape(out.shape)

    def fill(self, address, pattern, count, stream=0):
        self.bytes_at(address, len(pattern) * count)[:] = np.frombuffer(pattern * count, np.uint8)

    def load(self, binary, kernel_name, shared_bytes=0, dependent_launch=False):
        return driver.LoadedKernel(kernel_name, None, binary, None)

    def tensor_map(self, *description):
        self.maps.append(description)
        return struct.pack("<Q120x", len(self.maps))

    def enqueue(self, function, shape, params, stream):
        self.params = params
        if self.vendor is HIP:
            code = emulator.CodeObject(function.binary)
            arguments = [params[x.offset : x.offset + x.size] for x in code.kernel(function.name).explicit_arguments]
            grid, block, shared_bytes = shape[:3], shape[3:6], shape[6]
            emulator.launch(code, function.name, grid, block, arguments, shared_bytes=shared_bytes, memory=self.memory)


class Listener(StandIn):
    """Has no memory, and writes down what it is asked to do."""

    def __init__(self, arch):
        super().__init__(arch)
        self.multiprocessors, self.kept, self.made = 132, 1 << 46, 1 << 47

    def allocate(self, nbytes):
        self.made += 1 << 40
        return driver.DeviceMemory(self.made, nbytes)

    def allocate_zeros(self, nbytes):
        self.kept += 1 << 40
        return driver.DeviceMemory(self.kept, nbytes)

    def fill(self, *arguments):
        self.calls.append(arguments)

    def download(self, address, out, stream=0):
        self.calls.append("download")

    def tensor_map(self, *description):
        return hashlib.sha512(repr(description).encode()).digest() * 2

    def enqueue(self, function, shape, params, stream):
        self.calls.append((hash(function.binary), shape, params, stream))


def with_counter(*job, build=compiler.build):
    """Stands in for `compiler.build`, and makes any kernel ask for a work counter and two resident workgroups."""
    built = build(*job)
    arguments = [argument for argument in built.config.arguments if argument.kind != "counter"]
    return replace(
        built,
        config=replace(built.config, arguments=(*arguments, Argument("counter", "work")), persistent_workgroups=2),
    )
