"""Reports generated code that a vendor's compiler refused, which is always a fault of ckdsl's."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ckdsl import bugs
from ckdsl.errors import CompilerBug

_HEAD_LINES = 8
_HEAD_COLUMNS = 240


def rejected(summary: str, file_name: str, source: str, log: str, command: Callable[[Path], str]) -> CompilerBug:
    """Saves the source, the whole log and `command(source's path)`, and returns an error that quotes little."""
    lines = log.splitlines()
    first_error = next((index for index, line in enumerate(lines) if "error" in line), 0)
    head = [line[:_HEAD_COLUMNS] for line in lines[first_error : first_error + _HEAD_LINES]]
    bug = CompilerBug("\n".join([f"{summary}:", *head]))
    bugs.save(bug, {file_name: source, "build.log": log})
    if bug.folder:
        bugs.save(bug, {"build.sh": f"{command(bug.folder / file_name)}\n"})
    return bug
