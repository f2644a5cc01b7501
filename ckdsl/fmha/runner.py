"""Runs and times a library's kernels on numpy arrays."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ckdsl.deploy.prebuilt import MissingKernel
from ckdsl.errors import CompilerBug, Error
from ckdsl.fmha import timing
from ckdsl.fmha.config import FmhaKernelConfig
from ckdsl.fmha.jobs import make_job
from ckdsl.fmha.keywords import Keywords, forward_api
from ckdsl.fmha.library import FmhaDispatcherLib, LibraryError, add_kernels, build_library, is_reusable, library_path
from ckdsl.fmha.machine import detect_gpu_arch
from ckdsl.fmha.records import FmhaProblem, FmhaResult
from ckdsl.fmha.request import Job
from ckdsl.fmha.tiles import with_fitting_tile

log = logging.getLogger(__name__)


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

    def _run(
        self, family: object, tensors: Sequence[object], problem: FmhaProblem, given: Mapping[str, Any]
    ) -> FmhaResult:
        try:
            keywords = Keywords(given)
            api = "bwd" if len(tensors) > 3 else forward_api(family, self._lib.features)
            features = keywords.applied_to(self._lib.features, api, problem)

            def job(tile: tuple[int, int] | None) -> Job:
                return make_job(replace(features, tile=tile), problem, keywords, tensors)

            try:
                result = self._execute(job(features.tile), features.arch)
            except MissingKernel:
                log.info("%s lacks a kernel for this run, so it is built", self._lib.path)
                tile, _ = with_fitting_tile(features, lambda tile: add_kernels(self._lib.kernels, [job(tile)]))
                result = self._execute(job(tile), features.arch)
        except (Error, CompilerBug) as error:
            return FmhaResult(False, error=str(error))
        except MemoryError as error:
            return FmhaResult(False, error=f"out of memory: {error}")
        if api != "appendkv" and result.time_ms:
            result.tflops = problem.num_ops / result.time_ms / 1e9
        return result

    def _execute(self, job: Job, arch: str) -> FmhaResult:
        timed, *others = [call.plan(None if arch == "cpu" else self._lib.kernels) for call in job.calls]
        results, seconds, device = timing.run_timed(timed)
        for call in others:
            results = timing.results_of(call) | results
        return FmhaResult(True, time_ms=1e3 * seconds, device=device, **job.collect(results))
