"""Tuning and its winners, on a stand-in for a GPU."""

import numpy as np
import pytest

import ckdsl
from ckdsl.library.sources import library_file
from ckdsl.runtime import autotune_cache, cache, host_copies
from ckdsl.runtime.arrays import Array, c_strides, describe
from ckdsl.tuning.workload import Workload
from support import F16, assert_close, normal, wide

from .stand_in import Listener, StandIn


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    """The library's kernels keep the device that they ran on."""
    monkeypatch.setenv("CKDSL_TUNING", str(tmp_path / "tuning.json"))
    library_file.cache_clear()
    ckdsl.gemm.forget_calls()
    yield
    library_file.cache_clear()
    ckdsl.gemm.forget_calls()


def test_warm_calls_follow_a_winner_across_its_shapes_and_never_read_the_file(machine, monkeypatch):
    gpu = machine("sm_90", Listener)

    def operands(rows):
        shapes = [(rows, 64), (64, 64)]
        return [
            Array(F16, shape, c_strides(shape), place << 36, 0, True, None) for place, shape in enumerate(shapes, 1)
        ]

    def binary(rows):
        ckdsl.gemm(*operands(rows))
        return gpu.calls[-1][0]

    workload = Workload(ckdsl.gemm, tuple(operands(100)), {})
    (step,) = workload.plan().steps
    schedules = {workload.key.of_step(step): f"{step.schedule}; BK = 32"}
    autotune_cache.store(
        workload.key.call, autotune_cache.BestConfig(str(workload), "sm_90", gpu.name, True, 2.0, schedules, {})
    )
    (tuned,) = {binary(rows) for rows in [66, *range(65, 129, 5), 128]}
    with monkeypatch.context() as patch:
        patch.setattr(autotune_cache, "current", None)
        patch.setattr(cache._Entry, "add", None)
        assert {binary(rows) for rows in range(65, 129)} == {tuned}
    assert binary(129) != tuned


class Clocked(StandIn):
    """Its clock says that three ways of splitting are the fastest."""

    def time(self, work, stream=0):
        self.grids = []
        work()
        return 1e-3 * (1 + abs(max(self.grids[:1], default=1) - 3))

    def enqueue(self, function, shape, params, stream):
        getattr(self, "grids", []).append(shape[0])  # the result is one tile, so there is a workgroup for each split
        super().enqueue(function, shape, params, stream)


def test_splits_are_searched_by_the_clock(machine, monkeypatch):
    monkeypatch.setattr("ckdsl.tuning.timer.FLUSH_BYTES", 4)
    monkeypatch.setattr("ckdsl.tuning.timer._host_seconds", lambda _: 0)
    monkeypatch.setattr("ckdsl.tuning.harness.ROUNDS", 1)
    gpu, (a, b), c = machine("gfx942", Clocked), normal(0, F16, (64, 512), (512, 16)), np.zeros((64, 16), F16)
    left, right, out = (host_copies.upload(gpu, describe(x), 0) for x in (a, b, c))
    found = ckdsl.tune(ckdsl.gemm, (left, right), {"out": out}, limit=3, reference="interpreter")
    assert [x.schedule for x in found.candidates] == ["split_k=2", "split_k=3", "split_k=4"]
    assert (found.winner.options, found.winner.gain, found.winner.is_timed) == ({"split_k": 3}, 3, True)
    host_copies.download(gpu, out, describe(c), 0)
    assert not c.any()

    assert ckdsl.gemm.plan(left, right).plan.buffers["parts"].shape[0] == 3
    ckdsl.gemm(left, right, out=out)
    host_copies.download(gpu, out, describe(c), 0)
    assert_close(c, wide(a) @ wide(b))
