"""Compiles an exported header against its vendor's real headers, links it with a mock runtime, and calls it."""

import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckdsl.backends import emulator
from ckdsl.backends.rocm.install import HIP, install
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.ir.types import DTYPES

TESTS = Path(__file__).parent.parent
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror"]
_SCALARS = {"bool": ctypes.c_bool, "float": ctypes.c_float}
_ON_LAUNCH = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t, *[ctypes.c_uint] * 3, *[ctypes.c_size_t] * 3])


class Launch(NamedTuple):
    binary: bytes
    shape: tuple
    stream: int
    arguments: list  # the bytes of each


@functools.cache
def includes(arch):
    if arch == "sm_90":  # Triton's wheel holds CUDA's headers
        return ["-isystem", str(Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include")]
    install([HIP], home := find_toolchain().home)
    return ["-isystem", f"{HIP.folder(home)}/include"]


def sizes_of(kernel, config):
    def size(argument):
        if argument.kind == "value":
            return kernel.specialization.dtype_of(argument.name).size
        return 128 if argument.kind == "tensor_map" else 8

    return [size(argument) for argument in config.arguments]


def split(packed, sizes):
    arguments, end = [], 0
    for size in sizes:
        start = end + -end % min(size, 64)
        arguments.append(packed[start : (end := start + size)])
    assert end == len(packed)
    return arguments


class Exported:
    """Call it with a stream and the launch function's arguments, with `Array`s for tensors. It gives the error."""

    def __init__(self, kernels, header, folder, is_real=False):
        """With `is_real`, it is linked with the CUDA runtime in place of the mock."""
        self.kernels, self.launches, arch = kernels, [], kernels[0].arch
        name, parameters = re.findall(r"(\w+)_launch\(\n(.*?)\) \{", header, re.DOTALL)[-1]
        self.types = [each.split()[0] for each in parameters.split(",")[2:]]
        (folder / "kernel.h").write_text(header)
        (folder / "shim.c").write_text(
            f'#include "kernel.h"\n#include "kernel.h"\n{name}_kernel kernel_;\ntypedef void (*any)(void);\n'
            f"any load_ = (any){name}_load, launch_ = (any){name}_launch, unload_ = (any){name}_unload;\n"
        )
        runtime = [TESTS / ("deploy/mock_cuda.cpp" if arch == "sm_90" else "runtime/mock_hip.cpp")]
        options = [*includes(arch), "-fPIC"]
        if is_real:
            cuda = Path(shutil.which("nvcc")).resolve().parent.parent
            runtime = [f"-L{cuda}/lib64", f"-Wl,-rpath,{cuda}/lib64", "-lcudart"]
            options = ["-isystem", f"{cuda}/include", "-fPIC"]
        run = functools.partial(subprocess.run, cwd=folder, check=True)
        trapping = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
        run(["cc", "-std=c99", *trapping, *STRICT, *options, "-c", "shim.c"])
        run(["c++", "-std=c++11", "-xc++", "-fsyntax-only", *STRICT, *options, "shim.c"])
        linking = ["-shared", "-Wl,-Bsymbolic,-z,defs", "-D__HIP_PLATFORM_AMD__"]
        run(["c++", *linking, *options, "shim.o", *runtime, "-o", "k.so"])
        self._library = ctypes.CDLL(str(folder / "k.so"))
        if not is_real:
            self._hook = _ON_LAUNCH(self._on_launch)
            hook = ctypes.c_void_p.in_dll(self._library, "mock_on_launch")
            hook.value = ctypes.cast(self._hook, ctypes.c_void_p).value
        assert self.invoke("load") is None

    def emulate(self, arrays):
        """Runs the launches that the HIP mock has been given, on these arrays and on the call's scratch memory."""
        address, size = (ctypes.c_size_t * 2).in_dll(self._library, "mock_borrowed")
        scratch = [np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)] if size else []
        for binary, (grid, block, shared), _, arguments in self.launches:
            code = emulator.CodeObject(binary)
            shape = [(grid, 1, 1), (block, 1, 1)]
            emulator.launch(code, *code.kernels, *shape, arguments, shared_bytes=shared, memory=[*arrays, *scratch])

    def invoke(self, function, *arguments):
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_char_p if function != "unload" else None, ctypes.c_void_p, *map(type, arguments)
        )
        handle = ctypes.addressof(ctypes.c_char.in_dll(self._library, "kernel_"))
        error = prototype.in_dll(self._library, f"{function}_")(handle, *arguments)
        return error and error.decode()

    def __call__(self, stream, *arguments):
        return self.invoke("launch", ctypes.c_size_t(stream), *map(_to_c, self.types, arguments))

    def _on_launch(self, image, grid, block, shared, stream, arguments, size):
        def is_loaded(binary):
            return all(
                ctypes.string_at(image + n, 64).startswith(binary[n : n + 64]) for n in range(0, len(binary), 64)
            )

        builds = ((kernel, x) for kernel in self.kernels for x in kernel.specialization.builds.values())
        kernel, build = next((kernel, x) for kernel, x in builds if is_loaded(x.binary))
        sizes = sizes_of(kernel, build.config)
        if size:
            each = split(ctypes.string_at(arguments, size), sizes)
        else:
            each = list(map(ctypes.string_at, (ctypes.c_size_t * len(sizes)).from_address(arguments), sizes))
        self.launches.append(Launch(build.binary, (grid, block, shared), stream, each))


def _to_c(c_type, value):
    if not c_type.startswith("ckdsl_"):
        return (_SCALARS.get(c_type) or getattr(ctypes, f"c_{c_type.removesuffix('_t')}"))(value)
    *_, dtype, rank = c_type.split("_")
    assert (DTYPES[dtype].numpy, rank) == (value.dtype, f"{len(value.shape)}d")
    extents = ctypes.c_int64 * len(value.shape)
    strides = None if value.strides is None else extents(*value.strides)
    return _tensor(len(value.shape))(value.address, *[extents(*value.shape), strides][: 2 * bool(value.shape)])


@functools.cache
def _tensor(rank):
    axes = [("shape", ctypes.c_int64 * rank), ("strides", ctypes.POINTER(ctypes.c_int64))] * bool(rank)
    return type("Tensor", (ctypes.Structure,), {"_fields_": [("data", ctypes.c_size_t), *axes]})
