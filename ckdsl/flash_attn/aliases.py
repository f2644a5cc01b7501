"""Lets `import flash_attn` find this package, for the rest of one process."""

from __future__ import annotations

import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ckdsl.errors import ArgumentError

VERSION = "2.8.3"  # of the interface, which callers compare with what they need
THEIRS, OURS = "flash_attn", "ckdsl.flash_attn"


def install() -> None:
    """Call this before anything imports flash_attn. It changes no file."""
    if sys.modules.get(THEIRS, sys.modules[OURS]) is not sys.modules[OURS]:
        raise ArgumentError("the real flash_attn has been imported already; call install() before what imports it")
    uninstall()
    found = pkgutil.walk_packages(sys.modules[OURS].__path__, f"{OURS}.")
    for name in (OURS, *(module.name for module in found)):
        sys.modules[name.removeprefix("ckdsl.")] = importlib.import_module(name)
    sys.meta_path.insert(0, _FINDER)


def uninstall() -> None:
    """Later imports find the real package again, if there is one."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
        for name in [name for name in sys.modules if name.partition(".")[0] == THEIRS]:
            del sys.modules[name]


class _Distribution(importlib.metadata.Distribution):
    """Many callers ask `importlib.metadata` whether flash-attn is there, and of which version."""

    def read_text(self, filename: str) -> str | None:
        return {"METADATA": f"Name: {THEIRS}\nVersion: {VERSION}\n", "top_level.txt": THEIRS}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] == THEIRS:
            raise ModuleNotFoundError(
                f"ckdsl stands in for flash-attn's attention, and has no '{fullname}'", name=fullname
            )
        return None

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        name = getattr(context, "name", None) or THEIRS
        return [_Distribution()] if name.lower().replace("-", "_") == THEIRS else []


_FINDER = _Finder()
