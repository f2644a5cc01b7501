"""Turns lark's parse tree into the syntax tree.

Each method is named after a rule of the grammar. A rule with no method makes the node of its name, with its children as
the fields.
"""

from __future__ import annotations

import re
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from lark import Token, Tree

from ckdsl.errors import CompileError, Span
from ckdsl.frontend import limits, syntax
from ckdsl.frontend.syntax import Name, Node, Parameter

_WORDS: dict[str, Any] = {"true": True, "True": True, "false": False, "False": False, "None": None, "...": ...}
_KEYWORDS = frozenset(
    [*_WORDS, "and", "or", "not", "is", "in", "if", "elif", "else", "for", "fn", "lambda", "return", "pass"]
)


@dataclass(frozen=True)
class Source:
    path: str
    lines: list[str]

    def span(self, line: int, column: int, width: int) -> Span:
        return Span(self.path, line, column, width, self.lines[line - 1])

    def of(self, place: Any) -> Span:
        """The first line of a token, or of a tree's `meta`."""
        line, column = getattr(place, "line", None) or 1, getattr(place, "column", None) or 1
        one_line = getattr(place, "end_line", None) == line
        end = place.end_column if one_line else len(self.lines[line - 1].rstrip()) + 1
        return self.span(line, column, end - column)


