"""Random nests of scalar branches, loops and exits around work in which lanes diverge.

The pinned clang is told to leave uniform regions unstructured, which has caused miscompiles in such nests.
"""

import random

import numpy as np
import pytest

import ckdsl
from support import AMD

PROGRAMS, WIDTH = 48, 200  # the last wave of a row is ragged, so each access has a branch of its own


class Nest:
    """Each program takes its own path, by the numbers in its row of `steer`. All arithmetic is exact."""

    def __init__(self, seed):
        self.random, self.loops, self.lines, self.budget = random.Random(seed), [], [], 40
        while self.budget > 0:
            self.statement(1, may_return=False)
        self.source = "\n".join(
            [
                "kernel nest(steer: i32[C, 16], x: u32[C, N]) -> (y: u32[C, N] = 0, counts: u32[C, N] = 0):",
                "    grid c in range(C)",
                "    a, b, n = x[c, :256], u32(arange(256)), u32(c)",
                *self.lines,
                "    y[c, :256] = a ^ b + n",
                "",
            ]
        )

    def number(self):
        return " + ".join([f"steer[c, {self.random.randrange(16)}]", *self.loops[-self.random.randint(1, 2) :]])

    def condition(self):
        tests = [f"({self.number()}) % 3 > 0", f"({self.number()}) % 2 == 0", "n % 2 == 0", "any(a % 211 == 0)"]
        first, second = self.random.choices(tests, [4, 4, 2, 1], k=2)
        return self.random.choice([first, first, f"{first} and {second}", f"{first} or {second}"])

    def emit(self, depth, line):
        self.lines.append("    " * depth + line)

    def block(self, depth, head, may_return):
        self.emit(depth, head)
        for _ in range(self.random.randint(1, 3)):
            self.statement(depth + 1, may_return)

    def statement(self, depth, may_return):
        self.budget -= 1
        kind = self.random.random() if depth < 6 and self.budget > 0 else 1
        if kind < 0.3:
            self.block(depth, f"if {self.condition()}:", True)
            for head in (f"elif {self.condition()}:", "else:"):
                if self.random.random() < 0.5:
                    self.block(depth, head, True)
        elif kind < 0.45 and len(self.loops) < 3:
            count, name = f"({self.number()}) % 3", f"step{len(self.lines)}"
            self.loops.append(name)
            self.block(depth, f"for {name} in range({count}):", True)
            self.loops.pop()
        elif kind < 0.52 and may_return:
            self.emit(depth, f"if ({self.number()}) % 7 == 0:")
            self.emit(depth + 1, "y[c, :256] = a + b")
            self.emit(depth + 1, "return")
        else:
            work = [
                "a = a * 3 + b",
                "a, b = b + n, a",
                f"n = n * 5 + u32({self.number()})",
                "b += x[c, i32(a % 256)]",
                "a += u32(i64(b) // i64(a % 7 + 1) % 1000)",
                "atomic_add(counts[c, where(a % 3 == 0, arange(256), -1)], b)",
                "atomic_add(counts[c, :256], a)",
            ]
            self.emit(depth, self.random.choice(work))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[] if n < 2 else pytest.mark.slow) for n in range(200)])
def test_every_path_gives_the_interpreters_result(seed):
    rng, kernel = np.random.default_rng(seed), ckdsl.loads(Nest(seed).source)["nest"]
    arguments = rng.integers(0, 1000, (PROGRAMS, 16), np.int32), rng.integers(0, 2**32, (PROGRAMS, WIDTH), np.uint32)
    for got, expected in zip(*(kernel(*arguments, arch=arch) for arch in (AMD[(seed + 1) % 5], "cpu")), strict=True):
        np.testing.assert_array_equal(got, expected)
