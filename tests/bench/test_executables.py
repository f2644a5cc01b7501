import csv
import json
import re
import subprocess

import pytest
from click.testing import CliRunner

from ckdsl.bench import executables
from ckdsl.cli import main
from ckdsl.runtime.execute import PlannedCall
from support import needs_hopper

NAME = r"benchmark_gemm_universal_fp8_rcr_compv[34]_default_intrawave(_(True|False)){4}(_\d+x\d+x\d+){3}"
SHAPE = ["-m=20", "-n=3", "-k=70"]


def as_the_sweep_reads(text):
    return json.loads(text[text.index("{") : text.rindex("}") + 1])


def interpreted(*flags, layout="rcr"):
    return executables.main("name", "cpu", "auto", "fp8", layout, "narrow", *SHAPE, *flags)


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=needs_hopper)])
@pytest.mark.slow
def test_the_programs_answer_cks_sweep(arch, tmp_path):
    folder = tmp_path / "it's a $folder"
    result = CliRunner().invoke(main, ["bench", "gemm", "--executables", str(folder), "--arch", arch])
    programs = sorted(folder.iterdir())
    assert result.exit_code == 0 and len(programs) > 1 and all(re.fullmatch(NAME, x.name) for x in programs)
    (program,) = folder.glob("*_64x16x16_*")
    done = subprocess.run([program, *SHAPE, "-warmup=3", "-repeat=10"], capture_output=True, text=True, check=True)
    answer = as_the_sweep_reads(done.stdout)
    assert f"benchmark_{answer['name']}" == program.name and "verified" in done.stdout
    assert list(answer["perf_result"]) == ["latency(ms)", "tflops(TFlops)", "bandwidth(GB/s)"]
    assert all(answer["perf_result"].values())
    assert ("emulator" in answer["device"]) == ("not a GPU's" in done.stderr) == (arch != "sm_90")


@pytest.mark.parametrize("init", [0, 1, 2])
def test_flags(init, capsys, tmp_path):
    flags = [f"-init={init}", "-stride_a=32", "-split_k=2", "-json_output=true", f"-csv_filename={tmp_path}/a.csv"]
    for _ in range(2):
        assert interpreted(*flags, layout="crr") == 0
        assert json.loads(capsys.readouterr().out)["problem"] == {
            "split_k": 2,
            "m": 20,
            "n": 3,
            "k": 70,
            "stride_a": 32,
            "stride_b": 3,
            "stride_c": 3,
            "dtype_a": "fp8",
            "dtype_b": "fp8",
            "dtype_acc": "fp32",
            "dtype_c": "fp16",
            "layout_a": "ColumnMajor",
            "layout_b": "RowMajor",
            "layout_c": "RowMajor",
            "structured_sparsity": False,
        }
    assert [row["k"] for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())] == ["70", "70"]


@pytest.mark.parametrize("flag", ["-structured_sparsity=true", "-stride_a=69", "-m=0", "-split_k=500"])
def test_an_unsupported_problem_gives_no_json_and_status_0(flag, capsys):
    assert interpreted(flag) == 0
    printed = capsys.readouterr()
    assert not printed.out and "does not support" in printed.err


def test_a_wrong_result_or_flag_fails(monkeypatch, capsys):
    monkeypatch.setattr(PlannedCall, "run", lambda _: None)
    assert interpreted() == 1 and not capsys.readouterr().out
    for flag in ("-m=-1", "-timer=maybe", "-verify=3", "-size=3"):
        with pytest.raises(SystemExit, match="2"):
            interpreted(flag)
