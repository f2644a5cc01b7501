"""A running sum's lanes and waves meet after its loop, unless the loop looks at the sum or it may cancel."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import For, Reduce, Write
from support import F32, assert_close, normal, on, poisoned, wide

SOURCE = """
kernel running[ROWS = 64, COLUMNS = 64, PEEKS = false, TERM = abs, FACTOR = abs](
    x: f32[ROWS, N], decay: f32[ROWS],
) -> (y: f32[ROWS]):
    total, seen = zeros([ROWS]), zeros([ROWS])
    for j in range(0, N, COLUMNS):
        total = total * FACTOR(decay[:]) + sum(TERM(x[:, j:j + COLUMNS]), 1)
        if PEEKS:
            seen = maximum(seen, total)
    y[:] = total + seen

fn signed(x):
    return x

fn polynomial(x):
    t = abs(x)
    return 1.0 + t * (0.5 + t * (0.4 + t * (0.3 + t * (0.2 + t * (0.1 + t)))))

fn squared(x):
    return where(x < 9.0, x * x, 0.0)
"""
MODULE = ckdsl.loads(SOURCE)
RUNNING, SIGNED = MODULE["running"], MODULE["signed"]
FORMS = {"lanes": (64, 64, False), "waves": (2, 2048, False), "peeks": (64, 64, True), "padded": (4, 200, False)}


def lowered(**constants):
    kernel = RUNNING.specialize(arch="gfx942", **constants)
    return compiler.lower(kernel.function, kernel.schedule, "gfx942", kernel.variant)


def is_deferred(function):
    (loop,) = (op for op in function.body.find(For))
    (reduction,) = (op for op in loop.walk() if isinstance(op, Reduce))
    return reduction.per_lane


@pytest.mark.parametrize("form", FORMS)
def test_the_loop_exchanges_nothing(form):
    rows, columns, peeks = FORMS[form]
    function = lowered(ROWS=rows, COLUMNS=columns, PEEKS=peeks)
    assert is_deferred(function) == (not peeks)
    assert any(isinstance(op, Write) for op in function.body.ops) == (form == "waves")


def test_only_shares_that_cannot_cancel_are_kept_apart():
    assert is_deferred(lowered(TERM=MODULE["squared"])) and is_deferred(lowered(TERM=MODULE["polynomial"]))
    assert not is_deferred(lowered(TERM=SIGNED)) and not is_deferred(lowered(FACTOR=SIGNED))


@on("gfx942", "sm_90")
@pytest.mark.parametrize("form", FORMS)
def test_the_sum_is_the_same(arch, form):
    rows, columns, peeks = FORMS[form]
    x, decay = normal(0, F32, (rows, 3 * columns - 8), (rows,))
    total = seen = np.zeros(rows)
    for j in range(0, x.shape[1], columns):
        total = total * abs(wide(decay)) + abs(wide(x[:, j : j + columns])).sum(1)
        seen = np.maximum(seen, total * peeks)
    assert_close(RUNNING(x, decay, y=poisoned(rows, F32), COLUMNS=columns, PEEKS=peeks, arch=arch), total + seen)


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize(("size", "growth"), [(1.0, 2.0), (1e38, 1.0)])
def test_terms_that_cancel_in_each_iteration_never_overflow(arch, size, growth):
    x = np.zeros((64, 140, 64), F32)
    x[:, :-1, 0], x[:, :-1, 63], x[:, -1, 9] = size, -size, 7
    y = RUNNING(x.reshape(64, -1), np.full(64, growth, F32), y=poisoned(64, F32), TERM=SIGNED, arch=arch)
    assert (y == 7).all()
