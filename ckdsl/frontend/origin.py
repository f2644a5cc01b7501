"""Copies of the files that a kernel was made from, and a script that makes it again: a bug's reproducer."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from ckdsl.bugs import SCRIPT
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.frontend.objects import Closure, File
from ckdsl.ir.types import DType

_HEAD = """\
from math import inf, nan
from pathlib import Path

from ckdsl.frontend import load_file

here = Path(__file__).parent
"""


def of_text(text: str) -> dict[str, str]:
    return {"source.ckd": text, SCRIPT: f"{_HEAD}load_file(here / 'source.ckd')\n"}


def of_kernel(file: File, kernel: str, constants: Mapping[str, object], present: Collection[str]) -> dict[str, str]:
    copier = _Copier()
    module = copier.load(file)
    values = ", ".join(f"{name!r}: {copier.spell(value)}" for name, value in constants.items())
    last = f"function = {module}.specialize({kernel!r}, {{{values}}}, present={sorted(present)!r})"
    return {**copier.files, SCRIPT: "\n".join([_HEAD, *copier.lines, last, ""])}


class _Copier:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.lines: list[str] = []
        self._loaded: dict[File, str] = {}

    def load(self, root: File) -> str:
        """Copies a file and its imports into a folder of their own. Gives the script's name for the file."""
        if root not in self._loaded:
            folder = self._loaded[root] = f"files{len(self._loaded)}"
            paths = {
                file: os.path.abspath(file.path)
                for file in root.with_imports()
                if file is root or not file.from_library
            }
            top = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
            names = {file: f"{folder}/{os.path.relpath(path, top)}" for file, path in paths.items()}
            names[root] = names[root] if Path(root.path).suffix == ".ckd" else f"{Path(names[root]).parent}/_.ckd"
            self.files |= {name: file.text for file, name in names.items()}
            self.lines.append(f"{folder} = load_file(here / {names[root]!r})")
        return self._loaded[root]

    def spell(self, constant: object) -> str:
        if isinstance(constant, Closure) and isinstance(file := constant.scope.chain()[-1], File):
            closures = {name: thing for name, thing in file.variables.items() if isinstance(thing, Closure)}
            names = [name for name, closure in closures.items() if closure.definition is constant.definition]
            return f"{self.load(file)}.variables[{(names or [constant.definition.name])[0]!r}]"
        if isinstance(constant, tuple | list):
            return f"({''.join(f'{self.spell(item)}, ' for item in constant)})"
        dtype = constant if isinstance(constant, DType) else as_dtype(constant)
        return repr(dtype.name) if dtype else str(constant)
