"""The typing rules: how literals, scalars and tiles meet. Nothing here knows of syntax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ckdsl.frontend.checked import CheckedBuilder
from ckdsl.frontend.objects import Object, View, describe
from ckdsl.ir import opcodes
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Param
from ckdsl.ir.types import BOOL, E2M1, F32, I32, I64, U64, DType, Shape

Operand: TypeAlias = Value | Number


def fits(number: Number, dtype: DType) -> bool:
    """Whether a literal can take the type: floats may round, but nothing may overflow or lose its fraction."""
    if dtype is BOOL:
        return isinstance(number, bool)
    if dtype.is_integer:
        count = 1 << 8 * dtype.size
        lowest = -count // 2 if dtype.kind == "signed" else 0
        return not isinstance(number, float) and lowest <= number < lowest + count
    if math.isnan(number):
        return dtype is not E2M1
    if math.isinf(number):
        return dtype.size > 1
    return abs(number) < _overflow_threshold(dtype)


def _overflow_threshold(dtype: DType) -> float:
    return dtype.largest * (1 + 2.0 ** (-1 - dtype.precision))


def natural_dtype(operand: Operand) -> DType:
    """A value's type, or the one that a literal takes when it meets no other."""
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, bool | float):
        return BOOL if isinstance(operand, bool) else F32
    return next((dtype for dtype in (I32, I64) if fits(operand, dtype)), U64)


def common_dtype(a: Operand, b: Operand) -> DType | None:
    """The type in which two operands meet, or None for tiles that need a cast."""
    first, second = natural_dtype(a), natural_dtype(b)
    if first is second:
        return first
    if isinstance(a, Value) != isinstance(b, Value):
        literal, typed = (second, first) if isinstance(a, Value) else (first, second)
        return literal if _rank(literal) > _rank(typed) else typed
    tiles = [x for x in (a, b) if isinstance(x, Value) and x.shape]
    if len(tiles) == 2:
        return None
    if first.is_float and second.is_float:
        return F32
    if _rank(first) != _rank(second) or first.size != second.size:
        return max(first, second, key=lambda dtype: (_rank(dtype), dtype.size))
    if tiles:
        return tiles[0].dtype
    return first if first.kind == "unsigned" else second


