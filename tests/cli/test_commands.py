import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from ckdsl.builds import cache
from ckdsl.cli import main
from ckdsl.runtime import cpu_launch
from ckdsl.runtime.comparison import compare

TEXT = """\
fn square(t):
    return t * t

kernel rows[T = f32, D = 32, F = None, tune BM = 8](x: T[N, D], scale: f32, bias: T[D] = None) -> (y: T[N, D]):
    grid i in range(0, N, BM)
    t = f32(x[i:i + BM]) * scale
    if bias is not None:
        t += f32(bias)
    y[i:i + BM] = T(t if F is None else F(t))

schedule tall for rows:
    BM = 16
"""


@pytest.fixture
def ckdsl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.ckd").write_text(TEXT)
    Path("two.ckd").write_text(TEXT + "kernel idle(x: f32[Unused]):\n    pass\n")
    Path("bad.ckd").write_text(TEXT.replace("* scale", "* scal"))
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def test_emit_ir_follows_constants_and_schedules(ckdsl):
    text = ckdsl("compile k.ckd --emit ir --schedule tall -D T=bf16 -D D=24 --with bias").stdout
    assert "bf16[16, 24]" in text and "in bias" in text


def test_compile_for_several_targets(ckdsl):
    result = ckdsl("compile k.ckd --arch gfx942,sm_90 -o out.bin")
    assert result.exit_code == 0, result.output
    assert [line.split(":")[0] for line in result.stdout.splitlines() if "registers" in line] == [
        "rows for gfx942",
        "rows for sm_90",
    ]
    assert [Path(f"out.{arch}.bin").read_bytes()[:4] for arch in ("gfx942", "sm_90")] == [b"\x7fELF"] * 2


@pytest.mark.parametrize(("emit", "mark"), [("schedule", "layout L0"), ("source", "ck_tile"), ("asm", "s_endpgm")])
def test_emit_text(ckdsl, emit, mark):
    assert mark in ckdsl(f"compile k.ckd --arch gfx942 --emit {emit}").stdout


def test_run_with_files(ckdsl):
    np.save("x.npy", np.arange(6.0).reshape(2, 3))
    result = ckdsl("run k.ckd --arch cpu --input x=x.npy --input scale=2 -D F=square -D T=f16 --output y=y.npy")
    assert "on the numpy interpreter" in result.stdout
    assert np.load("y.npy").dtype == np.float16
    assert np.load("y.npy").tolist() == [[0, 4, 16], [36, 64, 100]]


def test_run_makes_up_what_is_not_given(ckdsl):
    assert "with N=160, scale=1.0" in ckdsl("run k.ckd --arch cpu --shape D=50 --output all.npz").stdout
    y = np.load("all.npz")["y"]
    assert y.shape == (160, 50) and abs(y.std() - 1) < 0.05


def test_check_passes_a_right_result_and_fails_a_wrong_one(ckdsl, monkeypatch):
    line = "run k.ckd --arch gfx942 --device emulator --shape N=19 --check"
    result = ckdsl(line)
    assert result.exit_code == 0 and "gfx942 emulator" in result.stdout and ": ok" in result.stdout
    monkeypatch.setattr(cpu_launch, "_emulate", lambda launch, arrays: None)
    result = ckdsl(line)
    assert result.exit_code == 1 and "608 of 608 elements are NaN or infinite on one side only: FAILED" in result.stdout


def test_comparison():
    x = np.array([3, 4, -np.inf, np.nan], np.float32)
    assert compare(x * np.float32(1.0005), x, 1e-3)[0]
    assert not compare(x * np.float32(1.002), x, 1e-3)[0]
    assert not compare(abs(x), x, 1e-3)[0]
    assert not compare(x[:2], 0 * x[:2], 1e-3)[0]
    assert compare(np.int32([1, 2]), np.int32([1, 3]), 1) == (False, "1 of 2 elements differ")


