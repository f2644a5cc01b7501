"""The examples in the reference pages run as printed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import ckdsl
from ckdsl import interpreter
from ckdsl.analysis.context import Context
from ckdsl.cli import main
from ckdsl.frontend.builtins import BUILTINS
from ckdsl.ir.ops import Dot
from ckdsl.targets import TARGETS
from ckdsl.transforms.placements import attach_placements
from support import examples, run_examples

DOCS = Path(__file__).parents[2] / "docs"


def succeeds(line):
    result = CliRunner().invoke(main, shlex.split(line)[1:])
    assert result.exit_code == 0 and "warning" not in result.stderr, f"{line}\n{result.output}"


def test_language(tmp_path):
    for text in examples("language.md", "ckd"):
        (tmp_path / "example.ckd").write_text(text)
        succeeds(f"ckdsl check '{tmp_path}/example.ckd'")
        if "kernel" in text:
            succeeds(f"ckdsl run '{tmp_path}/example.ckd' --arch cpu")
    x = np.random.default_rng(0).standard_normal((21, 59), np.float32)
    y = ckdsl.loads(examples("language.md", "ckd")[0])["softmax"](x, arch="cpu")
    np.testing.assert_allclose(y, np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True), 1e-5)


def test_every_builtin_is_documented():
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "language.md").read_text()))
    assert set(BUILTINS) <= set(re.findall(r"\w+", code))


def test_the_example_pass():
    variables = run_examples("architecture.md")
    function = ckdsl.loads("kernel k(x: f32[4]) -> (y: f32[4]): y[:] = x / 2")["k"].specialize(arch="cpu").function
    halved, y = variables["halve"](function, None), np.zeros(4, np.float32)
    interpreter.run(halved, {"x": np.arange(4, dtype=np.float32), "y": y})
    assert y.tolist() == [0, 0.5, 1, 1.5] and "div" not in [op.code for op in halved.body.walk()]


def test_a_pass_keeps_the_schedules_line_about_a_tile_that_it_replaces():
    source = """
kernel k(x: f32[64, 64]) -> (y: f32[64, 64]):
    half = x[:, :] / 2
    y[:, :] = dot(half, x[:, :] * 0.5)
schedule default for k:
    half in registers
"""
    kernel = ckdsl.loads(source)["k"].specialize(arch="gfx942")
    placed = attach_placements(kernel.function, Context(TARGETS["gfx942"], kernel.schedule, kernel.variant, {}))
    (dot,) = (op for op in run_examples("architecture.md")["halve"](placed, None).body.ops if isinstance(op, Dot))
    a, b = (value.op for value in dot.operands[:2])
    assert a.code == "mul" and a.placement.space == "registers" and not b.placement


def test_python():
    run_examples("python.md")


def test_emulator(capsys):
    exec(examples("emulator.md", "python")[0], {})
    assert capsys.readouterr().out == "[0. 2. 4. 6.] 2048\n"


def test_toolchain(tmp_path):
    script = "\n".join(examples("toolchain.md", "python"))
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"CKDSL_CACHE": tmp_path}, capture_output=True
    )
    assert done.stdout == b"0\n"


def test_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "cache"))
    Path("softmax.ckd").write_text(examples("language.md", "ckd")[0])
    for line in "".join(examples("cli.md", "sh")).splitlines():
        succeeds(line)
    run_examples("cli.md")
