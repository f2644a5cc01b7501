"""Turns a function that plans a call into one that makes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, ParamSpec

from ckdsl.library.plans import PlannedCall, Request
from ckdsl.library.tuned import tuned
from ckdsl.runtime.warm import WarmCalls

P = ParamSpec("P")


class Planned(Generic[P]):
    """A library function. Its `plan` takes the same arguments, and launches nothing."""

    def __init__(self, plan: Callable[P, PlannedCall], is_tuned: bool = True) -> None:
        self.name = plan.__name__
        self.plan = self._noting_the_request(tuned(plan) if is_tuned else plan)
        functools.update_wrapper(self, plan)
        self.__signature__ = inspect.signature(plan).replace(return_annotation=Any)
        parameters = self.__signature__.parameters.values()
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._warm = WarmCalls(takes_stream=False)

    def _noting_the_request(self, plan: Callable[P, PlannedCall]) -> Callable[P, PlannedCall]:
        @functools.wraps(plan)
        def noted(*arguments: P.args, **options: P.kwargs) -> PlannedCall:
            return replace(plan(*arguments, **options), request=Request(self.name, self.named(arguments, options)))

        return noted

    def named(self, arguments: Sequence[object], options: Mapping[str, object]) -> dict[str, object]:
        return {**dict(zip(self._positional, arguments, strict=False)), **options}

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> Any:
        return self._warm.call(self._cold, arguments, options)

    def _cold(self, /, *arguments: P.args, **options: P.kwargs) -> Any:
        return self.plan(*arguments, **options).run()

    def forget_calls(self) -> None:
        """Makes each later call plan again."""
        self._warm.forget()
