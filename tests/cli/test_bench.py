import itertools
import json

import numpy as np
import pytest
from click.testing import CliRunner

import ckdsl
from ckdsl.bench.gemm_sweep import edge_shapes
from ckdsl.cli import main
from ckdsl.runtime.execute import PlannedCall
from support import AMD, needs_hopper


def bench(*arguments):
    result = CliRunner().invoke(main, ["bench", "gemm", *map(str, arguments)])
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def test_the_sweep_has_each_skinny_size_on_each_axis():
    shapes = edge_shapes()
    assert (1, 1, 1) in shapes
    for size in (1, 2, 3, 4, 7, 8, 15, 16):
        assert {(size, 8192, 8192), (8192, size, 8192), (8192, 8192, size)} <= set(shapes)


def test_a_line_for_each_shape_with_progress():
    result, records = bench("--edges", "--largest", 128, "--arch", "cpu")
    shapes = [shape for shape in edge_shapes() if max(shape) <= 128]
    assert result.exit_code == 0 and [(x["m"], x["n"], x["k"]) for x in records] == shapes
    assert all(x["ok"] and (x["dtype"], x["layout"]) == ("e4m3", "rcr") and "ms" not in x for x in records)
    assert "interpreter" in records[0]["device"]
    assert f"[2/{len(shapes)}] M=2 N=2 K=2" in result.stderr and f"{len(shapes)} of {len(shapes)}" in result.stderr


def test_options():
    result, (record,) = bench(
        "--shape", "20x30x400", "--dtype", "bf16", "--layout", "crc", "--split-k", 3, "--arch=cpu"
    )
    assert result.exit_code == 0 and (record["dtype"], record["layout"], record["split_k"]) == ("bf16", "crc", 3)
    assert 1e-4 < record["rms_error"] < 1e-2
    for shape in ("1,2", "1,2,0", "a,b,c"):
        result, records = bench("--shape", shape, "--arch", "cpu")
        assert result.exit_code == 1 and not records and "three positive integers" in result.stderr


def test_failing_shapes_are_reported_and_the_sweep_goes_on(monkeypatch):
    run = PlannedCall.run

    def faulty(call):
        out = call.objects["out"]
        if len(out) == 1:
            raise ckdsl.KernelError("a fault")
        if len(out) != 2:
            run(call)
        if len(out) == 3:
            out[2, 500] += 1
        if len(out) == 4:
            out *= 1.003

    monkeypatch.setattr(PlannedCall, "run", faulty)
    result, records = bench("--arch", "cpu", *(f"--shape={m},1000,16" for m in range(1, 6)))
    assert result.exit_code == 1 and [x["ok"] for x in records] == [False] * 4 + [True]
    for record, reason in zip(records, ["a fault", "c[0, 0] is nan", "c[2, 500] is", "RMS error"], strict=False):
        assert reason in record["reason"]


@pytest.mark.parametrize("layout", ["".join(orders) for orders in itertools.product("rc", repeat=3)])
def test_the_sweep_needs_about_a_dozen_builds(layout):
    builds = set()
    for m, n, k in edge_shapes():
        orders = ["C" if letter == "r" else "F" for letter in layout]
        a, b, c = map(np.empty, [(m, k), (k, n), (m, n)], ["float8_e4m3fn"] * 2 + ["f2"], orders)
        for kernel in ckdsl.gemm.plan(a, b, out=c, arch="gfx942").kernels():
            builds.add((kernel.function, *kernel.variant.items()))
    assert len(builds) <= (6 if layout == "rcr" else 13)


@needs_hopper
@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_the_sweep_on_a_gpu(dtype):
    result, records = bench("--edges", "--largest", 4096, "--dtype", dtype, "--repeat", 2, "--arch", "sm_90")
    assert result.exit_code == 0, [x for x in records if not x["ok"]]
    assert all(0 < x["ms"] < 5 and "sm_90" in x["device"] for x in records)


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD)
def test_the_sweep_in_the_emulator(arch):
    result, records = bench("--edges", "--largest", 128, "--shape=7,333,1000", "--shape=8,1,8192", "--arch", arch)
    assert result.exit_code == 0, [x for x in records if not x["ok"]]
    assert records[0]["dtype"] == ("e4m3fnuz" if arch == "gfx942" else "e4m3")
