"""The compiler's output, as text. After a deliberate change, `pytest tests/golden --refresh-golden` stores it anew,
and the diff shows what the change did."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from ckdsl.lowering import passes
from ckdsl.targets import TARGETS
from support import ROOT, examples

DUMPS = Path(__file__).parent / "dumps"
KERNELS = {
    "attention.gfx90a": "examples/attention.ckd --schedule qr",
    "attention.gfx942": "examples/attention.ckd --schedule qr_async -D CAUSAL=true",
    "attention.gfx1201": "examples/attention.ckd -D D=64",
    "attention.sm_90": "examples/attention.ckd -D CAUSAL=true",
    "attention_pingpong.gfx950": "kernels/attention.ckd --kernel attention --schedule v3",
    "attention_pingpong.sm_90": "kernels/attention.ckd --kernel attention --schedule long -D D=64",
    "gemm.gfx950": "kernels/gemm.ckd --kernel gemm",
    "gemm.sm_90": "kernels/gemm.ckd --kernel gemm",
    "linear_gelu.gfx1100": "examples/linear_gelu.ckd",
    "softmax.gfx942": "examples/softmax.ckd",
    "transpose.sm_90": "examples/transpose.ckd",
}


def ckdsl(arguments):
    result = CliRunner().invoke(main, shlex.split(arguments))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def assert_stored(request):
    def check(path, text):
        if request.config.getoption("--refresh-golden"):
            path.write_text(text)
        assert text == path.read_text(), "if the change is deliberate, run `pytest tests/golden --refresh-golden`"

    return check


@pytest.mark.parametrize("name", KERNELS)
def test_dumps(name, assert_stored, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = f"compile {KERNELS[name]} --arch {name.partition('.')[2]} --emit"
    assert_stored(DUMPS / f"{name}.ir", ckdsl(f"{command} schedule"))
    source = ckdsl(f"{command} source")
    assert_stored(DUMPS / f"{name}.cpp", source[source.index('extern "C" __global__') :])  # without the prelude


def test_the_dumps_in_the_internals_page(assert_stored, tmp_path, monkeypatch):
    def run_again(block):
        dump = ckdsl(block["arguments"])
        shown = subprocess.run(shlex.split(block["filter"]), input=dump, capture_output=True, text=True, check=True)
        assert shown.stdout.strip(), f"{block['filter']} leaves nothing"
        return f"```console\n$ ckdsl {block['arguments']} | {block['filter']}\n{shown.stdout.rstrip()}\n```"

    monkeypatch.chdir(tmp_path)
    for text in examples("internals.md", "ckd"):
        Path(re.match(r"# (\S+)", text)[1]).write_text(text)
    page = ROOT / "docs/internals.md"
    pattern = r"(?s)```console\n\$ ckdsl (?P<arguments>[^\n]*?) \| (?P<filter>[^\n]*)\n.*?```"
    text, count = re.subn(pattern, run_again, page.read_text())
    assert count == len(examples("internals.md", "console"))
    assert_stored(page, text)


def test_a_dump_after_a_pass_shows_that_pass_and_no_later_one():
    command = f"compile '{ROOT}/examples/attention.ckd' --arch gfx942 --emit"
    assert "scaled_exp" not in ckdsl(f"{command} after=canonicalize")
    assert "scaled_exp" in ckdsl(f"{command} after=fuse_exponentials")
    assert "barrier" not in ckdsl(f"{command} after=allocate_buffers")  # the next pass edits this very function
    assert ckdsl(f"{command} after=check_races") == ckdsl(f"{command} schedule")


def test_an_unknown_pass_is_refused():
    result = CliRunner().invoke(main, ["compile", f"{ROOT}/examples/softmax.ckd", "--emit", "after=canonicalise"])
    assert result.exit_code == 2 and "canonicalize" in result.output


def test_the_internals_page_names_every_pass():
    page = (ROOT / "docs/internals.md").read_text()
    names = {step.__name__ for target in TARGETS.values() for step in passes(target)}
    assert not [name for name in names if not re.search(rf"\b{name}\b", page)]
