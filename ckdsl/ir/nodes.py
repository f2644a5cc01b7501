"""The IR: typed SSA values, operations and structured blocks."""

from __future__ import annotations

import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

from ckdsl.errors import Span
from ckdsl.ir.directives import Placement, Staging
from ckdsl.ir.registers import Layout
from ckdsl.ir.shared import SharedLayout
from ckdsl.ir.signature import Assertion, Signature
from ckdsl.ir.types import Dims, DType, Shape, Type

if TYPE_CHECKING:
    from ckdsl.ir.affine import Linear

Kind = TypeVar("Kind", bound="Op")


@dataclass(eq=False, repr=False)
class Value:
    type: Type
    op: Op  # the operation that gives it, or whose block takes it as an argument
    name: str | None = None  # the user's name for it
    layout: Layout | None = None  # set on every register tile by layout inference
    linear: Linear | EllipsisType | None = field(default=..., init=False)  # `affine.linear`'s answer, once it is asked

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Any:
        """The Python number that this scalar is known to be, else None."""
        return self.op.value if isinstance(self.op, Const) else None

    def made_by(self, kind: builtins.type[Kind]) -> Kind:
        assert isinstance(self.op, kind), f"{self} is no {kind.code}"
        return self.op

    @property
    def distribution(self) -> Layout:
        """The layout of a tile that is known to be in registers. CK calls that its distribution."""
        assert self.layout is not None, f"{self} has no layout"
        return self.layout

    def __repr__(self) -> str:
        return f"<{self.name or self.op.code}: {self.type}>"


@dataclass(eq=False)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()

    def find(self, kind: type[Kind]) -> list[Kind]:
        """The operations of one kind, nested ones too."""
        return [op for op in self.walk() if isinstance(op, kind)]


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Op:
    """One operation. Each kind is a subclass, whose annotations are its fields: see `ckdsl.ir.ops`."""

    code = ""  # its name in dumps
    # "none": a function of its operands. "reads": may be dropped, but not merged or moved. "writes": must stay.
    effect: ClassVar[Literal["none", "reads", "writes"]] = "none"
    _parameters: ClassVar[dict[str, Any]] = {}  # the subclass's own fields, with their defaults

    operands: list[Value]
    _: KW_ONLY
    span: Span | None = None
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    placement: Placement | None = None  # the schedule's line about its result
    staging: Staging | None = None  # what `choose_staging` made of that line, or chose without one

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls, eq=False, repr=False, kw_only=kw_only)
        cls.code = vars(cls).get("code") or re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()
        common = ("code", "operands", "span", "results", "blocks")
        cls._parameters = {x.name: x.default for x in fields(cls) if x.name not in common}

    def parameters(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: x for name, default in self._parameters.items() if (x := getattr(self, name)) != default}

    def with_operands(self, operands: Iterable[Value]) -> Self:
        """The same operation on other values, with no results or blocks yet."""
        return replace(self, operands=list(operands), results=[], blocks=[])

    @property
    def is_placed(self) -> bool:
        """Whether its result has a place of its own, so that no pass may fuse it away."""
        return self.placement is not None or self.staging is not None

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Op]:
        yield self
        for block in self.blocks:
            yield from block.walk()

    def inputs(self) -> Iterator[Value]:
        """Every value that this operation or anything inside it reads."""
        for op in self.walk():
            yield from op.operands
            for block in op.blocks:
                yield from block.yields

    def __repr__(self) -> str:
        return f"<{self.code} at {self.span}>"


class Const(Op):
    """A scalar."""

    value: Any


class View(Op):
    """(slot): a part of one stage of a buffer. Its axis i runs along the buffer's axis dims[i], from `origin`."""

    buffer: Buffer
    dims: Dims | None  # with none, the buffer has one axis and the view lies in it in row-major order
    origin: Shape
    ahead: int | None = 0  # iterations from the running one to the one whose stage it is, if that is known


@dataclass(eq=False, repr=False)
class Buffer:
    """Shared memory for one tile, `stages` times over."""

    name: str
    dtype: DType
    shape: Shape
    span: Span | None
    layout: SharedLayout
    staging: Staging | None = None  # None for scratch space, through which a tile changes layout
    stages: int = 1
    offset: int = 0  # in bytes; set by packing

    @property
    def stage_bytes(self) -> int:
        return self.layout.elements * self.dtype.size

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes

    def __repr__(self) -> str:
        return f"@{self.name}"


@dataclass(eq=False)
class Function:
    name: str
    signature: Signature
    body: Block = field(default_factory=Block)
    span: Span | None = None
    # (kernel or helper, variable) -> each value that the variable was bound to. Schedules name tiles through it.
    bindings: dict[tuple[str, str], list[Value]] = field(default_factory=dict)
    waves: int = 0  # in a workgroup, once chosen; a producer's come on top
    persistent: bool = False  # each workgroup runs one program after another
    shared_bytes: int = 0  # once it is allocated
    # What the C++ compiler is to leave registers for: the fewest and most waves on a SIMD, or Hopper's workgroups.
    occupancy: tuple[int, ...] = ()
    rematerializes: bool = False  # the C++ compiler is to recompute addresses in a loop, and not hold them
    assertions: tuple[Assertion, ...] = ()  # by their numbers, once they have become stores
    notes: list[str] = field(default_factory=list)  # where the compiler departed from the schedule, and why
    lost: dict[tuple[Span | None, str], str] = field(default_factory=dict)  # see `lose`

    def lose(self, span: Span | None, outcome: str, cause: str) -> None:
        """Records, for `explain`, a fast path that nobody asked for and that could not be taken."""
        self.lost.setdefault((span, outcome), cause)

    def blocks(self) -> list[Block]:
        return [self.body, *(block for op in self.body.walk() for block in op.blocks)]

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in self.body.find(View)))


def look_through(value: Value, *codes: str) -> Value:
    """The value before any run of these operations, such as the tile that a broadcast was made from."""
    while value.op.code in codes:
        value = value.op.operands[0]
    return value


def is_zero(value: Value) -> bool:
    return bool(look_through(value, "broadcast").constant == value.dtype.cleared)


def users(block: Block) -> dict[Value, list[Op]]:
    """The operations that read each value. A block's yields count as read by the operation that owns the block."""
    found: dict[Value, list[Op]] = defaultdict(list)
    for op in block.walk():
        for value in [*op.operands, *(value for inner in op.blocks for value in inner.yields)]:
            found[value].append(op)
    return found


def parents(block: Block) -> dict[Op, tuple[Op, ...]]:
    """The operations that enclose each operation, outermost first."""
    found: dict[Op, tuple[Op, ...]] = dict.fromkeys(block.ops, ())
    for op in block.walk():
        for inner in op.blocks:
            found.update(dict.fromkeys(inner.ops, (*found[op], op)))
    return found