class TreeReader:
    def __init__(self, source: Source) -> None:
        self.source = source

    def transform(self, tree: Tree[Token]) -> Any:
        children = [self.transform(child) if isinstance(child, Tree) else child for child in tree.children]
        span = self.source.of(tree.meta)
        if method := getattr(self, tree.data, None):
            return method(span, *children)
        fields = [str(child) if isinstance(child, Token) else child for child in children]
        return getattr(syntax, tree.data.rstrip("_").title())(span, *fields)

    def name(self, span: Span, token: Token) -> Name:
        if token in _KEYWORDS:
            raise CompileError(f"'{token}' is a keyword, and cannot stand here", span)
        _check_count(token, limits.NAME_CHARACTERS, "a name", "characters", span)
        return Name(span, str(token))

    def _name(self, token: Token) -> Name:
        return self.name(self.source.of(token), token)

    def _all(self, _: Span, *items: Any) -> list[Any]:
        return list(items)

    constants = outputs = _all

    def start(self, _: Span, *items: Node | list[Node] | Token) -> list[Node]:
        groups = [item if isinstance(item, list) else [item] for item in items]
        return [node for group in groups for node in group if isinstance(node, Node)]

    suite = directives = start

    def names(self, _: Span, *tokens: Token) -> list[Name]:
        return [self._name(token) for token in tokens]

    # Top level.

    def import_(self, _: Span, path: tuple[Span, str], *aliases: tuple[Name, str]) -> list[Node]:
        return [syntax.Import(*path, name, alias) for name, alias in aliases]

    def module_path(self, span: Span, *parts: Token) -> tuple[Span, str]:
        return span, "".join(parts)

    def alias(self, _: Span, name: Token, alias: Token | None) -> tuple[Name, str]:
        return self._name(name), str(alias or name)

    def global_(self, span: Span, name: Token, value: Node) -> Node:
        return self.constant(span, None, name, value)

    def constant(self, _: Span, tune: Token | None, token: Token, default: Node | None) -> Node:
        name = self._name(token)
        return syntax.Constant(name.span, name.name, default, tune is not None)

    def kernel(
        self,
        _: Span,
        name: Token,
        constants: list[syntax.Constant] | None,
        parameters: list[Parameter],
        outputs: list[Parameter] | None,
        body: list[Node],
    ) -> Node:
        constants, outputs = constants or [], outputs or []
        declared: list[syntax.Constant | Parameter] = [*constants, *parameters, *outputs]
        _check_distinct(declared)
        _check_count(declared, limits.PARAMETERS, "a kernel", "parameters", self._name(name).span)
        for parameter in parameters:
            if parameter.dtype is None:
                example = f"'{parameter.name}: f32[N]' or '{parameter.name}: f32'"
                raise CompileError(f"a kernel's parameter needs a type, as in {example}", parameter.span)
        return syntax.Kernel(self.source.of(name), str(name), parameters, body, constants, outputs)

    def function(self, _: Span, token: Token, parameters: list[Parameter], body: list[Node]) -> Node:
        _check_distinct(parameters)
        for parameter in parameters:
            if parameter.condition:
                raise CompileError("only a kernel's parameter can have a condition", parameter.condition.span)
        name = self._name(token)
        _check_count(parameters, limits.PARAMETERS, "a helper", "parameters", name.span)
        return syntax.Definition(name.span, name.name, parameters, body)

    def parameters(self, _: Span, *items: Parameter | Token) -> list[Parameter]:
        keyword_only = False
        for item in items:
            if isinstance(item, Parameter):
                item.keyword_only = keyword_only
            else:
                keyword_only = True
        return [item for item in items if isinstance(item, Parameter)]

    def parameter(
        self, span: Span, inout: Token | None, name: Token, annotation: Node | None, default: Node | None
    ) -> Parameter:
        result = Parameter(span, self._name(name).name, annotation, None, default, inout is not None)
        if isinstance(annotation, syntax.Subscript):
            result.dtype, result.dimensions = annotation.base, annotation.indices
            _check_count(annotation.indices, limits.TENSOR_AXES, "a tensor", "axes", span)
        elif inout:
            raise CompileError(f"only a tensor can be 'inout'; one with no axes is written '{name}: f32[]'", span)
        return result

    def conditional_parameter(
        self, span: Span, inout: Token | None, name: Token, annotation: Node, condition: Node
    ) -> Parameter:
        return replace(self.parameter(span, inout, name, annotation, None), condition=condition)

    def output(self, span: Span, name: Token, annotation: Node, fill: Node | None, condition: Node | None) -> Parameter:
        result = self.parameter(span, None, name, annotation, fill)
        if result.dimensions is None:
            raise CompileError(f"an output is a tensor; one with no axes is written '{annotation.text}[]'", span)
        return replace(result, condition=condition)

    # Schedules.

    def schedule(self, _: Span, name: Token, subject: Token, extends: Token | None, directives: list[Node]) -> Node:
        parent = self._name(extends) if extends else None
        return syntax.Schedule(self.source.of(name), str(name), self._name(subject), parent, directives)

    def placement(self, span: Span, variables: list[Name], space: Token, *options: syntax.Setting) -> Node:
        return syntax.Placement(span, variables, self._name(space), list(options))

    def option(self, span: Span, name: Token, value: Node | None, over: Token | None = None) -> Node:
        return syntax.Setting(span, str(name), value, self._name(over) if over else None)

    # Statements.

    def assign(self, span: Span, *parts: Node) -> Node:
        return syntax.Assign(span, list(parts[:-1]), parts[-1])

    def update(self, span: Span, target: Node, operator: Token, value: Node) -> Node:
        return syntax.Update(span, target, operator[:-1], value)

    def evaluate(self, span: Span, value: Node) -> Node | None:
        if isinstance(value, Name) and value.name in ("break", "continue"):
            return syntax.Exit(span, value.name)
        is_docstring = isinstance(value, syntax.Literal) and isinstance(value.value, str)
        return None if is_docstring else syntax.Evaluate(span, value)

    def check(self, span: Span, keyword: Token, condition: Node, message: Token | None) -> Node:
        return syntax.Check(span, str(keyword), condition, _unquote(message) if message else condition.text)

    def grid(self, span: Span, *axes: tuple[Name, Node]) -> Node:
        variables = [variable for variable, _ in axes]
        _check_distinct(variables)
        _check_count(variables, limits.GRID_AXES, "a grid", "axes", span)
        return syntax.Grid(span, variables, [over for _, over in axes])

    def grid_axis(self, _: Span, name: Token, over: Node) -> tuple[Name, Node]:
        return self._name(name), over

    def if_(self, span: Span, condition: Node, then: list[Node], otherwise: list[Node] | Node | None = None) -> Node:
        return syntax.If(span, condition, then, [otherwise] if isinstance(otherwise, Node) else otherwise or [])

    def for_(self, span: Span, names: list[Name], over: Node, body: list[Node]) -> Node:
        return syntax.For(span, names[0] if len(names) == 1 else syntax.Tuple(span, list(names)), over, body)

    # Expressions.

    def tuple_(self, span: Span, *items: Node) -> Node:
        return syntax.Tuple(span, list(items))

    def conditional(self, span: Span, then: Node, condition: Node, otherwise: Node) -> Node:
        return syntax.Conditional(span, condition, then, otherwise)

    def lambda_(self, span: Span, names: list[Name] | None, value: Node) -> Node:
        parameters = [Parameter(name.span, name.name) for name in names or []]
        _check_distinct(parameters)
        return syntax.Lambda(span, syntax.Definition(span, "lambda", parameters, [syntax.Return(value.span, value)]))

    def comparison(self, span: Span, *parts: Any) -> Node:
        return syntax.Comparison(span, list(parts[1::2]), list(parts[::2]))

    def comparator(self, _: Span, *words: Token) -> str:
        return " ".join(words)

    def call(self, span: Span, callee: Node, *arguments: Node) -> Node:
        keywords = [argument for argument in arguments if isinstance(argument, syntax.Keyword)]
        positional = list(arguments[: len(arguments) - len(keywords)])
        if any(isinstance(argument, syntax.Keyword) for argument in positional):
            raise CompileError("an argument without a keyword follows one with a keyword", span)
        _check_distinct(keywords)
        return syntax.Call(span, callee, positional, keywords)

    def subscript(self, span: Span, base: Node, *indices: Node) -> Node:
        return syntax.Subscript(span, base, list(indices))

    def number(self, span: Span, token: Token) -> Node:
        is_float = re.fullmatch(r"[\d_]*[.eE].*", token)
        try:
            value = float(token) if is_float else int(token, 0)
        except ValueError:
            raise CompileError(f"'{token[:40]}' is not a valid number", span) from None
        if isinstance(value, int) and value.bit_length() > limits.CONSTANT_BITS:
            raise CompileError(f"this constant needs more than {limits.CONSTANT_BITS} bits", span)
        return syntax.Literal(span, value)

    def string(self, span: Span, token: Token) -> Node:
        return syntax.Literal(span, _unquote(token))

    def word(self, span: Span, token: Token) -> Node:
        return syntax.Literal(span, _WORDS[token])


def _unquote(token: Token) -> str:
    quotes = 3 if token.startswith('"""') else 1
    return re.sub(r"""\\(["'\\])""", r"\1", token[quotes:-quotes])


def _check_count(items: Sized, most: int, owner: str, what: str, span: Span) -> None:
    if len(items) > most:
        raise CompileError(f"{owner} may have {most} {what}, and this one has {len(items)}", span)


def _check_distinct(items: Sequence[Name | Parameter | syntax.Constant | syntax.Keyword]) -> None:
    seen = set()
    for item in items:
        if item.name in seen:
            raise CompileError(f"'{item.name}' is named twice", item.span)
        seen.add(item.name)
