"""The helpers that generated code calls. A kernel's source holds just those that it uses, so it builds on its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from importlib import resources

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")
_DEFINED = re.compile(r"(?:#define|struct|using) (?:alignas\(.*?\) (?=[A-Z]\w+ \{))?(\w+)|\bDEV [^(]*?(\w+)\(")


class Prelude:
    """Headers in which blank lines part the definitions."""

    def __init__(self, *headers: str) -> None:
        self.definitions: dict[str, str] = {}
        for header in headers:
            for paragraph in header.strip().split("\n\n"):
                if re.match(r"using \w+::", paragraph):
                    self.definitions |= dict.fromkeys(re.findall(r"::(\w+)", paragraph), paragraph)
                elif found := _DEFINED.search(_COMMENT.sub("", paragraph)):
                    self.definitions[found[1] or found[2]] = paragraph

    def needed_by(self, code: str) -> list[str]:
        """The definitions that the code uses, each after those that it uses itself."""
        seen: set[str] = set()

        def visit(text: str) -> Iterable[str]:
            for word in _WORD.findall(_COMMENT.sub("", text)):
                if word in self.definitions and word not in seen:
                    seen.add(word)
                    yield from visit(self.definitions[word])
                    yield self.definitions[word]

        return list(dict.fromkeys(visit(code)))


@functools.cache
def load(package: str, name: str) -> Prelude:
    files = (resources.files("ckdsl.backends.cxx") / "prelude.hpp", resources.files(package) / name)
    return Prelude(*(file.read_text(encoding="utf-8") for file in files))
