import math

import numpy as np
import pytest

import ckdsl
from ckdsl.frontend.derivatives import RULES
from ckdsl.ir.opcodes import OPCODES
from ckdsl.ir.types import F32
from support import normal, on, wide

X = normal(0, np.float32, (8, 24))
W = normal(1, np.float32, (24,))
NUMPY = vars(np) | {"erf": np.vectorize(math.erf), "rsqrt": lambda x: x**-0.5}
EXPRESSIONS = [
    "t",
    "w + 1.0",
    "w - t + t * w - (t - w) * -t",
    "t / (2.0 + w * w) + w / (1.0 + t * t) + t / (3.0 + sin(t))",
    "exp(t) * exp2(-t)",
    "log(1.0 + t * t) - 3.0 * log2(0.5 + abs(t))",
    "5.0 * tanh(t / 5.0) + erf(t * w)",
    "sin(2.0 * t) * cos(t)",
    "sqrt(1.0 + t * t) + rsqrt(2.0 + t ** 4)",
    "(1.0 + abs(t)) ** 1.5 + 2.0 ** t",
    "maximum(t, w) + 2.0 * minimum(w, t * t) + clip(t, -0.5, 0.5)",
    "where(t < w, t * t, w) + where(w < 0.0, 1.0, t)",
    "floor(t) * t + ceil(t)",
    "sqrt(maximum(t, 0.0))",
]


def run(body, helpers="", arch="cpu", **arguments):
    source = f"""{helpers}
kernel k(tile: f32[8, 24], weights: f32[24], n: i32 = 0) -> (y: f32[8, 24], slope: f32[8, 24]):
    x, w = tile[:], weights[:]
    y[:], slope[:] = {body}
"""
    return ckdsl.loads(source)["k"](X, W, arch=arch, **arguments)


def assert_differentiates(results, expression):
    def f(t):
        return eval(expression, NUMPY | {"t": t, "w": wide(W)}) + 0 * t

    np.testing.assert_allclose(results[0], f(wide(X)), 1e-4, 1e-5)
    np.testing.assert_allclose(results[1], (f(wide(X) + 1e-7) - f(wide(X) - 1e-7)) / 2e-7, 1e-4, 1e-5)


def test_every_operation_on_floats_has_a_rule():
    on_floats = {name for name, code in OPCODES.items() if F32 in code.accepts}
    made_by_passes = {"scaled_exp", "paired", "broadcast_div"}
    assert {name for name in on_floats if not OPCODES[name].compares} == {*RULES, "bitcast", *made_by_passes}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_against_finite_differences(expression):
    assert_differentiates(run(f"differentiate(lambda t: {expression}, x)"), expression)


def test_what_the_function_captures_is_constant():
    np.testing.assert_array_equal(run("differentiate(lambda t: t * x, x)")[1], X)


def test_builtins_scalars_and_second_derivatives():
    assert_differentiates(run("differentiate(tanh, x)"), "tanh(t)")
    assert_differentiates(run("differentiate(lambda t: differentiate(lambda u: sin(u) * t, t)[1], x)"), "cos(t) * t")
    np.testing.assert_allclose(run("differentiate(lambda t: x * t * t, 3.0)")[1], 6 * X, 1e-6)
    np.testing.assert_allclose(run("differentiate(lambda t: t * x, broadcast(w, [8, 24]))")[1], X)


def test_casts():
    np.testing.assert_array_equal(run("differentiate(lambda t: f32(f16(t) * 3.0) + f32(i32(t)), x)")[1], 3)


CONTROL = """
fn f(t, n, w):
    if n == 0:
        return w * t
    total, power, unrelated = 0.0, t, 1.0
    for step in range(n):
        total += power * unrelated if step % 2 else sin(t)
        power, unrelated = power * t, unrelated * 2.0
    return total
"""


@on("cpu", "sm_90")
@pytest.mark.parametrize(("n", "expression"), [(0, "w * t"), (1, "sin(t)"), (4, "2 * sin(t) + 2 * t**2 + 8 * t**4")])
def test_branches_and_loops(arch, n, expression):
    assert_differentiates(run("differentiate(lambda t: f(t, n, w), x)", CONTROL, arch, n=n), expression)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lambda t: t - max(t), x", "through a reduction, which is not elementwise"),
        ("lambda t: t.T.T + t[::-1], x", "through an index"),
        ("lambda t: t + t.T, x[:, :8]", "through a transpose"),
        ("lambda t: t @ t, x[:, :8]", "through dot"),
        ("lambda t: bitcast(bitcast(t, i32), f32), x", "through bitcast, which has no derivative"),
        ("lambda t: t * x, w", "needs an elementwise function"),
        ("lambda t: t > 0.0, x", "result must be a float, not bool"),
        ("exp, n", "variable must be a float, not i32"),
        ("maximum, x", "a function of one argument"),
        ("x, x", "a function of one argument, not a tile"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ckdsl.CompileError, match=message):
        run(f"differentiate({arguments})")
