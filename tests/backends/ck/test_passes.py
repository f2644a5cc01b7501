"""The IR before and after each of the AMD targets' final passes."""

import re
from functools import cache

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from support import F32, ROOT, assert_close, normal, on, wide

MODULE = ckdsl.loads("""
kernel divide(x: i32[A, B, C], n: i32) -> (y: i32[A, B, C]):
    grid a in range(A), b in range(B), c in range(C)
    y[a, b, c] = x[a, b, c] // n + x[a, b, c] % n + a // 3

kernel weights[ROWS = 64, COLUMNS = 256, FIRST = false](x: f32[ROWS, COLUMNS], m: f32[ROWS]) -> (y: f32[ROWS, COLUMNS]):
    y[:] = exp((x[:] - m[:][:, None]) * 0.25 if FIRST else x[:] * 0.25 - m[:][:, None])
""")


@cache
def dumps(kernel, arch, **options):
    return compiler.dumps(*kernel.specialize(arch=arch, **options).compiler_inputs)


def around(name, kernel, arch="gfx942", **options):
    texts = dumps(kernel, arch, **options)
    names = list(texts)
    return texts[names[names.index(name) - 1]], texts[name]


ATTENTION = ckdsl.load(ROOT / "examples/attention.ckd")["attention"]
LIBRARY = ckdsl.load(ROOT / "kernels/attention.ckd")["attention"]


@pytest.mark.parametrize(
    ("kernel", "waves"), [(ATTENTION, "2 to 2"), (MODULE["divide"], "2 to 8")], ids=["lds", "none"]
)
def test_occupancy_follows_the_lds(kernel, waves):
    before, after = around("choose_occupancy", kernel, **{"schedule": "qr_async"} if kernel is ATTENTION else {})
    assert "occupancy" not in before and f"occupancy {waves}" in after


def test_only_divisions_by_variables_go_through_f32():
    before, after = around("select_divisions", MODULE["divide"])
    assert (before.count("program_id"), after.count("program_id"), after.count("grid_position")) == (3, 0, 3)
    assert "through_f32" not in before
    assert len(re.findall(r"floordiv .*through_f32=True", after)) == 3  # two for the grid, and one by n
    assert len(re.findall(r"= mod .*through_f32=True", after)) == 3
    assert re.search(r"floordiv \S+, 3 ", after)


def test_an_exponential_is_a_multiply_add_unless_its_shift_is_large():
    before, after = around("expand_exponentials", ATTENTION)
    assert "scaled_exp" in before and "any_lane %large" not in before
    assert "scaled_exp" not in after
    assert re.search(r"(?s)any_lane %large.*%slope.*%start.* = if .* = mul .* = add .*%p: .* = exp2", after)


@on("gfx942")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("shape", "form"), [((4, 2048), "any_lane"), ((2048, 2), "exp2"), ((64, 256), "scaled_exp")])
def test_each_form_of_an_exponential_keeps_large_shifts_exact(arch, shape, form, first):
    constants = {"ROWS": shape[0], "COLUMNS": shape[1], "FIRST": first}
    before, after = around("expand_exponentials", MODULE["weights"], **constants)
    assert ("shifts_first" in before) == first and re.search("any_lane|exp2|scaled_exp", after)[0] == form
    x, m = normal(0, F32, shape, shape[:1])
    m[::3] += 2.0**20
    x += m[:, None] * (1 if first else 4)
    exponents = (x - m[:, None]) * F32.type(0.25) if first else x * F32.type(0.25) - m[:, None]
    y = MODULE["weights"](x, m, **constants, arch=arch)
    assert_close(y, np.exp(wide(exponents)))


def test_exponentials_join_the_dot_that_their_phase_does_not_need():
    before, after = around("interleave_exponentials", LIBRARY, "gfx950", schedule="v3")
    assert "shares" not in before
    assert re.search(
        r"(?s)(%scores\S*): [^\n]* = dot (\S+), (\S+), .*%p: [^\n]* = exp2 \S+, \1, \2, \3, shares=8", after
    )
    before, after = around("interleave_exponentials", LIBRARY, "gfx950")
    assert before == after


@pytest.mark.parametrize(
    ("arch", "packed"), [("gfx942", {"mul", "add", "cast", "reduce"}), ("gfx950", {"cast", "reduce"})]
)
def test_pairs_need_the_targets_instructions(arch, packed):
    before, after = around("pack_pairs", ATTENTION, arch)
    assert "registers=2" not in before
    assert set(re.findall(r"= (\w+) .*registers=2", after)) == packed
    assert after.count("signs_zero=False") == 1  # the weights, and not the result


def test_a_rescaling_becomes_a_branch():
    before, after = around("branch_on_rescalings", ATTENTION)
    assert "skips_ones" in before and "skips_ones" not in after
    assert re.search(r"%changes: .* = ne %decay, 1.0 .*\n.* = any_lane %changes .*\n.* = if .*\n.* = mul %acc", after)
