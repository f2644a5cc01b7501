"""Where paths of control meet: what one variable holds after an `if`, or from one iteration of a loop to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ckdsl.errors import Span
from ckdsl.frontend import syntax
from ckdsl.frontend.objects import Object, Unavailable, View, describe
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
    """The form of a loop's variable, given what one iteration made of it. What was carried stays carried."""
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
        return Value(Type(thing.dtype, thing.static_shape), Op([]))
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


def conflict(things: Sequence[Object], reason: str, span: Span) -> Unavailable:
    """Stands in for a variable whose paths disagree. That is a mistake only if something reads it."""
    return next((thing for thing in things if isinstance(thing, Unavailable)), Unavailable(reason, span))


class Carried:
    """The variables that a loop carries from iteration to iteration, and the best guess so far at their forms."""

    def __init__(self, views: Views, loop: syntax.For | syntax.While, outer: Mapping[str, Object]) -> None:
        self._views, self._line = views, loop.span.line
        self._variables = list(syntax.assigned([replace(loop, body=[])]))
        own = {name: span for name, span in syntax.assigned(loop.body).items() if name != syntax.RUNNING}
        may_break = isinstance(loop, syntax.While) or "break" in syntax.exits(loop.body)
        self._assigned = {syntax.RUNNING: loop.span, **own} if may_break else own
        self.initial = {name: outer[name] for name in self._assigned if name in outer and name not in self._variables}
        # A literal enters as itself at first, so that the body can give it a type.
        self._forms: dict[str, Form] = {
            name: thing.type if isinstance(thing, Value) else Same(thing) for name, thing in self.initial.items()
        }
        self.conflicts: dict[str, Object] = {}

    def flatten(self, variables: Mapping[str, Object]) -> list[Value]:
        return [value for name, form in self._forms.items() for value in flatten(self._views, form, variables[name])]

    def rebuild(self, values: Sequence[Value]) -> dict[str, Object]:
        remaining = iter(values)
        return {name: rebuild(form, remaining, name) for name, form in self._forms.items()}

    def revise(self, entering: Mapping[str, Object], leaving: Mapping[str, Object]) -> bool:
        """Learns from one elaboration of the body. Returns whether it must be elaborated again."""
        forms = {}
        for name, form in self._forms.items():
            if (wider := widen(form, entering[name], leaving[name])) is not None:
                forms[name] = wider
                continue
            first, last = self.initial[name], leaving[name]
            reason = f"'{name}' enters the loop on line {self._line} as {describe(first)}"
            reason += f", but the body makes it {describe(last)}"
            self.conflicts[name] = conflict([first, last], reason, self._assigned[name])
        if forms == self._forms:
            # Carrying a value that only a false constant condition assigns would hide it from every analysis.
            idle = [name for name in forms if leaving[name] is entering[name] and isinstance(self.initial[name], Value)]
            forms = {name: form for name, form in forms.items() if name not in idle}
        return self._adopt(forms)

    def give_up_literals(self, entering: Mapping[str, Object]) -> bool:
        """Carries every literal as a run-time scalar. Returns whether there was any."""
        return self._adopt({name: at_run_time(thing) for name, thing in entering.items()})

    def out_of_scope(self) -> dict[str, Object]:
        """What stands, after the loop, for the names that existed only inside it."""
        inside = f"exists only inside the loop on line {self._line}"
        names = [name for name in self._assigned if name not in self.initial]
        ended: dict[str, Object] = {name: Unavailable(f"'{name}' {inside}; give it a value before") for name in names}
        return ended | {name: Unavailable(f"the loop variable '{name}' {inside}") for name in self._variables}

    def _adopt(self, forms: dict[str, Form]) -> bool:
        changed, self._forms = forms != self._forms, forms
        return changed
