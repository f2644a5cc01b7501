"""Each example compares ckdsl with torch's attention, and fails if they differ. The manual runs as printed."""

import re
import subprocess
import sys

import pytest

from support import ROOT, examples, run_examples


def run(name, *arguments):
    result = subprocess.run([sys.executable, ROOT / "examples" / name, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["--dtype", "float32", "--steps", "10"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["--arch", "gfx942"], marks=pytest.mark.slow),
    ],
)
def test_training(arguments):
    losses = re.findall(r"^ *\d+  \S+  (\S+)$", run("torch_training.py", *arguments), re.MULTILINE)
    assert float(losses[-1]) < 0.9 * float(losses[0])


@pytest.mark.slow
def test_generation_with_a_real_model():
    output = run("transformers_generation.py")
    assert output.count("Paris") == 3 and output.count("from gfx942 equal") == 3


@pytest.mark.parametrize("page", ["torch.md", "flash_attn.md"])
def test_the_manual(page):
    run_examples(page)


def test_the_manual_shows_what_a_mod_becomes():
    assert [run_examples("flex.md")["source"]] == examples("flex.md", "ckd")


def test_each_switch(tmp_path):
    """In a process of its own, since it replaces flash_attn and torch's kernels."""
    (tmp_path / "switching.py").write_text("\n".join(examples("switching.md")))
    run(tmp_path / "switching.py")


def test_ckdsl_alone_loads_neither_torch_nor_a_gpu_library():
    script = "import sys; from ckdsl import *; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ckdsl" in loaded and not {"torch", "transformers", "cuda", "hip", "rocm", "cupy"} & set(loaded)
