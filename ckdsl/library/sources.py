"""The library's .ckd files."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import resources

from ckdsl.runtime.module import Module, load


@functools.cache
def library_file(name: str) -> Module:
    return load(str(resources.files("ckdsl.kernels") / f"{name}.ckd"))


@functools.cache
def constants_of(file: str, kernel: str, schedule: str | None, arch: str, **given: object) -> Mapping[str, int]:
    """Those that a schedule sets."""
    tuned = library_file(file).source.schedule(kernel, schedule, arch, given).constants
    return {name: int(setting.value) for name, setting in tuned.items()}


def tile_of(file: str, kernel: str, schedule: str | None, arch: str, **given: object) -> tuple[int, int]:
    tuned = constants_of(file, kernel, schedule, arch, **given)
    return tuned["BM"], tuned["BN"]
