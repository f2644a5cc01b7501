"""The order of programs changes no result, and is chosen from how their loops grow."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.nodes import Const
from ckdsl.ir.opcodes import compute
from ckdsl.ir.ops import ProgramId
from ckdsl.lowering import run_passes
from ckdsl.targets import TARGETS
from support import on

COUNT = """
kernel count(inout visits: i32[A, B, C]):
    grid c in range(C), b in range(B), a in range(A)
    atomic_add(visits[a, b, c], 1)
"""
TRIANGLE = """
kernel triangle(x: f16[N, 64]) -> (y: f32[N, 64]):
    grid i in range(0, N, 64)
    acc = zeros([64, 64])
    for j in range(RANGE, 64):
        acc += dot(x[i:i + 64], x[j:j + 64])
    y[i:i + 64] = acc
"""
PRODUCT = """
kernel product(a: f16[E, M, 64, K], b: f16[E, N, 64, K]) -> (c: f32[E, M, N, 64, 64]):
    grid j in range(N), i in range(M), e in range(E)
    acc = zeros([64, 64])
    for k in range(0, K, 64):
        acc += dot(a[e, i, :, k:k + 64], b[e, j, :, k:k + 64].T)
    c[e, i, j] = acc
"""
HEADS = """
kernel heads(x: f16[N, 64], inout visits: i32[H, N]) -> (y: f32[H, N, 64]):
    grid i in range(0, N, 64), h in range(H)
    acc = zeros([64, 64])
    for j in range(RANGE, 64):
        acc += dot(x[i:i + 64], x[j:j + 64])
    y[h, i:i + 64] = acc
    atomic_add(visits[h, i], 1)
"""


@on("gfx942", "sm_90")
@pytest.mark.parametrize("order", ["ascending", "descending", "chiplets"])
def test_every_program_runs_once(arch, order):
    kernel = ckdsl.loads(COUNT)["count"]
    for shape in [(1, 1, 1), (2, 3, 5), (3, 20, 7), (1, 2, 400), (390, 1, 1), (2, 0, 3)]:
        visits = np.zeros(shape, np.int32)
        kernel(visits, arch=arch, schedule=f"order {order}")
        assert (visits == 1).all()


def programs_in_order(kernel, count, **sizes):
    """The number, in the plain order, of the program that each workgroup runs."""
    after = {}
    run_passes(kernel.function, kernel.schedule, TARGETS[kernel.arch], kernel.variant, after.__setitem__)
    known = {"linear_id": np.arange(count), **sizes}

    def evaluate(value):
        op = value.op
        if op.operands:
            return compute(op.code, [evaluate(operand) for operand in op.operands], value.dtype)
        return value.constant if isinstance(op, Const) else known[getattr(op, "name", op.code)]

    programs = evaluate(after["order_grid"].body.find(ProgramId)[0].operands[2])
    assert sorted(programs) == list(range(count))
    return programs


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize(("entries", "rows", "columns"), [(1, 64, 64), (2, 19, 70), (3, 1, 5), (1, 5, 1)])
def test_programs_that_run_together_share_both_operands(arch, entries, rows, columns):
    kernel = ckdsl.loads(PRODUCT)["product"].specialize(arch=arch)
    programs = programs_in_order(kernel, entries * rows * columns, E=entries, M=rows, N=columns)
    together = programs[:64] if arch == "sm_90" else programs[::8][:64]  # those of one L2
    if min(rows, columns) > 8:
        assert len(set(together // columns)) == len(set(together % columns)) == 8


@pytest.mark.parametrize(("rows", "first"), [(16, 5), (19, 3), (8, 1), (1, 43), (3, 16), (2, 3)])
def test_neighbours_share_a_chiplet(rows, first):
    kernel = ckdsl.loads(COUNT)["count"].specialize(arch="gfx942", schedule="order chiplets")
    programs = programs_in_order(kernel, rows * first, A=1, B=rows, C=first)
    run = first if rows >= 8 else rows * first // 8
    dealt = rows // 8 * 8 * first if rows >= 8 else 8 * run
    chiplet_of_program = np.argsort(programs)[:dealt] % 8
    assert list(chiplet_of_program) == [program // run % 8 for program in range(dealt)]


@pytest.mark.parametrize(
    ("steps", "order"),
    [
        *[("0, minimum(i + 64, N)", "descending"), ("i, N", "ascending"), ("0, cdiv(N - i, 3)", "ascending")],
        *[("0, N", "plain"), ("i // 2, i", "plain")],
    ],
)
def test_the_longest_programs_start_first(steps, order):
    def source(schedule):
        kernel = ckdsl.loads(TRIANGLE.replace("RANGE", steps))["triangle"].specialize(arch="sm_90", schedule=schedule)
        return compiler.generate(kernel.function, kernel.schedule, "sm_90", kernel.variant)

    assert [each for each in ("plain", "ascending", "descending") if source(f"order {each}") == source(None)] == [order]


@pytest.mark.parametrize(("arch", "order"), [("gfx942", "chiplets"), ("gfx950", "chiplets"), ("gfx90a", "plain")])
def test_a_loop_of_dots_keeps_to_its_chiplet_unasked(arch, order):
    def source(kernel, schedule):
        return compiler.generate(*kernel.specialize(arch=arch, schedule=schedule).compiler_inputs)

    triangle, count = ckdsl.loads(TRIANGLE.replace("RANGE", "0, N"))["triangle"], ckdsl.loads(COUNT)["count"]
    assert source(triangle, None) == source(triangle, f"order {order}")
    assert (source(triangle, None) == source(triangle, "order plain")) == (order == "plain")
    assert source(count, None) == source(count, "order plain")


@on("gfx942")
@pytest.mark.parametrize("steps", ["0, i + 64", "i, N"])
@pytest.mark.parametrize("heads", [3, 8, 11])
def test_every_program_of_uneven_rows_runs_once(arch, steps, heads):
    kernel, visits = ckdsl.loads(HEADS.replace("RANGE", steps))["heads"], np.zeros((heads, 192), np.int32)
    kernel(np.ones((192, 64), np.float16), visits, arch=arch)
    assert (visits[:, ::64] == 1).all()