def _rank(dtype: DType) -> int:
    return 2 if dtype.is_float else 1 if dtype.is_integer else 0


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    rank = max(map(len, shapes))
    columns = [set(column) - {1} for column in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    return None if any(len(column) > 1 for column in columns) else tuple(max(c, default=1) for c in columns)


def static(thing: Object) -> Object:
    """The object, with a scalar that folded to a constant as the number that it is."""
    return thing.constant if isinstance(thing, Value) and thing.constant is not None else thing


def as_constant(size: Value) -> str:
    name = size.made_by(Param).name
    return f"'{name}' is a run-time size; to build for each of its values, declare it as in 'kernel k[{name} = 64]'"


class Rules:
    """Checks and converts operands. Its errors point at the builder's current span."""

    def __init__(self, builder: CheckedBuilder) -> None:
        self.builder = builder
        self.error = builder.error

    def operand(self, thing: Object, user: str) -> Operand:
        if isinstance(thing, Value | int | float):
            return thing
        if isinstance(thing, View):
            error = self.error(
                f"{describe(thing)} has an extent that is known only at run time, so it is not a tile; "
                "slice it to a static extent, as in [i:i + 64]"
            )
            stops = [thing.axes[dim.index].stop for dim in thing.dims if dim.extent is None]
            error.notes += [as_constant(x) for x in stops if x and isinstance(x.op, Param) and x.op.is_size][-1:]
            raise error
        raise self.error(f"{user} needs a number or a tile, not {describe(thing)}")

    def value(self, thing: Object, user: str) -> Value:
        operand = self.operand(thing, user)
        return self.convert(operand, natural_dtype(operand))

    def integer(self, thing: Object, what: str) -> int:
        number = static(thing)
        if not isinstance(number, int) or isinstance(number, bool):
            raise self.error(f"{what} must be a constant integer, not {describe(thing)}")
        return number

    def dtype(self, thing: Object, what: str) -> DType:
        if not isinstance(thing, DType):
            raise self.error(f"{what} must be a type such as f32, not {describe(thing)}")
        return thing

    def convert(self, operand: Operand, dtype: DType) -> Value:
        """An implicit conversion, under which a literal must fit."""
        if isinstance(operand, Value):
            return self.builder.cast(operand, dtype)
        if not fits(operand, dtype):
            raise self.error(f"{describe(operand)} does not fit in {dtype}")
        return self.builder.const(operand, dtype)

    def exactly(self, thing: Object, dtype: DType, what: str) -> Value:
        """A value that already has the type, or a literal that takes it."""
        operand = self.operand(thing, what)
        if isinstance(operand, Value) and operand.dtype is not dtype:
            raise self.error(f"{what} must be {dtype}, but this is {operand.type}; cast it with {dtype}(...)")
        return self.convert(operand, dtype)

    def cast(self, thing: Object, dtype: DType) -> Value:
        """An explicit cast, under which a literal rounds, wraps or saturates as a value would."""
        operand = self.operand(thing, f"a cast to {dtype}")
        if isinstance(operand, Value) or fits(operand, dtype):
            return self.convert(operand, dtype)
        if isinstance(operand, float) or dtype.is_float:
            return self.builder.const(opcodes.cast(np.array(float(operand)), dtype).item(), dtype)
        return self.builder.cast(self.value(operand, "a cast"), dtype)

    def meet(self, a: Operand, b: Operand, user: str) -> DType:
        dtype = common_dtype(a, b)
        if dtype is None:
            first, second = natural_dtype(a), natural_dtype(b)
            wider = max(first, second, key=lambda t: (_rank(t), t.size))
            raise self.error(f"{user} mixes tiles of {first} and {second}; cast one of them, as in {wider}(x)")
        return dtype

    def widened(self, operand: Operand, dtype: DType) -> Value:
        """The operand as arithmetic of the given type takes it: in f32, for a narrow float."""
        if not isinstance(operand, Value):
            operand = self.convert(operand, dtype)
        return self.builder.cast(operand, F32 if dtype.is_narrow else dtype)

    def elementwise(self, code: str, operands: Sequence[Value], user: str) -> Value:
        shape = common_shape([value.shape for value in operands])
        if shape is None:
            shapes = " and ".join(str(list(value.shape)) for value in operands if value.shape)
            raise self.error(f"{user} cannot broadcast the shapes {shapes} together")
        return self.builder.apply(code, *(self.builder.broadcast(x, shape) if x.shape else x for x in operands))

    def broadcast(self, value: Value, shape: Shape, what: str) -> Value:
        extra = len(value.shape) - len(shape)
        if extra > 0 and set(value.shape[:extra]) == {1}:
            value = self.builder.reshape(value, value.shape[extra:])
        if common_shape([value.shape, shape]) != shape:
            raise self.error(f"a tile of shape {list(value.shape)} does not fit {what}, of shape {list(shape)}")
        return self.builder.broadcast(value, shape)

    def truth(self, thing: Object, user: str) -> bool | Value:
        """A condition: decided now if it can be, and otherwise a bool scalar or tile."""
        thing = static(thing)
        if isinstance(thing, View):
            self.operand(thing, user)
        if not isinstance(thing, Value):
            return bool(thing)
        value = self.builder.cast(thing, BOOL)
        return value if value.constant is None else bool(value.constant)

    def scalar_truth(self, thing: Object, user: str) -> bool | Value:
        condition = self.truth(thing, user)
        if isinstance(condition, Value) and condition.shape:
            raise self.error(
                f"{user} needs a scalar condition, not {describe(thing)}; "
                "choose elementwise with where(condition, a, b), or reduce with any() or all()"
            )
        return condition

    def index(self, thing: Object, what: str, outside: int | None = None) -> Value:
        """An integer scalar or tile as i32. Wider values that do not fit become `outside`, or else saturate."""
        if not isinstance(thing, Value | int) or not natural_dtype(thing).is_integer:
            if isinstance(thing, View):
                self.operand(thing, what)
            is_float = isinstance(thing, Value | float) and natural_dtype(thing).is_float
            hint = "; '/' gives a float and '//' an integer" if is_float else ""
            raise self.error(f"{what} must be an integer, not {describe(thing)}{hint}")
        if not isinstance(thing, Value) or thing.dtype is I32 or thing.dtype.size < 4:
            return self.convert(thing, I32)
        apply = self.builder.apply
        clamped = apply("minimum", thing, 2**31 - 1)
        if thing.dtype.kind == "signed":
            clamped = apply("maximum", clamped, -(2**31))
        narrow = self.builder.cast(clamped, I32)
        return narrow if outside is None else apply("where", apply("eq", clamped, thing), narrow, outside)

    def scalar_index(self, thing: Object, what: str, outside: int | None = None) -> Value:
        value = self.index(thing, what, outside)
        if value.shape:
            raise self.error(f"{what} must be a scalar, not {describe(thing)}")
        return value

    def count(self, start: Value, stop: Value, step: Value) -> Value:
        """The length of `range(start, stop, step)`."""
        builder = self.builder
        if step.constant is not None and step.constant < 0:
            start, stop, step = stop, start, builder.apply("neg", step)
        return builder.apply("maximum", builder.cdiv(builder.apply("sub", stop, start), step), 0)
