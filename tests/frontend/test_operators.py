"""Operators and built-ins against numpy."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import ckdsl
from ckdsl.frontend import load_text
from ckdsl.ir.types import FROM_NUMPY


def evaluate(expression, **arrays):
    """The expression's value, in whatever type and shape the language gives it."""
    parameters = ", ".join(f"{name}: {FROM_NUMPY[x.dtype]}{list(x.shape)}" for name, x in arrays.items())
    probe = load_text(f"kernel k({parameters}):\n r = ({expression})\n r = broadcast(r, r.shape)[None]").specialize("k")
    result = probe.bindings["k", "r"][-1]
    text = f"kernel k({parameters}) -> (y: {result.dtype}{list(result.shape[1:])}):\n y[...] = {expression}"
    return ckdsl.loads(text)["k"](**arrays, arch="cpu")


def random_expression(random, depth, operators, leaves):
    if depth == 0:
        return random.choice(leaves)
    left, right = (random_expression(random, random.integers(depth), operators, leaves) for _ in range(2))
    text = random.choice(operators).format(left, right)
    return f"({text})" if random.random() < 0.4 else text


@pytest.mark.parametrize("seed", range(40))
def test_integer_expressions_have_pythons_precedence_and_rounding(seed):
    random = np.random.default_rng(seed)
    arrays = {name: random.integers(-9, 9, shape) for name, shape in {"a": (3, 4), "b": (4,), "s": ()}.items()}
    operators = ["{} + {}", "{} - {}", "{} * -{}", "{} & {}", "{} | ~{}", "{} ^ {}", "{} // ({} | 1)", "{} % ({} | 1)"]
    operators += ["({} >> 1) + {}", "({} << 2) - {}", "maximum({}, {})", "abs({}) + {} ** 2"]
    expression = "a + " + random_expression(random, 4, operators, ["a", "b", "s", "3", "7"])
    expected = eval(expression, {**arrays, "maximum": np.maximum})
    np.testing.assert_array_equal(evaluate(expression, **arrays), expected, expression)


@pytest.mark.parametrize("seed", range(20))
def test_float_expressions(seed):
    random = np.random.default_rng(seed)
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in {"a": (3, 4), "b": (3, 1)}.items()}
    operators = ["{} + {}", "{} - {}", "{} * {}", "{} / (1 + abs({}))", "minimum({}, {})", "where(a > b, {}, {})"]
    expression = "a * " + random_expression(random, 4, [*operators, "tanh({}) * cos({})"], ["a", "b", "0.5", "2.0"])
    expected = eval(expression, vars(np) | {name: x.astype(np.float64) for name, x in arrays.items()})
    np.testing.assert_allclose(evaluate(expression, **arrays), expected, 1e-5, 1e-5, err_msg=expression)


A = np.random.default_rng(0).standard_normal((5, 6), np.float32)
WIDE = A.astype(np.float64)
AGAINST_NUMPY = {
    **{f"{name}(a)": getattr(np, name)(WIDE) for name in ["exp", "exp2", "tanh", "sin", "cos", "floor", "ceil", "abs"]},
    **{f"{name}(abs(a))": getattr(np, name)(abs(WIDE)) for name in ["log", "log2", "sqrt"]},
    "rsqrt(abs(a))": abs(WIDE) ** -0.5,
    "erf(a)": np.vectorize(math.erf)(WIDE),
    "a ** 5 + a ** -2 + a ** 0": WIDE**5 + WIDE**-2 + 1,
    "abs(a) ** 0.5 + abs(a) ** 1.7 + 10000 ** (a / 8)": abs(WIDE) ** 0.5 + abs(WIDE) ** 1.7 + 10000 ** (WIDE / 8),
    "a // 0.25 + a % 0.5": WIDE // 0.25 + WIDE % 0.5,
    "clip(a, -0.5, 1)": np.clip(WIDE, -0.5, 1),
    "sum(a)": WIDE.sum(),
    "max(a, axis=-1, keepdims=true)": WIDE.max(-1, keepdims=True),
    "min(a[None], (0, 1))": WIDE.min(0),
    "sum(a > 0, 0)": (WIDE > 0).sum(0),
    "any(a > 1, 1)": (WIDE > 1).any(1),
    "all(a > -1, 0)": (WIDE > -1).all(0),
    "-1 < a <= 0.5": (WIDE > -1) & (WIDE <= 0.5),
    "a > 1 or not a >= -1": abs(WIDE) > 1,
    "a @ a.T": WIDE @ WIDE.T,
    "dot(a, a[0], a[:, 1])": WIDE @ WIDE[0] + WIDE[:, 1],
    "dot(a[:, 0], a)": WIDE[:, 0] @ WIDE,
    "dot(a[0], a[1])": WIDE[0] @ WIDE[1],
    "transpose(reshape(a, [5, -1, 2]), [1, 2, 0])": WIDE.reshape(5, 3, 2).transpose(1, 2, 0),
    "concat([a[:, 4:], 2 * a[:, 6:], a[:, :4]], axis=1)": np.roll(WIDE, 2, 1),
    "broadcast(a[0], [2, 6])": WIDE[[0, 0]],
    "arange(9, 0, -2) / 2": np.arange(9, 0, -2) / 2,
    "cdiv(arange(-4, 4), 3) + cdiv(7, arange(1, 9))": np.ceil(np.arange(-4, 4) / 3) + np.ceil(7 / np.arange(1, 9)),
    "max(a[0, 0], a[0, 1]) + min(2, 3)": max(WIDE[0, :2]) + 2,
    "bitcast(bitcast(a, u32) ^ 0x8000_0000, f32)": -WIDE,
}


