"""Control flow and helpers. Each body is also Python, which gives the expected result."""

import textwrap

import numpy as np
import pytest

import ckdsl
from ckdsl.frontend import load_text
from ckdsl.ir.ops import For

BODIES = {
    "steps of either sign": """
        r = 0
        for j in range(n, -3, -2):
            r = r * 3 + j
        for j in range(-n, 2 * n, n * 2 - 5):
            r += j
        for j in range(n, -n, n * 2 - 5):
            r -= j * j
        return r
    """,
    "a literal becomes a tile": """
        r = 0
        for i in range(n):
            for j in range(i):
                r = r + t * j
        return r
    """,
    "a literal that cannot stay one": """
        count, r = 0, 1
        for j in range(n):
            if j > 0:
                r += 100 // count
            count += 1
        return r
    """,
    "a flag": """
        first, r = True, t
        for j in range(n):
            r = r + 1 if first else r * 2
            first = False
        return r
    """,
    "what changes only on later iterations": """
        first, r = True, t
        for j in range(n):
            if not first:
                r = r + j
            first = False
        return r
    """,
    "swapping": """
        a, b = 0, 1
        for j in range(n):
            a, b = b, a + b
        return a
    """,
    "a carried tuple": """
        state = (0, (t, 5))
        for j in range(n):
            state = (state[0] + j, (state[1][0] * 2, 5))
        return state[0] + state[1][0] + state[1][1]
    """,
    "a temporary changes shape": """
        s, r = t, 0
        for j in range(n):
            s = t[:2] * j
            r += s[1]
        return r
    """,
    "elif": """
        if n < 1:
            r = 1
        elif 1 <= n < 3:
            r = t
        elif n == 3 or n == 5:
            r = n * 10
        else:
            r = -t
        return r
    """,
    "early returns": """
        if n > 0:
            if n % 2:
                return t
            t = t + 100
        for j in range(n):
            t = t + j
        if not n:
            return -1
        return t * 2
    """,
    "short circuits": """
        a = n != 0 and 12 // n > 3
        b = n == 0 or 12 % n == 0
        return (1 if a else 2) + (10 if b else 20) + (60 // n if n else t)
    """,
    "closures see later values": """
        def add(x, by=2, *, times=1):
            return (x + k + by) * times
        def apply(f, x):
            return f(f(x, times=2), 3)
        k = 1
        r = apply(add, t)
        for j in range(n):
            k = k + j
            r = add(r)
        return r
    """,
    "recursion on constants": """
        def power(x, e):
            if e == 0:
                return 1
            return x * power(x, e - 1)
        return power(t + n, 3)
    """,
    "a loop over a tuple": """
        r = 0
        for width, f in ((1, lambda x: x + n), (3, lambda x: x * n)):
            r += f(t[width:width + 1]) if n in (1, 4) else width
        return r
    """,
}


@pytest.mark.parametrize("name", BODIES)
def test_as_in_python(name):
    python = "def body(t, n):" + textwrap.indent(textwrap.dedent(BODIES[name]), "    ")
    text = python.replace("def ", "fn ") + "kernel k(x: i32[4], n: i32) -> (y: i32[4]):\n y[:] = body(x[:], n)"
    kernel, namespace = ckdsl.loads(text)["k"], {}
    exec(python, namespace)
    x = np.array([3, -1, 4, 9], np.int32)
    for n in range(6):
        np.testing.assert_array_equal(kernel(x, n, arch="cpu"), np.broadcast_to(namespace["body"](x, n), 4), f"n = {n}")


def test_a_kernel_returns_from_anywhere():
    kernel = ckdsl.loads("""
kernel k(x: i32[N]) -> (y: i32[N, 4] = -1):
    grid i in range(N)
    if x[i] != 0:
        limit = x[i]
    else:
        return
    for j in range(4):
        if j == limit:
            return
        y[i, j] = j
    y[i, 0] = 9
""")["k"]
    assert kernel(np.array([0, 2, 7], np.int32), arch="cpu").tolist() == [[-1] * 4, [0, 1, -1, -1], [9, 1, 2, 3]]


def test_a_static_view_is_loaded_on_the_line_that_binds_it():
    kernel = ckdsl.loads("""
kernel k(inout x: i32[N]):
    tile, view = x[:2], x[:N]
    x[0:2], x[2:4] = x[2:4], x[0:2]
    x[4:6], x[6:8] = tile, view[:2]
""")["k"]
    x = np.arange(8, dtype=np.int32)
    kernel(x, arch="cpu")
    assert x.tolist() == [2, 3, 0, 1, 0, 1, 2, 3]


def test_grids_with_starts_and_negative_steps():
    text = "kernel k(n: i32) -> (y: i32[n, 3] = 0):\n grid i in range(n - 1, 0, -2), j in range(1, 3)\n y[i, j] = i * j"
    assert ckdsl.loads(text)["k"](4, arch="cpu").tolist() == [[0, 0, 0], [0, 1, 2], [0, 0, 0], [0, 3, 6]]


def test_the_host_computes_grids_with_wide_bounds_and_run_time_steps():
    text = "kernel k(n: i64, by: i32) -> (y: i32[8] = 0):\n require by\n grid i in range(1, n, by)\n y[i] = i"
    assert ckdsl.loads(text)["k"](7, 3, arch="cpu").tolist() == [0, 1, 0, 0, 4, 0, 0, 0]


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_loop_carries_only_what_changes(shrinks):
    text = "kernel k[SHRINKS](n: i32):\n m = n\n for j in range(n):\n  if SHRINKS:\n   m -= 1\n assert m == n"
    function = load_text(text).specialize("k", {"SHRINKS": shrinks})
    assert [len(op.results) for op in function.body.find(For)] == [shrinks]


def test_bindings_and_names():
    function = load_text("""
fn helper(p):
    q = p + 1
kernel k(x: f32[N]):
    total = 0
    for j in range(N):
        fn inner():
            t = x[j:j + 4]
            return t
        u = inner()
        helper(u)
        total += u
""").specialize("k")
    (tile,) = function.bindings["inner", "t"]
    assert function.bindings["k", "t"] == function.bindings["k", "u"] == function.bindings["helper", "p"] == [tile]
    assert (tile.name, ("k", "q") in function.bindings) == ("t", False)
    assert all(op.span for op in function.body.walk())
    assert [op.name for op in function.body.find(For)] == ["j"]


def test_a_call_that_gives_no_value_may_be_handed_on_and_dropped():
    kernel = ckdsl.loads("""
fn first(x):
    if x is not None:
        return x[0]

fn count(total, by):
    if by < 0.0:
        return
    return atomic_add(total[0], by)

kernel f(by: f32, x: f32[_N] = None) -> (total: f32[1] = 0):
    head = first(x)
    count(total, by if head is None else head)
""")["f"]
    totals = [kernel(2.0, arch="cpu"), kernel(-2.0, arch="cpu"), kernel(2.0, np.float32([5]), arch="cpu")]
    assert np.ravel(totals).tolist() == [2, 0, 5]
