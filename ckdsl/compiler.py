"""The compiler's entry points: from a checked kernel to scheduled IR, to C++, and to a cached binary."""

from __future__ import annotations

import functools
import importlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ckdsl import bugs
from ckdsl.builds import cache, saved
from ckdsl.builds.build import Build
from ckdsl.errors import Span
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.printer import to_text
from ckdsl.ir.variants import Variant
from ckdsl.targets import TARGETS

if TYPE_CHECKING:
    from ckdsl.backends.backend import Backend

log = logging.getLogger(__name__)


@bugs.reporting
def lower(function: Function, schedule: Schedule, arch: str, variant: Variant) -> Function:
    """The scheduled IR: laid out, pipelined, synchronised, and checked for races."""
    from ckdsl.lowering import run_passes  # a cached kernel needs none of the passes, nor networkx

    return run_passes(function, schedule, TARGETS[arch], variant)


@bugs.reporting
def dumps(function: Function, schedule: Schedule, arch: str, variant: Variant) -> dict[str, str]:
    """The IR after each pass, by the pass's name. If a pass ran at several fallback levels, this is its last result."""
    from ckdsl.lowering import run_passes

    texts: dict[str, str] = {}
    run_passes(function, schedule, TARGETS[arch], variant, lambda name, result: texts.update({name: to_text(result)}))
    return texts


@bugs.reporting
def generate(function: Function, schedule: Schedule, arch: str, variant: Variant) -> str:
    return _backend(arch).emit(lower(function, schedule, arch, variant), TARGETS[arch], variant)[0]


@bugs.reporting
def build(function: Function, schedule: Schedule, arch: str, variant: Variant) -> Build:
    """The first form of the kernel that does not spill, or else the one that spills least."""
    backend, target = _backend(arch), TARGETS[arch]

    def compile_it() -> dict[str, bytes]:
        from ckdsl.spills import lowerings

        builds, start = [], time.perf_counter()
        for lowered in lowerings(function, schedule, target, variant):
            source, config = backend.emit(lowered, target, variant)
            seconds = time.perf_counter() - start
            log.info("scheduled %s for %s and wrote its C++ in %.2f s", function.name, arch, seconds)
            builds.append(backend.compile(source, config, target))
            if not (spilled := builds[-1].resources.spilled_bytes):
                break
            log.info("%s spills %d bytes a lane", function.name, spilled)
            start = time.perf_counter()
        return saved.to_blobs(min(builds, key=lambda built: built.resources.spilled_bytes))

    return saved.from_blobs(cache.get_or_build(cache_key(function, schedule, arch, variant), compile_it))


@bugs.reporting
def lower_as_built(function: Function, schedule: Schedule, arch: str, variant: Variant) -> Function:
    """The scheduled IR of `build`'s binary. It differs from `lower`'s only if that spilled."""
    from ckdsl.spills import lowerings

    source, target = build(function, schedule, arch, variant).source, TARGETS[arch]
    forms = lowerings(function, schedule, target, variant)
    return next(form for form in forms if _backend(arch).emit(form, target, variant)[0] == source)


def cache_key(function: Function, schedule: Schedule, arch: str, variant: Variant) -> str:
    # The source lines are part of the key, as the C++ quotes them and errors point at them.
    lines = dict.fromkeys(f"{op.span}{op.span.text}" for op in function.body.walk() if op.span)
    placed = [f"{key}{[value.op.span for value in function.bindings.get(key, [])]}" for key in schedule.placements]
    parts = [to_text(function), *lines, repr(schedule), *placed, repr(sorted(variant.items())), arch]
    return cache.digest(*parts, _backend(arch).identity(), _own_source())


def disassemble(built: Build) -> str:
    return _backend(built.arch).disassemble(built.binary)


def locator(built: Build) -> Callable[[int], Span | None]:
    """Finds the .ckd line of an instruction in an AMD binary."""
    from ckdsl.backends.ck.line_table import source_lines

    return lambda address: source_lines(built, [address])[address]


def _backend(arch: str) -> Backend:
    backend: Backend = importlib.import_module(f"{TARGETS[arch].backend}.backend").BACKEND
    return backend


@functools.cache
def _own_source() -> str:
    """A digest of the compiler itself, so that a changed ckdsl never loads what an older one built."""
    backends = Path(str(importlib.import_module("ckdsl.backends").__file__)).parent
    here = Path(__file__).parent
    folders = [
        *(here / name for name in ("ir", "analysis", "transforms", "layout", "schedule")),
        *(backends / name for name in ("cxx", "ck", "cuda", "rocm")),
    ]
    files = [*here.glob("*.py"), here / "builds/build.py", here / "builds/saved.py"]
    files += [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".hpp", ".cuh")]
    return cache.digest(*(path.read_text(encoding="utf-8") for path in sorted(files)))
