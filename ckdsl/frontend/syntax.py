"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType

from ckdsl.errors import Span


@dataclass(eq=False)
class Node:
    span: Span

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


@dataclass(eq=False)
class Name(Node):
    name: str


@dataclass(eq=False)
class Literal(Node):
    value: bool | int | float | str | EllipsisType | None


@dataclass(eq=False)
class Tuple(Node):
    items: list[Node]


@dataclass(eq=False)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(eq=False)
class Binary(Node):
    operator: str
    left: Node
    right: Node


@dataclass(eq=False)
class Logical(Node):
    operator: str
    left: Node
    right: Node


@dataclass(eq=False)
class Comparison(Node):
    operators: list[str]
    operands: list[Node]


@dataclass(eq=False)
class Conditional(Node):
    condition: Node
    then: Node
    otherwise: Node


@dataclass(eq=False)
class Keyword(Node):
    name: str
    value: Node


@dataclass(eq=False)
class Call(Node):
    callee: Node
    arguments: list[Node]
    keywords: list[Keyword]


@dataclass(eq=False)
class Slice(Node):
    start: Node | None
    stop: Node | None
    step: Node | None


@dataclass(eq=False)
class Subscript(Node):
    base: Node
    indices: list[Node]


@dataclass(eq=False)
class Attribute(Node):
    base: Node
    name: str


@dataclass(eq=False)
class Lambda(Node):
    definition: Definition


# Statements.


@dataclass(eq=False)
class Assign(Node):
    targets: list[Node]
    value: Node


@dataclass(eq=False)
class Update(Node):
    target: Node
    operator: str
    value: Node


@dataclass(eq=False)
class Evaluate(Node):
    value: Node


@dataclass(eq=False)
class Return(Node):
    value: Node | None


@dataclass(eq=False)
class Require(Node):
    condition: Node
    message: str


@dataclass(eq=False)
class Assert(Node):
    condition: Node
    message: str


@dataclass(eq=False)
class Grid(Node):
    variables: list[Name]
    ranges: list[Node]


@dataclass(eq=False)
class If(Node):
    condition: Node
    then: list[Node]
    otherwise: list[Node]


@dataclass(eq=False)
class For(Node):
    target: Node
    over: Node
    body: list[Node]


# Definitions.


@dataclass(eq=False)
class Constant(Node):
    name: str
    default: Node | None
    tune: bool = False


@dataclass(eq=False)
class Parameter(Node):
    name: str
    dtype: Node | None = None
    dimensions: list[Node] | None = None  # None for a scalar
    default: Node | None = None  # of an output, its fill
    inout: bool = False
    keyword_only: bool = False
    condition: Node | None = None  # a constant, without which a kernel has no such parameter


@dataclass(eq=False)
class Definition(Node):
    """A `fn`."""

    name: str
    parameters: list[Parameter]
    body: list[Node]


@dataclass(eq=False)
class Kernel(Definition):
    constants: list[Constant]
    outputs: list[Parameter]


@dataclass(eq=False)
class Import(Node):
    module: str
    name: Name
    alias: str


# Schedules.


@dataclass(eq=False)
class Setting(Node):
    """`waves 8`, or one option of a placement: `stages 2 over j`."""

    name: str
    value: Node | None
    over: Name | None = None


@dataclass(eq=False)
class Placement(Node):
    variables: list[Name]
    space: Name
    options: list[Setting]


@dataclass(eq=False)
class Tuning(Node):
    name: str
    value: Node


@dataclass(eq=False)
class Section(Node):
    targets: list[Name]
    directives: list[Node]


@dataclass(eq=False)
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
            case Update(target=target) | For(target=target):
                add(target)
            case Parameter() | Definition():
                add(node)
    return found
