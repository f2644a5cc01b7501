"""Where paths of control meet: what one variable holds after an `if`, or from one trip of a loop to the next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ckdsl.frontend.objects import Object, Unavailable, View
from ckdsl.frontend.rules import common_dtype, common_shape, fits, natural_dtype
from ckdsl.frontend.views import Views
from ckdsl.ir.nodes import Op, Value
from ckdsl.ir.types import BOOL, Type


@dataclass(frozen=True)
class Same:
    """An object that every path agrees on, which therefore needs no run-time value."""

    thing: Object


# The form that the paths share. Each `Type` in it is one run-time value.
Form: TypeAlias = "Type | Same | tuple[Form, ...]"


def join(a: Object, b: Object) -> Form | None:
    """The form that both objects can take, if there is one."""
    if isinstance(a, Unavailable) or isinstance(b, Unavailable):
        return None
    if a is b or (isinstance(a, int | float | str) and type(a) is type(b) and repr(a) == repr(b)):
        return Same(a)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        forms = [form for pair in zip(a, b, strict=True) if (form := join(*pair)) is not None]
        return tuple(forms) if len(forms) == len(a) else None
    return _common_type(_as_operand(a), _as_operand(b))


def widen(form: Form, entering: Object, leaving: Object) -> Form | None:
    """The form of a loop's variable, given what one trip made of it. What was carried stays carried."""
    if isinstance(form, Same):
        return join(form.thing, leaving)
    if isinstance(form, Type):
        return _common_type(entering, _as_operand(leaving))
    if not isinstance(entering, tuple) or not isinstance(leaving, tuple) or len(leaving) != len(form):
        return None
    forms = [each for parts in zip(form, entering, leaving, strict=True) if (each := widen(*parts)) is not None]
    return tuple(forms) if len(forms) == len(form) else None


def at_run_time(thing: Object) -> Form:
    """The form of an object that is expected to change, before anything is known of how."""
    if isinstance(thing, tuple):
        return tuple(map(at_run_time, thing))
    if isinstance(thing, Value):
        return thing.type
    return Type(natural_dtype(thing)) if isinstance(thing, int | float) else Same(thing)


def _as_operand(thing: Object) -> Object:
    """For a static view, a stand-in with the type of the tile that it would load."""
    if isinstance(thing, View) and thing.static_shape is not None:
        return Value(Type(thing.dtype, thing.static_shape), Op("load", []))
    return thing


def _common_type(a: Object, b: Object) -> Type | None:
    if not isinstance(a, Value | int | float) or not isinstance(b, Value | int | float):
        return None
    tiles = [x for x in (a, b) if isinstance(x, Value) and x.shape]
    dtype = common_dtype(a, b)
    if len(tiles) == 1 and dtype is not None and dtype.is_float and tiles[0].dtype.is_float:
        dtype = tiles[0].dtype
    shape = common_shape([tile.shape for tile in tiles] or [()])
    if dtype is None or shape is None or any(tile.dtype is not dtype or len(tile.shape) < len(shape) for tile in tiles):
        return None
    if any(isinstance(x, Value) and (x.dtype is BOOL) != (dtype is BOOL) for x in (a, b)):
        return None
    return Type(dtype, shape) if all(isinstance(x, Value) or fits(x, dtype) for x in (a, b)) else None


def flatten(views: Views, form: Form, thing: Object) -> list[Value]:
    """The run-time values of an object, converted to the form."""
    if isinstance(form, Same):
        return []
    if isinstance(form, Type):
        operand = views.rules.operand(views.used(thing), "a variable")
        return [views.builder.broadcast(views.rules.convert(operand, form.dtype), form.shape)]
    assert isinstance(thing, tuple)
    return [value for part in zip(form, thing, strict=True) for value in flatten(views, *part)]


def rebuild(form: Form, values: Iterator[Value], name: str | None = None) -> Object:
    """The inverse of `flatten`."""
    if isinstance(form, Same):
        return form.thing
    if isinstance(form, Type):
        value = next(values)
        value.name = name
        return value
    return tuple(rebuild(part, values, name) for part in form)
