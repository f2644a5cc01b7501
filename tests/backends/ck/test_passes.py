"""The IR before and after each of the AMD targets' final passes."""

import re
from functools import cache
from itertools import groupby

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from support import F16, F32, ROOT, assert_close, normal, on, only_on, poisoned, wide

MODULE = ckdsl.loads("""
kernel divide(x: i32[A, B, C], n: i32) -> (y: i32[A, B, C]):
    grid a in range(A), b in range(B), c in range(C)
    y[a, b, c] = x[a, b, c] // n + x[a, b, c] % n + a // 3

kernel weights[ROWS = 64, COLUMNS = 256, FIRST = false](x: f32[ROWS, COLUMNS], m: f32[ROWS]) -> (y: f32[ROWS, COLUMNS]):
    y[:] = exp((x[:] - m[:][:, None]) * 0.25 if FIRST else x[:] * 0.25 - m[:][:, None])

kernel powers(x: f32[64, 256]) -> (y: bf16[64, 256]):
    y[:] = bf16(exp2(x[:]))

kernel turned[N = 64, WRITES = false](x: f16[64, 64], w: f32[N, 64], inout z: f32[N, 64]) -> (y: f32[N, 64]):
    t = f32(x[:].T + x[:])
    y[:] = sum(sum(t, 0), 0) * (z[:] if WRITES else w[:])
    z[0, 0] = 0.0

kernel two_dots(x: f16[64, 32], z: f16[32, 32], w: f16[32, 32]) -> (y: f32[64, 32]):
    y[:] = dot(f16(dot(x[:], z[:].T)), w[:])

kernel narrow[T = e4m3](x: f32[64, 256]) -> (y: T[64, 256]):
    y[:] = T(x[:])
""")


@cache
def dumps(kernel, arch, **options):
    return compiler.dumps(*kernel.specialize(arch=arch, **options).compiler_inputs)


def around(name, kernel, arch="gfx942", **options):
    texts = dumps(kernel, arch, **options)
    names = list(texts)
    return texts[names[names.index(name) - 1]], texts[name]


ATTENTION = ckdsl.load(ROOT / "examples/attention.ckd")["attention"]
LIBRARY = ckdsl.load(ROOT / "kernels/attention.ckd")["attention"]
GEMM = ckdsl.load(ROOT / "kernels/gemm.ckd")["gemm"]


@pytest.mark.parametrize(
    ("kernel", "waves"), [(ATTENTION, "2 to 2"), (MODULE["divide"], "2 to 8")], ids=["lds", "none"]
)
def test_occupancy_follows_the_lds(kernel, waves):
    before, after = around("choose_occupancy", kernel, **{"schedule": "qr_async"} if kernel is ATTENTION else {})
    assert "occupancy" not in before and f"occupancy {waves}" in after


def test_room_is_left_for_a_third_wave_only_if_it_seems_to_fit():
    small, large = (around("choose_occupancy", ATTENTION, "gfx90a", D=size, BN=32)[1] for size in (32, 128))
    assert "occupancy 3 to" in small and "occupancy 2 to" in large


def test_only_divisions_by_variables_go_through_f32():
    before, after = around("select_divisions", MODULE["divide"])
    assert (before.count("program_id"), after.count("program_id"), after.count("grid_position")) == (3, 0, 3)
    assert "through_f32" not in before
    assert len(re.findall(r"floordiv .*through_f32=True", after)) == 3  # two for the grid, and one by n
    assert len(re.findall(r"= mod .*through_f32=True", after)) == 3
    assert re.search(r"floordiv \S+, 3 ", after)


def test_an_exponential_is_a_multiply_add_unless_its_shift_is_large():
    before, after = around("expand_exponentials", ATTENTION)
    assert "scaled_exp" in before and "any_lane %large" not in before
    assert "scaled_exp" not in after
    assert re.search(r"(?s)any_lane %large.*%start.* = if .* = mul .* = add .*%p: .* = exp2", after)


@on("gfx942")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(("shape", "form"), [((4, 2048), "any_lane"), ((2048, 2), "exp2"), ((64, 256), "scaled_exp")])
def test_each_form_of_an_exponential_keeps_large_shifts_exact(arch, shape, form, first):
    constants = {"ROWS": shape[0], "COLUMNS": shape[1], "FIRST": first}
    before, after = around("expand_exponentials", MODULE["weights"], **constants)
    assert ("shifts_first" in before) == first and re.search("any_lane|exp2|scaled_exp", after)[0] == form
    x, m = normal(0, F32, shape, shape[:1])
    m[::3] += 2.0**20
    x += m[:, None] * (1 if first else 4)
    exponents = (x - m[:, None]) * F32.type(0.25) if first else x * F32.type(0.25) - m[:, None]
    y = MODULE["weights"](x, m, **constants, arch=arch)
    assert_close(y, np.exp(wide(exponents)))


