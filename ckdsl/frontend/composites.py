"""Built-ins that are made of others, so that no pass or backend needs to know of them."""

from __future__ import annotations

import math
from functools import partial

from ckdsl.frontend import operators
from ckdsl.frontend.builtins import axis_of, builtin, reduce
from ckdsl.frontend.objects import Object
from ckdsl.frontend.views import ALL, Cut, Views
from ckdsl.ir.nodes import Value
from ckdsl.ir.types import F32, I32

_WHOLE_FROM = 2.0**23  # every f32 from here on is an integer


def _in_f32(views: Views, x: Object, user: str) -> tuple[Value, Value]:
    """The argument, and the same in f32."""
    value = views.rules.value(x, user)
    return value, views.builder.cast(value, F32)


def _like(views: Views, result: Object, argument: Value) -> Value:
    """The result in the argument's type, if that is a float."""
    return views.rules.cast(result, argument.dtype if argument.dtype.is_float else F32)


@builtin("isnan")
def _isnan(views: Views, x: Object) -> Object:
    return operators.binary(views.rules, "!=", x, x)


@builtin("round")
def _round(views: Views, x: Object) -> Object:
    value, wide = _in_f32(views, x, "round")
    if not value.dtype.is_float:
        return value
    b = views.builder
    has_fraction = b.apply("lt", b.apply("abs", wide), _WHOLE_FROM)
    return _like(views, b.apply("where", has_fraction, b.cast(b.cast(wide, I32), F32), wide), value)


@builtin("sigmoid")
def _sigmoid(views: Views, x: Object) -> Object:
    """The exponential is never above 1, so neither the result nor its derivative overflows."""
    value, wide = _in_f32(views, x, "sigmoid")
    apply = views.builder.apply
    negative = apply("lt", wide, 0.0)
    small = apply("exp", apply("where", negative, wide, apply("neg", wide)))
    return _like(views, apply("div", apply("where", negative, small, 1.0), apply("add", small, 1.0)), value)


@builtin("mean")
def _mean(views: Views, x: Object, axis: Object = None, keepdims: Object = False) -> Object:
    value, wide = _in_f32(views, x, "mean")
    total = reduce(views, "mean", "add", wide, axis, keepdims)
    return _like(views, views.builder.apply("div", total, value.type.elements / max(total.type.elements, 1)), value)


@builtin("argmax", "argmin")
def _position(name: str, views: Views, x: Object, axis: Object = None, keepdims: Object = False) -> Object:
    rules, b = views.rules, views.builder
    value = rules.value(x, name)
    shape, rank = value.shape, len(value.shape)
    if axis is not None:
        along = axis_of(views, axis, rank)
        shape = tuple(extent if dim == along else 1 for dim, extent in enumerate(shape))
    count = math.prod(shape)
    best = reduce(views, name, "maximum" if name == "argmax" else "minimum", value, axis, True)
    # Only where all are NaN does none equal the best, and then the first is taken.
    binary = partial(operators.binary, rules)
    wins = binary("|", binary("==", value, best), binary("!=", best, best))
    positions = rules.value(operators.where(rules, wins, b.reshape(b.arange(count), shape), count), name)
    return reduce(views, name, "minimum", b.broadcast(positions, value.shape), axis, keepdims)


@builtin("cumsum")
def _cumsum(views: Views, x: Object, axis: Object = -1) -> Object:
    """Adds the tile to itself, shifted by 1, 2, 4 and so on. What is shifted in from outside is zero."""
    value, b = views.rules.value(x, "cumsum"), views.builder
    along = axis_of(views, axis, len(value.shape))
    total = b.cast(value, F32 if value.dtype.is_float else I32 if value.dtype.size < 4 else value.dtype)
    extent = value.shape[along]
    for shift in (2**bit for bit in range(max(extent - 1, 0).bit_length())):
        earlier = views.subscript(total, [*[ALL] * along, Cut(b.const(-shift), b.const(extent - shift))])
        total = b.apply("add", total, views.load(earlier))
    return b.cast(total, value.dtype) if value.dtype.is_float else total
