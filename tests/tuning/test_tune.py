from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import ckdsl
from ckdsl.cli import main
from ckdsl.frontend import overrides
from ckdsl.frontend.schedules import SETTINGS
from ckdsl.library.planner import Planner
from ckdsl.runtime import autotune_cache
from ckdsl.tuning.building import packed
from ckdsl.tuning.harness import Harness
from ckdsl.tuning.screening import screen
from ckdsl.tuning.space import BASE, Space
from ckdsl.tuning.workload import Workload
from support import BF16, F16, F32, ROOT, assert_close, needs_hopper, normal, reference_attention, run_examples, wide

# Its usual tile leaves a GPU idle. With BM = 512 it is wrong in one element.
SOURCE = """
fn by_place(i, *, gains: f32[N]):
    return gains[i]

kernel grow[GAIN = None, tune BM = 8192](inout x: f32[N], step: f32 = 1.0) -> (y: f32[N]):
    require N % BM == 0
    grid i in range(0, N, BM)
    t = x[i:i + BM] + step * GAIN(i + arange(BM))
    x[i:i + BM] = t
    y[i:i + BM] = where((BM == 512) & (i + arange(BM) == 5), 1.002 * t, t)

kernel matmul[tune BM = 64, tune BN = 64, tune BK = 32](a: f16[M, K], b: f16[N, K]) -> (c: f16[M, N]):
    grid j in range(0, N, BN), i in range(0, M, BM)
    acc = zeros([BM, BN], f32)
    for k in range(0, K, BK):
        at, bt = a[i:i + BM, k:k + BK], b[j:j + BN, k:k + BK]
        acc += dot(at, bt.T)
    c[i:i + BM, j:j + BN] = f16(acc)
"""
EMULATED = {"arch": "gfx942", "device": "emulator"}


def statuses(tuning):
    return {x.schedule.partition("; ")[2]: x.status for x in tuning.candidates}


@pytest.mark.parametrize("place", [EMULATED, pytest.param({"arch": "sm_90"}, marks=needs_hopper)], ids=str)
def test_a_users_kernel(place, monkeypatch):
    if place is not EMULATED:  # a kernel this small takes the same time under any schedule
        monkeypatch.setattr(
            Harness, "costs", lambda _, runs: [2 - len(run.call.kernels()[0].schedule.constants) for run in runs]
        )
    module, (x, gains) = ckdsl.loads(SOURCE), normal(0, F32, 16384, 16384)
    x[5] = 3.0
    grow, before = module["grow"], x.copy()
    keywords = {"GAIN": module["by_place"].bind(gains=gains), "step": 0.5, **place}
    grow(x.copy(), **keywords)
    found = ckdsl.tune(grow, (x,), keywords, space={"BM": [8192, 1024, 512]})
    assert statuses(found) == {"BM = 1024": "measured", "BM = 512": "wrong"}
    assert "'y': 1 of 16384 elements differ" in found.candidates[-1].reason and (x == before).all()
    assert found.cost < found.untuned_cost and ("modelled cycles" in str(found)) == (place is EMULATED)

    assert grow.specialize(x, **keywords).schedule.constants["BM"].value == 1024
    assert_close(grow(x, **keywords), wide(before) + 0.5 * wide(gains))
    # The winner changes a requirement, so it serves no other length.
    keywords["GAIN"] = module["by_place"].bind(gains=gains[:16128])
    assert not grow.specialize(x[:16128], **keywords).schedule.constants


def test_a_library_function():
    a, b = normal(0, F16, (256, 64), (64, 64))
    ckdsl.gemm(a, b, **EMULATED)
    found = ckdsl.tune(ckdsl.gemm, (a, b), EMULATED, space={"BM": [32, 4096], "waves": [4]})
    assert statuses(found) == {"BM = 32; waves 4": "measured", "BM = 4096; waves 4": "pruned"}
    assert ckdsl.gemm.plan(a, b, **EMULATED).plan.steps[0].schedule == "small; BM = 32; waves 4"
    assert_close(ckdsl.gemm(a, b, **EMULATED), wide(a) @ wide(b))


