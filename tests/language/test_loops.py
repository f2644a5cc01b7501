"""`while`, `break`, `continue` and `static_range`, against the same loops in Python."""

import random
import textwrap

import numpy as np
import pytest

import ckdsl
from support import F16, assert_close, normal, on, poisoned, wide

EVERYWHERE = on("cpu", "gfx942", "sm_90")


def kernel(body):
    head = "kernel f(x: i32[N]) -> (y: i32[N]):\n    grid p in range(N)\n    n = x[p]\n"
    return ckdsl.loads(head + textwrap.indent(body + "\ny[p] = total\n", "    "))["f"]


def in_python(body, n):
    variables = {"n": n, "static_range": range, "true": True}
    exec(body, variables)
    return variables["total"]


def agrees(body, arch="cpu"):
    x = np.arange(12, dtype=np.int32)
    return kernel(body)(x, arch=arch).tolist() == [in_python(body, int(n)) for n in x]


NESTED = """
total, m = 0, n + 1
while m != 1:
    m = m // 2 if m % 2 == 0 else 3 * m + 1
    if m % 5 == 0:
        continue
    for i in range(m):
        if i * i > m:
            break
        total += i
    for k in static_range(1, 4):
        if total % 7 == k:
            break
        elif m % 3 == k:
            continue
        total += k
    if total > 150:
        break
"""


@EVERYWHERE
def test_nested_loops(arch):
    assert agrees(NESTED, arch)


def random_body(rng, depth=0, in_loop=False):
    lines = []
    for _ in range(rng.choice([1, 2, 3])):
        kinds = ["add"] * 2 + ["if", "if"] * (depth < 4) + ["while", "range", "static_range"] * (depth < 2)
        kind, name = rng.choice(kinds), f"i{depth}"
        condition = rng.choice([f"(total + n) % {rng.randint(2, 4)} == 0", f"n > {rng.randint(0, 9)}", "true"])
        if kind == "add":
            lines.append(f"total = (total * 3 + n + {rng.randint(0, 9)}) % 1009")
        elif kind == "if":
            for head in [f"if {condition}:", "else:"][: rng.choice([1, 1, 2])]:
                last = [rng.choice(["break", "continue"])] * (in_loop and rng.random() < 0.6)
                lines += [head, *(f"    {line}" for line in random_body(rng, depth + 1, in_loop) + last)]
        else:
            head = [f"{name} = 0", f"while {name} < n:", f"    {name} += 1"]
            head = head if kind == "while" else [f"for {name} in {kind}({'n' if kind == 'range' else 3}):"]
            lines += [*head, *(f"    {line}" for line in random_body(rng, depth + 1, True))]
    return lines


@pytest.mark.parametrize("seed", range(60))
def test_random_control_flow_is_pythons(seed):
    body = "\n".join(["total = 1", *random_body(random.Random(seed))])
    assert agrees(body), body


def test_a_variable_needs_no_value_on_the_side_that_leaves():
    assert agrees(
        "total = 0\nfor i in range(n):\n    if i % 2 == 0:\n        v = i\n    else:\n        continue\n    total += v"
    )


def test_a_long_unrolled_loop_with_exits_grows_linearly():
    exits = "    if i % 7 == n:\n        continue\n    if i > 9 * n:\n        break\n"
    assert agrees(f"total = 0\nfor i in static_range(200):\n{exits}    total += i")


def test_static_range_gives_constants():
    source = """
kernel f(x: f32[8]) -> (y: f32[3]):
    for i in static_range(3, 0, -1):
        y[i - 1] = sum(x[:2 ** i])
"""
    assert ckdsl.loads(source)["f"](np.ones(8, np.float32), arch="cpu").tolist() == [2, 4, 8]


def test_the_new_words_still_name_variables():
    source = """
kernel f() -> (y: i32[]):
    while, break = 1, 2
    while += break
    while = while * 2
    y[...] = while
"""
    assert ckdsl.loads(source)["f"](arch="cpu") == 6


