"""What an expression can stand for while a kernel is elaborated.

Numbers, types, tuples and functions exist only at compile time. A `Value` is a run-time scalar or tile, and a `View`
is a part of a tensor or tile that has not been read yet.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Literal, TypeAlias

from ckdsl.errors import Span
from ckdsl.frontend import syntax
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Value
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import E2M1, DType, Shape


@dataclass(frozen=True)
class Axis:
    """A view's coordinates along one axis of its source: `range(start, stop, step)`, less those outside `[lo, hi)`.

    An axis that an integer or an integer tile has picked from has only a `start`.
    """

    start: Value
    lo: Value
    hi: Value
    stop: Value | None = None
    step: int = 0


@dataclass(frozen=True)
class Dim:
    """One of a view's own axes: a slice of the source's axis `index`, axis `index` of its gather, or a new one."""

    kind: Literal["slice", "gather", "new"]
    index: int
    extent: int | None  # None if it is known only at run time


@dataclass(frozen=True, eq=False)
class View:
    source: Tensor | Value
    axes: tuple[Axis, ...]
    dims: tuple[Dim, ...]
    whole: bool = False  # a tensor by its bare name, which binding does not load

    @property
    def dtype(self) -> DType:
        return E2M1 if self.is_packed else self.source.dtype

    @property
    def is_packed(self) -> bool:
        return isinstance(self.source, Tensor) and self.source.packed is not None

    @property
    def static_shape(self) -> Shape | None:
        extents = tuple(dim.extent for dim in self.dims if dim.extent is not None)
        return extents if len(extents) == len(self.dims) else None


@dataclass(frozen=True)
class Range:
    start: Value
    step: Value
    count: Value


@dataclass(frozen=True)
class Builtin:
    name: str
    function: Callable[..., Object]
    takes_view: bool = False  # whether its first argument arrives unloaded
    takes_function: int = 0  # if its first argument is a function, which arrives as a Python one: of how many arguments


@dataclass(frozen=True)
class Unavailable:
    """Stands in for a variable that must not be read, with the reason. `span` overrides the place of the read."""

    reason: str
    span: Span | None = None


@dataclass(frozen=True)
class Nothing:
    """The result of a call that gives no value. Unlike None, it is no index and no argument."""

    function: str
    is_testable: bool = False  # the helper gives a value on other paths, so `is None` may ask which it took


@dataclass(eq=False)
class Scope:
    """The variables of a file, or of one call of a kernel or helper."""

    parent: Scope | None = None
    owner: syntax.Definition | None = None
    variables: dict[str, Object] = field(default_factory=dict)

    def chain(self) -> list[Scope]:
        return [self, *(self.parent.chain() if self.parent else [])]

    def visible(self) -> dict[str, Object]:
        return {name: value for scope in reversed(self.chain()) for name, value in scope.variables.items()}


class File(Scope):
    """One source file, which is also the outermost scope of all that it defines."""

    def __init__(self, path: str, text: str) -> None:
        super().__init__()
        self.path, self.text = path, text
        self.imports: list[File] = []
        self.items: list[syntax.Node] = []
        self.from_library = False  # whether an import found it in ckdsl's library

    def with_imports(self, *others: File) -> list[File]:
        """This file and the others, then all that they import: the nearest first."""
        found = list(dict.fromkeys([self, *others]))
        for file in found:
            found += [each for each in dict.fromkeys(file.imports) if each not in found]
        return found


@dataclass(frozen=True)
class Closure:
    """A kernel or helper with the scope that it was defined in."""

    definition: syntax.Definition
    scope: Scope
    label: str | None = None  # the kernel constant that it was passed as, which names its hidden arguments


Object: TypeAlias = (
    "Number | str | EllipsisType | DType | tuple[Object, ...] | Value | View | Range | Builtin | Closure | Unavailable"
    " | Nothing | None"
)


def describe(thing: Object) -> str:
    """The object in the user's terms, for messages."""
    match thing:
        case Value(shape=()):
            return f"a run-time {thing.dtype} scalar"
        case Value():
            return f"a tile {thing.type}"
        case View(source=Tensor(name=name)):
            return f"the tensor '{name}'" if thing.whole else f"a view of '{name}'"
        case View():
            return "a part of a tile"
        case bool():
            return str(thing).lower()
        case int() | float():
            return f"the number {thing}"
        case str():
            return "a string"
        case tuple():
            return f"a tuple of {len(thing)}"
        case DType():
            return f"the type {thing}"
        case Closure(definition=syntax.Kernel(name=name)):
            return f"the kernel '{name}'"
        case Closure(definition=syntax.Definition(name=name)) | Builtin(name=name):
            return f"the function '{name}'"
        case Range():
            return "a range"
        case Nothing():
            return f"the result of '{thing.function}', which gives no value"
    return "None" if thing is None else "'...'"
