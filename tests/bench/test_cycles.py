"""The modelled cycles of the library's AMD binaries. After a deliberate change, `--refresh-cycles` stores them anew."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import ckdsl
from ckdsl.backends import emulator
from ckdsl.backends.emulator import counts as measure
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.bench.counts import implementations, table
from ckdsl.bench.counts.problems import PROBLEMS, Backward, Decode, Forward, Gemm
from ckdsl.cli import main
from ckdsl.targets import TARGETS
from support import BF16, F16, F32, assert_close, normal, poisoned, wide

STORED = Path(__file__).with_name("cycles.json")
DRIFT = 1.02
SMALLER = {Forward: {"heads": 1, "length": 512}, Backward: {"heads": 1, "length": 256}, Decode: {"batch": 1}, Gemm: {}}
QUICK = [
    *(("forward-f16-d128", arch) for arch in ("gfx942", "gfx950", "gfx1201")),
    *((name, "gfx942") for name in ("backward", "decode", "gemm")),
]
MORE = [
    *((name, "gfx950") for name in ("backward", "decode", "decode-page16", "decode-page128", "gemm")),
    *((name, "gfx942") for name in ("decode-page16", "decode-page128")),
    *(
        (name, "gfx90a")
        for name in ("forward-f16-d128", "forward-bf16-d64-causal", "decode", "decode-page16", "backward")
    ),
    ("forward-f16-d128", "gfx1100"),
    ("forward-f16-d128-causal", "gfx1100"),
    *(("gemm", arch) for arch in ("gfx1100", "gfx1201")),
]
MAIN = [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE)]


def small(name):
    return replace(PROBLEMS[name], **SMALLER[type(PROBLEMS[name])])


@cache
def launches_of(name, arch, **options):
    whole = {"num_splits": 1} if name.startswith("forward") else {}  # as at the full size
    return implementations.our_launches(small(name), arch, check="gemm" not in name, **whole, **options)


def launch_of(name, arch, **options):
    (launch,) = launches_of(name, arch, **options)
    return launch


def mnemonics(launch, wave=0):
    return [step.name for step in launch.report.timing.waves[wave].steps]


@pytest.mark.slow
def test_gfx1100s_weights_reach_their_dot_through_the_crossbar():
    names = Counter(mnemonics(launch_of("forward-f16-d64", "gfx1100")))
    assert names["ds_swizzle_b32"] > names["v_fma_mixhi_f16"] > 8 * names["v_permlanex16_b32"]


def test_floats_that_a_waves_lanes_share_are_loaded_in_flight_together():
    """As scalar loads, each would be waited for before the next."""
    rows = ckdsl.loads("""
kernel rows(x: f32[N, 128], w: f32[N, 2]) -> (y: f32[N, 128]):
    grid i in range(0, N, 32)
    y[i:i + 32] = x[i:i + 32] * load(w[i + arange(32), 0], fill=1.0)[:, None]
""")["rows"]
    x, w = normal(0, F32, (40, 128), (40, 2))
    with emulator.watch(timing=True) as launches:
        assert_close(rows(x, w, arch="gfx1201", device="emulator"), wide(x) * wide(w[:, :1]))
    assert mnemonics(launches[0]).count("global_load_b32") == 4


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_a_fill_of_minus_infinity_takes_no_select(dtype):
    kernel = ckdsl.loads("""
kernel padded[T = f32](x: T[_M, 64]) -> (y: T[64, 64]):
    y[:] = load(x[:64], fill=-inf)
