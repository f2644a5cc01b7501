"""Pipelined loops are right however short they are, and really overlap their loads with matrix work."""

import itertools
import math
import re

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import For, PhaseShift, PingPong
from ckdsl.ir.printer import to_text
from ckdsl.ir.views import buffer_of, views_of
from support import F16, F32, ROOT, assert_close, normal, on, poisoned, reference_attention, slow, wide

ALGORITHM = (ROOT / "examples" / "attention.ckd").read_text().split("\nschedule ")[0]


def scheduled(*lines):
    return ckdsl.loads("\n    ".join([f"{ALGORITHM}\nschedule default for attention:", *lines]))["attention"]


def check_every_iteration_count(kernel, arch, keys_per_iteration=64):
    for iterations in range(6):
        keys = max(0, iterations * keys_per_iteration - iterations % 2 * 7)
        q, k, v = normal(iterations, F16, (1, 2, 130, 64), (1, 1, keys, 64), (1, 1, keys, 64))
        assert_close(kernel(q, k, v, 0.125, o=poisoned(q.shape, F16), arch=arch), reference_attention(q, k, v))


@on("gfx942", "sm_90")
@pytest.mark.parametrize("stages", [1, 3, *slow(2)])
@pytest.mark.parametrize("means", ["shared", "shared, async"])
def test_loops_of_0_to_5_iterations(arch, means, stages):
    check_every_iteration_count(scheduled("qt in registers", f"kt, vt in {means}, stages {stages}"), arch)


@on("gfx942", "sm_90")
@pytest.mark.parametrize(
    "lines",
    [
        ["kt in shared, async, stages 3", "vt in shared, async, stages 2", "producer off"],
        ["qt in shared, slices 2", "kt in shared, async, stages 2, slices 4", "vt in shared, slices 2"],
        ["s in registers, stages 2"],
        *slow(
            ["qt, p in shared", "waves 8"],
            ["s in registers, stages 4", "kt in shared, async, stages 2", "producer off"],
        ),
    ],
    ids=["mixed depths", "slices", "computed ahead", "all shared", "computed far ahead"],
)
@pytest.mark.slow
def test_other_schedules(arch, lines):
    check_every_iteration_count(scheduled(*lines), arch)


WALK = """
kernel walk(a: f16[M, K], b: f16[K, N], jumps: i32[T], rounds: i32) -> (c: f32[M, N]):
    acc = zeros([64, 64], f32)
    for round in range(rounds):
        k = round * 32
        for t in range(T):
            at, bt = a[0:64, k:k + 32], b[k:k + 32, 0:64]
            acc += dot(at, bt)
            k += jumps[t] * 16
    c[0:64, 0:64] = acc

schedule default for walk:
    at in PLACE
    bt in shared, async, stages 3 over t
"""


@on("gfx942", "sm_90")
@pytest.mark.parametrize("place", ["registers, stages 2", "shared, async, stages 4"])
def test_addresses_that_a_loop_carries_run_ahead(arch, place):
    walk = ckdsl.loads(WALK.replace("PLACE", place))["walk"]
    a, b = normal(0, F16, (64, 320), (320, 64))
    for jumps in ([], [3], [1, 4, -2, 5, 0]):
        starts = [32 * round_ + 16 * sum(jumps[:t]) for round_ in range(3) for t in range(len(jumps))]
        expected = sum((wide(a[:, k : k + 32]) @ wide(b[k : k + 32]) for k in starts), np.zeros((64, 64)))
        got = walk(a, b, np.array(jumps, np.int32), 3, c=poisoned((64, 64), F32), arch=arch)
        assert_close(got, expected)


STREAMS = """
kernel streams(
    a: f16[128, K], w: u8[64, _K2], b: f16[64, K], tiles: i32[T], scales: f32[128, _G], bias: f16[128, K],
) -> (c: f32[128, 64]):
    acc, other = zeros([128, 64]), zeros([128, 64])
    for t in range(T):
        k = tiles[t] * 64
        at = a[:, k:k + 64]
        BODY
    c[:] = acc - other
"""
BODIES = {
    "scales and a bias": "acc += dot(at, b[:, k:k + 64].T) * scales[:, t][:, None] + f32(bias[:, k:k + 64])",
    "unpacked": "pairs = w[:, k // 2:k // 2 + 32][:, :, None] >> u8(4 * arange(2)); "
    "acc += dot(at, f16(reshape(pairs & 15, [64, 64])).T)",
    "two chains": "acc += dot(at, b[:, k:k + 64].T); other += dot(bias[:, k:k + 64], b[:, k:k + 64].T)",
}


