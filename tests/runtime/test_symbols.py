"""Code that ran on symbols gives, for any numbers that pass its guards, what it would give for those."""

import functools
import math
import random
from numbers import Integral

import numpy as np
import pytest

from ckdsl.ir.types import cdiv
from ckdsl.runtime.evaluator import Evaluator
from ckdsl.runtime.symbols import Trace, minimum


def ratio(a, b):
    try:
        return a // b
    except ZeroDivisionError:
        return -1


STEPS = [
    *(lambda a, b: a + b, lambda a, b: 0 - a, lambda a, b: a - b, lambda a, b: a * b % 97, lambda a, b: 1 * a + 0 * b),
    *(min, max, ratio, lambda a, b: cdiv(a, 4), lambda a, b: 1 // (abs(a) + 1), minimum),
    lambda a, b: a if a == b else -b,
    lambda a, b: a or b,
    lambda a, b: (a < 2) + (b >= 3) + (a > 1) + (a >= b) + (b == 2) + (a * 0.5 < b),
    lambda a, b: int(a * 0.5 + abs(b) ** 0.5 > 2),
    lambda a, b: (a - 1).bit_length(),
    lambda a, b: math.prod((a, b)) % 11 + sum(sorted([b, a])[:1]),
    lambda a, b: a + ((a, b) != (b, 2)) + isinstance(b, Integral) + (a in (None, "auto", 3)),
    # These see the value itself.
    lambda a, b: {0: b, 1: 7}.get(a % 3, a),
    lambda a, b: len(f"{a * 5}") + len(range(b % 3)),
    lambda a, b: int(np.int64(2) * (a % 3)) + functools.cache(abs)(a % 2),
]


def run(steps, numbers):
    values = list(numbers)
    for step, first, second in steps:
        values.append(step(values[first], values[second]))
    return tuple(values[-4:])


def traced(function, examples):
    """A function of other numbers, which gives None if they fail a guard."""
    trace, evaluator = Trace(), Evaluator(len(examples))
    read = evaluator.reader(function([trace.symbol(f"n{place}", x) for place, x in enumerate(examples)]))
    read_guarded = evaluator.reader(trace.guards)

    def again(numbers):
        try:
            slots = evaluator(numbers)
        except ZeroDivisionError:
            return None
        return (
            read(slots)
            if all(x in r for x, r in zip(read_guarded(slots), trace.guards.values(), strict=True))
            else None
        )

    return again


def test_random_programs():
    rng, served = random.Random(0), 0
    for _ in range(400):
        steps = [(rng.choice(STEPS), rng.randrange(4 + n), rng.randrange(4 + n)) for n in range(6)]
        examples = [rng.randrange(-2, 6) for _ in range(4)]
        again = traced(functools.partial(run, steps), examples)
        assert again(examples) == run(steps, examples)
        for _ in range(40):
            numbers = [rng.randrange(-2, 6) for _ in range(4)]
            if (result := again(numbers)) is not None:
                assert result == run(steps, numbers)
                served += 1
    assert served > 1000


@pytest.mark.parametrize(("length", "expected"), [(1000, (4, 500.0)), (256, None), (10**6, (3907, 5e5))])
def test_only_the_branches_taken_limit_a_trace(length, expected):
    again = traced(lambda x: (max(cdiv(x[0], 256), 2), x[0] * x[1]), [300, 0.25])
    assert again([length, 0.5]) == expected


def test_the_comparisons_of_one_integer_are_one_guard():
    trace = Trace()
    n = trace.symbol("n0", 300)
    assert n and n > 1 and n != 16 and n <= 2**31 and not n >= 1024
    assert trace.guards == {"n0": range(17, 1024)}