@pytest.mark.parametrize("expression", AGAINST_NUMPY)
def test_builtins(expression):
    result, expected = evaluate(expression, a=A), AGAINST_NUMPY[expression]
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, 1e-5, 1e-6)


TYPES = {
    "half * 2": "f16",
    "half * n": "f16",
    "half * x": "f32",
    "exp(half) + sum(half)": "f16",
    "ints * 0.5": "f32",
    "ints * x": "f32",
    "ints / n": "f32",
    "ints + i64(n)": "i64",
    "u8(ints) + n": "i32",
    "u32(ints) + n": "u32",
    "u64(ints) >> ints": "u64",
    "(ints > 0) * 2.0": "f32",
    "sum(ints > 0)": "i32",
    "where(ints > 0, half, -inf)": "f16",
    "where(ints > 0, 1, 0.5)": "f32",
    "half @ half": "f32",
}


@pytest.mark.parametrize("expression", TYPES)
def test_result_types(expression):
    arrays = {"half": np.ones(4, np.float16), "ints": np.ones(4, np.int32)}
    result = evaluate(expression, **arrays, n=np.array(1, np.int32), x=np.array(1, np.float32))
    assert FROM_NUMPY[result.dtype].name == TYPES[expression]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_arithmetic_rounds_after_each_operation(dtype):
    a = A.astype(dtype)
    np.testing.assert_array_equal(evaluate("a * a + 0.1", a=a), a * a + dtype(0.1))


def test_casts_round_to_even_and_saturate():
    a = np.array([1.005859375, 1.00390625, 1.01171875], np.float32)
    assert evaluate("bf16(a)", a=a).tolist() == [1.0078125, 1.0, 1.015625]
    a = np.array([0.5, 1.5, -2.5, 1e20, -np.inf], np.float32)
    assert evaluate("i32(a)", a=a).tolist() == [0, 2, -2, 2**31 - 1, -(2**31)]
    np.testing.assert_array_equal(evaluate("e4m3(a)", a=a), np.array([0.5, 1.5, -2.5, 448, -448], float8_e4m3fn))
    assert evaluate("u32(-1) + u32(2.5)") == 1


def test_philox_gives_its_published_answer():
    kernel = ckdsl.loads("""
kernel philox(counter: u32[4], key: u32[2]) -> (y: u32[4]):
    a, b, c, d, k0, k1 = counter[0], counter[1], counter[2], counter[3], key[0], key[1]
    for round in range(10):
        a, b, c, d = mulhi(c, 0xCD9E8D57) ^ b ^ k0, c * 0xCD9E8D57, mulhi(a, 0xD2511F53) ^ d ^ k1, a * 0xD2511F53
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    y[0], y[1], y[2], y[3] = a, b, c, d
""")["philox"]
    result = kernel(np.zeros(4, np.uint32), np.zeros(2, np.uint32), arch="cpu")
    assert result.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
