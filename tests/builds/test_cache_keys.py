"""Whatever can change a binary changes its key, and whole processes can race for it or die over it."""

import dataclasses
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.ck import backend
from ckdsl.backends.rocm.toolchain import find_toolchain
from ckdsl.builds import cache

MAIN = "from part import STEP\nkernel k(x: f32[N]) -> (y: f32[N]):\n    y[0:64] = x[0:64] + STEP\n"


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "part.ckd").write_text("from deeper import STEP")
    (tmp_path / "deeper.ckd").write_text("STEP = 1")
    (tmp_path / "main.ckd").write_text(MAIN)
    return tmp_path / "main.ckd"


def key(path):
    kernel = ckdsl.load(path)["k"].specialize(arch="gfx942")
    return compiler.cache_key(kernel.function, kernel.schedule, "gfx942", kernel.variant)


def test_the_key_covers_an_import_of_an_import(main):
    before = key(main)
    assert key(main) == before
    main.with_name("deeper.ckd").write_text("STEP = 2")
    assert key(main) != before


def test_the_key_covers_hipcc_and_the_headers(main, monkeypatch):
    usual, keys = find_toolchain(), {key(main)}
    for change in ({"ck_version": "later"}, {"hipcc": dataclasses.replace(usual.hipcc, version="later")}):
        monkeypatch.setattr(backend, "find_toolchain", lambda change=change: dataclasses.replace(usual, **change))
        keys.add(key(main))
    assert len(keys) == 3


@pytest.mark.parametrize("edited", ["lowering.py", "ir/registers.py", "builds/build.py"])
def test_the_key_covers_the_compiler(edited, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(compiler.__file__).parent, tmp_path / "ckdsl", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(compiler, "__file__", str(copy / "compiler.py"))
    before = compiler._own_source.__wrapped__()
    (copy / edited).write_text("")
    assert compiler._own_source.__wrapped__() != before


def test_a_build_that_is_killed_holds_up_none_of_those_that_race_it(main, tmp_path):
    (tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "ckdsl", "-v", "compile", main, "--arch", "gfx942"]

    def start():
        environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    victim = start()
    while not list(tmp_path.glob("scratch/*/kernel.hip")):
        assert victim.poll() is None
        time.sleep(0.005)
    victim.kill()
    victim.communicate()
    logs = [racer.communicate()[0] for racer in [start(), start()]]
    assert all("k for gfx942: " in log for log in logs), logs
    assert sum(log.count("hipcc built kernel.hip") for log in logs) == len(cache.entries()) == 1
    assert ckdsl.load(main)["k"](np.zeros(64, np.float32), arch="gfx942", device="emulator").tolist() == [1] * 64


def test_damaged_parser_tables_are_made_again(main, tmp_path):
    (tmp_path / "ckdsl").mkdir()
    (tmp_path / "ckdsl/grammar.lalr").write_bytes(b"\x80\x05 nonsense")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "ckdsl", "check", main], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "ckdsl/grammar.lalr").stat().st_size > 10_000
