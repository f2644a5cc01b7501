import random

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.cxx.expressions import coordinate, fitted, projected_register
from ckdsl.ir.matrix import DotPlan
from ckdsl.ir.registers import blocked, count
from ckdsl.ir.shared import bank_cycles, nested, panels, row_major
from ckdsl.ir.types import F16
from ckdsl.targets import TARGETS


def all_coordinates(layout):
    return layout.thread_coordinates()[:, None] + layout.register_coordinates()


def covers_evenly(layout):
    counts = np.zeros(layout.extents, int)
    np.add.at(counts, tuple(all_coordinates(layout).reshape(-1, layout.rank).T), 1)
    return (counts == count(digit for digit in layout.digits if digit.dim is None)).all()


def random_layout(seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice([1, 2, 3, 8, 24, 59, 64, 80]) for _ in range(rng.randint(1, 3)))
    order = rng.sample(range(len(shape)), len(shape))
    runs = {order[0]: np.gcd(shape[order[0]], rng.choice([1, 4, 8])).item()}
    return shape, blocked(shape, order, runs, rng.choice([1, 3, 4, 12]), rng.choice([32, 64]))


def evaluate(expression, **numbers):
    return eval(expression.replace("/", "//"), {}, numbers)


@pytest.mark.parametrize("seed", range(40))
def test_a_blocked_layout_holds_every_element_and_its_cxx_agrees(seed):
    shape, layout = random_layout(seed)
    assert layout.covers(shape) and covers_evenly(layout)
    wave, lane, r = np.ix_(*(range(count(digits)) for digits in (layout.waves, layout.lanes, layout.registers)))
    table = all_coordinates(layout).reshape(wave.size, lane.size, r.size, -1)
    for dim in range(layout.rank):
        assert (evaluate(coordinate(layout, dim, "r"), wave=wave, lane=lane, r=r) == table[..., dim]).all()
        line = layout.projected((dim,))
        source = np.broadcast_to(evaluate(projected_register(layout, (dim,), "r"), r=r.ravel()), r.size)
        assert (all_coordinates(line)[:, source, 0] == all_coordinates(layout)[..., dim]).all()


@pytest.mark.parametrize("arch", TARGETS)
def test_a_dot_plan_covers_its_operands_and_result(arch):
    for unit in TARGETS[arch].instructions:
        plan = DotPlan(unit, 80, 59, (2, 2), unit.a.run(1))
        assert plan.c.covers((80, 59)) and covers_evenly(plan.c)
        assert plan.operand(0, 40).covers((80, 40 * unit.dtypes[0].bits // (8 * unit.size))) and covers_evenly(
            plan.operand(0, 40)
        )


@pytest.mark.parametrize("width", [16, 32, 64])
def test_panels_are_the_hardware_swizzle(width):
    rows, columns = np.indices((24, 128))
    offsets = 2 * panels((24, 128), 1, width, F16).offsets(np.stack([rows, columns], -1))
    plain = 2 * (columns // width * 24 * width + rows * width + columns % width)
    assert (offsets == plain ^ ((plain >> 7 & (width // 8 - 1)) << 4)).all()


def test_padding_removes_bank_conflicts():
    first_column = np.stack([np.arange(32), np.zeros(32, int)], -1)
    padded = nested([(1, 1, 128, 0), (0, 1, 32, 8)], F16)
    cycles = [bank_cycles(2 * layout.offsets(first_column), 16, 32) for layout in (row_major((32, 128), F16), padded)]
    assert cycles == [32, 4]


def test_tables_are_put_in_closed_form_only_when_they_have_one():
    table = [5, 7, 9, 105, 107, 109, 1, 3, 5, 101, 103, 105]
    assert [evaluate(fitted(table, "r"), r=r) for r in range(12)] == table
    assert fitted([0, 1, 3, 2], "r") is None


def test_a_reshaped_layout_keeps_every_element_in_its_register():
    kept = 0
    for seed in range(200):
        shape, layout = random_layout(seed)
        elements = np.prod(shape).item()
        for new in [(elements,), *((elements // n, n) for n in (2, 8, 24) if elements % n == 0)]:
            if (reshaped := layout.reshaped(shape, new)) is not None:
                steps = [np.cumprod([*s[1:], 1][::-1])[::-1] for s in (shape, new)]
                assert covers_evenly(reshaped) and reshaped.extents[1:] == new[1:]
                assert (all_coordinates(layout) @ steps[0] == all_coordinates(reshaped) @ steps[1]).all()
                kept += 1
    assert kept > 100


@pytest.mark.parametrize("waves", [4, 8, 12])
def test_fewer_waves_hold_the_same_elements(waves):
    layout = blocked((96, 64), (1, 0), {1: 8}, waves, 32)
    folded = layout.folded(4)
    assert covers_evenly(folded) and folded.extents == layout.extents and folded.size * 4 == layout.size * waves
    assert folded.projected((0,)) == layout.projected((0,)).folded(4)


@pytest.mark.parametrize(("body", "waves"), [("t[:, arange(128) ^ 1]", 4), ("sort(t, 1)", 1)])
def test_only_a_sorting_network_gives_up_waves_to_stay_in_registers(body, waves):
    source = f"kernel k(x: f32[16, 128]) -> (y: f32[16, 128]):\n    t = x[:] + 1.0\n    y[:] = {body}\n"
    assert compiler.lower(*ckdsl.loads(source)["k"].specialize(arch="gfx90a").compiler_inputs).waves == waves