def test_the_model_sees_that_stages_hide_latency():
    matmul, (a, b) = ckdsl.loads(SOURCE)["matmul"], normal(0, F16, (64, 512), (64, 512))
    found = ckdsl.tune(matmul, (a, b), EMULATED, space={"stages": [1, 3]}, save=False)
    one, three = (x.cost for x in found.candidates)
    assert three < 0.8 * one
    space = Space(matmul.specialize(**EMULATED))
    texts = " ".join(map(space.text, space.neighbours({BASE: "default"}, matmul.specialize(**EMULATED), waves=4)))
    assert all(line in texts for line in ("stages 3", "groups 2", "order descending", "order chiplets"))


@pytest.mark.slow
def test_a_winner_from_host_arrays_serves_another_card(whole_card, monkeypatch):
    def choices():
        plan = ckdsl.gemm.plan(a, b, **EMULATED).plan
        return plan.steps[0].schedule, plan.buffers["parts"].shape[0]

    a, b = normal(0, F16, (128, 4096), (4096, 256))
    untuned = choices()
    found = ckdsl.tune(ckdsl.gemm, (a, b), EMULATED, limit=4)
    assert found.cost < found.untuned_cost and untuned != (tuned := choices())
    monkeypatch.setattr(Planner, "processors", 38)
    ckdsl.gemm.forget_calls()
    assert choices() == tuned
    assert_close(ckdsl.gemm(a, b, **EMULATED), wide(a) @ wide(b))


def test_modelled_cycles_do_not_depend_on_where_numpy_put_an_array():
    matmul, memory = ckdsl.loads(SOURCE)["matmul"], normal(0, F16, 64 * 513)
    arrays = (memory[start : start + 64 * 512].reshape(64, 512) for start in range(0, 64, 8))
    workloads = [Workload(matmul, (a, a), EMULATED) for a in arrays]
    assert len({Harness(each, each.plan())._run(each.plan(), False).cycles[0] for each in workloads}) == 1


def test_a_candidate_that_writes_nothing_cannot_pass_on_an_earlier_result():
    lazy = ckdsl.loads("""
kernel lazy[tune SKIP = false](x: f32[64], inout y: f32[64]):
    if not SKIP:
        y[:] = x[:]
""")["lazy"]
    x = normal(0, F32, 64)
    workload = Workload(lazy, (x, x.copy()), {"arch": "cpu"})
    harness = Harness(workload, plan := workload.plan())
    harness.set_reference(plan, interprets=True)
    harness.checked(plan)
    with pytest.raises(ckdsl.KernelError, match="64 of 64 elements are NaN"):
        harness.checked(replace(plan, steps=(replace(plan.steps[0], schedule="SKIP = true"),)))


def test_screening_needs_no_compiler():
    def screened(text):
        return screen(packed(ckdsl.loads(SOURCE)["matmul"].specialize(arch="gfx942", schedule=text)))

    usual, huge = screened("waves 4"), screened("BM = 256; BN = 256; waves 1")
    assert usual.registers < usual.most_registers == 512 < huge.registers
    assert screened("waves 4; BK = 32").ir == usual.ir != screened("waves 2").ir
    with pytest.raises(ckdsl.CompileError, match="shared memory"):
        screened("BK = 128; at, bt in shared, stages 4")


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_every_neighbour_is_a_schedule_of_the_language(arch):
    q = np.zeros((1, 2, 256, 64), F16)
    (kernel,) = ckdsl.attention.plan(q, q, q, arch=arch).kernels()
    space = Space(kernel)
    texts = {space.text(point) for point in space.neighbours({BASE: "default"}, kernel, waves=4)}
    assert "default; attend.kt in shared, async, stages 3; attend.vt in shared, async, stages 3" in texts
    assert {"default; HOP = true", "default; waves 8"} <= texts and set(SETTINGS) <= set(space.names)
    for text in texts:
        overrides.resolve(kernel.module, kernel.name, text, arch, kernel.constants)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (print, {}, "takes a kernel"),
        (ckdsl.gemm, {"keywords": {"arch": "cpu"}}, "nothing to tune"),
        (ckdsl.gemm, {"space": {"BN": 64}}, "must list some values"),
        (ckdsl.gemm, {"space": {"wave": [1]}}, "did you mean 'waves'"),
        (ckdsl.gemm, {"space": {"BM": range(10**6), "BN": range(10**6)}}, "over the limit of 64"),
        (ckdsl.gemm, {"reference": "none"}, "there is no reference"),
        (ckdsl.gemm, {"limit": 0}, "'limit' must be"),
    ],
)
def test_mistakes(function, options, message, tuning_file):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.tune(function, normal(0, F16, (256, 64), (64, 64)), **{"keywords": EMULATED, **options})
    assert not tuning_file.exists()


