"""The library's .ckd files."""

from __future__ import annotations

import functools
from importlib import resources

from ckdsl.runtime.module import Module, load


@functools.cache
def library_file(name: str) -> Module:
    return load(str(resources.files("ckdsl.kernels") / f"{name}.ckd"))


@functools.cache
def tile_of(kernel: str, schedule: str | None, arch: str, **constants: object) -> tuple[int, int]:
    """The BM and BN that a schedule gives the kernel, which is named as its file is."""
    tuned = library_file(kernel).source.schedule(kernel, schedule, arch, constants).constants
    return int(tuned["BM"].value), int(tuned["BN"].value)
