"""A crash anywhere in the compiler says that it is a bug, and leaves a folder that crashes alike."""

import runpy
import shutil
import tempfile

import numpy as np
import pytest

import ckdsl
from ckdsl import bugs, lowering
from ckdsl.frontend import operators, tree

FILES = {
    "base.ckd": "SEVEN = 7",
    "own/main.ckd": """\
from ..base import SEVEN
from softmax import finite
kernel k[T = f32, F = None, TOP = 0.0, tune BM = 4](x: T[N], bias: T[N] = None) -> (y: T[N]):
    grid i in range(0, N, BM)
    t = x[i:i + BM]
    y[i:i + BM] = minimum(F(t) * SEVEN + bias[i:i + BM], TOP)
schedule wide for k:
    BM = 64
    t in shared
    waves 2
""",
}


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "cache"))
    for name, text in FILES.items():
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text(text)

    def call():
        x, helper = np.ones(5, np.float16), ckdsl.loads("fn f(t): return tanh(t)")["f"]
        kernel = ckdsl.load(tmp_path / "work/own/main.ckd")["k"]
        try:
            return kernel.compile(x[::-1], x, F=helper, TOP=np.inf, schedule="wide", arch="gfx942")
        finally:
            shutil.rmtree(tmp_path / "work")

    return call


def crashes_twice(call):
    with pytest.raises(ckdsl.CompilerBug, match=r"(?s)KeyError: 'planted'.*a bug in ckdsl.*saved in") as first:
        call()
    assert "KeyError" in (first.value.folder / "traceback.txt").read_text()
    with pytest.raises(ckdsl.CompilerBug, match="planted"):
        runpy.run_path(str(first.value.folder / bugs.SCRIPT))


def test_in_the_parser(call, monkeypatch):
    monkeypatch.setattr(tree.TreeReader, "grid", lambda *_: {}["planted"])
    crashes_twice(call)


def test_in_the_checker(call, monkeypatch):
    monkeypatch.setattr(operators, "mathematical", lambda *_: {}["planted"])
    crashes_twice(call)


def test_in_a_pass(call, monkeypatch):
    seen = []

    def broken(function, context):
        seen.append((repr(context), [(op.code, op.parameters()) for op in function.body.walk()]))
        raise KeyError("planted")

    monkeypatch.setattr(lowering, "PREPARE", (broken,))
    crashes_twice(call)
    assert seen[0] == seen[1]


def test_a_bug_is_reported_though_nothing_can_be_saved(call, monkeypatch, tmp_path):
    monkeypatch.setattr(operators, "mathematical", lambda *_: {}["planted"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ckdsl.CompilerBug, match="planted") as caught:
        call()
    assert caught.value.folder is None
