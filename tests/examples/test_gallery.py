"""Each script of the gallery checks its own results, and exits if they are wrong."""

import importlib
import itertools
import re

import pytest

from support import AMD, ROOT, every, on

NAMES = re.findall(r"(?m)^\| \[(\w+)\]", (ROOT / "docs/gallery.md").read_text())


def run(name, arch, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    importlib.import_module(name).main(arch)
    assert re.search("against float64|Kolmogorov", capsys.readouterr().out)


@on("cpu", "sm_90")
@pytest.mark.parametrize("name", NAMES)
def test_the_scripts(name, arch, monkeypatch, capsys):
    run(name, arch, monkeypatch, capsys)


@pytest.mark.parametrize("case", every(16, list(itertools.product(NAMES, AMD))), ids="-".join)
def test_on_amd(case, monkeypatch, capsys):
    run(*case, monkeypatch, capsys)
