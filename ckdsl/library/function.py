"""Turns a function that plans a call into one that makes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.library import tuning_keys
from ckdsl.runtime.arrays import is_array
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

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return super().__call__(
            *arguments, **(unpack_blocks(arguments, keywords) if "block_mask" in keywords else keywords)
        )

    def untuned_plan(self, /, *arguments: Any, **keywords: Any) -> PlannedCall:
        return super().untuned_plan(*arguments, **unpack_blocks(arguments, keywords))

    def named(self, arguments: Sequence[object], options: Mapping[str, object]) -> dict[str, object]:
        return {**dict(zip(self.__signature__.parameters, arguments, strict=False)), **options}

    def tuning_key(self, call: PlannedCall) -> TuningKey | None:
        given = self.named(call.invocation.arguments, call.invocation.keywords)
        if given.get("batch_invariant"):  # a schedule for some shapes would change their bits
            return None
        return tuning_keys.tuning_key(self.name, given, call)

    def _plan(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> PlannedCall:
        return self._planner(*arguments, **keywords)


def unpack_blocks(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, with a block mask as plain options. Its arrays go beside the call's first."""
    others = {name: value for name, value in keywords.items() if name != "block_mask"}
    if (mask := keywords.get("block_mask")) is None:
        return others
    if not hasattr(mask, "options_beside"):
        raise ArgumentError(f"'block_mask' must come from ckdsl.block_mask, not be a {type(mask).__name__}")
    first = next(filter(is_array, (*arguments, *others.values())), mask.by_rows)
    return {**others, **mask.options_beside(first)}
