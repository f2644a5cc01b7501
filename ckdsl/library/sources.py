"""The library's .ckd files."""

from __future__ import annotations

import functools
from importlib import resources

from ckdsl.runtime.module import Module, load


@functools.cache
def library_file(name: str) -> Module:
    return load(str(resources.files("ckdsl.kernels") / f"{name}.ckd"))
