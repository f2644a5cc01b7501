"""Which copy of the HIP runtime to call. ROCm has one, and torch's wheels bring another.

Two in one process do not know each other's streams and memory, and the second to start may see no GPU.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ckdsl.errors import DeviceError


def loaded_runtime() -> Path | None:
    """The copy that this process has loaded, if any. Two are an error."""
    paths = sorted(set(re.findall(rb"(?m) (/.*/libamdhip64[^/\n]*\.so[.\d]*)$", Path("/proc/self/maps").read_bytes())))
    if len(paths) > 1:
        error = DeviceError(f"this process has two HIP runtimes, {' and '.join(map(os.fsdecode, paths))}")
        error.notes.append(
            "import the library that brings its own before any other uses the GPU, or use builds for one ROCm"
        )
        raise error
    return Path(os.fsdecode(paths[0])) if paths else None


def _runtime_of_torch() -> Path | None:
    """torch may be imported later, and would then load this one whatever else is there."""
    spec = importlib.util.find_spec("torch")
    folders = (spec and spec.submodule_search_locations) or []
    return next((path for folder in folders for path in sorted(Path(folder).glob("lib/libamdhip64.so*"))), None)


@contextlib.contextmanager
def preferred_runtime() -> Iterator[None]:
    """hip-python opens its runtime at its first call. Inside this, that is the loaded copy, or else torch's."""
    paths = importlib.import_module("rocm.bindings.util.paths")
    usual = paths.get_library_path
    if wanted := loaded_runtime() or _runtime_of_torch():
        vars(paths)["get_library_path"] = lambda name, *rest: (
            bytes(wanted) if name == "amdhip64" else usual(name, *rest)
        )
    try:
        yield
    finally:
        vars(paths)["get_library_path"] = usual