""")["padded"]
    x = normal(0, dtype, (40, 64))
    with emulator.watch(timing=True) as launches:
        y = kernel(x, y=poisoned((64, 64), dtype), arch="gfx942", device="emulator")
    assert (y[:40] == x).all() and np.isneginf(wide(y[40:])).all()
    names = mnemonics(launches[0])
    last_load = max(n for n, name in enumerate(names) if name.startswith("global_load"))
    assert not any("cndmask" in name for name in names[last_load:])


@pytest.mark.slow
def test_most_of_an_f32_dots_multiply_adds_issue_in_pairs_on_rdna():
    a, b = normal(0, F32, (512, 32), (512, 32))
    with emulator.watch(timing=True) as launches:
        assert_close(ckdsl.gemm(a, b.T, split_k=1, arch="gfx1201", device="emulator"), wide(a) @ wide(b).T, F32)
    names = Counter(mnemonics(launches[0]))
    assert names["v_dual_fmac_f32"] > 1.3 * names["v_fmac_f32_e32"] > 0


@pytest.mark.parametrize("measured", ["work", "cycles"])
@pytest.mark.parametrize(("name", "arch"), MAIN)
def test_no_kernel_has_slowed(name, arch, measured, request):
    """On a full card, and in a launch so small that each workgroup is alone."""
    cycles = sum(getattr(launch.report.timing, measured) for launch in launches_of(name, arch))
    compiler = find_toolchain().hipcc.version
    stored = json.loads(STORED.read_bytes())
    if request.config.getoption("--refresh-cycles"):
        stored |= {"compiler": compiler, f"{name} {arch} {measured}": cycles}
        STORED.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
    if stored["compiler"] != compiler:
        pytest.skip(f"the stored cycles are those of {stored['compiler']}")
    assert cycles <= DRIFT * stored[f"{name} {arch} {measured}"]


@pytest.mark.parametrize(("name", "arch"), MAIN)
def test_nothing_spills_and_waves_share_each_simd(name, arch):
    for counts in map(measure.count, launches_of(name, arch)):
        assert counts.scratch_bytes == 0
        # Decode is bound by memory, and spends its LDS on loads in flight. `test_no_kernel_has_slowed` guards it.
        assert counts.waves_per_simd >= 2 or name.startswith("decode")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_a_large_gemms_main_loop_keeps_the_matrix_units_busy(arch):
    """Over the middle half of one wave's matrix instructions. It shares its SIMD with one other."""
    wave = launch_of("gemm-k4096", arch).report.timing.waves[-1]
    issues = [(cycle, step.cycles) for cycle, step in zip(wave.issued, wave.steps, strict=True) if "mfma" in step.name]
    starts, lengths = np.array(issues[len(issues) // 4 : -len(issues) // 4]).T
    print(busy := 2 * lengths[:-1].sum() / np.ptp(starts))
    assert 0.9 <= busy <= 1


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_usual_iteration_takes_one_branch_and_works_out_no_bound(arch):
    steps = launch_of("forward-f16-d128", arch).report.timing.waves[0].steps
    barriers = [n for n, step in enumerate(steps) if step.name in ("s_barrier", "s_barrier_wait")]
    iteration = steps[barriers[8] : barriers[10] + 1]
    assert iteration[0].operation is iteration[-1].operation
    assert sum(a.operation.next_address != b.operation.address for a, b in pairwise(iteration)) == 1
    assert not any("readfirstlane" in step.name for step in iteration)


def test_both_of_backwards_kernels_count():
    problem, entry = small("backward"), implementations.Entry.of("ckdsl", "", launches_of("backward", "gfx942"))
    assert entry.counts.multiply_adds == 7 * problem.length**2 * problem.size
    assert entry.busy["matrix"] * entry.cycles == pytest.approx(entry.counts.multiply_adds / 1024, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_backward_takes_no_longer_where_heads_share_their_keys(arch):
    problems = (Backward(heads=4, kv_heads=kv_heads, length=512) for kv_heads in (1, 4))
    shared, apart = (implementations.ours(problem, arch, None).cycles for problem in problems)
    assert shared < 1.03 * apart


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.slow
def test_causal_tiles_are_dealt_evenly_to_the_chiplets(arch):
    """In the plain order one chiplet would get the longest of each head's eight tiles."""
    launch = implementations.our_launches(Forward(size=64, causal=True, heads=8), arch, num_splits=1)[0]
    timing, units = launch.report.timing, TARGETS[arch].rates.processors
    assert timing.cycles_of(units) < 1.1 * timing.work


def test_v3s_groups_take_turns_at_the_matrix_unit():
    launch = launch_of("forward-f16-d128", "gfx950", pipeline="v3")

    def multiplies(wave):
        """For each stretch between two barriers."""
        stretches = " ".join(mnemonics(launch, wave)).split("s_barrier")
        return np.array(["v_mfma" in stretch for stretch in stretches])

    early, late = multiplies(0), multiplies(launch.waves - 1)
    assert len(early) == len(late)
    steady = slice(8, -8)
    assert early[steady].sum() > 8
    assert (early != late)[steady].all()


def test_v3_puts_its_exponentials_between_matrix_instructions():
    launch = launch_of("forward-f16-d128", "gfx950", pipeline="v3")
    stretches = [stretch.split() for stretch in " ".join(mnemonics(launch)).split("s_barrier")]
    mixed = [stretch for stretch in stretches[8:-8] if any(name.startswith("v_exp") for name in stretch)]
    assert mixed
    for stretch in mixed:
        kinds = ["matrix" if "mfma" in name else "vector" for name in stretch if name.startswith("v_")]
        runs = [(kind, len(list(run))) for kind, run in groupby(kinds)]
        shadows = [length for (kind, _), (_, length) in pairwise(runs) if kind == "matrix"]
        assert len(shadows) == kinds.count("matrix") >= 8
        assert 2 <= np.median(shadows) <= 8


@pytest.mark.parametrize("name", ["decode", "decode-page128"])
@pytest.mark.slow
def test_decode_reads_the_cache_once_for_a_whole_group(name):
    problem = small(name)
    cached = problem.inputs["k"].nbytes + problem.inputs["v"].nbytes
    assert problem.group > 1
    assert cached <= launch_of(name, "gfx942").report.global_bytes_read <= 1.01 * cached


def test_the_counts_add_up():
    launch, problem = launch_of("forward-f16-d128", "gfx942"), small("forward-f16-d128")
    counts, classes = measure.count(launch), launch.report.instructions
    assert counts.matrix + counts.non_matrix == classes.total() - classes["wait"] - classes["hint"]
    assert counts.multiply_adds == 2 * problem.length**2 * problem.size
    assert len(mnemonics(launch)) == pytest.approx(classes.total() / launch.report.waves, rel=0.05)


def test_a_wrong_result_is_not_counted():
    problem = small("forward-f16-d128")
    results = {"o": problem.answers["o"].copy()}
    problem.check("nobody", results)
    results["o"][0, 0, 77, 5] += 0.01
    with pytest.raises(ckdsl.Error, match="nobody computes a wrong 'o'"):
        problem.check("nobody", results)


def test_the_command(tmp_path):
    def bench(*words):
        return CliRunner().invoke(main, ["bench", "--arch", "gfx942", *words])

    result = bench("-k", "page128", "--no-rivals", "--json", str(tmp_path / "counts.json"))
    assert result.exit_code == 0
    assert "not times" in result.output
    (entry,) = json.loads((tmp_path / "counts.json").read_bytes())["cases"]["decode-page128"]["entries"]
    assert all(f" {entry[column] / 1000:.1f} " in result.output for column in ("cycles", "vector"))
    assert bench("--list").output.split() == list(PROBLEMS)
    assert "no counted case matches 'gem'" not in bench("-k", "gem", "--list").output
    assert "no counted case matches 'gemn'" in bench("-k", "gemn").output
    assert "no gfx942 GPU" in bench("--plot", "ratios.png").output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward-bf16-d128", "forward-f16-d64-causal", "backward", "decode-page128", "gemm"])
def test_both_baselines_get_the_answer(name):
    comparison = table.compare(PROBLEMS[name], "gfx942")
    assert [entry.implementation for entry in comparison.baselines][:2] == ["stock CK", "Triton"]
    ours, fewest = comparison.ours[0].counts.multiply_adds, min(x.counts.multiply_adds for x in comparison.baselines)
    assert 5 * ours == (7 if name == "backward" else 5) * fewest  # with no atomics, the scores are made twice
