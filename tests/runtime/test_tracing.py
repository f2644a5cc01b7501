"""A trace gives what its code would give, or nothing."""

import functools
import math
import random

import numpy as np
import pytest

from ckdsl.ir.types import cdiv
from ckdsl.runtime.tracing import Trace


def ratio(a, b):
    try:
        return a // b
    except ZeroDivisionError:
        return -1


STEPS = [
    *(lambda a, b: a + b, lambda a, b: 0 - a, lambda a, b: a - b, lambda a, b: a * b % 97, lambda a, b: 1 * a + 0 * b),
    *(min, max, ratio, lambda a, b: cdiv(a, 4), lambda a, b: 1 // (abs(a) + 1), lambda a, b: 1 << a % 5),
    lambda a, b: a if a == b else ~b,
    lambda a, b: a or b,
    lambda a, b: (a & b) ^ (a | 3),
    lambda a, b: int(a * 0.5 + abs(b) ** 0.5 > 2),
    lambda a, b: (a - 1).bit_length(),
    lambda a, b: math.prod((a, b)) % 11 + sum(sorted([b, a])[:1]),
    lambda a, b: a + ((a, b) != (b, 2)) + isinstance(b, int) + (a in (None, "auto", 3)),
    # These see the value itself.
    lambda a, b: {0: b, 1: 7}.get(a % 3, a),
    lambda a, b: len(f"{a * 5}") + len(range(b % 3)),
    lambda a, b: int(np.int64(2) * (a % 3)) + (b % 2).real + functools.cache(abs)(a % 2),
]


def run(steps, numbers):
    values = list(numbers)
    for step, first, second in steps:
        values.append(step(values[first], values[second]))
    return (values[-1], ("fixed", tuple(values[-4:])))


def test_random_programs():
    rng, served = random.Random(0), 0
    for _ in range(400):
        steps = [(rng.choice(STEPS), rng.randrange(4 + n), rng.randrange(4 + n)) for n in range(6)]
        trace = Trace([rng.randrange(-2, 6) for _ in range(3)] + [5], {0, 1, 2})
        redo = trace.close(run(steps, trace.inputs))
        for _ in range(40):
            numbers = [rng.randrange(-2, 6) for _ in range(3)] + [rng.choice([5, 5, 5, 6])]
            if (result := redo(numbers)) is not None:
                assert result == run(steps, numbers)
                served += 1
    assert served > 2000


@pytest.mark.parametrize(("length", "expected"), [(1000, (4, 500.0)), (256, None), (10**6, (3907, 5e5))])
def test_only_the_branches_taken_limit_a_trace(length, expected):
    trace = Trace([300, 0.25], {0, 1})
    n, scale = trace.inputs
    assert trace.close((max(cdiv(n, 256), 2), n * scale))([length, 0.5]) == expected
    assert n + 1 == 301 and type(n + 1) is int  # a number that outlives its trace is only a number
