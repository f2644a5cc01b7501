"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, dataclass_transform

from ckdsl.errors import Span


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Node:
    """Every kind of node is a dataclass, and is compared by identity."""

    span: Span

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)

    def children(self) -> Iterator[Node]:
        for field in vars(self).values():
            for item in field if isinstance(field, list) else [field]:
                if isinstance(item, Node):
                    yield item

    @property
    def text(self) -> str:
        """The source of the node, as far as its first line goes."""
        start = self.span.column - 1
        return self.span.text[start : start + self.span.width]


# Expressions.


class Name(Node):
    name: str


class Literal(Node):
    value: bool | int | float | str | EllipsisType | None


class Tuple(Node):
    items: list[Node]


class Unary(Node):
    operator: str
    operand: Node


class Binary(Node):
    left: Node
    operator: str
    right: Node


class Comparison(Node):
    operators: list[str]
    operands: list[Node]


class Conditional(Node):
    condition: Node
    then: Node
    otherwise: Node


class Keyword(Node):
    name: str
    value: Node


class Call(Node):
    callee: Node
    arguments: list[Node]
    keywords: list[Keyword]


class Slice(Node):
    start: Node | None
    stop: Node | None
    step: Node | None = None


class Subscript(Node):
    base: Node
    indices: list[Node]


class Attribute(Node):
    base: Node
    name: str


class Lambda(Node):
    definition: Definition


# Statements.


class Assign(Node):
    targets: list[Node]
    value: Node


class Update(Node):
    target: Node
    operator: str
    value: Node


class Evaluate(Node):
    value: Node


class Return(Node):
    value: Node | None


class Check(Node):
    keyword: str  # "require" or "assert"
    condition: Node
    message: str


class Grid(Node):
    variables: list[Name]
    ranges: list[Node]


class If(Node):
    condition: Node
    then: list[Node]
    otherwise: list[Node]


class For(Node):
    target: Node
    over: Node
    body: list[Node]


class While(Node):
    condition: Node
    body: list[Node]


class Exit(Node):
    keyword: str  # "break" or "continue"


class Bind(Node):
    """An assignment of an object that is already known, as at the start of each copy of an unrolled body."""

    target: Node
    thing: Any


RUNNING = "(running)"  # a hidden variable, which `break` makes false


# Definitions.


class Constant(Node):
    name: str
    default: Node | None
    tune: bool = False


class Parameter(Node):
    name: str
    dtype: Node | None = None
    dimensions: list[Node] | None = None  # None for a scalar
    default: Node | None = None  # of an output, its fill
    inout: bool = False
    keyword_only: bool = False
    condition: Node | None = None  # a constant, without which a kernel has no such parameter


class Definition(Node):
    """A `fn`."""

    name: str
    parameters: list[Parameter]
    body: list[Node]


class Kernel(Definition):
    constants: list[Constant]
    outputs: list[Parameter]


class Import(Node):
    module: str
    name: Name
    alias: str


# Schedules.


class Setting(Node):
    """`waves 8`, or one option of a placement: `stages 2 over j`."""

    name: str
    value: Node | None
    over: Name | None = None


class Placement(Node):
    variables: list[Name]
    space: Name
    options: list[Setting]


class Tuning(Node):
    name: str
    value: Node


class Section(Node):
    targets: list[Name]
    directives: list[Node]


class Condition(Node):
    test: Node
    directives: list[Node]


class Schedule(Node):
    name: str
    subject: Name
    extends: Name | None
    directives: list[Node]


def walk(nodes: Sequence[Node], *, into_definitions: bool = True) -> Iterator[Node]:
    """The nodes and all that they hold, in source order."""
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        yield node
        if into_definitions or not isinstance(node, Definition):
            pending += reversed(list(node.children()))


def assigned(nodes: Sequence[Node], *, into_definitions: bool = False) -> dict[str, Span]:
    """The variables that the statements bind, each with the last place that does so."""
    found: dict[str, Span] = {}

    def add(target: Node) -> None:
        if isinstance(target, Name | Parameter | Definition):
            found[target.name] = target.span
        elif isinstance(target, Tuple):
            for item in target.items:
                add(item)

    for node in walk(nodes, into_definitions=into_definitions):
        match node:
            case Assign(targets=targets) | Grid(variables=targets):
                for target in targets:
                    add(target)
            case Update(target=target) | For(target=target) | Bind(target=target):
                add(target)
            case Exit(keyword="break"):
                found[RUNNING] = node.span
            case Parameter() | Definition():
                add(node)
    return found


def exits(nodes: Sequence[Node]) -> set[str]:
    """Which of `break` and `continue` stand among the statements, and not in a loop of theirs."""
    found = {node.keyword for node in nodes if isinstance(node, Exit)}
    return found.union(*(exits(node.then + node.otherwise) for node in nodes if type(node) is If))