SEARCH = """
kernel f(a: f16[M, K], b: f16[64, K], limit: f32) -> (c: f32[M, 64], used: i32[cdiv(M, 64)]):
    grid i in range(0, M, 64)
    acc, count = zeros([64, 64]), 0
    for k in range(0, K, 64):
        at, bt = a[i:i + 64, k:k + 64], b[:, k:k + 64]
        acc += dot(at, bt.T)
        count += 1
        if {}:
            break
    c[i:i + 64], used[i // 64] = acc, count

schedule piped for f:
    at in shared, async, stages 2
"""


@on("cpu", "gfx950", "sm_90")
@pytest.mark.parametrize("condition", ["max(acc) > limit", "count * 64 > i + 128"])
def test_a_loop_of_dots_may_break(arch, condition):
    a, b = normal(0, F16, (192, 1024), (64, 1024))
    c, used = ckdsl.loads(SEARCH.format(condition))["f"](a, b, 60.0, c=poisoned((192, 64), np.float32), arch=arch)
    assert ((used > 1) & (used < 16)).all()
    for i, count in enumerate(used):
        rows, depth = np.s_[64 * i : 64 * i + 64], 64 * count
        assert_close(c[rows], wide(a[rows, :depth]) @ wide(b[:, :depth]).T)


def test_such_a_loop_is_not_pipelined():
    with pytest.raises(ckdsl.CompileError, match=r"cannot be fetched iterations ahead: .* has a 'break'"):
        ckdsl.loads(SEARCH.format("max(acc) > limit"))["f"].compile(arch="gfx942", schedule="piped")


SQUARING = """
kernel f(a: f16[32, 32], n: i32) -> (c: f16[32, 32]):
    grid p in range(1)
    count, x = 0, a[0:32]
    while count < n:
        count, x = count + 1, -x
    c[0:32] = f16(dot(x, x) / 32 + count)
"""


@EVERYWHERE
def test_a_dot_may_read_any_result_of_a_loop(arch):
    a = normal(0, F16, (32, 32))
    c = ckdsl.loads(SQUARING)["f"](a, 3, c=poisoned((32, 32), F16), arch=arch)
    assert_close(c, wide(a) @ wide(a) / 32 + 3)


COLUMNS = """
kernel f(a: f32[16, _N], starts: i32[4], laps: i32) -> (c: f32[16, 32]):
    grid p in range(1)
    total = zeros([16, 32])
    for lap in range(laps):
        for j in range(lap):
            at = {}
            total += a[0:16, at:at + 32]
    c[0:16] = total
"""


@EVERYWHERE
@pytest.mark.parametrize("start", ["j * 32", "starts[j] * 32"])
def test_an_inner_loop_may_choose_the_columns_of_fixed_rows(arch, start):
    a, starts = normal(0, np.float32, (16, 128)), np.arange(4, dtype=np.int32)
    c = ckdsl.loads(COLUMNS.format(start))["f"](a, starts, 4, c=poisoned((16, 32), np.float32), arch=arch)
    assert_close(c, sum(wide(a[:, 32 * j : 32 * j + 32]) for lap in range(4) for j in range(lap)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("total = 0\nbreak", "this 'break' is in no loop"),
        ("total = 0\nfn g():\n    continue\nfor i in range(n):\n    g()", "this 'continue' is in no loop"),
        ("total = 0\nwhile true:\n    total += 1", "this loop never ends"),
        ("total = 0\nwhile arange(4) < n:\n    total += 1", "'while' needs a scalar condition"),
        ("total = 0\nwhile n = 1:\n    total += 1", "a comparison is written '=='"),
        ("total = 0\nfor i in static_range(n):\n    total += 1", "static_range must be a constant integer"),
        ("total = 0\nfor i in static_range(10 ** 9):\n    total += 1", "the limit is 1024 iterations"),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(ckdsl.CompileError, match=message):
        agrees(body)


def test_the_interpreter_stops_a_loop_that_gets_nowhere():
    with pytest.raises(ckdsl.KernelError, match="its last iteration changed nothing"):
        kernel("total = 0\nwhile total <= n:\n    total = minimum(total + 1, 3)")(np.int32([5]), arch="cpu")
