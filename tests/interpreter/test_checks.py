"""What the interpreter reports, and the nearest right kernels, which it must not."""

import numpy as np
import pytest

import ckdsl


def run(body, output="y: i32[4] = 0"):
    text = f"kernel k(inout x: i32[4], big: i32 = 2147483647) -> ({output}):\n    grid c in range(2)\n"
    kernel = ckdsl.loads(text + "".join(f"    {line}\n" for line in body.splitlines()), "k.ckd")["k"]
    return kernel(np.arange(4, dtype=np.int32), arch="cpu")


@pytest.mark.parametrize(
    ("body", "line", "report"),
    [
        ("y[c] = big + c", 3, "signed overflow: 2147483648 does not fit in i32"),
        ("t = arange(3) * big", 3, "signed overflow: 4294967294"),
        ("t = abs(-big - 1)", 3, "signed overflow"),
        ("t = (-big - 1) // (c - 1 | 1)", 3, "signed overflow"),
        ("t = sum(full([2], big))", 3, "signed overflow"),
        ("t = i64(arange(4)) * big * big", 3, "does not fit in i64"),
        ("t = 2147483647 + i32(1)", 3, "signed overflow"),
        ("y[c] = 1 // c", 3, "integer division by zero"),
        ("t = 5 % arange(2)", 3, "integer division by zero"),
        ("assert arange(4) + c < 4, 'too far'", 3, "assertion failed: too far"),
        ("assert c == 0", 3, "note: in program (1), of a grid of 2"),
        ("y[c:c + 2] = 1", 3, "writes y[1], which program (0) also writes"),
        ("y[arange(2) * arange(2) + c] = 1", 3, "writes y[1], which program (0) also writes"),
        ("x[c] = 5\nt = x[0]", 4, "reads x[0], which program (0) writes"),
        ("t = x[1]\nx[c] = 5", 4, "writes x[1], which program (0) reads"),
        ("atomic_add(y[0], 1)\nif c:\n    t = y[0]", 5, "reads y[0], which program (0) updates"),
        ("t = y[1]\natomic_add(y[c], 1)", 4, "updates y[1], which program (0) reads"),
        ("y[c] = 1\natomic_add(y[0], 1)", 4, "updates y[0], which program (0) writes"),
        ("atomic_add(y[1], 1)\ny[c] = 1", 4, "writes y[1], which program (0) updates"),
        ("y[arange(3) // 2 + 2 * c] = arange(3)", 3, "scatter writes different values to y[0]"),
    ],
)
def test_reports(body, line, report):
    with pytest.raises(ckdsl.KernelError) as caught:
        run(body)
    assert report in str(caught.value)
    assert caught.value.span.line == line


@pytest.mark.parametrize(
    ("body", "line", "report"),
    [
        ("y[c] = 1", 1, "2 of the 4 elements of the output 'y' were never written, the first being y[2]"),
        ("t = y[c]", 3, "y[0] is read before it is written"),
        ("atomic_add(y[c], 1)", 3, "give the output a fill"),
    ],
)
def test_outputs_without_a_fill(body, line, report):
    with pytest.raises(ckdsl.KernelError) as caught:
        run(body, "y: i32[4]")
    assert report in str(caught.value)
    assert caught.value.span.line == line


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[c] = 1\ny[c] = y[c] + x[3]", [4, 4, 0, 0]),
        ("atomic_add(y[arange(6) // 2], c + 1)", [6, 6, 6, 0]),
        ("y[c] = 5\natomic_add(y[c], 2)\ny[c + 2] = y[c]", [7, 7, 7, 7]),
        ("y[arange(4) // 2 + 2 * c] = c + 1", [1, 1, 2, 2]),
        ("y[c] = i32(u32(big) * 2 + 3)", [1, 1, 0, 0]),
        ("y[-1] = c\ny[4] = c\ny[c] = x[-1] + x[4] + 1", [1, 1, 0, 0]),
    ],
)
def test_right_kernels_pass(body, expected):
    assert run(body).tolist() == expected


def test_a_huge_stride_costs_nothing():
    storage = np.zeros(2**31 + 16, np.uint8)
    pages = np.lib.stride_tricks.as_strided(storage, (3, 16), (2**30, 1))
    ckdsl.loads("kernel k(inout pages: u8[_N, 16]):\n pages[2] = pages[1] + 7")["k"](pages, arch="cpu")
    assert storage[2**31 - 1 :].tolist() == [0] + [7] * 16
