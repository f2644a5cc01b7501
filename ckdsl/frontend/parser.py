"""Text to syntax tree, and the messages for text that does not parse."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.indenter import DedentError, PythonIndenter

from ckdsl import grammar
from ckdsl.errors import CompileError, did_you_mean
from ckdsl.frontend import hints, limits, syntax
from ckdsl.frontend.tree import Source, TreeReader

_PARSING = threading.Lock()  # the indenter has state
_TOO_DEEP = f"this is nested more than {limits.NESTING} deep; split it up"
# What a message may say was expected, the likeliest first.
_LITERALS = (":", ")", "]", ",", "(", "import", "for", "else", "in", "=")
_PATTERNS = {"_NEWLINE": "the end of the line", "NAME": "a name", "STRING": "a message in quotes"}
_INDENTATION = {
    "_INDENT": "unexpected indentation",
    "_DEDENT": "expected an indented block",
    "MISALIGNED": "this indentation matches no enclosing block",
}


class _Refused(Exception):
    """Holds a cause, and the token that it is about."""


class _Indenter(PythonIndenter):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        for token in super().process(stream):  # type: ignore[no-untyped-call]
            if self.paren_level + len(self.indent_level) > limits.NESTING:
                raise _Refused(_TOO_DEEP, token)
            yield token if token.type != "NAME" or token.isascii() else _normalized(token)

    def handle_NL(self, token: Token) -> Iterator[Token]:
        try:
            yield from super().handle_NL(token)
        except DedentError:
            yield Token.new_borrow_pos("MISALIGNED", "", token)  # no rule takes it, so the parser reports its place


def _normalized(name: Token) -> Token:
    """As Python has it, so that a call's keywords match."""
    if not name.isidentifier():
        stray = next((character for character in name if not f"_{character}".isidentifier()), name[0])
        raise _Refused(hints.about_character(stray), name)
    return name.update(value=unicodedata.normalize("NFKC", name))


@functools.cache
def _parser() -> Lark:
    text = Path(grammar.__file__).with_name("ckd.lark").read_text(encoding="utf-8")
    options: dict[str, Any] = {"parser": "lalr", "postlex": _Indenter(), "propagate_positions": True}
    # Building the tables takes most of a second. Lark's own cache is a pickle in the shared temporary folder.
    with contextlib.suppress(OSError):
        folder = platformdirs.user_cache_path("ckdsl")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Lark(text, cache=str(folder / "grammar.lalr"), **options)
    return Lark(text, **options)


def parse(text: str, path: str) -> list[syntax.Node]:
    """The file's top-level items."""
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ") + "\n"
    source = Source(path, text.split("\n"))
    try:
        with _PARSING:
            tree = _parser().parse(text)
    except UnexpectedCharacters as error:
        span = source.span(error.line, error.column, 1)
        advice = hints.about_line(span.text) if error.char == "`" or span.text.lstrip().startswith("/") else None
        raise CompileError(advice or hints.about_character(error.char), span) from None
    except _Refused as error:
        raise CompileError(error.args[0], source.of(error.args[1])) from None
    except UnexpectedToken as error:
        raise _explain(error, source) from None
    _check_nesting(tree, source)
    items: list[syntax.Node] = TreeReader(source).transform(tree)
    return items


def _check_nesting(tree: Tree[Token], source: Source) -> None:
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > limits.NESTING and not node.meta.empty:
            raise CompileError(_TOO_DEEP, source.of(node.meta))
        pending += [(child, depth + 1) for child in node.children if isinstance(child, Tree)]


def _explain(error: UnexpectedToken, source: Source) -> CompileError:
    token, opened = error.token, _open_brackets(error)
    if opened and token.type in ("$END", "_DEDENT"):
        return CompileError(f"this '{opened[-1]}' is never closed", source.of(opened[-1]))
    if token.type in _INDENTATION or error.accepts == {"_INDENT"}:
        return _explain_indentation(error, source)

    span = source.of(token)
    first_word = re.match(r"\s*(\w*)", span.text)
    word = first_word[1] if first_word else ""
    if advice := hints.about_line(span.text):
        return CompileError(advice, span)
    if word in ("else", "elif") and span.text[: span.column - 1].strip() in ("", word) and token.type != "_NEWLINE":
        return CompileError(f"this '{word}' follows no 'if'", span)
    found = {"_NEWLINE": "the end of the line", "$END": "the end of the file"}.get(token.type, f"'{token[:40]}'")
    hint = ""
    if token.type in ("NAME", "WORD") and span.text[: span.column - 1].strip() == word:
        hint = did_you_mean(word, {"kernel", "fn", "schedule", "from", "grid", "require", "assert", "return"} - {word})
    result = CompileError(f"expected {_wanted(error.accepts or error.expected)}, not {found}{hint}", span)
    if opened and opened[-1].line != span.line:
        result.notes.append(f"the '{opened[-1]}' on line {opened[-1].line} is still open")
    return result


def _open_brackets(error: UnexpectedToken) -> list[Token]:
    opened = []
    for item in error.state.value_stack:
        if isinstance(item, Token) and item in ("(", "["):
            opened.append(item)
        elif isinstance(item, Token) and item in (")", "]"):
            opened.pop()
    return opened


def _explain_indentation(error: UnexpectedToken, source: Source) -> CompileError:
    token = error.token
    cause = _INDENTATION.get(token.type, _INDENTATION["_DEDENT"])
    # An indentation token is the newline that comes before the line in question.
    line = (token.end_line if token.type in _INDENTATION else token.line) or 1
    while line > 1 and not source.lines[line - 1].strip():
        line -= 1
    text = source.lines[line - 1]
    return CompileError(cause, source.span(line, len(text) - len(text.lstrip()) + 1, 1))


def _wanted(terminals: set[str]) -> str:
    if "_KERNEL" in terminals and "NUMBER" not in terminals:
        return "'kernel', 'fn', 'schedule', 'from' or a constant"
    if "NUMBER" in terminals and "EQUAL" not in terminals:
        return "a statement" if "RETURN" in terminals else "an expression"
    if "PLUS" in terminals:
        terminals = terminals - {"LPAR", "IN"}  # any expression may go on with these
    spellings = {terminal.pattern.value for terminal in _parser().terminals if terminal.name in terminals}
    wanted = [f"'{text}'" for text in _LITERALS if text in spellings]
    wanted += [text for name, text in _PATTERNS.items() if name in terminals]
    return " or ".join(wanted[:3]) or "something else"
