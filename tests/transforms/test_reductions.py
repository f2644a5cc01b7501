"""A running sum's lanes and waves meet after its loop, unless the loop looks at the sum or it may cancel."""

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import For, Load, Reduce, Write
from support import BF16, F16, F32, assert_close, normal, on, poisoned, wide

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

kernel columns[T = f16, DECAYS = false](x: T[M, 64], w: T[M]) -> (y: f32[64]):
    total = zeros([64])
    for i in range(0, M, 64):
        total = (total * 2.0 if DECAYS else total) + sum(f32(x[i:i + 64]) * f32(w[i:i + 64])[:, None] - 1.0, 0)
    y[:] = total

kernel tiles(x: f32[M, 128]) -> (y: f32[128]):
    total = zeros([32, 128])
    for i in range(0, M, 32):
        total += x[i:i + 32]
    y[:] = sum(total, 0)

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


def lowered(kernel=RUNNING, **constants):
    kernel = kernel.specialize(arch="gfx942", **constants)
    return compiler.lower(kernel.function, kernel.schedule, "gfx942", kernel.variant)


def is_deferred(function):
    (loop,) = (op for op in function.body.find(For))
    return all(op.per_lane for op in loop.body.find(Reduce)) and bool(loop.body.find(Reduce))


@pytest.mark.parametrize("form", FORMS)
def test_the_loop_exchanges_nothing(form):
    rows, columns, peeks = FORMS[form]
    function = lowered(ROWS=rows, COLUMNS=columns, PEEKS=peeks)
    assert is_deferred(function) == (not peeks)
    assert any(isinstance(op, Write) for op in function.body.ops) == (form == "waves")


def test_only_shares_that_cannot_cancel_are_kept_apart():
    assert is_deferred(lowered(TERM=MODULE["squared"])) and is_deferred(lowered(TERM=MODULE["polynomial"]))
    assert not is_deferred(lowered(TERM=SIGNED)) and not is_deferred(lowered(FACTOR=SIGNED))


@pytest.mark.parametrize(("dtype", "decays"), [("f16", False), ("e4m3", False), ("bf16", False), ("f16", True)])
def test_signed_terms_are_kept_apart_if_they_are_too_small_to_overflow(dtype, decays):
    assert is_deferred(lowered(MODULE["columns"], T=dtype, DECAYS=decays)) == (dtype != "bf16" and not decays)


@pytest.mark.parametrize("name", ["columns", "tiles"])
def test_a_loop_that_only_accumulates_prefetches(name):
    (loop,) = lowered(MODULE[name]).body.find(For)
    assert {load.result in loop.body.yields for load in loop.body.find(Load)} == {True}


def test_a_lane_holds_few_columns_of_a_sum_that_the_waves_divide():
    """Each has its own shuffles. A row's sum keeps whole vectors, and so does a column's after the loop."""
    columns, rows = lowered(MODULE["columns"], T="bf16"), lowered(TERM=SIGNED)
    for function, length in [(columns, 8), (rows, 16), (lowered(MODULE["tiles"]), 16)]:
        tile = next(op.result for op in function.body.find(Load) if len(op.result.shape) == 2)
        assert tile.distribution.run(1) * tile.dtype.size == length


@on("gfx90a", "sm_90")
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_sum_of_columns(arch, dtype):
    x, w = normal(0, dtype, (300, 64), (300,))
    y = MODULE["columns"](x, w, y=poisoned(64, F32), arch=arch)
    assert_close(y, wide(w) @ wide(x) - 320)


@on("gfx942", "sm_90")
def test_the_largest_f16_products_cancel(arch):
    x = np.full((64 * 100, 64), 2.0**15, F16)
    w = np.tile(np.repeat(np.array([2.0**15, -(2.0**15)], F16), 32), 100)
    assert (MODULE["columns"](x, w, y=poisoned(64, F32), arch=arch) == 0).all()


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
