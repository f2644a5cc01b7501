"""Lines of C++, and identifiers for them. Nothing that a user wrote gets in except through here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from ckdsl.errors import Span

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq errno linux unix
stdin stdout stderr math_errhandling sched_priority threadIdx blockIdx blockDim gridDim warpSize
"""
# Names that the emitters write themselves, besides those of the prelude.
_OWN = """
r im jn ik lane wave shared counter tile_scheduler subtile_guard
ck_tile fmaf fmaxf fminf fabsf logf log2f erff sinf cosf sqrtf floorf ceilf
"""
# Macros and CK's types could have any such name.
_RISKY = re.compile(r"[A-Z][A-Z0-9]{2,}|[A-Z]\w*_\w*|(hip|cuda|Layout)\w+|s[aiet]_\w+")


class Names:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*_KEYWORDS.split(), *_OWN.split(), *reserved}
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = stem = identifier(hint) + ("_" if _RISKY.fullmatch(identifier(hint)) else "")
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem.rstrip('_')}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def identifier(hint: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
    return name if name[:1].isalpha() else f"v{name}"


def comment(text: str) -> str:
    """One line of comment. A backslash at its end would swallow the next line."""
    return "// " + "".join(char if char.isprintable() else " " for char in text).strip().rstrip("\\ ")


def bare(expression: str) -> str:
    """Without the parentheses around the whole."""
    depth = 0
    for char in expression[:-1]:
        depth += (char == "(") - (char == ")")
        if depth == 0:
            return expression
    return expression[1:-1] if depth else expression


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origins: list[tuple[int, Span]] = []
        self.span: Span | None = None  # what the next line comes from
        self._depth = 1

    def line(self, text: str) -> None:
        span, last = self.span, self.origins[-1][1] if self.origins else None
        if (
            span is not None
            and not text.startswith("}")
            and (last is None or (last.path, last.line) != (span.path, span.line))
        ):
            self.origins.append((len(self.lines), span))
            self.lines.append(
                "  " * self._depth + comment(f"{PurePath(span.path).name}:{span.line}: {span.text.strip()}")
            )
        self.lines.append("  " * self._depth + text)

    def each(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.line(text)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        if head.startswith("else"):
            self.lines[-1] += f" {head} {{"
        else:
            self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
