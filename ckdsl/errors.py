"""What ckdsl raises. A user's mistake is an `Error`; a fault of ckdsl's own is a `CompilerBug`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field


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
        lead = len(self.text[: self.column - 1].expandtabs(4))
        gutter = " " * len(str(self.line))
        return f" {self.line} | {self.text.expandtabs(4)}\n {gutter} | {' ' * lead}{'^' * max(self.width, 1)}"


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


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""
