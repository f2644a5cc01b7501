"""Runs and times a library's kernels on numpy arrays."""

from __future__ import annotations

import functools
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ckdsl.deploy.prebuilt import MissingKernel
from ckdsl.errors import CompilerBug, Error
from ckdsl.fmha.config import FmhaKernelConfig
from ckdsl.fmha.features import Features
from ckdsl.fmha.jobs import make_job
from ckdsl.fmha.keywords import Keywords, forward_api
from ckdsl.fmha.library import FmhaDispatcherLib, LibraryError, add_kernels, build_library, is_reusable, library_path
from ckdsl.fmha.machine import detect_gpu_arch
from ckdsl.fmha.records import FmhaProblem, FmhaResult
from ckdsl.fmha.request import Job
from ckdsl.fmha.tiles import with_fitting_tile
from ckdsl.runtime import devices
from ckdsl.runtime.driver import Driver
from ckdsl.runtime.execute import PlannedCall
from ckdsl.tuning.timer import Timer

log = logging.getLogger(__name__)

LAUNCHES = 50  # the dispatcher's
# A slow kernel gets fewer, so that a sweep's time limit holds.
FEWEST_LAUNCHES, BATCH_SECONDS = 3, 0.2

_timer = functools.cache(Timer)


class FmhaRunner:
    """An argument that a run leaves out is as the library's config has it. docs/fmha.md lists the keywords."""

    def __init__(self, dispatch_lib: FmhaDispatcherLib | Path, arch: str | None = None) -> None:
        """A path is opened on first use, so that a sweep need not hold all of its libraries."""
        self._source = dispatch_lib
        if arch is not None and not self._lib.initialize(arch):
            raise LibraryError(f"{self.library_path} is for {self._lib.features.arch}, not {arch}")

    @property
    def _lib(self) -> FmhaDispatcherLib:
        if isinstance(self._source, Path):
            self._source = FmhaDispatcherLib.load(self._source)
        return self._source

    @classmethod
    def from_library(cls, path: str | os.PathLike[str], arch: str | None = None) -> FmhaRunner:
        return cls(FmhaDispatcherLib.load(path), arch)

    @classmethod
    def from_prebuilt(cls, arch: str | None = None) -> FmhaRunner:
        """For the default config, which is built if it has not been."""
        config = FmhaKernelConfig(gfx_arch=arch or detect_gpu_arch())
        path = library_path(config)
        if not is_reusable(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            build_library(config).save(path)
        return cls.from_library(path)

    @property
    def kernel_count(self) -> int:
        return self._lib.kernel_count()

    @property
    def library_path(self) -> str:
        return str(self._source if isinstance(self._source, Path) else self._source.path)

    @property
    def config(self) -> FmhaKernelConfig:
        return self._lib.config

    @property
    def tile(self) -> tuple[int, int] | None:
        """The rows and keys that were built, or None where ckdsl chose them."""
        return self._lib.features.tile

    def cleanup(self) -> None:
        """Nothing needs it: each run frees its own memory."""

    def run(
        self,
        Q: ArrayLike,
        K: ArrayLike,
        V: ArrayLike,
        prob: FmhaProblem,
        mask_type: int | str | None = None,
        bias_type: int | str | None = None,
        has_lse: int | None = None,
        has_dropout: int | None = None,
        has_logits: int | None = None,
        has_sink: int | None = None,
        has_skip: int | None = None,
        api_family: str | None = None,
        data_type: str | None = None,
        **kwargs: Any,
    ) -> FmhaResult:
        kwargs |= {"mask_type": mask_type, "bias_type": bias_type, "has_lse": has_lse, "has_dropout": has_dropout}
        kwargs |= {"has_logits": has_logits, "has_sink": has_sink, "has_skip": has_skip, "data_type": data_type}
        return self._run(api_family, (Q, K, V), prob, kwargs)

    def run_bwd(
        self,
        Q: ArrayLike,
        K: ArrayLike,
        V: ArrayLike,
        out: ArrayLike,
        LSE: ArrayLike,
        dO: ArrayLike,
        prob: FmhaProblem,
        data_type: str | None = None,
        mask_type: int | str | None = None,
        bias_type: int | str | None = None,
        has_dropout: int | None = None,
        has_dbias: int | None = None,
        is_deterministic: int | None = None,
        is_group_mode: int | None = None,
        is_store_randval: int | None = None,
        tile_n0: int = 128,
        **kwargs: Any,
    ) -> FmhaResult:
        """`tile_n0` sizes a workspace of the dispatcher's, which ckdsl does without."""
        kwargs |= {"data_type": data_type, "mask_type": mask_type, "bias_type": bias_type, "has_dropout": has_dropout}
        kwargs |= {"has_dbias": has_dbias, "is_deterministic": is_deterministic, "is_group_mode": is_group_mode}
        return self._run("bwd", (Q, K, V, out, LSE, dO), prob, kwargs | {"is_store_randval": is_store_randval})

    def _run(self, family: object, tensors: Sequence[Any], problem: FmhaProblem, given: dict[str, Any]) -> FmhaResult:
        try:
            keywords = Keywords(given)
            api = "bwd" if len(tensors) > 3 else forward_api(family, self._lib.features)
            features = keywords.applied_to(self._lib.features, api, problem)

            def built_job(fitted: Features) -> Job:
                add_kernels(self._lib.kernels, [job := make_job(fitted, problem, keywords, tensors)])
                return job

            try:
                result = self._execute(make_job(features, problem, keywords, tensors), features.arch)
            except MissingKernel:
                log.info("%s lacks a kernel for this run, so it is built", self._lib.path)
                result = self._execute(with_fitting_tile(features, built_job), features.arch)
        except (Error, CompilerBug) as error:
            return FmhaResult(False, error=str(error))
        except MemoryError as error:
            return FmhaResult(False, error=f"out of memory: {error}")
        if api != "appendkv" and result.time_ms:
            result.tflops = problem.num_ops / result.time_ms / 1e9
        return result

    def _execute(self, job: Job, arch: str) -> FmhaResult:
        """Without a GPU, the call is made once, and that is its time."""
        timed, *others = job.plans(None if arch == "cpu" else self._lib.kernels)
        device, start = timed.device, time.perf_counter()
        results = _results_of(timed)
        seconds = _gpu_seconds(timed, device) if isinstance(device, Driver) else time.perf_counter() - start
        for call in others:
            results = _results_of(call) | results
        runner = devices.describe_device(device, arch)
        return FmhaResult(True, time_ms=1e3 * seconds, device=runner, **job.collect(results))


def _results_of(call: PlannedCall) -> dict[str, Any]:
    results = call.run()
    return dict(zip(call.plan.results, results if isinstance(results, tuple) else [results], strict=False))


def _gpu_seconds(call: PlannedCall, gpu: Driver) -> float:
    """The mean of launches in a row, with warm caches. They work on copies, and allocate nothing."""
    launch = call.resident(gpu)
    launch()
    launches = min(max(int(BATCH_SECONDS / max(gpu.time(launch), 1e-6)), FEWEST_LAUNCHES), LAUNCHES)

    def batch() -> None:
        for _ in range(launches):
            launch()

    return _timer(gpu).race([batch], 1, is_cold=False)[0] / launches
