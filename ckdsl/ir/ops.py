"""The operations, each with its fields. `verifier.py` has a rule for each, and `opcodes.py` the elementwise table.

A docstring starts with the operands. `access` stands for the trailing operands of an `Access`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from ckdsl.ir.directives import Engine
from ckdsl.ir.matrix import DotPlan
from ckdsl.ir.nodes import Block, Buffer, Const, Op, Value, View
from ckdsl.ir.registers import Layout
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import E2M1, SCALE_BLOCK, U8, Dims, DType

Axes = tuple[tuple[int | None, int], ...]  # each `Index`'s dim and step

# Leaves. `Const` and `View` are in nodes.py.


class Param(Op):
    """A scalar argument, or a run-time dimension."""

    name: str
    is_size: bool


class LinearId(Op):
    """This program's place in the order in which programs start."""


class ProgramId(Op):
    """(count, inner, number = linear_id): number / inner % count, a position along the grid's axis."""

    axis: int


class Arange(Op):
    """0, 1, 2, ... as an i32 tile of one axis."""


# Arithmetic.


class Elementwise(Op):
    """A row of `OPCODES`. Its operands are scalars, or tiles of the result's shape."""

    code: str
    hidden: bool = False  # the C++ compiler is not to see into it
    skips_ones: bool = False  # a product that a wave skips if all of its factors are 1


class ScaledExp(Elementwise):
    """(a, k, m): base ** (a * k - m), or with `shifts_first` base ** ((a - m) * k), for a scalar k > 0."""

    code: str = "scaled_exp"
    base: float = 2.0
    shifts_first: bool = False


class Paired(Elementwise, kw_only=True):
    """(a) or (a, b): makes f16 or bf16, two at a time. "widen" is exact: it takes e2m1, an f32 that the result's type
    holds, an integer between `bounds`, to which it adds `plus`, or for f16 an e4m3 or e5m2."""

    code: str = "paired"
    operation: Literal["add", "sub", "mul", "widen"]
    bounds: tuple[int, int] | None = None
    plus: int = 0
    from_bytes: bool = False  # both registers of a pair hold one byte, whose halves are widened

    @property
    def registers(self) -> int:
        """The neighbours that are made together. fp8 is widened a word at a time."""
        return math.gcd(self.result.distribution.size, 4 if self.operands[0].dtype.is_fp8 else 2)


class Reduce(Op):
    """(a): the axis folded away by the binary operation `combine`."""

    axis: int
    combine: str
    per_wave: bool = False  # each wave folds its own share, and the result has a first axis of those
    per_lane: bool = False  # a `JoinLanes` finishes it


class Step(NamedTuple):
    """An elementwise operation of a `Scan`'s combiner. Its operands are numbers of earlier values."""

    code: str
    dtype: DType
    operands: tuple[int, ...]


class Scan(Op):
    """(tiles..., scalars...): the tile `index` of an inclusive scan of them all.

    The combiner's values are numbered: an earlier element of each tile, a later one of each, the scalars, and then
    its steps. It gives those that are listed in `outputs`, one for each tile.
    """

    axis: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    index: int = 0
    reverse: bool = False


class Histogram(Op):
    """(a): how many of the i32 elements equal 0, 1, 2 and so on. Once laid out, it has a row for each wave's share."""


class Dot(Op):
    """(a, b, acc), or (a, b, acc, a_scale, b_scale): a @ b + acc. Once scheduled, a and b may be in shared memory.

    An operand of u8 is e2m1, packed along the contraction.
    """

    plan: DotPlan | None = None
    in_flight: bool = False  # it runs on until a `DotWait`
    chained: bool = False  # the next dot takes its sum while it is in flight

    @property
    def factors(self) -> list[Value]:
        return self.operands[:2]

    @property
    def acc(self) -> Value:
        return self.operands[2]

    @property
    def scales(self) -> list[Value]:
        return self.operands[3:]

    @property
    def formats(self) -> tuple[DType, ...]:
        return tuple(E2M1 if factor.dtype is U8 else factor.dtype for factor in self.factors)

    @property
    def contracted(self) -> list[tuple[Value, int, int]]:
        """The factors and the scales: each with its axis along the contraction, and how many terms an element spans."""
        spans = [*(1 + (factor.dtype is U8) for factor in self.factors), SCALE_BLOCK, SCALE_BLOCK]
        return list(zip([*self.factors, *self.scales], (1, 0, 1, 0), spans, strict=False))

    @property
    def depth(self) -> int:
        tile, along_k, span = self.contracted[0]
        return tile.shape[along_k] * span

    def with_contracted(self, tiles: Sequence[Value], acc: Value) -> Self:
        return self.with_operands([*tiles[:2], acc, *tiles[2:]])

    @property
    def planned(self) -> DotPlan:
        assert self.plan is not None, f"{self} has no plan"
        return self.plan


