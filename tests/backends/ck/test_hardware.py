"""Faults of the chips and of LLVM that the emulator cannot show, and so are kept out of the binaries."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.ck.backend import BACKEND
from ckdsl.backends.rocm.hipcc import PRELUDE
from ckdsl.targets import TARGETS
from support import BF16, F16, F32, assert_close, normal, on, poisoned, wide

CHAIN = ckdsl.loads("""
kernel chain[T = f16, U = f16, K = 64, L = 16](a: T[16, K], b: T[16, K], c: U[16, L], d: U[16, L], n: i32) -> (
    s: f32[16, 16],
):
    acc = dot(a, b.T) + dot(c, d.T)
    for _ in range(n):
        acc += dot(c, d.T)
        acc += dot(a, b.T)
    s[...] = acc
""")["chain"]


@pytest.mark.parametrize(("arch", "other", "kinds"), [("gfx950", F16, 1), ("gfx950", BF16, 2), ("gfx942", F32, 2)])
def test_an_accumulator_passes_only_between_equal_matrix_instructions(arch, other, kinds):
    (a, b), (c, d) = normal(0, F16, (16, 64), (16, 64)), normal(1, other, (16, 16), (16, 16))
    kernel = CHAIN.compile(a, b, c, d, arch=arch)
    assert_close(kernel(a, b, c, d, 2, s=poisoned((16, 16), F32)), 3 * (wide(a) @ wide(b).T + wide(c) @ wide(d).T))
    found = re.findall(r"(v_mfma\w+) (\S+), \S+, \S+, (\S+)", compiler.disassemble(kernel.build))
    assert len({name for name, _, _ in found}) == kinds
    writers = {}
    for name, result, accumulator in found:
        assert writers.get(accumulator, name) == name
        writers[result] = name


def test_gfx950_gets_no_packed_f32():
    q = np.zeros((1, 1, 128, 32), F16)
    text = compiler.disassemble(ckdsl.attention.plan(q, q, q, arch="gfx950").kernels()[0].build)
    assert "v_mfma" in text and not re.search(r"v_pk_\w+_f32 ", re.sub(r"v_cvt_pk", "", text))


def test_static_lds_is_caught():
    source = PRELUDE + 'extern "C" __global__ void f(int* x) { __shared__ volatile int s[9]; s[*x] = 1; *x = s[x[1]]; }'
    plan = replace(CHAIN.compile(arch="sm_90").build.config, symbol="f")
    with pytest.raises(ckdsl.CompilerBug, match="36 bytes of static LDS"):
        BACKEND.compile(source, plan, TARGETS["gfx942"])


@on("cpu", "gfx90a", "gfx950")
def test_only_gfx90a_flushes_the_denormals_of_a_dot(arch):
    tiny, ones, zeros = np.full((16, 64), 2.0**-15, F16), np.ones((16, 64), F16), np.zeros((16, 16), F16)
    assert (CHAIN(tiny, ones, zeros, zeros, 0, arch=arch) == (0 if arch == "gfx90a" else 2.0**-9)).all()
