"""A running sum's lanes and waves meet after its loop, unless the loop looks at the sum."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from support import F32, assert_close, normal, on, poisoned, wide

SOURCE = """
kernel running[ROWS = 64, COLUMNS = 64, PEEKS = false](x: f32[ROWS, N], decay: f32[ROWS]) -> (y: f32[ROWS]):
    total, seen = zeros([ROWS]), zeros([ROWS])
    for j in range(0, N, COLUMNS):
        total = total * decay[:] + sum(x[:, j:j + COLUMNS], 1)
        if PEEKS:
            seen = maximum(seen, total)
    y[:] = total + seen
"""
RUNNING = ckdsl.loads(SOURCE)["running"]
FORMS = {"lanes": (64, 64, False), "waves": (2, 2048, False), "peeks": (64, 64, True)}


@pytest.mark.parametrize("form", FORMS)
def test_the_loop_exchanges_nothing(form):
    rows, columns, peeks = FORMS[form]
    kernel = RUNNING.specialize(arch="gfx942", ROWS=rows, COLUMNS=columns, PEEKS=peeks)
    function = compiler.lower(kernel.function, kernel.schedule, "gfx942", kernel.variant)
    (loop,) = (op for op in function.body.walk() if op.code == "for")
    assert [op.attrs.get("per_lane", False) for op in loop.walk() if op.code == "reduce"] == [not peeks]
    assert any(op.code == "write" for op in function.body.ops) == (form == "waves")


@on("gfx942", "sm_90")
@pytest.mark.parametrize("form", FORMS)
def test_the_sum_is_the_same(arch, form):
    rows, columns, peeks = FORMS[form]
    x, decay = normal(0, F32, (rows, 3 * columns - 8), (rows,))
    total = seen = np.zeros(rows)
    for j in range(0, x.shape[1], columns):
        total = total * wide(decay) + wide(x[:, j : j + columns]).sum(1)
        seen = np.maximum(seen, total * peeks)
    assert_close(RUNNING(x, decay, y=poisoned(rows, F32), COLUMNS=columns, PEEKS=peeks, arch=arch), total + seen)
