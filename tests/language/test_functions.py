"""The newer elementwise functions, `rand`, and the interpreter's traps."""

import numpy as np
import pytest
from click.testing import CliRunner

import ckdsl
from ckdsl.cli import main
from support import F32, normal, on, wide

EVERYWHERE = on("cpu", "gfx942", "sm_90")


def load(source):
    return ckdsl.loads(source)["f"]


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


@EVERYWHERE
def test_small_and_large_arguments_keep_their_relative_accuracy(arch):
    source = """
kernel f(x: f32[512]) -> (y: f32[5, 2, 512]):
    for row, function in ((0, lambda t: log1p(t * t)), (1, expm1), (2, softplus), (3, sigmoid), (4, trunc)):
        y[row, 0], y[row, 1] = differentiate(function, x[:])
"""
    x = normal(0, F32, 512) * np.geomspace(1e-12, 20, 512, dtype=F32)
    t = wide(x)
    expected = [
        (np.log1p(t * t), 2 * t / (1 + t * t)),
        (np.expm1(t), np.exp(t)),
        (np.logaddexp(0, t), logistic(t)),
        (logistic(t), logistic(t) * logistic(-t)),
        (np.trunc(t), 0 * t),
    ]
    np.testing.assert_allclose(load(source)(x, arch=arch), expected, rtol=1e-5)


RAND = "kernel f(seed: u64, first: u64) -> (y: f32[4096]):\n    y[:] = rand(seed, first + u64(arange(4096)))\n"


@on("gfx942", "sm_90")
def test_rand_is_the_same_everywhere(arch):
    np.testing.assert_array_equal(*(load(RAND)(2**40 + 7, 2**32 - 9, arch=name) for name in (arch, "cpu")))


def test_rand_is_philox_and_uniform():
    y = load(RAND)(0, 0, arch="cpu")
    assert y[0] * 2**24 == 0x6627E8D5 >> 8  # Random123's known answer for a key and a counter of zeros
    assert abs(np.sort(y) - np.linspace(0, 1, len(y))).max() < 1.63 / np.sqrt(len(y))
    assert all(abs(np.corrcoef(y, load(RAND)(*other, arch="cpu"))[0, 1]) < 0.05 for other in [(1, 0), (0, 2**32)])


TRAPPED = "kernel f(x: f32[4, 4], n: i32) -> (y: f32[4]):\n    t = x[:]\n    y[:] = {}\n"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("t[0] - t[0]", r"sub\(inf, inf\) makes a NaN, at \[2\]"),
        ("log(t[1] - 2.0)", r"log\(-1.0\) makes a NaN"),
        ("sum(concat([t, -t]), 0)", "this reduce makes a NaN"),
        ("dot(t, zeros([4]))", "this dot makes a NaN"),
        ("x[n]", "the index 4 is outside 0:4, along axis 0 of 'x'"),
        ("x[:2][n - 2]", "the index 2 is outside 0:2"),
    ],
)
def test_a_trap_names_its_line(expression, message):
    x, kernel = np.ones((4, 4), F32), load(TRAPPED.format(expression))
    x[0, 2] = np.inf
    kernel(x, 4, arch="cpu")
    with ckdsl.trap(), pytest.raises(ckdsl.KernelError, match=message) as caught:
        kernel(x, 4, arch="cpu")
    assert caught.value.span.line == 3
    with ckdsl.trap(nan="index" in message, index="NaN" in message):
        kernel(x, 4, arch="cpu")


@pytest.mark.parametrize(
    "expression", ["t[0] + 1.0", "sum(t, 1)", "dot(t, t[1])", "x[1, n:n + 4]", "full([4], nan, f32)"]
)
def test_a_nan_that_was_given_and_a_slice_that_overhangs_pass(expression):
    x = np.ones((4, 4), F32)
    x[0, 2] = np.nan
    with ckdsl.trap():
        assert load(TRAPPED.format(expression))(x, 2, arch="cpu").shape == (4,)


def test_the_command_traps(tmp_path):
    (path := tmp_path / "f.ckd").write_text(TRAPPED.format("sqrt(-abs(t[0]))"))
    outputs = [CliRunner().invoke(main, ["run", str(path), "--arch", x, "--trap", "nan"]) for x in ("cpu", "gfx942")]
    assert [x.exit_code for x in outputs] == [1, 1]
    assert "f.ckd:3" in outputs[0].output and "is for the interpreter" in outputs[1].output