def paces_of(text):
    """For each interleaved operation that has instructions, its line, its first slot and its number of slots."""
    lines = text.splitlines()
    return [
        (line, *map(int, pace.split("+")))
        for number, head in enumerate(lines)
        if (found := re.search(r"interleave paces=\((.*)\)", head))
        for pace, line in zip(found[1].split(", "), lines[number + 1 :], strict=False)
        if pace != "None"
    ]


def test_reads_start_ahead_of_their_dot_and_go_on_under_it():
    before, after = around("interleave", ATTENTION, "gfx950")
    assert "interleave" not in before
    (_, read, reads), (_, dot, dots) = (
        next(x for x in paces_of(after) if word in x[0]) for word in (" = read @kt", " = dot ")
    )
    assert read < dot < read + reads <= dot + dots


def test_exponentials_join_the_dot_that_their_phase_does_not_need():
    before, after = around("interleave", LIBRARY, "gfx950", schedule="v3")
    assert re.search(r"(?s) = for .*%scores\S*: [^\n]* = dot .*%p: [^\n]* = exp2", before)
    (_, first, slots), (_, dot, dots) = (
        next(x for x in paces_of(after) if re.search(pattern, x[0])) for pattern in ("%p: .* exp2", "%scores.* dot")
    )
    assert min(first + slots, dot + dots) - max(first, dot) >= dots - 1


def test_a_scalar_that_comes_from_a_tile_keeps_its_place_among_dots():
    kernel = ckdsl.loads("""
kernel shifted(a: f16[64, 64], b: f16[N, 64]) -> (c: f32[64, 64]):
    at, acc = a[:], zeros([64, 64])
    for j in range(0, N, 64):
        acc += dot(f16(dot(at, b[j:j + 64].T) + f32(j // 64 + arange(1)[:, None])), at)
    c[:] = acc
""")["shifted"]
    a, b = normal(0, F16, (64, 64), (128, 64))
    expected = sum((wide(a) @ wide(x).T + n) @ wide(a) for n, x in enumerate(np.split(b, 2)))
    assert_close(kernel(a, b, arch="gfx942"), expected, F16)


@pytest.mark.parametrize(("arch", "has_room"), [("gfx1201", True), ("gfx1100", False)])
def test_rdna_is_interleaved_only_with_registers_to_spare(arch, has_room):
    assert ("interleave" in around("interleave", LIBRARY, arch, D=128)[1]) == has_room


def test_rdna_is_not_interleaved_at_the_cost_of_a_third_workgroup():
    texts = (around("interleave", ATTENTION, "gfx1201", schedule="waves 8", D=160, BN=keys)[1] for keys in (32, 48, 64))
    assert ["interleave" in text for text in texts] == [True, False, True]  # the last has two workgroups either way


def test_a_later_slice_is_loaded_after_the_barrier_that_waits_for_the_first():
    paces = paces_of(around("interleave", LIBRARY, "gfx90a", schedule="qs")[1].partition(" = for ")[2])
    barrier = next(first for line, first, _ in paces if "barrier" in line)
    assert [first > barrier for line, first, _ in paces if "slices 4" in line] == [False, False, True, True]


def test_rdnas_dots_have_the_lowest_priority():
    after = around("prioritize", ATTENTION, "gfx1201")[1].partition(" = for ")[2]
    order = [word for word, _ in groupby(re.findall(r"level=\d|= dot|barrier", after))]
    assert order[:8] == ["level=1", "barrier", "level=0", "= dot"] * 2


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_a_large_gemm_on_rdna_multiplies_over_its_barrier(arch):
    after = around("prioritize", GEMM, arch)[1].partition(" = for ")[2]
    assert re.findall(r"= dot|barrier", after)[:4] == ["= dot", "barrier", "barrier", "= dot"]


def test_exponentials_pass_a_rescaling_to_run_under_the_next_dot():
    before, after = around("interleave", ATTENTION, "gfx90a")
    assert before.index("= exp2") < before.index("%changes") and after.index("%changes") < after.index("= exp2")
    assert any("= exp2" in line for line, _, _ in paces_of(after))


@pytest.mark.parametrize(("depth", "are_spread"), [(32, False), (64, True)])
def test_loads_are_spread_only_if_half_of_the_loop_hides_them(depth, are_spread):
    after = around("interleave", GEMM, "gfx90a", BK=depth)[1]
    assert {slots > 1 for line, _, slots in paces_of(after) if " = load " in line} == {are_spread}


