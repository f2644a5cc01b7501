"""Each attention example checks its own results. The manual's examples run as printed."""

import subprocess
import sys

import pytest

from support import ROOT, on, run_examples


@on("cpu", "sm_90")
@pytest.mark.parametrize(
    ("name", "checks"), [("prefill", 3), ("paged_decode", 6), ("fp8_attention", 2), ("custom_mask", 2)]
)
def test_examples(arch, name, checks):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--arch", arch]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("against float64") == checks


def test_the_manual():
    run_examples("attention.md")
