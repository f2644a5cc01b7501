"""Turns a crash of the compiler into a `CompilerBug`, and saves a folder that reproduces it."""

from __future__ import annotations

import functools
import platform
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from ckdsl.errors import CompilerBug, Error

if TYPE_CHECKING:
    from ckdsl.ir.directives import Schedule
    from ckdsl.ir.nodes import Function
    from ckdsl.ir.variants import Variant

T = TypeVar("T")
SCRIPT = "reproduce.py"

# Gives the text of each file of a reproducer by its name. SCRIPT is one of them.
Origin = Callable[[], dict[str, str]]
# For each function from the front end, files whose script makes it again, as `function`.
ORIGINS: WeakKeyDictionary[Function, Origin] = WeakKeyDictionary()


def save(bug: CompilerBug, files: Mapping[str, str]) -> None:
    """Adds files to the bug's reproducer. If they cannot be written, the bug is still reported."""
    try:
        folder = bug.folder or Path(tempfile.mkdtemp(prefix="ckdsl-bug-"))
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        bug.folder = folder
    except OSError as cause:
        bug.add_note(f"its reproducer could not be saved: {cause}")


@contextmanager
def reported(origin: Origin) -> Iterator[None]:
    """Whatever goes wrong inside is ckdsl's fault, unless the user or the machine can mend it."""
    try:
        yield
    except (Error, OSError, MemoryError, Warning):
        raise
    except Exception as fault:
        bug = fault if isinstance(fault, CompilerBug) else CompilerBug(f"{type(fault).__name__}: {fault}")
        save(bug, {**origin(), "traceback.txt": f"{_versions()}\n\n{traceback.format_exc()}"})
        if bug is fault:
            raise
        raise bug from fault


def reporting(step: Callable[[Function, Schedule, str, Variant], T]) -> Callable[[Function, Schedule, str, Variant], T]:
    """Makes a step of `ckdsl.compiler` report its crashes, with a script that takes the same step."""

    @functools.wraps(step)
    def guarded(function: Function, schedule: Schedule, arch: str, variant: Variant) -> T:
        def origin() -> dict[str, str]:
            if function not in ORIGINS:
                return {}
            files = ORIGINS[function]()
            files[SCRIPT] += (
                f"\nfrom {step.__module__} import {step.__name__}\nfrom {type(schedule).__module__} import *\n\n"
                f"{step.__name__}(function, {schedule!r}, {arch!r}, {dict(variant)!r})\n"
            )
            return files

        with reported(origin):
            return step(function, schedule, arch, variant)

    return guarded


def _versions() -> str:
    from importlib import metadata  # slow to import

    found = [f"{each.name} {each.version}" for name in ("ckdsl", "numpy") for each in metadata.distributions(name=name)]
    return ", ".join([*dict.fromkeys(found), f"Python {platform.python_version()}"])