@pytest.mark.parametrize(("rows", "fences"), [(4, 2), (512, 0)])
def test_a_loop_with_no_dot_keeps_its_loads_together(rows, fences):
    after = around("fence_loads", ckdsl.load(ROOT / "examples/softmax.ckd")["softmax"], "gfx1100", BM=rows)[1]
    assert len(re.findall(r"= load .*\n *fence", after)) == fences
    assert len(re.findall(r"fence.*\n *yield", after)) == fences  # both loops prefetch


@pytest.mark.parametrize(("rows", "words"), [(64, ["load", "load", "fence"]), (512, ["load", "load"])])
def test_so_are_the_loads_outside_loops(rows, words):
    after = around("fence_loads", MODULE["weights"], ROWS=rows, COLUMNS=128)[1]
    assert re.findall(r"load|fence", after)[:3] == words


@pytest.mark.parametrize(("options", "moves"), [({}, True), ({"N": 256}, False), ({"WRITES": True}, False)], ids=str)
def test_a_small_read_only_load_starts_before_the_exchange_between_waves(options, moves):
    before, after = around("start_loads_early", MODULE["turned"], "gfx90a", **options)
    assert [text.rindex("= load") < text.rindex("write") for text in (before, after)] == [False, moves]


def test_a_load_runs_under_a_dot_and_not_before_its_operands_arrive():
    texts = around("start_loads_early", MODULE["two_dots"], "gfx90a")
    assert [" ".join(re.findall(r"load|write|dot ", text)).split()[-5:] for text in texts] == [
        ["write", "dot", "load", "write", "dot"],
        ["write", "load", "dot", "write", "dot"],
    ]


@on("gfx90a")
def test_an_early_load_gives_the_same_result(arch):
    x, (w, z) = normal(0, F16, (64, 64)), normal(1, F32, (64, 64), (64, 64))
    assert_close(MODULE["turned"](x, w, z, y=poisoned((64, 64), F32), arch=arch), wide(x.T + x).sum() * wide(w))


def test_the_softmax_has_the_lowest_priority():
    before, after = around("prioritize", ATTENTION)
    assert "priority" not in before
    order = [word for word, _ in groupby(re.findall(r"level=\d|= dot|%p: ", after))]
    assert order == ["level=2", "= dot", "level=0", "%p: ", "level=1", "= dot"]


def test_a_gemms_copies_go_first_where_two_of_its_waves_share_a_simd():
    after = around("prioritize", GEMM, "gfx950", schedule="large")[1].partition(" = for ")[2]
    assert re.findall(r"priority level=\d|copy", after) == ["priority level=1", "copy", "copy", "priority level=0"]


def test_casts_and_sums_go_in_pairs():
    before, after = around("pack_pairs", ATTENTION)
    assert "registers=2" not in before
    assert set(re.findall(r"= (\w+) .*registers=2", after)) == {"cast", "reduce"}
    assert after.count("signs_zero=False") == 1  # the weights, and not the result


@on("gfx942", "gfx1100")
def test_exponentials_round_to_the_nearest_bf16(arch):
    assert "of_powers=True" in around("pack_pairs", MODULE["powers"], arch)[1]
    x = normal(0, F32, (64, 256))
    x[0, :6] = np.inf, -np.inf, 127.999, 128, 0, -200
    x.view(np.uint32)[1, :4] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0xFFC00000
    y = wide(MODULE["powers"](x, arch=arch))
    np.testing.assert_array_equal(y[0, :6], [np.inf, 0, np.inf, np.inf, 1, 0])
    assert np.isnan(y[1, :4]).all()
    exact = np.exp2(wide(x[2:]))
    assert (abs(y[2:] - exact) <= 2 ** np.floor(np.log2(exact)) * (2**-8 + 2**-23)).all()  # and exp2's own last bit


@only_on("gfx942", "gfx950")
@pytest.mark.parametrize("largest", [1.0, 1e6])
def test_four_at_a_time_become_fp8_as_in_the_interpreter(arch, largest):
    kernel, kind = MODULE["narrow"], "e4m3fnuz" if arch == "gfx942" else "e4m3"
    assert "registers=4" in around("pack_pairs", kernel, arch, T=kind)[1]
    x = normal(0, F32, (64, 256))
    x[0, :3], x[40, 7] = (largest, -largest, 2.0**-10), np.nan
    np.testing.assert_array_equal(wide(kernel(x, T=kind, arch=arch)), wide(kernel(x, T=kind, arch="cpu")))


def test_a_rescaling_becomes_a_branch():
    before, after = around("branch_on_rescalings", ATTENTION)
    assert "skips_ones" in before and "skips_ones" not in after
    assert re.search(
        r"%changes: .* = ne %decay, 1.0 .*\n.* = any_lane %changes, is_rare=False .*\n.* = if .*\n.* = mul %acc", after
    )
