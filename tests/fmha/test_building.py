"""Setting up libraries, opening them, and scripts that import `fmha_utils`."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import ckdsl
from ckdsl import fmha
from ckdsl.fmha import FmhaRunner, building, library, machine, setup_fmha_dispatcher, setup_multiple_fmha_dispatchers
from support import ROOT, examples, needs_hopper

from .trials import FAMILIES, Trial, config, problem


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("executor", [lambda: None, ThreadPoolExecutor], ids=["processes", "given"])
def test_many(executor, tmp_path):
    good, other = config("cpu"), config("cpu", vlayout="c")
    assert good.name == other.name
    configs = [good, config("cpu", data_type="fp64"), other, config("gfx942", pipeline="v3"), replace(good)]
    calls = []
    results = setup_multiple_fmha_dispatchers(configs, str(tmp_path), False, 2, executor(), lambda *x: calls.append(x))
    assert all(result.config is given for result, given in zip(results, configs, strict=True))
    assert [result.success for result in results] == [True, False, True, False, True]
    assert "no data_type 'fp64'" in results[1].error and "not on gfx942" in results[3].error
    assert results[0].library_path == results[4].library_path != results[2].library_path
    assert calls == [*(("codegen", n, 5) for n in range(1, 6)), *(("compile", n, 4) for n in range(1, 5))]
    Trial(other, problem(other)).run(results[2].runner)


@pytest.mark.slow
def test_a_cluster_whose_workers_have_caches_of_their_own(tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    configs = [config("gfx942", mask=mask) for mask in ("no", "top_left")]
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "caller"))
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.run(lambda dask_worker: os.environ.update(CKDSL_CACHE=f"{tmp_path}/worker-{dask_worker.name}"))
        setups = setup_multiple_fmha_dispatchers(configs, tmp_path / "built", executor=client.get_executor())
    for setup in setups:
        assert setup.success, setup.error
        Trial(setup.config, problem(setup.config)).run(setup.runner)
    assert list(tmp_path.glob("worker-*/*.entry")) and not (tmp_path / "caller").exists()


def test_a_library_is_reused_unless_it_is_damaged_or_stale(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(building, "build_library", lambda given: built.append(given) or library.build_library(given))
    counts = []
    for disturb in (None, None, "damage", "upgrade"):
        if disturb == "damage":
            next(tmp_path.iterdir()).write_bytes(b"PK")
        elif disturb == "upgrade":
            monkeypatch.setattr(library, "_own_source", lambda: "another")
        assert setup_fmha_dispatcher(config("cpu"), tmp_path).success
        counts.append(len(built))
    assert counts == [1, 1, 2, 3]


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in setup_fmha_dispatcher(config("cpu"), tmp_path / "file").error


def test_libraries_that_cannot_be_opened(tmp_path):
    path = setup_fmha_dispatcher(config("cpu"), tmp_path).library_path
    (tmp_path / "ck.so").write_bytes(b"\x7fELF")
    ckdsl.Library().save(tmp_path / "other.ckdlib")
    later = ckdsl.Library.open(path)
    later.metadata["fmha"]["version"] += 1
    later.save(tmp_path / "later.ckdlib")
    for name, message in [
        ("absent", "No such file"),
        ("ck.so", "only libraries that it built"),
        ("other.ckdlib", "not built from a dispatcher config"),
        ("later.ckdlib", "upgrade ckdsl"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            FmhaRunner.from_library(tmp_path / name)
    with pytest.raises(ckdsl.Error, match="is for cpu, not gfx942"):
        FmhaRunner.from_library(path, "gfx942")


def test_a_kernel_that_the_library_lacks_is_built():
    built = config("gfx950", **FAMILIES["fwd"])
    runner = setup_fmha_dispatcher(built).runner
    Trial(built, problem(built), keywords={"window_left": 7, "window_right": 0}).run(runner)
    assert (runner.kernel_count, FmhaRunner.from_library(runner.library_path).kernel_count) == (2, 1)


@pytest.mark.parametrize(("asked", "built"), [((0, 1000), (16, 256)), ((100, 50), (96, 48))])
def test_odd_tiles(asked, built):
    odd = config("cpu", tile_m0=asked[0], tile_n0=asked[1])
    runner = setup_fmha_dispatcher(odd).runner
    assert runner.tile == built
    Trial(odd, problem(odd)).run(runner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "fields"),
    [
        *((arch, {"hdim_q": 256, "hdim_v": 256}) for arch in ("gfx942", "gfx950")),
        *((arch, {"mask": "top_left"}) for arch in ("gfx90a", "gfx1100", "gfx1201")),
        *(("gfx950", {"pipeline": name}) for name in ("v3", "qr_async_trload", "qs")),
        *(("gfx942", {"family": name}) for name in ("fwd_splitkv", "fwd_pagedkv", "batch_prefill", "bwd_dq_dk_dv")),
        ("gfx942", {"data_type": "fp32"}),
        ("gfx942", {"data_type": "fp8bf16", "qscale": "blockscale"}),
    ],
    ids=str,
)
def test_the_default_tile_is_fitted(arch, fields):
    usual = fmha.FmhaKernelConfig(gfx_arch=arch, **fields)
    setup = setup_fmha_dispatcher(usual)
    assert setup.success, setup.error
    Trial(usual, problem(usual, 130, 140, batch=1)).run_any(setup.runner)


def test_detecting_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "find_gpu", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (fmha.detect_gpu_arch(), fmha.detect_gpu_arch("gfx90a")) == ("gfx942", "gfx90a")
    for tool, line in (("rocminfo", "  Name:  gfx1201"), ("amd-smi", "TARGET_GRAPHICS_VERSION: gfx950")):
        (tmp_path / tool).write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / tool).chmod(0o755)
        assert fmha.detect_gpu_arch() == line.split()[-1]


def test_compile_flags(tmp_path):
    (source := tmp_path / "kernel.hip").write_text('#include <hip/hip_runtime.h>\nextern "C" __global__ void k() {}\n')
    subprocess.run([*fmha.fmha_compile_flags("gfx942"), source, "-o", tmp_path / "kernel.co"], check=True)
    assert (tmp_path / "kernel.co").read_bytes().startswith(b"\x7fELF")
    assert fmha.fmha_compile_flags("gfx942", "/my/hipcc")[:2] == ["/my/hipcc", "--genco"]


def test_a_script_that_puts_another_module_on_its_path(tmp_path):
    (tmp_path / "fmha_utils.py").write_text("raise ImportError")
    (tmp_path / "script.py").write_text(
        "import sys\nsys.path.insert(0, sys.argv[1])\nfrom fmha_utils import FmhaProblem\nprint(FmhaProblem.__module__)"
    )
    assert python("-m", "fmha_utils", tmp_path / "script.py", tmp_path, cwd=ROOT).startswith("ckdsl.fmha")


def test_the_example_uses_every_name():
    text = (ROOT / "examples/dispatcher.py").read_text()
    assert all(len(re.findall(rf"\b{name}\b", text)) > 1 for name in fmha.__all__)


@pytest.mark.parametrize(
    "arch",
    [
        *(pytest.param(a, marks=pytest.mark.slow) for a in ("gfx942", "gfx950")),
        pytest.param("sm_90", marks=needs_hopper),
    ],
)
def test_example(arch):
    assert python("-m", "fmha_utils", "examples/dispatcher.py", arch, cwd=ROOT).count(" is right: ") == 7


def test_manual():
    python("-c", "\n".join(examples("fmha.md")), cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("editable", [[], ["--editable"]], ids=["wheel", "editable"])
def test_installed(editable, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("-m", "pip", "install", "--no-deps", "--ignore-installed", "--prefix", tmp_path / "new", *editable, source)
    [site] = (tmp_path / "new").rglob("site-packages")
    # With -S, the tests' own install of ckdsl is out of sight, and only its dependencies are lent.
    libraries = os.pathsep.join(path for path in sys.path if Path(path).name == "site-packages")
    code = (
        f"import site, sys; sys.path.insert(0, {str(site)!r}); site.addsitedir({str(site)!r}); import fmha_utils as f"
    )
    code += "; print(f.__file__, f.setup_fmha_dispatcher(f.FmhaKernelConfig(gfx_arch='cpu')).success)"
    found = python("-S", "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": libraries})
    assert found.split() == [str((source if editable else site) / "fmha_utils.py"), "True"]
