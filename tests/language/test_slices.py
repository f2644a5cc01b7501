"""Slices, reshapes and concatenations of tiles give numpy's elements, and mostly stay in registers."""

import re

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Read, Shuffle, Write
from support import F16, assert_close, normal, on, poisoned, wide

# Each makes a tile of 128 by 64 from `t`, which is 128 by 128. `n` is a run-time 5.
IN_A_LANE = [
    "t[:, ::2] * t[:, 1::2]",
    "reshape(t, [128, 64, 2])[:, :, 0] - reshape(t, [128, 64, 2])[:, :, 1]",
    "t[:, :64] + t[:, 64:]",
    "concat([-t[:, 96:], t[:, 64:96]], 1)",
    "reshape(concat([t[:, 1:64:2, None], -t[:, :64:2, None]], 2), [128, 64])",
]
OTHERS = [
    "concat([t[:, 1::4], -t[:, ::4]], 1)",  # of wgmma's result, half the lanes hold none of these
    "t[:, 64:] - t[:, n][:, None]",
    "t[:, :64] * t[3, 64:] + t[n, n]",
    "t[::-1, 127::-2]",
    "concat([(-t[:64])[:, 3:67], t[64:, 64:]]) + t[n, 64:]",
]
SOURCES = {"loaded": "f32(a[:])", "multiplied": "dot(a[:, :32], a[:32])"}


def kernel(source, expressions):
    lines = "".join(f"    y[{row}] = {expression}\n" for row, expression in enumerate(expressions))
    head = f"kernel f(a: f16[128, 128], n: i32) -> (y: f32[{len(expressions)}, 128, 64]):\n"
    return ckdsl.loads(f"{head}    t = {SOURCES[source]}\n{lines}")["f"]


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("expressions", [IN_A_LANE, OTHERS], ids=["in a lane", "others"])
def test_the_elements(arch, source, expressions):
    a = normal(0, F16, (128, 128))
    names = {"t": wide(a) if source == "loaded" else wide(a[:, :32]) @ wide(a[:32]), "n": 5}
    expected = [eval(x, {"reshape": np.reshape, "concat": np.concatenate, **names}) for x in expressions]
    assert_close(kernel(source, expressions)(a, 5, arch=arch), np.stack(expected))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm_90"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("expression", IN_A_LANE)
def test_no_element_leaves_its_lane(arch, source, expression):
    """But for the result, which may be transposed on its way to memory."""
    body = compiler.lower(*kernel(source, [expression]).specialize(arch=arch).compiler_inputs).body
    moved = [
        op.operands[-1] for op in body.walk() if isinstance(op, Write | Shuffle) and op.operands[-1].dtype.size == 4
    ]
    stored = [op.operands[0].op for op in body.walk() if op.code == "store"]
    assert len(moved) == sum(isinstance(op, Read) for op in stored)


SHIFTED = """
kernel f(a: f16[24, 40], down: i32, along: i32) -> (y: f32[24, 40]):
    t = f32(a[:]) * 2
    y[:] = t[down:down + 24, along:along + 40]
"""


@on("cpu", "gfx90a", "gfx1100", "sm_90")
@pytest.mark.parametrize(("down", "along"), [(0, 0), (5, -3), (-7, 9), (-24, 0), (10**9, -(10**9))])
def test_a_slice_at_a_run_time_position_has_zeros_outside_its_tile(arch, down, along):
    a, (i, j) = normal(0, F16, (24, 40)), np.ogrid[down : down + 24, along : along + 40]
    expected = np.where((i >= 0) & (i < 24) & (j >= 0) & (j < 40), 2 * wide(a)[i % 24, j % 40], 0)
    assert_close(ckdsl.loads(SHIFTED)["f"](a, down, along, y=poisoned((24, 40), np.float32), arch=arch), expected)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_amd_reads_such_a_slice_without_branches(arch):
    source = SHIFTED.replace("24", "64").replace("40", "64")
    code = compiler.disassemble(ckdsl.loads(source)["f"].compile(arch=arch).build)
    reads = code[code.index("s_barrier") : re.search(r"(buffer|global)_store", code).start()]
    assert len(re.findall(r"ds_(read|load)", reads)) >= 8
    assert "s_cbranch" not in reads
