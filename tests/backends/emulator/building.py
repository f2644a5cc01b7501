"""Builds the code objects that the emulator's tests run."""

from functools import cache

import numpy as np
import pytest

from ckdsl.backends.emulator import CodeObject
from ckdsl.backends.rocm.toolchain import find_toolchain

ARCHES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")

PRELUDE = """
#include <hip/hip_runtime.h>
using i8 = signed char; using u8 = unsigned char; using i16 = short; using u16 = unsigned short;
using i32 = int; using u32 = unsigned; using i64 = long long; using u64 = unsigned long long;
using f16 = _Float16; using bf16 = __bf16; using f32 = float; using f64 = double;
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
#define KERNEL extern "C" __global__ __launch_bounds__(256) void
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define BITS(type, ...) __builtin_bit_cast(type, __VA_ARGS__)
"""


# With half registers, clang 21 sometimes reads a pair's low half for its high half on gfx1100.
WHOLE_REGISTERS = ("-Xclang", "-target-feature", "-Xclang", "-real-true16")


@cache
def hip(source, arch):
    flags = WHOLE_REGISTERS if arch == "gfx1100" else ()
    return CodeObject(find_toolchain().compile(PRELUDE + source, arch, flags=flags))


def arches(*quick, among=ARCHES):
    """Parameters for the targets, of which only the `quick` ones run by default."""
    return [pytest.param(arch, marks=() if arch in quick else pytest.mark.slow) for arch in among]


def lanes_of(arch):
    return 32 if arch.startswith("gfx1") else 64


def poisoned(shape, dtype):
    """An output that is NaN, or an unlikely integer, until it is written."""
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = 0xA5 if array.dtype.kind in "iu" else 0xFF
    return array


def mnemonics(code, report):
    """The mnemonics that a launch ran."""
    return {line.mnemonic for line in code.instructions() if report.executed[line.address]}
