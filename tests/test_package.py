"""The package works away from its checkout, and the manual says what it supports."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from ckdsl.targets import TARGETS
from support import ROOT

INSTALLED_AS = {"ckdsl": "ckdsl", "backends": "ckdsl/backends", "grammar": "ckdsl/grammar", "kernels": "ckdsl/kernels"}
ATTEND = """
import sys, numpy as np, ckdsl
assert ckdsl.__file__.startswith(sys.argv[1]), ckdsl.__file__
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 100, 64)).astype(np.float16)
weights = np.exp(q.astype(float) @ k.astype(float).mT / 8) * np.tri(100)
got = ckdsl.attention(q, k, v, mask="top_left", arch="gfx942", device="emulator")
np.testing.assert_allclose(got, weights @ v / weights.sum(-1, keepdims=True), atol=3e-3)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, as a build leaves folders behind."""
    copy = tmp_path_factory.mktemp("package") / "checkout"
    return shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))


@pytest.fixture(scope="module")
def wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", checkout.parent, checkout)
    (built,) = checkout.parent.glob("*.whl")
    return built


def test_the_wheel_has_every_file_and_runs_attention(wheel, checkout, tmp_path):
    wanted = {
        f"{installed}/{path.relative_to(checkout / folder)}"
        for folder, installed in INSTALLED_AS.items()
        for path in (checkout / folder).rglob("*")
        if path.is_file() and path.parent.name != "editor"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert wanted <= set(archive.namelist())
        archive.extractall(tmp_path)
    # With -S, the dependencies are found but the hooks of an editable install are not run.
    folders = [tmp_path, sysconfig.get_path("purelib"), Path(importlib.util.find_spec("numpy").origin).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    run(sys.executable, "-S", "-c", ATTEND, tmp_path, cwd=tmp_path, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_environment(origin, wheel, checkout, tmp_path):
    if origin == "git":
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *words, cwd=checkout)
    run(sys.executable, "-m", "venv", tmp_path / "an environment")
    programs = tmp_path / "an environment/bin"
    run(programs / "pip", "install", wheel if origin == "wheel" else f"git+{checkout.as_uri()}")
    environment = os.environ | {"CKDSL_CACHE": str(tmp_path / "cache")}
    run(programs / "python", "-c", ATTEND, tmp_path, cwd=tmp_path, env=environment)
    example = shutil.copy(ROOT / "examples/attention.ckd", tmp_path)
    run(programs / "ckdsl", "explain", example, "--arch", "gfx942", "-o", "page.html", cwd=tmp_path, env=environment)
    run(programs / "ckdsl", "doctor", cwd=tmp_path, env=environment)


def test_the_support_page_is_true():
    page = (ROOT / "docs/support.md").read_text()
    for name, target in TARGETS.items():
        (row,) = re.findall(rf"^\| `{name}` .*", page, re.MULTILINE)
        _, card, lanes, shared, _, fp8, _ = (cell.strip() for cell in row.split("|")[2:-1])
        assert card.startswith(target.rates.card) and card.endswith(f", {target.rates.processors}")
        assert (lanes, shared) == (str(target.lanes), f"{target.shared_bytes // 1024} KiB")
        assert set(re.findall(r"`(\w+)`", fp8)) == {t.name for x in target.instructions for t in x.dtypes if t.is_fp8}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all(f"`{extra}`" in page for extra in extras)
