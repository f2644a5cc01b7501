import os
from concurrent.futures import Executor, ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

import ckdsl
from ckdsl import compiler
from ckdsl.builds import cache
from ckdsl.tuning import building
from support import BF16, assert_close, normal, wide

SOURCE = """
kernel double[tune BM = 64](x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, BM)
    t = x[i:i + BM]
    y[i:i + BM] = 2.0 * t
"""


class Unusable(Executor):
    def submit(self, *_):
        raise AssertionError("there was nothing to build")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")

    def keep_a_cache(dask_worker):
        os.environ["CKDSL_CACHE"] = f"{folder}/worker-{dask_worker.name}"

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(folder / "dask")}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as local, Client(local) as client:
        client.run(keep_a_cache)
        yield client.get_executor(), folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path / "caller"))


def test_binaries_come_back_from_workers_with_caches_of_their_own(cluster, monkeypatch):
    executor, folder = cluster
    double = ckdsl.loads(SOURCE)["double"]
    schedules = ["BM = 128", "t in shared, stages 2", "BM = 256", "BM = 128"]
    kernels = [double.specialize(arch="sm_90", schedule=text) for text in schedules]
    q = normal(0, BF16, (1, 2, 40, 64))
    kernels += ckdsl.attention.plan(q, q, q, arch="sm_90", dropout=0.1, seed=1).kernels()
    monkeypatch.setattr(compiler, "lower", None)  # so nothing can be built in this process

    errors = ckdsl.build_all(kernels, executor)
    assert isinstance(errors[1], ckdsl.CompileError) and "not made in a loop" in errors[1].message
    assert errors[:1] + errors[2:] == [None] * 4
    assert len(cache.entries()) == len(list(folder.glob("worker-*/*.entry"))) == 3
    del kernels[1]
    assert all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)
    assert ckdsl.build_all(kernels, Unusable()) == [None] * 4


def test_tuning_on_a_cluster(cluster, monkeypatch):
    double, x = ckdsl.loads(SOURCE.replace("64", "8192"))["double"], normal(0, "f4", 9000)
    monkeypatch.setattr(compiler, "lower", None)
    place = {"arch": "gfx942", "device": "emulator"}
    found = ckdsl.tune(double, (x,), place, space={"BM": [1024]}, executor=cluster[0])
    assert list(found.winner.schedules.values()) == ["default; BM = 1024"]
    assert_close(double(x, **place), 2 * wide(x))


def test_a_worker_with_another_compiler_is_refused(monkeypatch):
    class Older(ThreadPoolExecutor):
        def submit(self, *task):
            monkeypatch.setattr(building.compiler, "_own_source", lambda: "older")
            return super().submit(*task)

    with Older(1) as executor:
        (error,) = ckdsl.build_all([ckdsl.loads(SOURCE)["double"].specialize(arch="sm_90")], executor)
    assert "another version" in error.message and not cache.entries()
