"""Makes IR. Folds constants, shares equal operations and keeps tiles as small as it can while it does so."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckdsl.errors import Span
from ckdsl.ir import affine, opcodes, ops
from ckdsl.ir.host import Expr, Number
from ckdsl.ir.nodes import Block, Const, Function, Kind, Op, Value
from ckdsl.ir.opcodes import OPCODES, compute
from ckdsl.ir.ops import Index
from ckdsl.ir.registers import Layout
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import BOOL, F32, I32, Dims, DType, Shape, Type

_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}


class Position(NamedTuple):
    """The end of a block that is being built, with the operations that are in scope there."""

    block: Block
    shared: ChainMap[Hashable, Value]


class Builder:
    """Appends operations to a function. Its callers have checked types and shapes; the verifier holds them to it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.block = function.body
        self.span: Span | None = function.span
        self.shared: ChainMap[Hashable, Value] = ChainMap()  # what is in scope, by how it was made
        self._open: list[Position] = []

    # Operations as given.

    def emit(self, op: Kind, types: Sequence[Type] = ()) -> Kind:
        op.span, op.results = self.span, [Value(type_, op) for type_ in types]
        self.block.ops.append(op)
        return op

    def value(self, op: Op, type_: Type, layout: Layout | None = None) -> Value:
        """An operation with one result. A pure one that is already in scope is reused."""
        reusable = op.effect == "none" and not any(operand.type.shared for operand in op.operands)
        # repr keeps 0.0 apart from -0.0, and equal to itself when NaN.
        parameters = repr(op.value) if isinstance(op, Const) else tuple(op.parameters().items())
        key = (op.code, *op.operands, type_, layout, parameters)
        if reusable and key in self.shared:
            return self.shared[key]
        result = self.emit(op, [type_]).result
        result.layout = layout
        if reusable:
            self.shared[key] = result
        return result

    @property
    def position(self) -> Position:
        return Position(self.block, self.shared)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        with self.at(Position(block, self.shared.new_child())):
            yield block

    @contextmanager
    def at(self, position: Position) -> Iterator[None]:
        """Builds at the end of a block: in an enclosing one, ahead of the loop that is being filled there."""
        self._open.append(self.position)
        listed, filling = position.block.ops, [outer.block for outer in self._open]
        loop = [listed.pop()] if listed and any(block in filling for block in listed[-1].blocks) else []
        self.block, self.shared = position
        try:
            yield
        finally:
            listed += loop
            self.block, self.shared = self._open.pop()

    def beside(self, value: Value) -> AbstractContextManager[None]:
        """Builds in the block that defines a value."""
        scopes = [self.position, *reversed(self._open)]
        return self.at(next(scope for scope in scopes if value in scope.block.args or value.op in scope.block.ops))

    @contextmanager
    def located(self, span: Span | None) -> Iterator[None]:
        outer, self.span = self.span, span
        try:
            yield
        finally:
            self.span = outer

    def loop(self, loop: ops.For) -> ops.For:
        """Gives it an empty block, to be filled `inside` and given its yields."""
        self.emit(loop).results = [Value(first.type, loop, first.name, first.layout) for first in loop.operands[1:]]
        loop.blocks = [Block([Value(Type(I32), loop), *map(replace, loop.results)])]
        return loop

    def branch(self, condition: Value, then: Block, otherwise: Block, *, is_shortcut: bool = False) -> ops.If:
        """An `if` over two blocks that were filled `inside`, and that yield values of the same types."""
        op = self.emit(ops.If([condition], is_shortcut, blocks=[then, otherwise]))
        op.results = [Value(value.type, op, layout=value.layout) for value in then.yields]
        return op

    # Leaves.

    def const(self, number: Number, dtype: DType = I32) -> Value:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                number = float(opcodes.cast(np.array(float(number), np.float32), dtype))
        return self.value(Const([], value=dtype.numpy.type(number).item()), Type(dtype))

    def param(self, name: str) -> Value:
        scalars = self.function.signature.scalars
        dtype = scalars[name].dtype if name in scalars else I32
        return self.value(ops.Param([], name=name, is_size=name not in scalars), Type(dtype))

    def program(self, axis: int, count: Value) -> Value:
        """The grid's axes are asked for in order."""
        before = [op for op in self.function.body.find(ops.ProgramId) if op.axis == axis - 1]
        inner = self.apply("mul", *before[0].operands) if before else self.const(1)
        return self.value(ops.ProgramId([count, inner], axis=axis), Type(I32))

    def arange(self, extent: int) -> Value:
        return self.value(ops.Arange([]), Type(I32, (extent,)))

    def host(self, expr: Expr) -> Value:
        """An i32 host expression, such as the extent of a tensor's axis."""
        if isinstance(expr, tuple):
            return self.apply(expr[0], *map(self.host, expr[1:]))
        return self.param(expr) if isinstance(expr, str) else self.const(expr, BOOL if isinstance(expr, bool) else I32)

    def linear(self, form: affine.Linear) -> Value:
        """The scalar part of a linear form."""
        total = self.const(0)
        for term, factor in sorted(form.scalars.items(), key=lambda item: item[1] < 0):
            total = self.apply("add" if factor > 0 else "sub", total, self.apply("mul", term, abs(factor)))
        return self.apply("add" if form.constant > 0 else "sub", total, abs(form.constant))

    # Elementwise operations.

    def apply(self, code: str, *arguments: Value | Number, to: DType | None = None) -> Value:
        """An elementwise operation on scalars and tiles of one shape. A number takes its neighbour's type."""
        typed = [argument for argument in arguments[code == "where" :] if isinstance(argument, Value)]
        dtype = typed[0].dtype if typed else I32
        operands = [x if isinstance(x, Value) else self.const(x, dtype) for x in arguments]
        result = Type(to or (BOOL if OPCODES[code].compares else dtype), max(x.shape for x in operands))
        # A scalar stands for its own broadcast.
        operands = [x.op.operands[0] if isinstance(x.op, ops.Broadcast) and not x.op.dims else x for x in operands]
        if (simpler := self._fold(code, operands, result) or self._before_broadcast(code, operands, result)) is None:
            return self.value(ops.Elementwise(operands, code), result)
        return simpler if simpler.shape == result.shape else self.broadcast(simpler, result.shape)

    def every(self, conditions: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.apply, "and"), conditions, self.const(True, BOOL))

    def cast(self, value: Value, to: DType) -> Value:
        if value.dtype is to:
            return value
        if F32 not in (value.dtype, to) and (value.dtype.is_narrow or to.is_narrow):
            value = self.cast(value, F32)
        return self.apply("cast", value, to=to)

    def cdiv(self, a: Value, b: Value | int) -> Value:
        """a / b rounded up."""
        divisor = b if isinstance(b, Value) else self.const(b, a.dtype)
        if (divisor.constant or 0) > 0:
            return self.apply("floordiv", self.apply("add", a, divisor.constant - 1), divisor)
        inexact = self.cast(self.apply("ne", self.apply("mod", a, divisor), 0), a.dtype)
        return self.apply("add", self.apply("floordiv", a, divisor), inexact)

    def _fold(self, code: str, operands: list[Value], result: Type) -> Value | None:
        numbers = [operand.constant for operand in operands]
        if None not in numbers:
            return self._fold_numbers(code, operands, result.dtype)
        if code == "where":
            return None if numbers[0] is None else operands[1 if numbers[0] else 2]
        if len(operands) != 2:
            return None
        (a, b), dtype = operands, operands[0].dtype
        # Adding 0.0 is no identity, as it loses the sign of -0.0.
        identity = _IDENTITY.get(code) if dtype.is_integer or code in ("mul", "div") else None
        if dtype is BOOL and code in ("and", "or"):
            identity = code == "and"
            if (not identity) in numbers:
                return self.const(not identity, BOOL)
        if identity is not None and numbers[1] == identity:
            return a
        if identity is not None and numbers[0] == identity and code in ("add", "mul", "and", "or"):
            return b
        return self._fold_linear(code, a, b) if dtype is I32 and not result.shape else None

    def _fold_numbers(self, code: str, operands: list[Value], to: DType) -> Value | None:
        if code in ("floordiv", "mod") and operands[1].constant == 0:
            return None  # left for the interpreter to report, as is signed overflow
        with np.errstate(all="ignore"):
            number = np.asarray(compute(code, [np.array(x.constant, x.dtype.numpy) for x in operands], to)).item()
        if to.kind == "signed" and code in ("add", "sub", "mul", "neg"):
            if number != compute(code, [np.array(x.constant, object) for x in operands], to):
                return None
        elif to.is_float and not np.isfinite(number) and (code == "bitcast" or to.size == 1):
            return None  # a constant would lose the exact bits
        return self.const(number, to)

    def _fold_linear(self, code: str, a: Value, b: Value) -> Value | None:
        left, right = affine.scalar(a), affine.scalar(b)
        if code == "mul" and 0 in (a.constant, b.constant):
            return self.const(0)
        if code in ("add", "sub"):
            form = left + right if code == "add" else left - right
            return self.const(form.constant) if form.is_constant and abs(form.constant) < 2**31 else None
        if code == "floordiv" and (b.constant or 0) > 0 and (quotient := left.divided(b.constant)):
            return self.linear(quotient)
        if code in ("minimum", "maximum"):
            for low, high in ((a, b), (b, a)):
                if affine.at_most(low, high):
                    return low if code == "minimum" else high
        if code in ("lt", "le") and affine.is_nonnegative(right - left - (code == "lt")):
            return self.const(True, BOOL)
        return None

    def _before_broadcast(self, code: str, operands: list[Value], result: Type) -> Value | None:
        """Where no operand varies along some axis, computes without that axis and broadcasts afterwards."""
        tiles = [operand for operand in operands if operand.shape]
        if any(not isinstance(tile.op, ops.Broadcast) for tile in tiles):
            return None
        kept = sorted({dim for tile in tiles for dim in tile.made_by(ops.Broadcast).dims if dim is not None})
        if len(kept) == len(result.shape):
            return None
        shape = tuple(result.shape[dim] for dim in kept)

        def narrow(tile: Value) -> Value:
            dims = tuple(None if dim is None else kept.index(dim) for dim in tile.made_by(ops.Broadcast).dims)
            return self.broadcast(tile.op.operands[0], shape, dims)

        small = self.apply(code, *(narrow(x) if x.shape else x for x in operands), to=result.dtype)
        return self.broadcast(small, result.shape, tuple(kept))

    # Rearranging.

    def broadcast(self, value: Value, shape: Shape, dims: Dims | None = None) -> Value:
        """Sends the value's axis i to axis dims[i]: by default, as numpy broadcasts. Also transposes and squeezes."""
        if dims is None:
            dims = tuple(range(len(shape) - len(value.shape), len(shape)))
        if isinstance(value.op, ops.Broadcast) and not value.op.is_placed:
            dims = tuple(None if dim is None else dims[dim] for dim in value.op.dims)
            value = value.op.operands[0]
        dims = tuple(None if extent == 1 else dim for dim, extent in zip(dims, value.shape, strict=True))
        if shape == value.shape and all(dim in (axis, None) for axis, dim in enumerate(dims)):
            return value
        return self.value(ops.Broadcast([value], dims=dims), Type(value.dtype, shape))

    def transpose(self, value: Value) -> Value:
        return self.broadcast(value, value.shape[::-1], tuple(reversed(range(len(value.shape)))))

    def reshape(self, value: Value, shape: Shape) -> Value:
        long_axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        if [shape[axis] for axis in long_axes] != [extent for extent in value.shape if extent != 1]:
            return self.value(ops.Reshape([value]), Type(value.dtype, shape))
        return self.broadcast(value, shape, tuple(None if n == 1 else long_axes.pop(0) for n in value.shape))

    def bitcast(self, value: Value, to: DType, axis: int = -1) -> Value:
        """Between widths, the axis grows or shrinks."""
        if axis not in (-1, last := len(value.shape) - 1):
            swap = tuple(last if dim == axis else axis if dim == last else dim for dim in range(last + 1))
            cast = self.bitcast(self.broadcast(value, tuple(value.shape[dim] for dim in swap), swap), to)
            return self.broadcast(cast, tuple(cast.shape[dim] for dim in swap), swap)
        if isinstance(value.op, ops.Reinterpret) and not value.op.is_placed:
            value = value.op.operands[0]
        if value.dtype.bits == to.bits:
            return value if value.dtype is to else self.apply("bitcast", value, to=to)
        shape = (*value.shape[:-1], value.shape[-1] * value.dtype.bits // to.bits)
        return self.value(ops.Reinterpret([value]), Type(to, shape))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        """Joins tiles, of which some but not all may be empty."""
        values = [value for value in values if value.shape[axis]]
        if len(values) == 1:
            return values[0]
        first = values[0].shape
        shape = (*first[:axis], sum(value.shape[axis] for value in values), *first[axis + 1 :])
        return self.value(ops.Concat(values, axis=axis), Type(values[0].dtype, shape))

    def reduce(self, combine: str, value: Value, axis: int) -> Value:
        shape = value.shape[:axis] + value.shape[axis + 1 :]
        if value.shape[axis] == 1:
            return self.reshape(value, shape)
        return self.value(ops.Reduce([value], axis=axis, combine=combine), Type(value.dtype, shape))

    def dot(self, a: Value, b: Value, c: Value | None = None, scales: Sequence[Value] = ()) -> Value:
        result = Type(a.dtype.accumulator, (a.shape[0], b.shape[1]))
        start = c or self.broadcast(self.const(0, result.dtype), result.shape)
        return self.value(ops.Dot([a, b, start, *scales]), result)

    # Accesses.

    def load(self, tensor: Tensor, indices: Sequence[Index], shape: Shape, fill: Value | None = None) -> Value:
        load = ops.Load([fill or self.const(0, tensor.dtype)], tensor)
        return self.access(load, indices, [Type(tensor.dtype, shape)]).result

    def store(self, tensor: Tensor, indices: Sequence[Index], value: Value) -> None:
        self.access(ops.Store([value], tensor), indices)

    def extract(self, value: Value, indices: Sequence[Index], shape: Shape) -> Value:
        return self.access(ops.Extract([value]), indices, [Type(value.dtype, shape)]).result

    def access(self, op: ops.Access, indices: Sequence[Index], types: Sequence[Type] = ()) -> Op:
        """Completes an access that has only its leading operands."""
        return self.emit(op.indexed(op.operands, [self._as_slice(index) for index in indices]), types)

    def coordinates(self, index: Index, shape: Shape) -> Value:
        if index.dim is None:
            return index.offset
        along = self.apply("add", index.offset, self.apply("mul", self.arange(shape[index.dim]), index.step))
        return self.broadcast(along, shape, (index.dim,))

    def is_inside(self, indices: Sequence[Index], shape: Shape) -> Value:
        """Which elements an access touches."""
        inside = self.broadcast(self.const(True, BOOL), shape)
        for index in indices:
            at = self.coordinates(index, shape)
            within = self.apply("and", self.apply("le", index.lo, at), self.apply("lt", at, index.hi))
            inside = self.apply("and", inside, within)
        return inside

    def _as_slice(self, index: Index) -> Index:
        """Turns a gather by `start + step * arange(n)` into the slice that it is."""
        form = affine.linear(index.offset) if index.gathers and index.dim is None else None
        if form is None or len(form.steps) > 1:
            return index
        dim, step = next(iter(form.steps.items()), (None, 0))
        return replace(index, offset=self.linear(form), dim=dim, step=step)
