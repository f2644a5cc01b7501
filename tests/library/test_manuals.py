"""The examples in the pages on GEMM and on backward run as printed."""

import shlex

import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from support import examples, run_examples


@pytest.mark.parametrize("page", ["gemm.md", "backward.md"])
def test_python(page):
    run_examples(page)


def test_command_line():
    for line in "".join(examples("gemm.md", "sh")).splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:])
        assert result.exit_code == 0, result.output
