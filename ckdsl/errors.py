"""What ckdsl raises. A user's mistake is an `Error`; a fault of ckdsl's own is a `CompilerBug`."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

_EXCERPT_COLUMNS = 160


@dataclass(frozen=True)
class Span:
    """A stretch of one source line. Lines and columns count from 1."""

    path: str
    line: int
    column: int
    width: int
    text: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, or of a long one the part around the place, and under it the carets."""
        start = self.column - 1
        first = 0 if start < _EXCERPT_COLUMNS * 3 // 4 else start - _EXCERPT_COLUMNS // 2
        last = first + _EXCERPT_COLUMNS
        before = ("..." if first else "") + _visible(self.text[first:start])
        marked = _visible(self.text[start : min(start + self.width, last)])
        line = before + _visible(self.text[start:last]) + ("..." if self.text[last:] else "")
        gutter = " " * len(str(self.line))
        return f" {self.line} | {line}\n {gutter} | {' ' * _columns(before)}{'^' * max(_columns(marked), 1)}"


def _visible(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else "\ufffd" for char in text.replace("\t", "    "))


def _columns(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


class Error(Exception):
    """Something that the user can mend: a program, an argument, a missing tool."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, span)
        self.message = message
        self.span = span
        self.notes: list[str] = []

    def __str__(self) -> str:
        head = f"{self.span}: {self.message}\n{self.span.excerpt()}" if self.span else self.message
        return "\n".join([head, *(f"note: {note}" for note in self.notes)])


class CompileError(Error):
    """A program or schedule is wrong, or does not fit its target."""


class ArgumentError(Error):
    """A call's arguments do not match the kernel's signature or its `require` lines."""


class KernelError(Error):
    """A running kernel misbehaved: a failed `assert`, a conflicting write, a hazard."""


class ToolchainError(Error):
    """A compiler is missing, could not be set up, or ran out of time."""


class DeviceError(Error):
    """A GPU is missing, or a call to its driver failed."""


class CompilerBug(Exception):
    """ckdsl broke one of its own invariants. No program should be able to cause this."""

    folder: Path | None = None  # where its reproducer was saved

    def __str__(self) -> str:
        report = f"A reproducer is saved in {self.folder}: please report it." if self.folder else "Please report it."
        return f"{super().__str__()}\nThis is a bug in ckdsl, not in your program. {report}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Likeness takes quadratic time, so long names are passed over."""
    names = [other for other in known if len(other) <= 64]
    alike = [other for other in names if other.lower() == name.lower()]
    close = alike or difflib.get_close_matches(name[:99], names, 1)
    return f"; did you mean '{close[0]}'?" if close else ""


def one_of(what: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        hint = did_you_mean(str(value), known) or f"; there are {', '.join(known)}"
        raise ArgumentError(f"there is no {what} {value!r:.60}{hint}")
    return value
