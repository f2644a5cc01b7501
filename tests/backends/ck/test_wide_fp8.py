"""gfx950 has two fp8 MFMAs of each size. The deeper runs at twice the rate."""

import re

import ml_dtypes
import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.nodes import look_through
from ckdsl.ir.ops import Dot, For
from support import F32, assert_close, normal, poisoned, wide

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PRODUCT = ckdsl.loads("""
kernel product[T = e4m3, M = 64, K = 128](a: T[M, K], b: T[M, K]) -> (c: f32[M, M]):
    c[:] = dot(a[:], b[:].T)
""")["product"]


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "instruction"),
    [
        (E5M2, 32, 256, "16x16x128_f8f6f4"),
        (E4M3, 128, 112, "32x32x64_f8f6f4"),
        pytest.param(E4M3, 128, 32, "32x32x16_fp8_fp8", marks=pytest.mark.slow),
        pytest.param(E5M2, 32, 64, "16x16x32_bf8_bf8", marks=pytest.mark.slow),
    ],
)
def test_the_contraction_chooses_the_instruction(dtype, rows, depth, instruction):
    a, b = normal(0, dtype, (rows, depth), (rows, depth))
    kernel = PRODUCT.compile(a, b, arch="gfx950")
    assert set(re.findall(r"v_mfma_f32_(\w+)", compiler.disassemble(kernel.build))) == {instruction}
    assert ("add_wait_state<" in kernel.build.source) == instruction.startswith("32x32x64")
    assert_close(kernel(a, b, c=poisoned((rows, rows), F32)), wide(a) @ wide(b).T)


@pytest.mark.parametrize("size", [64, 128])
def test_attentions_weights_reach_the_second_dot_in_registers(size):
    q = np.empty((2, 16, 4096, size), E4M3)
    (kernel,) = ckdsl.attention.plan(q, q, q, arch="gfx950").kernels()
    (loop,) = (op for op in compiler.lower(*kernel.compiler_inputs).body.find(For) if op.body.find(Dot))
    assert {str(dot.plan.instruction) for dot in loop.body.find(Dot)} == {"mfma 32x32x64"}
    last = loop.body.find(Dot)[-1]
    assert {look_through(x, "broadcast", "permute").op.code for x in last.factors} == {"read", "cast"}