def command(*words):
    return CliRunner().invoke(main, ["tune", *map(str, words)])


def test_the_command():
    words = [ROOT / "examples/softmax.ckd", "--arch=gfx942", "--device=emulator", "--limit=1", "-j1"]
    result = command(*words)
    assert result.exit_code == 0, result.output
    assert "modelled cycles  softmax: default; " in result.stderr
    assert "not timed, but ranked by the modelled cycles of an MI300X" in result.stdout
    assert "holds 1 tuned calls\nsoftmax(" in command("--list").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("atention", "did you mean 'attention'"),
        ("gemm --shape L=3", "gemm has no size 'L'"),
        ("gemm --shape M=-3", "positive integer"),
        ("gemm -D T=f16", "are for a kernel's file"),
        ("attention -o maks=causal", "did you mean 'mask'"),
    ],
)
def test_mistaken_commands(words, message):
    result = command(*words.split(), "--arch=gfx942", "--device=emulator")
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("function", ["attention_backward", "attention_paged", "attention_varlen_backward"])
def test_the_librarys_examples_in_the_emulator(function):
    result = command(function, "--shape=S=80,D=32", "-o", "mask=b", "--arch=gfx950", "--limit=2", "-j1")
    assert result.exit_code == 0 and " modelled cycles  " in result.stderr and "wrong" not in result.stderr, (
        result.output
    )


@needs_hopper
def test_a_search_on_a_gpu_mends_a_poor_tile():
    matmul, (a, b) = ckdsl.loads(SOURCE)["matmul"], normal(0, F16, (2048, 1024), (2048, 1024))
    found = ckdsl.tune(matmul, (a, b), {"arch": "sm_90"}, limit=6)
    assert found.winner.is_timed and found.winner.gain > 1.1 and "wrong" not in statuses(found).values()
    assert_close(matmul(a, b), wide(a) @ wide(b).T)


@needs_hopper
def test_splits_are_tuned_for_arrays_on_the_gpu():
    import torch

    q, k, v = normal(0, BF16, (1, 8, 1, 128), (1, 2, 8192, 128), (1, 2, 8192, 128))
    tensors = [torch.from_numpy(x.astype(F32)).cuda().bfloat16() for x in (q, k, v)]
    found = ckdsl.tune(ckdsl.attention, tensors, limit=6)
    assert any(x.schedule.startswith("num_splits=") and x.status == "measured" for x in found.candidates)
    assert list(autotune_cache.current().values()) == [found.winner]
    assert_close(ckdsl.attention(*tensors).float().cpu().numpy(), reference_attention(q, k, v), BF16)


def test_the_manuals_examples():
    run_examples("tuning.md")


@pytest.mark.slow
def test_the_search_takes_several_steps():
    x = normal(0, F32, 32768)
    double = ckdsl.loads("""
kernel double[tune BM = 8192](x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, BM)
    y[i:i + BM] = 2.0 * x[i:i + BM]
""")["double"]
    found = ckdsl.tune(double, (x,), EMULATED, limit=20)
    measured = [x for x in found.candidates if x.status == "measured"]
    assert len({x.schedule for x in measured}) == len(measured) <= 20
    assert found.cost == min(x.cost for x in measured) < min(x.cost for x in measured[:5])
    assert_close(double(x, **EMULATED), 2 * wide(x))