# Rearranging.


class Broadcast(Op):
    """(a): a's axis i becomes the result's axis dims[i]; None drops an axis of extent 1."""

    dims: Dims


class Reshape(Op):
    """(a): the same elements in row-major order."""

    through_shared: bool = False


class Reinterpret(Op):
    """(a): the same bits as a type of another width, so the last axis grows or shrinks."""


class Concat(Op):
    """(a, b, ...)"""

    axis: int


class Pad(Op):
    """(a): a, extended with zeros to the result's shape; once laid out, with its own padding."""


class Permute(Op):
    """(a, b, ...): register r is the register sources[r] = (operand, register)."""

    sources: tuple[tuple[int, int], ...]


class Shuffle(Op):
    """(a, b, ...): a `Permute` that takes the registers of the lane `own & keep ^ flip`."""

    sources: tuple[tuple[int, int], ...]
    keep: int
    flip: int


class JoinLanes(Op):
    """(a): finishes a `Reduce`, across those bits of the lane's number."""

    combine: str
    masks: tuple[int, ...]


class JoinHalves(Op):
    """(a): registers 2r and 2r + 1 are a's register r in the lower and the upper 16 lanes."""


Free = Const | Param | View | Broadcast  # these take no instruction and no register of their own

# Memory.


@dataclass(frozen=True)
class Index:
    """The coordinate along one axis of the source: `offset + step * (position along the tile's axis dim)`.

    `offset` is an i32 scalar, or for a gather an i32 tile of the accessed shape. An element whose coordinate lies
    outside `[lo, hi)` on any axis is not touched. Those two scalars never admit a coordinate outside the source.
    """

    offset: Value
    lo: Value
    hi: Value
    dim: int | None = None
    step: int = 0

    @property
    def gathers(self) -> bool:
        return bool(self.offset.shape)


class Access(Op, kw_only=True):
    """Its last operands are an offset and two bounds for each axis of the source: see `Index`."""

    axes: Axes = ()

    @property
    def leading(self) -> list[Value]:
        return self.operands[: len(self.operands) - 3 * len(self.axes)]

    @property
    def indices(self) -> list[Index]:
        values = iter(self.operands[len(self.leading) :])
        return [Index(next(values), next(values), next(values), dim, step) for dim, step in self.axes]

    def indexed(self, leading: Sequence[Value], indices: Sequence[Index]) -> Self:
        """The same operation on other elements."""
        new = self.with_operands([*leading, *(x for index in indices for x in (index.offset, index.lo, index.hi))])
        return replace(new, axes=tuple((index.dim, index.step) for index in indices))

    @property
    def tile(self) -> Value:
        """What it reads into or writes from."""
        return self.result if self.results else self.operands[0]


class Extract(Access):
    """(a, access): elements of a tile or a shared tile; zero outside."""

    effect = "reads"


class TensorAccess(Access):
    tensor: Tensor


class Load(TensorAccess):
    """(fill, access). With `boxes` it has a `Copy`'s further operands."""

    effect = "reads"
    boxes: int | None = None


class Store(TensorAccess):
    """(a, access)"""

    effect = "writes"
    # The copies that pipelining makes of a store share a number, if they cannot write one element twice.
    family: int | None = field(default=None, kw_only=True)


