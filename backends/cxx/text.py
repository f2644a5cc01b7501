"""Lines of C++, and identifiers for them. Nothing that a user wrote gets in except through here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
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
r n im jn ik lane wave window sums shared counter tile_scheduler subtile_guard
ck_tile int8_t fmaf fmaxf fminf fabsf logf log2f sinf cosf sqrtf floorf ceilf truncf log1pf expm1f
"""
# Macros and CK's types could have any such name.
_RISKY = re.compile(r"[A-Z][A-Z0-9]{2,}|[A-Z]\w*_\w*|(hip|cuda)\w+|s[aiet]_\w+")
COLUMNS = 120
# Where a line may break, each with what that costs in columns.
_BREAKS = ((r"(?<=[;)]) (?=\w)", 0), (r"(?<=,) ", 10), (r" (?=[?:&|]+ )", 20), (r" (?=[+-] )", 30), (" ", 80))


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


def wrapped(text: str, indent: str, more: str = "    ") -> list[str]:
    """Lines that fit. Each ends late, at a comma rather than an operator, and inside few brackets."""
    room = COLUMNS - len(indent)
    depths = list(accumulate((char in "([{") - (char in ")]}") for char in text))
    choices = [
        (cost + 40 * depths[found.start() - 1] - found.start(), *found.span())
        for pattern, cost in (_BREAKS if len(text) > room else ())
        for found in re.finditer(pattern, text[: room + 4])
        if 0 < found.start() <= room
    ]
    if not choices:
        return [indent + text]
    _, end, start = min(choices)
    return [indent + text[:end], *wrapped(text[start:], indent + more, "")]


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
        span, last, indent = self.span, self.origins[-1][1] if self.origins else None, "  " * self._depth
        if (
            span is not None
            and not text.startswith("}")
            and (last is None or (last.path, last.line) != (span.path, span.line))
        ):
            self.origins.append((len(self.lines), span))
            quote = indent + comment(f"{PurePath(span.path).name}:{span.line}: {span.text.strip()}")
            self.lines.append(quote if len(quote) <= COLUMNS else f"{quote[: COLUMNS - 3]}...")
        self.lines += wrapped(text, indent)

    def enclosed(self, head: str, statement: str, tail: str) -> None:
        """The statement in braces: on the same line, if that fits."""
        if "\n" not in statement and 2 * self._depth + len(line := f"{head} {{ {statement} }}{tail}") <= COLUMNS:
            return self.line(line)
        with self.braces(head, tail):
            return self.each(statement.split("\n"))

    def each(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.line(text)

    @contextmanager
    def braces(self, head: str = "", tail: str = "") -> Iterator[None]:
        if head.startswith("else"):
            self.lines[-1] += f" {head} {{"
        else:
            self.line(f"{head} {{".lstrip())
        with self.indented():
            yield
        self.line("}" + tail)

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