def test_check_reports_every_file(ckdsl):
    Path("placed.ckd").write_text(TEXT + "    on sm_90:\n        tt in shared\n")
    result = ckdsl("check bad.ckd two.ckd placed.ckd")
    assert (result.exit_code, result.stdout) == (1, "two.ckd: ok\n")
    assert [line.split(" ", 2)[:2] for line in result.stderr.splitlines() if not line.startswith(" ")] == [
        ["error:", "bad.ckd:6:28:"],
        ["warning:", "two.ckd:13:20:"],
        ["error:", "placed.ckd:14:9:"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile bad.ckd --arch gfx942", "bad.ckd:6:28: 'scal' is not defined; did you mean 'scale'?"),
        ("run k.ckd --arch cpu --output k.ckd", "k.ckd is a source file"),
        ("check /dev/null", "defines nothing"),
        ("compile absent.ckd", "cannot read absent.ckd"),
        ("compile k.ckd --arch gfx9", "there is no arch 'gfx9'"),
        ("compile k.ckd --arch cpu --emit asm", "the interpreter has no asm"),
        ("compile k.ckd --emit ir --kernel row", "did you mean 'rows'?"),
        ("compile k.ckd --emit ir --schedule tal", "did you mean 'tall'?"),
        ("compile k.ckd --emit ir -D DD=1", "did you mean 'D'?"),
        ("compile k.ckd --emit ir -D D", "-D takes NAME=VALUE"),
        ("compile k.ckd --emit ir --with bais", "did you mean 'bias'?"),
        ("compile k.ckd --emit ir -o no/such/folder", "No such file or directory"),
        ("run two.ckd --arch cpu", "choose one with --kernel"),
        ("run k.ckd --arch cpu --shape M=3", "no parameter or constant 'M'"),
        ("run k.ckd --arch cpu -D N=3", "no constant 'N'; a run takes sizes by --shape"),
        ("run k.ckd --arch cpu -D scale=2", "no constant 'scale'"),
        ("tune k.ckd --arch gfx942 -D N=3", "no constant 'N'"),
        ("explain k.ckd --arch gfx942 -D N=3", "no constant 'N'"),
        ("run k.ckd --arch cpu --shape N=1.5", "'N' takes an integer"),
        ("run k.ckd --arch cpu --shape N=-1", "axes run from 0"),
        ("run k.ckd --arch cpu --input x=absent.npy", "absent.npy: No such file"),
        ("run k.ckd --arch cpu --input x=k.ckd", "not a .npy file"),
        ("run k.ckd --arch cpu --input x=3", "'x' takes a .npy file"),
        ("run k.ckd --arch cpu --output z=z.npy", "the kernel writes y, not 'z'"),
    ],
)
def test_a_mistake_is_one_message(ckdsl, line, message):
    result = ckdsl(line)
    assert result.exit_code == 1
    assert result.stderr.count("error: ") == 1 and message in result.stderr


def test_any_path_and_any_names(ckdsl, monkeypatch):
    folder = Path(os.fsdecode(b"a b;$(touch x) `y` *?'\"\n#error \xff\\"))
    folder.mkdir()
    (folder / "é.ckd").write_text("fn template(行): return 行 + 1")
    path = folder / (folder.name + ".ckd")
    path.write_text(
        "from é import template\nkernel 核(变量: f32[N], 常量: f32[N]) -> (int: f32[N]):\n"
        "    int[0:160] = template(变量[0:160]) - 常量[0:160]  # ??/"
    )
    monkeypatch.setenv("CKDSL_CACHE", str(folder))
    for words in (["check"], ["run", "--arch", "gfx942", "--check"], ["explain", "--arch", "sm_90", "-o", "page.html"]):
        result = CliRunner().invoke(main, [*words, str(path)])
        assert result.exit_code == 0, result.output
    assert not Path("x").exists() and len(cache.entries()) == 2


def test_a_misspelt_command(ckdsl):
    assert "did you mean 'check'?" in ckdsl("chek k.ckd").stderr


def test_a_bug_says_that_it_is_one(ckdsl, monkeypatch):
    monkeypatch.setattr(cpu_launch, "run", lambda launch, arrays: {}["key"])
    result = ckdsl("run k.ckd --arch cpu")
    assert result.exit_code == 70 and "a bug in ckdsl" in result.stderr and "Traceback" not in result.stderr
    verbose = ckdsl("run k.ckd --arch cpu -v").stderr
    assert "Traceback" in verbose and "parsed k.ckd in" in verbose


def test_cache_and_doctor(ckdsl, monkeypatch, tmp_path):
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "cache"))
    for key in "ab":
        cache.get_or_build(key, lambda: {"binary": bytes(10**6)})
    assert "2 entries (2.00 MB)" in ckdsl("cache").stdout and "damaged" in ckdsl("cache").stdout
    assert "2 entries (2.00 MB)" in ckdsl("doctor").stdout
    assert "removed 1 entry" in ckdsl("cache prune --max-size 1.5").stdout
    assert "left 0 entries" in ckdsl("cache prune").stdout
    assert "ckd_rows for sm_90" in (ckdsl("compile k.ckd --arch sm_90") and ckdsl("cache list").stdout)


def test_verbose_shows_each_stage_and_the_command(ckdsl, monkeypatch, tmp_path):
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "cache"))
    log = ckdsl("compile k.ckd --arch gfx942 -v").stderr
    for stage in ("parsed k.ckd in", "checked rows in", "assign_layouts took", "--offload-arch=gfx942", "hipcc built"):
        assert stage in log
    assert "--offload-arch" not in (again := ckdsl("-v compile k.ckd --arch gfx942").stderr) and ".entry" in again
