"""The examples in the pages on GEMM and on backward run as printed."""

import re
import shlex

import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from support import ROOT


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize("page", ["gemm.md", "backward.md"])
def test_python(page):
    exec(examples(page, "python"), {})


def test_command_line():
    for line in examples("gemm.md", "sh").splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
