"""The library of one config: a saved ckdsl library, with the config and the tile that fitted as its metadata."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from ckdsl.builds import cache
from ckdsl.builds.pools import ThreadPool
from ckdsl.deploy.library import Library
from ckdsl.errors import ArgumentError, Error
from ckdsl.fmha.config import FmhaKernelConfig
from ckdsl.fmha.config_json import config_from_json, kernel_name_from_config
from ckdsl.fmha.features import Features
from ckdsl.fmha.jobs import example_jobs
from ckdsl.fmha.machine import detect_gpu_arch, get_dispatcher_root
from ckdsl.fmha.request import Job
from ckdsl.fmha.tiles import with_fitting_tile
from ckdsl.targets import TARGETS

VERSION = 1  # of the metadata
SUFFIX = ".ckdlib"


class LibraryError(Error, RuntimeError):
    """A library cannot be opened. Scripts for the dispatcher catch this as a RuntimeError."""


class FmhaDispatcherLib:
    def __init__(self, kernels: Library, path: Path) -> None:
        self.kernels, self.path = kernels, path
        try:
            facts = kernels.metadata["fmha"]
            if facts["version"] > VERSION:
                raise LibraryError(f"{path} was written by a later release; upgrade ckdsl")
            self.config = config_from_json(facts["config"])
            self.features = Features(self.config).changed(tile=facts["tile"] and tuple(facts["tile"]))
            self.built_by: str = facts["built_by"]
        except (LookupError, TypeError, ArgumentError):
            raise LibraryError(f"{path} is a ckdsl library, but was not built from a dispatcher config") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> FmhaDispatcherLib:
        try:
            return cls(Library.open(path), Path(path))
        except ArgumentError as cause:
            error = LibraryError(cause.message)
            if Path(path).suffix == ".so":
                error.notes.append("ckdsl opens only libraries that it built; set the config up again")
            raise error from None

    @classmethod
    def find(cls) -> FmhaDispatcherLib | None:
        """The library of `FmhaRunner.from_prebuilt()`, if it has been built."""
        if (arch := detect_gpu_arch()) not in TARGETS:
            return None
        path = library_path(FmhaKernelConfig(gfx_arch=arch))
        return cls.load(path) if is_reusable(path) else None

    def initialize(self, arch: str | None = None) -> bool:
        """Whether its kernels are for that target."""
        return arch in (None, self.features.arch)

    def kernel_count(self) -> int:
        return sum(len(kernel.builds) for kernel in self.kernels.kernels)

    def cleanup(self) -> None:
        """Nothing needs it: each run frees its own memory."""


def library_path(config: FmhaKernelConfig, folder: str | os.PathLike[str] | None = None, name: str = "") -> Path:
    """Unlike `config.name`, the file's name tells apart any two configs that build differently."""
    Features(config)
    name = name or kernel_name_from_config(json.loads(config.to_codegen_json()))
    return Path(get_dispatcher_root() if folder is None else folder).absolute() / f"{name}.{config.gfx_arch}{SUFFIX}"


def is_reusable(path: Path) -> bool:
    """It holds code that we will run, so, as in the cache, another user's is not taken."""
    try:
        return path.stat().st_uid == os.geteuid() and FmhaDispatcherLib.load(path).built_by == _own_source()
    except (OSError, LibraryError):
        return False


def build_library(config: FmhaKernelConfig) -> Library:
    def build(features: Features) -> Library:
        document = json.loads(config.to_codegen_json())
        facts = {"version": VERSION, "config": document, "tile": features.tile, "built_by": _own_source()}
        add_kernels(library := Library({"fmha": facts}), example_jobs(features))
        return library

    return with_fitting_tile(Features(config), build)


def add_kernels(library: Library, jobs: Iterable[Job]) -> None:
    plans = [plan for job in jobs for plan in job.plans()]
    if plans[0].plan.arch == "cpu":
        return
    with ThreadPool() as pool:
        list(pool.map(lambda kernel: kernel.build, [kernel for plan in plans for kernel in plan.kernels()]))
    for plan in plans:
        library.add(plan, general=False)


@functools.cache
def _own_source() -> str:
    """A digest of ckdsl, so that a setup never reuses what another version built."""
    folders = [Path(str(resources.files(package))) for package in ("ckdsl", "ckdsl.backends", "ckdsl.kernels")]
    files = {path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".ckd", ".hpp", ".cuh")}
    return cache.digest(*sorted(path.read_text(encoding="utf-8") for path in files))
