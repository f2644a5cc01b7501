"""Applies what `ckdsl.tune` found to the plans of the library's functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

from ckdsl.errors import Error
from ckdsl.library.plans import PlannedCall, Step
from ckdsl.library.sources import library_file
from ckdsl.runtime import winners
from ckdsl.runtime.arrays import Array, is_array

P = ParamSpec("P")
# These say where a call runs and where its results go, which has no bearing on the best schedule.
_NEUTRAL = {"arch", "device", "debug", "out", "dq", "dk", "dv", "workspace"}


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
    constants = {name: value for name, value in step.constants.items() if name != "general"}
    return winners.kernel_key(library_file(step.file).source, step.kernel, step.schedule, constants)


def with_schedules(call: PlannedCall, schedules: Mapping[str, str]) -> PlannedCall:
    steps = tuple(replace(step, schedule=schedules.get(step_key(step), step.schedule)) for step in call.plan.steps)
    return replace(call, plan=replace(call.plan, steps=steps))
