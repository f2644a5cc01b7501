"""The built-in names. A function's Python signature is also its signature in the language."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ckdsl.frontend import derivatives, limits, operators
from ckdsl.frontend.objects import Builtin, Nothing, Object, Range, View, describe
from ckdsl.frontend.rules import as_constant, natural_dtype, static
from ckdsl.frontend.views import Views
from ckdsl.ir import affine
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Param, Print
from ckdsl.ir.types import BF16, BOOL, DTYPES, F16, F32, I32, I64, TF32, U64, DType, Shape, cdiv

BUILTINS: dict[str, Object] = {**DTYPES, "inf": math.inf, "nan": math.nan}

F = TypeVar("F", bound=Callable[..., Object])


def builtin(*names: str, takes_view: bool = False, takes_function: int = 0) -> Callable[[F], F]:
    """A function that serves several names is told first by which it was called."""

    def register(function: F) -> F:
        for name in names:
            named = partial(function, name) if len(names) > 1 else function
            BUILTINS[name] = Builtin(name, named, takes_view, takes_function)
        return function

    return register


def _shape(views: Views, thing: Object, lowest: int = 0) -> Shape:
    items = thing if isinstance(thing, tuple) else (thing,)
    for item in items:
        if isinstance(item, Value) and isinstance(item.op, Param) and item.op.is_size:
            raise views.error(f"a tile's extent must be a constant integer, and {as_constant(item)}")
    shape = tuple(views.rules.integer(item, "a tile's extent") for item in items)
    if min(shape, default=0) < lowest:
        raise views.error(f"the shape {list(shape)} has a negative extent")
    return shape


def axis_of(views: Views, thing: Object, rank: int) -> int:
    axis = views.rules.integer(thing, "an axis")
    if not -rank <= axis < rank:
        raise views.error(f"there is no axis {axis} in a tile of {rank} {'axis' if rank == 1 else 'axes'}")
    return axis % rank


# Making tiles.


@builtin("full")
def _full(views: Views, shape: Object, value: Object, dtype: Object = None) -> Object:
    rules = views.rules
    operand = rules.operand(value, "full")
    element = natural_dtype(operand) if dtype is None else rules.dtype(dtype, "the last argument of full")
    return rules.broadcast(rules.convert(operand, element), _shape(views, shape), "the new tile")


@builtin("zeros", "ones")
def _filled(name: str, views: Views, shape: Object, dtype: Object = F32) -> Object:
    return _full(views, shape, name == "ones", views.rules.dtype(dtype, f"the second argument of {name}"))


@builtin("arange")
def _arange(views: Views, start: Object, stop: Object = None, step: Object = 1) -> Object:
    rules, builder = views.rules, views.builder
    first, last = (rules.scalar_index(x, "a bound of arange") for x in ((0, start) if stop is None else (start, stop)))
    stride = rules.integer(step, "the step of arange")
    distance = affine.scalar(last) - affine.scalar(first)
    if not distance.is_constant:
        raise views.error("arange needs a static extent, as in i + arange(64); this one is known only at run time")
    if stride == 0:
        raise views.error("the step of arange cannot be 0")
    positions = builder.arange(max(0, cdiv(distance.constant, stride)))
    return builder.apply("add", first, builder.apply("mul", positions, rules.convert(stride, I32)))


@builtin("range")
def _range(views: Views, start: Object, stop: Object = None, step: Object = 1) -> Object:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (views.rules.scalar_index(bound, "an argument of range") for bound in bounds)
    if stride.constant == 0:
        raise views.error("the step of range cannot be 0")
    return Range(first, stride, views.rules.count(first, last, stride))


@builtin("static_range")
def _static_range(views: Views, start: Object, stop: Object = None, step: Object = 1) -> Object:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (views.rules.integer(bound, "an argument of static_range") for bound in bounds)
    if stride == 0:
        raise views.error("the step of static_range cannot be 0")
    if cdiv(last - first, stride) > limits.TUPLE_ITEMS:
        raise views.error(f"static_range is unrolled, and the limit is {limits.TUPLE_ITEMS} iterations; use range")
    return tuple(range(first, last, stride))


# Memory.


@builtin("load", takes_view=True)
def _load(views: Views, view: Object, fill: Object = None) -> Object:
    if isinstance(view, Value) and fill is None:
        return view
    if not isinstance(view, View):
        hint = "; a static view is loaded when it is given a name" if isinstance(view, Value) else ""
        raise views.error(f"load needs a view, as in load(x[i:i + 64], fill=0), not {describe(view)}{hint}")
    return views.load(view, fill)


_ATOMICS = {"atomic_add": "add", "atomic_max": "maximum", "atomic_min": "minimum", "atomic_exchange": "exchange"}


@builtin(*_ATOMICS, takes_view=True)
def _atomic(name: str, views: Views, view: Object, value: Object) -> Object:
    return views.atomic(_ATOMICS[name], _updatable(views, name, view), value)


@builtin("atomic_cas", takes_view=True)
def _atomic_cas(views: Views, view: Object, expected: Object, new: Object) -> Object:
    return views.atomic("cas", _updatable(views, "atomic_cas", view), new, expected)


def _updatable(views: Views, name: str, view: Object) -> Object:
    floats = (F32, F16, BF16) if name == "atomic_add" else (F32,)
    if isinstance(view, View) and view.dtype.size < 4 and view.dtype not in floats:
        taken = f"{', '.join(map(str, floats))} and of 32- and 64-bit integers"
        raise views.error(f"{name} takes tensors of {taken}, not of {view.dtype}")
    return view


@builtin("print")
def _print(views: Views, *items: Object) -> Object:
    for item in items:
        if isinstance(item, View):
            views.rules.operand(item, "print")
    texts = tuple(None if isinstance(item, Value) else _spelled(item) for item in items)
    views.builder.emit(Print([item for item in items if isinstance(item, Value)], texts=texts))
    return Nothing("print")


def _spelled(thing: Object) -> str:
    if isinstance(thing, tuple):
        return f"[{', '.join(map(_spelled, thing))}]"
    return str(thing) if isinstance(thing, str | float | DType) or type(thing) is int else describe(thing)


# Elementwise.


@builtin("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "rsqrt")
@builtin("floor", "ceil", "trunc")
def _mathematical(name: str, views: Views, x: Object) -> Object:
    return operators.mathematical(views.rules, name, x)


@builtin("abs")
def _abs(views: Views, x: Object) -> Object:
    return operators.unary(views.rules, "abs", x)


@builtin("maximum", "minimum")
def _extreme(name: str, views: Views, a: Object, b: Object) -> Object:
    return operators.binary(views.rules, name, a, b)


@builtin("clip")
def _clip(views: Views, x: Object, low: Object, high: Object) -> Object:
    return _extreme("minimum", views, _extreme("maximum", views, x, low), high)


@builtin("where")
def _where(views: Views, condition: Object, a: Object, b: Object) -> Object:
    return operators.where(views.rules, condition, a, b)


def _integers(views: Views, a: Object, b: Object, user: str) -> tuple[Value, Value]:
    rules = views.rules
    first, second = rules.operand(a, user), rules.operand(b, user)
    dtype = rules.meet(first, second, user)
    if not dtype.is_integer:
        raise views.error(f"{user} needs integers, not {dtype}")
    return rules.convert(first, dtype), rules.convert(second, dtype)


@builtin("cdiv")
def _cdiv(views: Views, a: Object, b: Object) -> Object:
    if static(b) == 0:
        raise views.error("division by zero")
    if isinstance(a, int) and isinstance(b, int):
        return cdiv(a, b)
    dividend, divisor = _integers(views, a, b, "cdiv")
    if not divisor.shape:
        return views.builder.cdiv(dividend, divisor)
    shape = views.rules.elementwise("floordiv", [dividend, divisor], "cdiv").shape
    return views.builder.cdiv(views.builder.broadcast(dividend, shape), views.builder.broadcast(divisor, shape))


@builtin("mulhi")
def _mulhi(views: Views, a: Object, b: Object) -> Object:
    builder = views.builder
    first, second = _integers(views, a, b, "mulhi")
    if first.dtype.size != 4:
        raise views.error(f"mulhi takes i32 or u32, not {first.dtype}")
    wide = I64 if first.dtype is I32 else U64
    product = views.rules.elementwise("mul", [builder.cast(first, wide), builder.cast(second, wide)], "mulhi")
    return builder.cast(builder.apply("shr", product, 32), first.dtype)


@builtin("bitcast")
def _bitcast(views: Views, x: Object, dtype: Object) -> Object:
    value, to = views.rules.value(x, "bitcast"), views.rules.dtype(dtype, "the second argument of bitcast")
    if BOOL in (value.dtype, to) or (to is TF32 and value.dtype is not TF32):
        raise views.error(f"bitcast needs two number types, and makes no tf32; these are {value.dtype} and {to}")
    if value.dtype.bits != to.bits and not value.shape:
        raise views.error(f"bitcast from {value.dtype} to {to} changes the last axis, and a scalar has none")
    if value.shape and value.shape[-1] * value.dtype.bits % to.bits:
        raise views.error(f"the last axis of {value.type} is not a whole number of {to}")
    return views.builder.bitcast(value, to)


@builtin("differentiate", takes_function=1)
def _differentiate(views: Views, f: Callable[[Object], Object], x: Object) -> Object:
    def as_float(thing: Object, what: str) -> Value:
        value = views.rules.value(views.used(thing), f"differentiate's {what}")
        if not value.dtype.is_float:
            raise views.error(f"differentiate's {what} must be a float, not {value.dtype}")
        return value

    return derivatives.differentiate(views.builder, lambda t: as_float(f(t), "result"), as_float(x, "variable"))


# Reducing.


def reduce(views: Views, name: str, combine: str, value: Value, axis: Object, keepdims: Object) -> Value:
    builder, rank = views.builder, len(value.shape)
    if isinstance(axis, Value | float) and axis is not None and not isinstance(static(axis), int):
        hint = f"; to compare elementwise, use {combine}(a, b)" if name in ("max", "min") else ""
        raise views.error(f"the second argument of {name} is an axis, not {describe(axis)}{hint}")
    listed = tuple(range(rank)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted({axis_of(views, item, rank) for item in listed}, reverse=True)
    if not isinstance(keepdims, bool):
        raise views.error(f"keepdims must be true or false, not {describe(keepdims)}")
    counts = value.dtype is BOOL or (value.dtype.is_integer and value.dtype.size < 4 and name == "sum")
    result = builder.cast(value, I32 if counts else F32 if value.dtype.is_narrow else value.dtype)
    for each in axes:
        result = builder.reduce(combine, result, each)
    if not (counts and name == "sum"):
        result = builder.cast(result, value.dtype)
    if keepdims:
        result = builder.reshape(result, tuple(1 if each in axes else n for each, n in enumerate(value.shape)))
    return result


@builtin("sum", "max", "min", "any", "all")
def _reduction(name: str, views: Views, x: Object, axis: Object = None, keepdims: Object = False) -> Object:
    combine = {"sum": "add", "max": "maximum", "min": "minimum", "any": "maximum", "all": "minimum"}[name]
    is_scalar = isinstance(x, int | float) or (isinstance(x, Value) and not x.shape)
    if name in ("max", "min") and is_scalar and axis is not None:
        return operators.binary(views.rules, combine, x, axis)
    value = views.rules.value(x, name)
    value = views.builder.cast(value, BOOL) if name in ("any", "all") else value
    return reduce(views, name, combine, value, axis, keepdims)


@builtin("dot")
def _dot(views: Views, a: Object, b: Object, acc: Object = None) -> Object:
    return operators.dot(views.rules, a, b, acc)


@builtin("dot_scaled")
def _dot_scaled(views: Views, a: Object, a_scale: Object, b: Object, b_scale: Object, acc: Object = None) -> Object:
    return operators.dot_scaled(views.rules, a, a_scale, b, b_scale, acc)


# Rearranging.


@builtin("reshape")
def _reshape(views: Views, x: Object, shape: Object) -> Object:
    value, extents = views.rules.value(x, "reshape"), _shape(views, shape, lowest=-1)
    known = math.prod(extent for extent in extents if extent != -1)
    solved = tuple(value.type.elements // max(known, 1) if extent == -1 else extent for extent in extents)
    if extents.count(-1) > 1 or math.prod(solved) != value.type.elements:
        raise views.error(f"cannot reshape {value.type}, of {value.type.elements} elements, to {list(extents)}")
    return views.builder.reshape(value, solved)


@builtin("broadcast")
def _broadcast(views: Views, x: Object, shape: Object) -> Object:
    return views.rules.broadcast(views.rules.value(x, "broadcast"), _shape(views, shape), "the broadcast")


@builtin("transpose", takes_view=True)
def transpose(views: Views, x: Object, axes: Object = None) -> View:
    view = x if isinstance(x, View) else views.of(views.rules.value(x, "transpose"))
    rank = len(view.dims)
    order = list(reversed(range(rank)))
    if axes is not None:
        order = [axis_of(views, item, rank) for item in (axes if isinstance(axes, tuple) else (axes,))]
    if sorted(order) != list(range(rank)):
        raise views.error(f"transpose needs each of the {rank} axes once, not {order}")
    return replace(view, dims=tuple(view.dims[axis] for axis in order), whole=False)


@builtin("concat")
def _concat(views: Views, tiles: Object, axis: Object = 0) -> Object:
    if not isinstance(tiles, tuple) or not tiles:
        raise views.error(f"concat needs a list of tiles, as in concat([a, b], 0), not {describe(tiles)}")
    values = [views.rules.value(views.used(tile), "concat") for tile in tiles]
    along = axis_of(views, axis, len(values[0].shape))
    if len({(x.dtype, len(x.shape), x.shape[:along], x.shape[along + 1 :]) for x in values}) > 1:
        types = ", ".join(str(value.type) for value in values)
        raise views.error(f"concat needs tiles that differ only along axis {along}, not {types}")
    return views.builder.concat(values, along) if any(value.shape[along] for value in values) else values[0]


@builtin("len", takes_view=True)
def _len(views: Views, x: Object) -> Object:
    if isinstance(x, tuple):
        return len(x)
    shape = views.shape(x) if isinstance(x, View) else x.shape if isinstance(x, Value) else ()
    if not shape:
        raise views.error(f"{describe(x)} has no length")
    return shape[0]
