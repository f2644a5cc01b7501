"""Built-ins that are made of others, so that no pass or backend needs to know of them."""

from __future__ import annotations

import functools
import math

from ckdsl.frontend import operators
from ckdsl.frontend.builtins import axis_of, builtin, reduce
from ckdsl.frontend.objects import Object
from ckdsl.frontend.views import Views
from ckdsl.ir.nodes import Value
from ckdsl.ir.types import F32, I32, U32, U64

_WHOLE_FROM = 2.0**23  # every f32 from here on is an integer
_PHILOX = (0xD2511F53, 0xCD9E8D57)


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


@builtin("softplus")
def _softplus(views: Views, x: Object) -> Object:
    """log(1 + exp(x)). The exponential is never above 1, so neither the result nor its derivative overflows."""
    value, wide = _in_f32(views, x, "softplus")
    apply = views.builder.apply
    negative = apply("lt", wide, 0.0)
    small = apply("exp", apply("where", negative, wide, apply("neg", wide)))
    return _like(views, apply("add", apply("where", negative, 0.0, wide), apply("log1p", small)), value)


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
    binary = functools.partial(operators.binary, rules)
    wins = binary("|", binary("==", value, best), binary("!=", best, best))
    positions = rules.value(operators.where(rules, wins, b.reshape(b.arange(count), shape), count), name)
    return reduce(views, name, "minimum", b.broadcast(positions, value.shape), axis, keepdims)


@builtin("rand")
def _rand(views: Views, seed: Object, counter: Object) -> Object:
    """The top 24 bits of the first word of Philox 4x32 with 10 rounds, as a fraction."""
    b, values = views.builder, [views.rules.value(x, "rand") for x in (seed, counter)]
    if not all(value.dtype.is_integer for value in values):
        raise views.error(f"rand needs an integer seed and counter, not {values[0].dtype} and {values[1].dtype}")

    def halves(value: Value) -> tuple[Value, Value]:
        return b.cast(b.apply("shr", b.cast(value, U64), 32), U32), b.cast(value, U32)

    def mixed(*words: Value) -> Value:
        return functools.reduce(lambda x, y: views.rules.elementwise("xor", [x, y], "rand"), words)

    (k1, k0), (c1, c0), c2, c3 = *map(halves, values), b.const(0, U32), b.const(0, U32)
    for _ in range(10):
        (high0, low0), (high2, low2) = (
            halves(b.apply("mul", b.cast(c, U64), m)) for c, m in zip((c0, c2), _PHILOX, strict=True)
        )
        c0, c1, c2, c3 = mixed(high2, c1, k0), low2, mixed(high0, c3, k1), low0
        k0, k1 = b.apply("add", k0, 0x9E3779B9), b.apply("add", k1, 0xBB67AE85)
    return b.apply("mul", b.cast(b.apply("shr", c0, 8), F32), 2.0**-24)
