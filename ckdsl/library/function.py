"""Turns a function that plans a call into one that makes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckdsl.library import tuning_keys
from ckdsl.runtime.autotune_cache import TuningKey
from ckdsl.runtime.entries import Entry
from ckdsl.runtime.execute import PlannedCall


class LibraryFunction(Entry):
    """A library function. Its `plan` takes the same arguments, and launches nothing."""

    def __init__(self, planner: Callable[..., PlannedCall]) -> None:
        super().__init__(takes_stream=False)
        functools.update_wrapper(self, planner, updated=())
        self.name, self._planner = planner.__name__, planner
        self.__signature__ = inspect.signature(planner).replace(return_annotation=Any)

    def named(self, arguments: Sequence[object], options: Mapping[str, object]) -> dict[str, object]:
        return {**dict(zip(self.__signature__.parameters, arguments, strict=False)), **options}

    def tuning_key(self, call: PlannedCall) -> TuningKey | None:
        given = self.named(call.invocation.arguments, call.invocation.keywords)
        return tuning_keys.tuning_key(self.name, given, call)

    def _plan(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> PlannedCall:
        return self._planner(*arguments, **keywords)