@on("gfx942", "sm_90")
@pytest.mark.parametrize("name", BODIES)
def test_whatever_a_loop_streams_runs_ahead(arch, name):
    kernel = ckdsl.loads(STREAMS.replace("BODY", BODIES[name].replace("; ", "\n        ")))["streams"]
    a, b, bias = normal(0, F16, (128, 512), (64, 512), (128, 512))
    scales, w = normal(1, F32, (128, 8)), np.random.default_rng(2).integers(256, size=(64, 256), dtype=np.uint8)
    nibbles = np.stack([w & 15, w >> 4], -1).reshape(64, 512)
    for count in (0, 1, 2, 7):
        tiles, expected = np.int32([5, 0, 7, 2, 2, 6, 1][:count]), np.zeros((128, 64))
        for t, tile in enumerate(tiles):
            at, bt, wt, own = (wide(x[:, 64 * tile : 64 * tile + 64]) for x in (a, b, nibbles, bias))
            terms = at @ bt.T * scales[:, t, None] + own, at @ wt.T, (at - own) @ bt.T
            expected += dict(zip(BODIES, terms, strict=True))[name]
        assert_close(kernel(a, w, b, tiles, scales, bias, c=poisoned((128, 64), F32), arch=arch), expected)


PAGED = """
kernel paged(q: f16[64, 64], pool: f16[_P, 16, 64], table: i32[_T], length: i32) -> (o: f32[64, 64]):
    acc = zeros([64, 64], f32)
    for j in range(0, length, 64):
        t = j + arange(64)
        page = where(t >= length, -1, table[t // 16])
        PRODUCT
    o[:] = acc
"""


@on("sm_90")
@pytest.mark.parametrize(
    "product", ["acc += dot(q[:], pool[page, t % 16].T)", "kt = pool[page, t % 16]\n        acc += dot(q[:], kt.T)"]
)
def test_pages_are_gathered_in_either_orientation(arch, product):
    kernel = ckdsl.loads(PAGED.replace("PRODUCT", product))["paged"].specialize(arch=arch)
    assert ("boxes=16" in to_text(compiler.lower(*kernel.compiler_inputs))) == (arch == "sm_90")
    (q, pool), table = normal(0, F16, (64, 64), (12, 16, 64)), np.random.default_rng(0).permutation(np.int32(range(12)))
    for length in (0, 5, 64, 150):
        keys = np.where(np.arange(192)[:, None] < length, wide(pool[table]).reshape(192, 64), 0)
        expected = wide(q) @ keys.reshape(3, 64, 64).sum(0).T
        assert_close(kernel(q, pool, table, length, o=poisoned((64, 64), F32)), expected)


HEAVY = "z = acc + bias[j:j + BN][None, :]\n    out = z * tanh(log(1.0 + exp(z))) + sin(z) * gelu(z)"


@on("gfx950", "sm_90")
@pytest.mark.parametrize("is_heavy", [False, True])
@pytest.mark.slow
def test_a_gemm_ping_pongs(arch, is_heavy):
    source = (ROOT / "examples" / "linear_gelu.ckd").read_text()
    kernel = ckdsl.loads(source.replace("out = gelu(acc + bias[j:j + BN][None, :])", HEAVY) if is_heavy else source)
    grouped = kernel["linear_gelu"].specialize(arch=arch, schedule="default; groups 2", T="f16")
    assert compiler.lower(grouped.function, grouped.schedule, arch, grouped.variant).body.find(PhaseShift | PingPong)
    for k in (0, 40, 400):
        x, weight = normal(k, F16, (2000 if arch == "sm_90" else 100, k), (1000 if arch == "sm_90" else 104, k))
        bias, weight = normal(1, F32, (len(weight),)), weight / np.float16(max(k, 1) ** 0.5)
        z = wide(x) @ wide(weight).T + bias
        gelu = 0.5 * z * (1 + np.vectorize(math.erf)(z / 2**0.5))
        expected = z * np.tanh(np.log1p(np.exp(z))) + np.sin(z) * gelu if is_heavy else gelu
        assert_close(grouped(x, weight, bias, y=poisoned(z.shape, F16)), expected)


def test_qr_async_keeps_its_direct_loads_in_flight_across_a_product():
    kernel = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"].compile(arch="gfx942", schedule="qr_async")
    lines = compiler.disassemble(kernel.build).splitlines()
    direct = [number for number, line in enumerate(lines) if re.search(r"buffer_load_dword .* lds", line)]
    in_flight = list(itertools.takewhile(lambda line: "vmcnt(0)" not in line, lines[direct[-1] :]))
    assert sum("v_mfma" in line for line in in_flight) >= 32


@pytest.mark.parametrize("schedule", [None, "qr", "qr_async"])
@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.slow
def test_the_weights_stay_in_registers_and_nothing_spills(arch, schedule):
    kernel = ckdsl.load(ROOT / "examples" / "attention.ckd")["attention"].compile(arch=arch, schedule=schedule)
    lowered = compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant)
    loop = lowered.body.find(For)[-1]
    assert {"kt", "vt"} <= {buffer_of(view).name for op in loop.walk() for view in views_of(op)} <= {"qt", "kt", "vt"}
    assert kernel.resources.spilled_bytes == 0


@pytest.mark.parametrize(("size", "keys", "is_early"), [(32, 32, True), (128, 64, False)])
def test_a_small_prefetch_starts_early_if_the_last_dot_would_not_hide_it(size, keys, is_early):
    kernel = scheduled("qt in registers").specialize(arch="gfx1201", D=size, BM=64, BN=keys)
    loop = to_text(compiler.lower(*kernel.compiler_inputs)).partition(" = for ")[2]
    assert (re.search(r"= load .*\bk\[", loop).start() < loop.index("= dot")) == is_early
