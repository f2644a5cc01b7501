"""Turns a function that plans a call into one that makes it, and remembers its plans."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, ParamSpec

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.plans import PlannedCall, Request
from ckdsl.library.tuned import tuned
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.binding import remember
from ckdsl.runtime.helper import Helper

P = ParamSpec("P")
_SIMPLE = (str, int, float, type, np.generic, np.dtype)


class _Arguments(NamedTuple):
    key: Hashable  # equal for calls that have the same plan
    objects: dict[str, Any]
    arrays: dict[str, Array]
    stream: int


class Planned(Generic[P]):
    """A library function. Its `plan` takes the same arguments, and launches nothing."""

    def __init__(self, plan: Callable[P, PlannedCall], is_tuned: bool = True) -> None:
        self.name = plan.__name__
        self.plan = self._noting_the_request(tuned(plan) if is_tuned else plan)
        functools.update_wrapper(self, plan)
        self.__signature__ = inspect.signature(plan).replace(return_annotation=Any)
        parameters = self.__signature__.parameters.values()
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._plans: dict[Hashable, PlannedCall] = {}

    def _noting_the_request(self, plan: Callable[P, PlannedCall]) -> Callable[P, PlannedCall]:
        @functools.wraps(plan)
        def noted(*arguments: P.args, **options: P.kwargs) -> PlannedCall:
            return replace(plan(*arguments, **options), request=Request(self.name, self.named(arguments, options)))

        return noted

    def named(self, arguments: Sequence[object], options: Mapping[str, object]) -> dict[str, object]:
        return {**dict(zip(self._positional, arguments, strict=False)), **options}

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> Any:
        named = self.named(arguments, options)
        given = _examine(named) if len(named) == len(arguments) + len(options) else None
        if given is not None and (known := self._plans.get(given.key)):
            return replace(known, objects=given.objects, arrays=given.arrays, stream=given.stream).run()
        call = self.plan(*arguments, **options)
        # A plan finds its arrays by name, so it can serve again only if those are the parameters' names.
        if given is not None and all(given.objects.get(name) is obj for name, obj in call.objects.items()):
            remember(self._plans, given.key, PlannedCall(call.plan, {}, {}, 0, None, call.prebuilt))
        return call.run()

    def forget_calls(self) -> None:
        """Makes each later call plan again."""
        self._plans.clear()


def _examine(named: Mapping[str, object]) -> _Arguments | None:
    """None for arguments of unusual kinds, which are planned afresh, and perhaps refused."""
    key: list[object] = [os.environ.get("CKDSL_DEVICE")]
    objects = {}
    pending = list(named.items())
    for name, value in pending:
        if value is None or isinstance(value, _SIMPLE):
            key.append((name, type(value), value))
        elif is_array(value):
            objects[name] = value
        elif isinstance(value, tuple) and all(item is None or type(item) is int for item in value):
            key.append((name, value))
        elif isinstance(value, Helper):
            key.append((name, value.closure))
            pending += [(f"{name}.{hidden}", bound) for hidden, bound in value.arguments.items()]
        else:
            return None
    stream = stream_of(objects.values())
    try:
        arrays = {name: describe(obj, stream) for name, obj in objects.items()}
    except ArgumentError:
        return None
    first_at: dict[int, str] = {}
    for name, x in arrays.items():
        place = x.gpu, x.address % VECTOR_BYTES, first_at.setdefault(x.address, name)
        key.append((name, x.dtype, x.shape, x.strides, x.writable, place))
    return _Arguments(tuple(key), objects, arrays, stream)
