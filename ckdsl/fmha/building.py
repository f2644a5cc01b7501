"""Builds the libraries of configs, here or on any executor."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from pathlib import Path

from ckdsl.builds.files import replace_file
from ckdsl.builds.pools import ProcessPool
from ckdsl.errors import Error
from ckdsl.fmha.config import FmhaKernelConfig
from ckdsl.fmha.library import build_library, is_reusable, library_path
from ckdsl.fmha.runner import FmhaRunner

Folder = str | os.PathLike[str] | None
Progress = Callable[[str, int, int], object]
Outcome = tuple[Path, str, float]  # a library, what went wrong if anything did, and the seconds that it took


@dataclass
class FmhaSetupResult:
    success: bool
    config: FmhaKernelConfig | None = None
    runner: FmhaRunner | None = None
    library_path: str = ""
    error: str = ""
    build_time_s: float = 0.0


def setup_fmha_dispatcher(
    config: FmhaKernelConfig, output_dir: Folder = None, verbose: bool = False
) -> FmhaSetupResult:
    """Builds the config's library, or reuses it. A failure is returned, not raised."""
    [result] = setup_multiple_fmha_dispatchers([config], output_dir, verbose)
    if result.success:
        result.runner = FmhaRunner.from_library(result.library_path)
    return result


def setup_multiple_fmha_dispatchers(
    configs: Iterable[FmhaKernelConfig],
    output_dir: Folder = None,
    verbose: bool = False,
    max_workers: int | None = None,
    executor: Executor | None = None,
    progress_callback: Progress | None = None,
) -> list[FmhaSetupResult]:
    """One result for each config, in their order. The executor's workers need share no files with the caller."""
    configs, report = list(configs), progress_callback or (lambda stage, done, total: None)
    results = [FmhaSetupResult(False, config) for config in configs]
    waiting: dict[Path, list[int]] = {}  # the places of the configs that each library serves
    for place, config in enumerate(configs):
        try:
            waiting.setdefault(library_path(config, output_dir), []).append(place)
        except (Error, TypeError, AttributeError) as cause:
            results[place].error = _describe(cause)
        report("codegen", place + 1, len(configs))

    wanted = {path: configs[places[-1]] for path, places in waiting.items()}
    done, total = 0, sum(map(len, waiting.values()))
    for path, error, seconds in build_libraries(wanted, max_workers, executor):
        for result in (results[place] for place in waiting[path]):
            result.error, result.build_time_s = error, seconds
            if not error:
                result.success, result.library_path, result.runner = True, str(path), FmhaRunner(path)
            done += 1
            report("compile", done, total)
        if verbose:
            print(f"{wanted[path].name}: {error or f'ready in {seconds:.1f} s'}")
    return results


class FmhaRegistry:
    def __init__(self, name: str = "fmha") -> None:
        self.name = name
        self._configs: list[FmhaKernelConfig] = []

    def __len__(self) -> int:
        return len(self._configs)

    def register_kernel(self, config: FmhaKernelConfig) -> None:
        self._configs.append(config)

    def build(self, verbose: bool = False, max_workers: int | None = None) -> list[FmhaSetupResult]:
        return setup_multiple_fmha_dispatchers(self._configs, verbose=verbose, max_workers=max_workers)


def build_libraries(
    wanted: Mapping[Path, FmhaKernelConfig], max_workers: int | None = None, executor: Executor | None = None
) -> Iterator[Outcome]:
    """Each path, as its library is found to be there already, or is written, or fails."""
    missing = {}
    for path, config in wanted.items():
        start = time.perf_counter()
        if is_reusable(path):
            yield path, "", time.perf_counter() - start
        else:
            missing[path] = config
    workers = min(len(missing), max_workers or os.cpu_count() or 1)
    if executor is None and workers <= 1:
        yield from (_store(path, *_build(config)) for path, config in missing.items())
        return
    with contextlib.ExitStack() as stack:
        # Forked, as the dispatcher's are: spawning would run again a script that has no test of __name__.
        pool = executor or stack.enter_context(ProcessPool(workers, "fork"))
        futures = {pool.submit(_build, config): path for path, config in missing.items()}
        stack.callback(lambda: [future.cancel() for future in futures])
        for future in as_completed(futures):
            path, failure = futures.pop(future), future.exception()
            yield (path, _describe(failure), 0.0) if failure else _store(path, *future.result())


def _build(config: FmhaKernelConfig) -> tuple[bytes | str, float]:
    """The library's file, or the error. One config's failure, even by a bug, must not end a sweep."""
    start = time.perf_counter()
    try:
        return bytes(build_library(config)), time.perf_counter() - start
    except Exception as error:
        return _describe(error), time.perf_counter() - start


def _store(path: Path, built: bytes | str, seconds: float) -> Outcome:
    if isinstance(built, str):
        return path, built, seconds
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, built)
    except OSError as cause:
        return path, f"cannot write {path}: {cause.strerror}", seconds
    return path, "", seconds


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
