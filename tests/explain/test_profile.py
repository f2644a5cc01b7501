"""`explain` for AMD: the launch that it makes up, and what it shows of the cycle model."""

import re
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

import ckdsl
from ckdsl.backends.emulator import watch
from ckdsl.cli import main
from ckdsl.explain import Explanation, example, to_html, to_summary, waves
from ckdsl.tuning.copies import emulated
from support import F16, ROOT, normal, slow

SOURCE = """
kernel product(a: f16[M, K], b: f16[N, K]) -> (c: f16[M, N]):
    grid j in range(0, N, 64), i in range(0, M, 64)
    acc = zeros([64, 64], f32)
    for k in range(0, K, 32):
        at, bt = a[i:i + 64, k:k + 32], b[j:j + 64, k:k + 32]
        acc += dot(at, bt.T)
    c[i:i + 64, j:j + 64] = f16(acc)

kernel prefix(x: f32[B, N], lengths: i32[B], inout y: f32[B]):
    grid b in range(B)
    assert lengths[b] <= N, "a length is too long"
    total = zeros([256], f32)
    for i in range(0, lengths[b], 256):
        total += x[b, i:i + 256]
    y[b] = sum(total, 0)
"""


@pytest.fixture(scope="module")
def product():
    return Explanation(ckdsl.loads(SOURCE)["product"].specialize(arch="gfx942"))


def test_the_summary_has_the_models_figures_and_no_others(product):
    with watch(timing=True) as launches:
        emulated(product.kernel.plan(*normal(0, F16, *[(512, 512)] * 2), c=np.empty((512, 512), F16))).run()
    timing, text = launches[0].report.timing, to_summary(product)
    assert "64 workgroups, with M=512, K=512, N=512, made up" in text
    assert re.findall(r"([\d,]+) modelled cycles", text) == [f"{timing.work / 64:,.0f}"] and "peak rates" not in text
    assert re.search(rf"matrix units +{timing.matrix_busy:.0%}", text)
    cause, cycles = timing.stalls.most_common(1)[0]
    assert re.search(rf"stalls +{cause} +{cycles / timing.stalls.total():.0%}", text)
    assert sum(product.cycles.stalls_by_line.values(), Counter()) == timing.stalls


def test_instructions_are_traced_to_their_lines(product):
    steps = {step.operation.address: step for step in product.cycles.timing.waves[0].steps}
    lines = {(step.name.split("_")[1], product.cycles.spans[address]) for address, step in steps.items()}
    assert {span.line for name, span in lines if name == "mfma"} == {7}
    assert {span.line for name, span in lines if name == "store"} == {8}


def test_the_timelines_stalls_add_up_to_the_models(product):
    profile, drawn = product.cycles, Counter()
    timing = profile.timing
    for wave in timing.waves:
        marks = list(waves.marks_of(wave, 0, wave.workgroup.end, profile.slot, timing.stalls_by_address))
        assert [mark.start for mark in marks[1:]] == [mark.end for mark in marks[:-1]]
        for mark in (mark for mark in marks if mark.stall):
            drawn[mark.stall] += mark.end - mark.start
    for cause, cycles in timing.stalls.items():
        assert drawn[cause] / drawn.total() == pytest.approx(cycles / timing.stalls.total(), abs=0.08), cause


def test_the_page_has_a_row_for_each_resident_wave_and_stalls_beside_the_source(product):
    page = to_html(product)
    assert len(re.findall(r"> group \d+, wave \d+<", page)) == product.occupancy.workgroups * product.function.waves
    assert re.findall(r">SIMD (\d) matrix unit<", page) == list("0123") and 'aria-label="timeline"' not in page
    worst, stalls = max(product.cycles.stalls_by_line.items(), key=lambda item: item[1].total())
    share = stalls.total() / product.cycles.timing.stalls.total()
    assert re.search(rf'{re.escape(worst.text)}<span class="share[^>]*>{share:.0%}<', page)


def test_a_made_up_launch_takes_the_build_that_is_explained():
    a = np.zeros((64, 64), F16)
    kernel = ckdsl.loads(SOURCE)["product"].specialize(a.T, a[:, ::-1], arch="gfx942")
    assert (kernel.variant["a"], kernel.variant["b"]) == (0, None)
    assert kernel.specialization.variant(kernel.plan(**example.arguments_for(kernel)).arrays) == kernel.variant


@pytest.mark.slow
def test_a_plan_brings_its_own_arguments_and_keeps_them():
    (a, b), out = normal(0, F16, (256, 64), (64, 64)), np.full((256, 64), np.nan, F16)
    call = ckdsl.gemm.plan(a, b, out=out, arch="gfx942")
    text = to_summary(Explanation(call.kernels()[0], call))
    assert re.search(r"launch +4 workgroups, with E=1, F=1, M=256, K=64, G=1, N=64\n", text) and np.isnan(out).all()


def test_a_kernel_that_needs_data_is_explained_without_cycles_until_it_has_some(tmp_path):
    def explain(*words):
        words = [tmp_path / "k.ckd", "--kernel=prefix", "--arch=gfx942", "-o", tmp_path / "page.html", *words]
        result = CliRunner().invoke(main, ["explain", *map(str, words)])
        assert result.exit_code == 0 and "occupancy" in result.stdout, result.output
        return result.stdout

    (tmp_path / "k.ckd").write_text(SOURCE)
    np.save(lengths := tmp_path / "lengths.npy", np.full(4, 2048, np.int32))
    for words in ([], ["--shape=B=4"]):
        assert re.search(r"not modelled: .* data in 'lengths' \(line 12\)\n.* --input", explain(*words))
    assert "not modelled: assertion failed: a length is too long" in explain(f"--input=lengths={lengths}")
    assert re.search(r"B=4, N=2048\n.*modelled cycles", explain(f"--input=lengths={lengths}", "--shape=N=2048"))


@pytest.mark.slow
def test_sizes_that_are_not_given_are_made_up(tmp_path):
    (tmp_path / "k.ckd").write_text(SOURCE)
    words = ["explain", str(tmp_path / "k.ckd"), "--kernel=product", "--arch=gfx942"]
    assert "with M=512, K=64, N=512\n" in CliRunner().invoke(main, [*words, "--shape=K=64"]).stdout
    result = CliRunner().invoke(main, [*words, "--shape=MM=64"])
    assert result.exit_code == 1 and "'MM'" in result.stderr


@pytest.mark.parametrize("name", slow("attention", "linear_attention", "linear_gelu", "rms_norm", "rotary", "softmax"))
@pytest.mark.parametrize("arch", ["gfx950", "gfx1100"])
def test_the_examples_get_a_launch_that_fills_a_unit(name, arch):
    explained = Explanation(ckdsl.load(ROOT / "examples" / f"{name}.ckd")[name].specialize(arch=arch))
    assert explained.cycles.timing.resident == explained.occupancy.workgroups and "SIMD 3" in to_html(explained)
