"""What a user can call: a kernel, a compiled or saved one, or a library function. They differ only in how they plan.

    hit:   arguments -> plan cache -> issue
    miss:  arguments -> plan -> autotuning lookup -> check -> commands -> plan cache -> issue

A call with host arrays, or with `debug`, skips the cache and is planned and checked each time.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckdsl.ir.types import FROM_NUMPY
from ckdsl.runtime import autotune_cache
from ckdsl.runtime.cache import MISS, PlanCache
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.execute import Invocation, PlannedCall
from ckdsl.runtime.plan import Plan, Step, View
from ckdsl.runtime.specialization import Specialization

if TYPE_CHECKING:
    from ckdsl.backends.emulator import Report


class Entry(ABC):
    name: str

    def __init__(self, takes_stream: bool) -> None:
        """`takes_stream` says whether the keyword `stream` is the option of that name."""
        self.report: Report | None = None  # the emulator's counts for the latest launch
        self.defaults: Mapping[str, object] = {}  # keywords that every call has
        self._cache = PlanCache(takes_stream)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        keywords = {**self.defaults, **keywords} if self.defaults else keywords
        if (results := self._cache.call(self.plan, arguments, keywords)) is MISS:
            results, self.report = self.plan(*arguments, **keywords).execute()
        return results

    def plan(self, /, *arguments: Any, **keywords: Any) -> PlannedCall:
        """Takes a call's arguments, and launches nothing."""
        call = self.untuned_plan(*arguments, **keywords)
        if autotune_cache.current() and (key := self.tuning_key(call)):
            return autotune_cache.tuned(call, key)
        return call

    def untuned_plan(self, /, *arguments: Any, **keywords: Any) -> PlannedCall:
        call = self._plan(arguments, keywords)
        if os.environ.get("CKDSL_DEBUG", "0") not in ("", "0"):
            call = replace(call, plan=replace(call.plan, debug=True))
        return replace(call, invocation=Invocation(self, arguments, keywords))

    def tuning_key(self, call: PlannedCall) -> autotune_cache.TuningKey | None:
        """None if the call's schedules are fixed."""
        return None

    def forget_calls(self) -> None:
        """Makes each later call plan again."""
        self._cache = PlanCache(self._cache.takes_stream)

    @abstractmethod
    def _plan(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> PlannedCall: ...


class KernelEntry(Entry):
    """A call of one kernel is a plan of one step."""

    always_debug = False

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration.takes_stream)
        self.name, self.declaration = declaration.name, declaration

    @abstractmethod
    def place(self, call: Call) -> tuple[str, str]:
        """The call's target and requested device. It refuses the options that this entry does not take."""

    @abstractmethod
    def specialization_for(self, call: Call) -> Specialization: ...

    def _plan(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> PlannedCall:
        call = self.declaration.match(arguments, keywords)
        arch, device = self.place(call)
        # An array of a type that no kernel takes stays as it is, and is refused with the name of the right type.
        arrays = {name: x for name, x in call.arrays.items() if x.dtype in FROM_NUMPY}
        views = {name: View.whole(name, FROM_NUMPY[x.dtype], x.shape) for name, x in arrays.items()}
        constants = call.constants | {name: call.options[name] for name in call.options.keys() & {"general", "present"}}
        step = Step("", self.name, call.options.get("schedule"), constants, call.values | views)
        debug = self.always_debug or bool(call.options.get("debug"))
        plan = Plan(arch, device, debug, {}, (step,), self.declaration.outputs, call.example)
        return PlannedCall(plan, {name: call.values[name] for name in call.arrays}, call.arrays, call.stream, [self])
