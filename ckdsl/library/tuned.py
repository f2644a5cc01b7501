"""Applies what `ckdsl.tune` found to the plans of the library's functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

from ckdsl.errors import Error
from ckdsl.library.plans import PlannedCall, Step
from ckdsl.runtime import winners
from ckdsl.runtime.arrays import Array, is_array

P = ParamSpec("P")
# These say where a call runs and where its results go, which has no bearing on the best schedule.
_NEUTRAL = {"arch", "device", "debug", "out", "dq", "dk", "dv", "workspace"}
_STEP = "step-"
# ckdsl 0.1 named a step by its kernel and a digest that covered the library's text. Only backward launches one kernel
# several times: these are its digests for the launches other than the main one.
_OWNS = {
    "1ad50828ba21c4f6": "rows",
    "1a9da38c7e2d914e": "shares",
    "0d2229cf3ed08875": "bias",
    "16b817247a827d90": "bias",
    "96cd717bc0dc01cc": "bias",
    "4424dad92f66a4a3": "bias",
}


def tuned(plan: Callable[P, PlannedCall]) -> Callable[P, PlannedCall]:
    @functools.wraps(plan)
    def tuned_plan(*arguments: P.args, **options: P.kwargs) -> PlannedCall:
        call = plan(*arguments, **options)
        if not winners.current():
            return call
        winner = winners.find(plan_key(plan, arguments, options, call), inputs_of(call))
        if winner is None:
            return call
        try:
            chosen: Any = {**options, **winner.options}
            better = with_schedules(plan(*arguments, **chosen) if winner.options else call, winner.schedules)
            for kernel in better.kernels():
                _ = kernel.build
        except Error as error:
            winners.report_stale(winner, error)
            return call
        return better

    return tuned_plan


def untuned(function: Any) -> Callable[..., PlannedCall]:
    plan: Callable[..., PlannedCall] = inspect.unwrap(function.plan)
    return plan


def inputs_of(call: PlannedCall) -> dict[str, Array]:
    return {
        name: array for name, array in call.arrays.items() if name not in _NEUTRAL and name not in call.plan.results
    }


def plan_key(
    plan: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any], call: PlannedCall
) -> str:
    """Numbers, such as a scale or a seed, count by their presence alone."""
    given = dict(zip(inspect.signature(plan).parameters, arguments, strict=False)) | dict(options)
    facts = [
        f"{name}={value if isinstance(value, str | bool | tuple) else ''}"
        for name, value in given.items()
        if value is not None and name not in _NEUTRAL and not is_array(value)
    ]
    inputs = inputs_of(call)
    facts += [f"{name} is dense along axis -2" for name, x in inputs.items() if _is_by_columns(x)]
    return winners.call_key(plan.__name__, call.plan.arch, facts, inputs)


def _is_by_columns(array: Array) -> bool:
    return len(array.shape) > 1 and min(array.shape[-2:]) > 1 and array.strides[-2] == 1


def step_key(step: Step) -> str:
    """Leaves out the library's text, so that a result outlives a release."""
    constants = {name: value for name, value in step.constants.items() if name != "general"}
    return f"{step.kernel} {_STEP}{winners.constants_key([step.schedule or ''], constants)}"


def with_schedules(call: PlannedCall, schedules: Mapping[str, str]) -> PlannedCall:
    def schedule_of(step: Step) -> str | None:
        role = step.kernel, step.constants.get("OWNS", "keys")
        for key, text in schedules.items():
            kernel, _, digest = key.partition(" ")
            if key == step_key(step) or (not digest.startswith(_STEP) and role == (kernel, _OWNS.get(digest, "keys"))):
                return text
        return step.schedule

    steps = tuple(replace(step, schedule=schedule_of(step)) for step in call.plan.steps)
    return replace(call, plan=replace(call.plan, steps=steps))
