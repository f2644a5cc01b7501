"""Atomics: their values, their ordering, and what the race check makes of them."""

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, normal, on, poisoned, wide

EVERYWHERE = on("cpu", "gfx942", "gfx1100", "sm_90")


def load(source):
    return ckdsl.loads(source)["f"]


@EVERYWHERE
def test_tickets_are_all_different(arch):
    source = """
kernel f(kinds: i32[N]) -> (counts: i32[5] = 0, slots: i32[N], order: i32[cdiv(N, 40)], started: i64[] = 0):
    grid i in range(0, N, 40)
    slots[i:i + 40] = atomic_add(counts[load(kinds[i:i + 40], fill=-1)], 1)
    order[i // 40] = i32(atomic_add(started, 1))
"""
    kinds = np.random.default_rng(0).integers(0, 5, 1000).astype(np.int32)
    counts, slots, order, started = load(source)(kinds, arch=arch)
    assert counts.tolist() == np.bincount(kinds).tolist() and sorted(order) == list(range(started)) == list(range(25))
    for kind, count in enumerate(counts):
        assert sorted(slots[kinds == kind]) == list(range(count))


@on("cpu", "gfx942", "sm_90")
def test_each_gives_the_old_value_and_leaves_the_new(arch):
    types = {"i32": np.int32, "u32": np.uint32, "i64": np.int64, "u64": np.uint64, "f32": np.float32}
    source = "kernel f({}):\n".format(", ".join(f"inout {t}s: {t}[12, 70]" for t in types))
    for t in types:
        source += f"    x, same = {t}s[10], {t}s[11]\n"
        for row, call in enumerate(["add", "max", "min", "exchange", "cas"]):
            source += f"    {t}s[{5 + row}] = atomic_{call}({t}s[{row}, 0:70], {'same, ' * (call == 'cas')}x)\n"
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, (12, 70)).astype(dtype) for dtype in types.values()]
    arrays[-1][1:3, :3], arrays[-1][10, 2:5] = np.nan, np.nan
    before = [array.copy() for array in arrays]
    load(source)(*arrays, arch=arch)
    for array, old in zip(arrays, before, strict=True):
        x, same = old[10:]
        new = [old[0] + x, np.fmax(old[1], x), np.fmin(old[2], x), x, np.where(old[4] == same, x, old[4])]
        np.testing.assert_array_equal(array[:10], np.stack([*new, *old[:5]]))


@EVERYWHERE
@pytest.mark.parametrize(("dtype", "columns"), [(F16, 64), (BF16, 64), (F16, 7), (BF16, 7)])
def test_halves_are_added(arch, dtype, columns):
    """An odd tensor that starts at an odd place shares its first and last words with others."""
    source = (
        "kernel f[T = f16, D = 1](x: T[N, 3, D], inout y: T[3, D]):\n    grid i in range(N)\n    atomic_add(y, x[i])\n"
    )
    x = np.random.default_rng(0).integers(-4, 5, (20, 3, columns)).astype(dtype)
    start, memory = columns % 2, np.ones(3 * columns + 2, dtype)
    y = memory[start : start + 3 * columns].reshape(3, columns)
    load(source)(x, y, arch=arch)
    assert (wide(y) == 1 + wide(x).sum(0)).all() and (np.delete(memory, np.s_[start : start + y.size]) == 1).all()


LAST_ONE = """
kernel f(x: f32[P, 300], inout parts: f32[P, 300]) -> (y: f32[300], sums: f32[300] = 0, arrived: i32[] = 0):
    grid p in range(P)
    parts[p] = x[p] * 2.0
    atomic_add(sums, x[p])
    {}:
        total = sums[:]
        for other in range(P):
            total += parts[other]
        y[:] = total
"""


@EVERYWHERE
def test_the_last_to_arrive_sums_the_parts(arch):
    x = normal(0, F32, (300 if arch == "sm_90" else 9, 300))
    kernel = load(LAST_ONE.format("if atomic_add(arrived, 1) == P - 1"))
    y, _, _ = kernel(x, poisoned(x.shape, F32), y=poisoned(300, F32), arch=arch)
    assert_close(y, 3 * wide(x).sum(0))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("atomic_add(arrived, 1)\n    if p == P - 1", r"reads sums\[0\], which program \(\d\) updates"),
        ("if atomic_add(arrived, 1) == P - 2", r"(writes parts\[4, 0\]|updates sums\[0\]), which program \(3\) reads"),
        ("ticket = atomic_add(arrived, 1)\n    parts[p] = x[p]\n    if ticket == P - 1", r"reads parts\[0, 0\]"),
    ],
)
def test_the_race_check_sees_a_missing_order(test, message):
    x = normal(0, F32, (5, 300))
    with pytest.raises(ckdsl.KernelError, match=message):
        load(LAST_ONE.format(test))(x, x.copy(), arch="cpu")


def test_an_order_is_transitive_but_only_through_one_element():
    source = """
kernel f(inout x: i32[1], flags: i32[3]) -> (turns: i32[2] = 0, y: i32[3]):
    grid p in range(3)
    if p == 0:
        x[0] = 7
    y[p] = atomic_add(turns[flags[p]], 1) + (atomic_add(turns[1], 0) if p == 1 and flags[1] == 0 else 0)
    if p == 2:
        y[p] = x[0]
"""
    assert load(source)(np.int32([0]), np.int32([0, 0, 1]), arch="cpu")[1][2] == 7
    with pytest.raises(ckdsl.KernelError, match=r"reads x\[0\], which program \(0\) writes"):
        load(source)(np.int32([0]), np.int32([0, 1, 1]), arch="cpu")


@EVERYWHERE
def test_a_lock(arch):
    source = """
kernel f(x: f32[P, 200]) -> (y: f32[200] = 0, lock: i32[] = 0):
    grid p in range(P)
    while atomic_cas(lock, 0, 1) != 0:
        pass
    y[:] = y[:] + x[p]
    atomic_exchange(lock, 0)
"""
    x = normal(0, F32, (200 if arch == "sm_90" else 6, 200))
    y, lock = load(source)(x, arch=arch)
    assert lock == 0
    assert_close(y, wide(x).sum(0))


def test_no_program_may_wait_for_a_later_one():
    source = (
        "kernel f() -> (flag: i32[] = 0):\n    grid p in range(2)\n    while atomic_max(flag, p) == 0:\n        pass\n"
    )
    with pytest.raises(ckdsl.KernelError, match="none may wait for another"):
        load(source)(arch="cpu")


@pytest.mark.parametrize(("line", "fences"), [("unread = atomic_add(y, 1)", 0), ("z[...] = atomic_add(y, 1)", 1)])
def test_only_a_value_that_is_used_costs_fences(line, fences):
    source = load(f"kernel f(inout y: i32[], inout z: i32[]):\n    {line}\n").compile(arch="sm_90").source
    assert source.partition("__global__")[2].count("release_fence") == fences


def test_other_types_are_refused():
    with pytest.raises(
        ckdsl.CompileError, match="atomic_max takes tensors of f32 and of 32- and 64-bit integers, not of f16"
    ):
        load("kernel f(inout y: f16[4]):\n    atomic_max(y, 1.0)\n").compile(arch="cpu")
