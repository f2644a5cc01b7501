import random

import pytest

import ckdsl
from ckdsl.ir import affine, host
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Function
from ckdsl.ir.ops import Broadcast, Elementwise, For
from ckdsl.ir.signature import Scalar, Signature
from ckdsl.ir.types import F16, F32, I32, Type
from ckdsl.ir.verifier import verify

OPERATIONS = ["add", "sub", "mul", "minimum", "maximum", "floordiv", "mod"]


def builder():
    return Builder(Function("f", Signature(scalars={"x": Scalar("x", I32)}, sizes=["N", "M"])))


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(["x", "N", "M", "N", rng.randint(-2, 8)])
    operation = rng.choice(OPERATIONS)
    second = rng.randint(1, 8) if operation in ("floordiv", "mod") else random_expression(rng, rng.randrange(depth))
    return operation, random_expression(rng, depth - 1), second


def test_folds_proofs_and_divisors_are_sound():
    rng, proofs, divisors = random.Random(0), 0, 0
    for _ in range(1500):
        expression = random_expression(rng, 3)
        value = builder().host(expression)
        nonnegative, divisor = affine.is_never_negative(value), affine.divisor(value, {"M": 8})
        proofs, divisors = proofs + nonnegative, divisors + (divisor > 1)
        for _ in range(6):
            names = {"x": rng.randint(-9, 9), "N": rng.randint(0, 9), "M": 8 * rng.randint(0, 3)}
            number = host.evaluate(expression, names)
            assert host.evaluate(affine.host_expression(value), names) == number
            assert number >= 0 or not nonnegative
            assert number % divisor == 0 if divisor else number == 0
    assert proofs > 300 and divisors > 100


def test_work_is_done_before_a_broadcast_where_it_can_be():
    b = builder()
    rows = b.broadcast(b.arange(8), (8, 64), (0,))
    doubled = b.apply("add", rows, rows)
    assert (doubled.op.code, doubled.op.operands[0].shape) == ("broadcast", (8,))
    assert b.apply("add", rows, rows) is doubled


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: b.emit(Elementwise([b.const(1), b.const(1.0, F32)], "add"), [Type(I32)]),
        lambda b: b.emit(Elementwise([b.const(1.0, F16)], "exp"), [Type(F16)]),
        lambda b: b.emit(Elementwise([b.arange(4), b.arange(8)], "add"), [Type(I32, (8,))]),
        lambda b: b.emit(Elementwise([builder().const(1)], "neg"), [Type(I32)]),
        lambda b: b.loop(For([b.const(2), b.const(0)], "i")),
        lambda b: b.emit(Broadcast([b.arange(4)], dims=(1,)), [Type(I32, (4, 8))]),
    ],
    ids=["mixed types", "narrow arithmetic", "mixed shapes", "out of scope", "no yield", "wrong axis"],
)
def test_the_verifier_rejects(spoil):
    b = builder()
    verify(b.function)
    spoil(b)
    with pytest.raises(ckdsl.CompilerBug):
        verify(b.function)
