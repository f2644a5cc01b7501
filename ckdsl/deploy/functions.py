"""ckdsl.attention and its kin, launching a library's kernels in place of building their own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckdsl.deploy.origins import spell
from ckdsl.deploy.prebuilt import MissingKernel, SavedKernel, StepKernels, choose_arch, missing
from ckdsl.errors import ArgumentError
from ckdsl.ir.variants import VECTOR_BYTES
from ckdsl.library.function import LibraryFunction
from ckdsl.runtime.arrays import Array, describe, is_array, stream_of
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.plan import Plan, Step, View

# Saved libraries hold kernels that later plans launch. Add 1 when an argument or constant of a library kernel keeps its
# name and its shape but changes its meaning.
CONTRACT = 1
# Options that bear on speed alone. A call that leaves them out may take any that lead to kernels in the library.
_OTHER_WAYS: list[Mapping[str, object]] = [
    *({"pack_heads": packs, "num_splits": splits} for splits in (None, 0, 1, 2) for packs in (None, False, True)),
    *({"work_list": is_listed, "pack_heads": packs} for is_listed in (True, False) for packs in (None, False, True)),
    *({"split_k": splits} for splits in (1, 2)),
    *({"atomics": atomics, "num_splits": splits} for atomics in (True, False) for splits in (None, 1)),
]
_HOW_IT_RUNS = ("arch", "device", "debug")


@dataclass(frozen=True)
class SavedPlan:
    """A call that was added to a library. Its steps' constants are as `spell` writes them."""

    function: str
    arguments: Mapping[str, str]  # as `_outline` writes them
    plan: Plan
    kernels: tuple[int, ...]  # for each step, its place among the library's kernels
    contract: int = CONTRACT

    @staticmethod
    def of(call: PlannedCall, kernels: Sequence[int]) -> SavedPlan:
        function, arguments, keywords = call.invocation
        steps = tuple(replace(step, constants=_constants(step)) for step in call.plan.steps)
        plan = replace(call.plan, steps=steps, device="auto", debug=False)
        return SavedPlan(function.name, _outline(function.named(arguments, keywords))[0], plan, tuple(kernels))


class PrebuiltFunction(LibraryFunction):
    """Plans each call as usual, and finds its steps among the saved ones. Failing that, a saved plan may be its own."""

    def __init__(self, function: LibraryFunction, plans: Sequence[SavedPlan], kernels: Sequence[SavedKernel]) -> None:
        super().__init__(function)
        self._function, self._plans, self._kernels = function, plans, kernels

    def tuning_key(self, call: PlannedCall) -> None:
        """A winner's kernels would have to be built."""

    def _plan(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> PlannedCall:
        function = self._function
        named = function.named(arguments, options)
        outline, objects, arrays, stream = _outline(named)
        ordinal = next((array.gpu for array in arrays.values() if array.gpu is not None), None)
        if (arch := named.get("arch")) is None:
            if not self._plans:
                raise MissingKernel(f"the library holds no call of {function.name}")
            arch = choose_arch({saved.plan.arch for saved in self._plans}, ordinal)
            options = options | {"arch": arch}
        usual = function.untuned_plan(*arguments, **options)
        try:
            return self._served(usual)
        except MissingKernel:
            for saved in self._plans:
                if (saved.function, saved.plan.arch, saved.arguments) == (function.name, arch, outline):
                    plan = replace(saved.plan, device=usual.plan.device, debug=usual.plan.debug)
                    pairs = zip(saved.kernels, plan.steps, strict=True)
                    sources = [StepKernels([self._kernels[index]], step) for index, step in pairs]
                    return PlannedCall(plan, objects, arrays, stream, sources)
            for way in _OTHER_WAYS:
                chosen = {name: value for name, value in way.items() if value is not None}
                if chosen and all(options.get(name) is None for name in chosen):
                    # The function may have no such option, the call may not take it, or the library may lack a kernel.
                    with contextlib.suppress(ArgumentError, TypeError):
                        return self._served(usual.replanned(**chosen))
            raise

    def _served(self, call: PlannedCall) -> PlannedCall:
        return replace(call, sources=[self._find(step, call.plan.arch) for step in call.plan.steps])

    def _find(self, step: Step, arch: str) -> StepKernels:
        """Prefers the step's own schedule and tile. Any other gives the same results, but for rounding."""
        constants = _constants(step)
        arrays = {name: (x.dtype.numpy, x.shape) for name, x in step.arguments.items() if isinstance(x, View)}
        namesakes = {}
        found: dict[int, tuple[int, int]] = {}
        for saved in self._plans:
            for other, index in zip(saved.plan.steps, saved.kernels, strict=True):
                kernel = self._kernels[index]
                if (other.file, other.kernel, saved.contract) != (step.file, step.kernel, CONTRACT):
                    continue
                namesakes[index] = kernel
                theirs = {name: str(value) for name, value in other.constants.items()}
                is_equivalent = kernel.arch == arch and kernel.meaning(theirs) == kernel.meaning(constants)
                if is_equivalent and _ranks(other) == _ranks(step) and kernel.takes(step.arguments, arrays):
                    found[index] = min((other.schedule != step.schedule, theirs != constants), found.get(index, (2, 2)))
        if not found:
            error = missing(f"'{step.kernel}' kernel for {arch} that this call can use", [*namesakes.values()])
            error.notes.append("add this call's plan to it")
            raise error
        return StepKernels([self._kernels[index] for index in sorted(found, key=found.__getitem__)], step)


def _ranks(step: Step) -> dict[str, int | None]:
    return {name: len(x.shape) if isinstance(x, View) else None for name, x in step.arguments.items()}


def _constants(step: Step) -> dict[str, str]:
    return {name: spell(value) for name, value in step.constants.items() if name != "general"}


def _outline(given: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any], dict[str, Array], int]:
    """All that a plan follows from, as text; and the call's arrays, their descriptions and their stream."""
    outline, objects = {}, {}
    pending = [(name, value) for name, value in given.items() if name not in _HOW_IT_RUNS]
    for name, value in pending:
        if isinstance(value, Helper):
            outline[name] = spell(value.closure)
            pending += [(f"{name}.{hidden}", bound) for hidden, bound in value.arguments.items()]
        elif is_array(value):
            objects[name] = value
        elif value is not None:
            outline[name] = spell(value)
    stream, arrays = stream_of(objects.values()), {}
    first_at: dict[int, str] = {}
    for name in sorted(objects):
        x = arrays[name] = describe(objects[name], stream)
        start = first_at.setdefault(x.address, name)
        outline[name] = f"{x.dtype} {x.shape} by {x.strides} at {start}+{x.address % VECTOR_BYTES}"
    return outline, objects, arrays, stream
