"""The keys under which a library call's autotuning result is stored. Stored files depend on their exact form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckdsl.runtime import autotune_cache
from ckdsl.runtime.arrays import Array, is_array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.plan import Step
from ckdsl.runtime.symbols import estimate

# These have no bearing on which schedule is best.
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


class _Key(autotune_cache.TuningKey):
    def schedule_for(self, step: Step, schedules: Mapping[str, str]) -> str | None:
        role = step.kernel, step.constants.get("OWNS", "keys")
        for key, text in schedules.items():
            kernel, _, digest = key.partition(" ")
            if not digest.startswith(_STEP) and role == (kernel, _OWNS.get(digest, "keys")):
                return text
        return super().schedule_for(step, schedules)


def tuning_key(function: str, given: Mapping[str, Any], call: PlannedCall) -> autotune_cache.TuningKey:
    """Numbers, such as a scale or a seed, count by their presence alone."""
    facts = [
        f"{name}={value if isinstance(value, str | bool | tuple) else ''}"
        for name, value in given.items()
        if value is not None and name not in _NEUTRAL and not is_array(value)
    ]
    inputs = {name: x for name, x in call.arrays.items() if name not in _NEUTRAL and name not in call.plan.results}
    facts += [f"{name} is dense along axis -2" for name, x in inputs.items() if _is_by_columns(x)]
    return _Key(autotune_cache.call_key(function, call.plan.arch, facts, inputs), inputs, _step_key)


def _is_by_columns(array: Array) -> bool:
    return len(array.shape) > 1 and all(estimate(x) > 1 for x in array.shape[-2:]) and estimate(array.strides[-2]) == 1


def _step_key(step: Step) -> str:
    """Leaves out the library's text and its choice of schedule, so that a result outlives a release, and serves all
    the shapes of its class."""
    constants = {name: value for name, value in step.constants.items() if name != "general"}
    return f"{step.kernel} {_STEP}{autotune_cache.constants_key([], constants)}"
