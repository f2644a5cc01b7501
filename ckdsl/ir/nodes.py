"""The IR: typed SSA values, operations and structured blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckdsl.errors import Span
from ckdsl.ir.signature import Signature
from ckdsl.ir.types import DType, Shape, Type

if TYPE_CHECKING:
    from ckdsl.ir.registers import Layout
    from ckdsl.ir.shared import SharedLayout
    from ckdsl.ir.signature import Assertion
    from ckdsl.ir.staging import Staging


@dataclass(eq=False, repr=False)
class Value:
    type: Type
    op: Op  # the operation that gives it, or whose block takes it as an argument
    name: str | None = None  # the user's name for it
    layout: Layout | None = None  # set on every register tile by layout inference
    facts: dict[str, Any] = field(default_factory=dict)  # what analyses have worked out, so that each does it once

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Any:
        """The Python number that this scalar is known to be, else None."""
        return self.op.attrs["value"] if self.op.code == "const" else None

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


@dataclass(eq=False, repr=False)
class Op:
    """One operation. `ckdsl.ir.opcodes` says what each code takes and means."""

    code: str
    operands: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    span: Span | None = None
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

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
    assertions: tuple[Assertion, ...] = ()  # by their numbers, once they have become stores
    notes: list[str] = field(default_factory=list)  # where the compiler departed from the schedule, and why

    def blocks(self) -> list[Block]:
        return [self.body, *(block for op in self.body.walk() for block in op.blocks)]

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(op.attrs["buffer"] for op in self.body.walk() if op.code == "view"))


def look_through(value: Value, *codes: str) -> Value:
    """The value before any run of these operations, such as the tile that a broadcast was made from."""
    while value.op.code in codes:
        value = value.op.operands[0]
    return value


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