class Atomic(Store):
    """(a, access), or for "cas" (a, expected, access). Once laid out, only the first replica gets its result."""

    combine: Literal["add", "maximum", "minimum", "exchange", "cas"]

    @property
    def is_ordered(self) -> bool:
        """Whether it releases the program's earlier accesses to tensors, and acquires those of other programs."""
        return bool(self.results) or self.combine in ("exchange", "cas")

    @property
    def only_adds(self) -> bool:
        return self.combine == "add" and not self.results


class Copy(TensorAccess):
    """(view, when, access): starts a copy from global to shared memory.

    With `boxes`, the rows in each, it is (view, when, row, begin, end, an access for each): see schedule/gathers.py.
    """

    effect = "writes"
    engine: Engine
    boxes: int | None = None
    layout: Layout | None = None  # of a direct copy: the elements that each lane moves
    instructions: int = 0  # what a direct copy adds to the counter that its wait reads
    producer: bool = False  # the producer's partition makes it


class TmaStore(TensorAccess):
    """(a, view, access): a store or an atomic add through TMA, `columns` at a time."""

    effect = "writes"
    adds: bool
    columns: int


class Read(Op):
    """(view), or (view, shift): shared memory to registers. The shift is added to every element's offset."""

    effect = "reads"
    transposing: bool = False


class Effect(Op):
    """An operation that must stay, whether or not anything uses its results."""

    effect = "writes"


class Write(Effect):
    """(view, a): registers to shared memory."""


class Clip(Effect):
    """(view, offset, lo, hi): zeros the rows whose offset + row is not in [lo, hi)."""


# Control. Conditions and trip counts are scalars, so a whole workgroup takes one path.


FOREVER = 2**31 - 1  # the iterations of a `while`


class For(Op):
    """(iterations, initial...): its block takes (iteration, carried...) and yields the next carried."""

    name: str
    start: int = 0  # the iterations before this one have been peeled
    rotates: tuple[Buffer, ...] = ()  # the buffers whose stage advances with its counter
    breaks: bool = False  # its first carried value is a bool, and says whether the next iteration runs
    is_rolled: bool = False  # it stands for one long dot

    @property
    def body(self) -> Block:
        return self.blocks[0]

    @property
    def may_end_early(self) -> bool:
        return self.breaks or bool(self.body.find(Return))


class If(Op):
    """(condition): two blocks, which yield its results."""

    is_shortcut: bool = False  # the first block is the usual case of what the second computes


class Return(Effect):
    """Ends this program."""


class Assert(Effect):
    """(condition): every element is true."""

    message: str


class Print(Effect):
    """(a, ...): shows the texts, with an operand in place of each None."""

    texts: tuple[str | None, ...]


class WarpSpecialize(Op):
    """Two partitions that run side by side: the producer wave, and the consumers."""

    registers: tuple[int, int] | None = None  # for a lane of each


class PersistentLoop(Op):
    """(count): its block runs for one program after another, until none is left."""


# Synchronisation.


class Wait(Effect):
    """(view): the copy into the view has landed."""

    engine: Engine
    pending: int | None = None  # instructions of younger direct copies that may stay in flight


class Barrier(Effect):
    """Orders the waves' shared accesses, and with `tensors` their global ones."""

    tensors: bool = False
    phase: bool = False  # it ends a phase of ping-pong
    fences: bool = False  # it makes the writes before it visible to TMA and wgmma


class NextStage(Effect):
    """Advances this partition round the buffer's ring, and gives the stage."""

    buffer: Buffer


class Acquire(Effect):
    """(view): the producer waits until the stage is free."""


class Release(Effect):
    """(view, when): this wave is done with the stage."""

    fences: bool = False  # it first waits for the wave's own reads, which TMA could otherwise overtake


class DotWait(Effect):
    """(sum, a, b): waits for a dot, which reads a and b until then. It gives the sum, unless the dot is `chained`."""

    pending: int | None = None  # younger dots that may stay in flight


class PhaseShift(Effect):
    """Puts the second group of waves one phase behind the first, or lets it catch up."""

    begins: bool


class PingPong(Effect):
    """(a): once a is made, enters the phase that only one group is in at a time, or leaves it."""

    waits: bool
