"""The call to be tuned, as a plan of launches, whether it is of a library function or of one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.frontend.amendments import is_amended
from ckdsl.frontend.schedules import DEFAULT
from ckdsl.ir.types import FROM_NUMPY, Type
from ckdsl.library import tuned
from ckdsl.library.planned import Planned
from ckdsl.library.plans import Plan, Step, View
from ckdsl.library.sources import library_file
from ckdsl.runtime import devices, winners
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.binding import Binder
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.module import KernelTemplate

# The option by which a library function splits its work, and the buffer whose first axis counts the splits.
_SPLITS = {
    "attention": ("num_splits", "partials"),
    "attention_varlen": ("num_splits", "partials"),
    "attention_paged": ("num_splits", "partials"),
    "gemm": ("split_k", "parts"),
}


@dataclass(frozen=True)
class Subject:
    name: str
    key: str  # in the file of winners
    arrays: Mapping[str, Array]  # the caller's
    inputs: Mapping[str, Array]  # those that the key covers
    stream: int
    plan: Callable[..., Plan]  # untuned, given more options
    template: Callable[[Step], KernelTemplate]
    step_key: Callable[[Step], str]
    splits: tuple[str, str] | None = None

    def __str__(self) -> str:
        inputs = (f"{name}: {Type(FROM_NUMPY[x.dtype], x.shape)}" for name, x in self.inputs.items())
        return f"{self.name}({', '.join(inputs)})"

    def kernel(self, step: Step, arrays: Mapping[str, Array], arch: str, device: str) -> tuple[Kernel, dict[str, Any]]:
        """A step's kernel, and the arguments to call it with."""
        arguments = {name: x.of(arrays[x.name]) if isinstance(x, View) else x for name, x in step.arguments.items()}
        # With a semicolon, a schedule is never replaced by an earlier winner.
        schedule = step.schedule if is_amended(step.schedule) else f"{step.schedule or DEFAULT};"
        place = {"schedule": schedule, "arch": arch, "device": device}
        return self.template(step).specialize(**arguments, **step.constants, **place), arguments


def subject_of(function: object, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Subject:
    if isinstance(function, Planned):
        return _of_library(function, arguments, keywords)
    if isinstance(function, KernelTemplate):
        return _of_kernel(function, arguments, keywords)
    raise ArgumentError(
        f"tune takes a kernel, as ckdsl.load(path)[name] gives, or a function of the library, not {function!r:.60}"
    )


def _of_library(function: Planned[Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Subject:
    plan = tuned.untuned(function)
    call, splits = plan(*arguments, **keywords), _SPLITS.get(plan.__name__)
    return Subject(
        name=plan.__name__,
        key=tuned.plan_key(plan, arguments, keywords, call),
        arrays=call.arrays,
        inputs=tuned.inputs_of(call),
        stream=call.stream,
        plan=lambda **options: plan(*arguments, **{**keywords, **options}).plan,
        template=lambda step: library_file(step.file)[step.kernel],
        step_key=tuned.step_key,
        splits=splits if splits and keywords.get(splits[0]) is None else None,
    )


def _of_kernel(template: KernelTemplate, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Subject:
    module, name, declaration = template.module, template.name, template.declaration
    call = declaration.sort(arguments, keywords)
    if is_amended(schedule := call.options.get("schedule")):
        raise ArgumentError("tune starts from a schedule's name; put the lines in a schedule of the file")
    kernel = template.specialize(*arguments, **{**keywords, "schedule": f"{schedule or DEFAULT};"})
    arrays = Binder(kernel.function.signature, declaration.present(call), (), None).bind(call).arrays
    values = {key: value for key, value in call.values.items() if key not in call.arrays}
    values |= {key: View.whole(key, FROM_NUMPY[x.dtype], x.shape) for key, x in arrays.items()}
    step = Step("", name, schedule, {**call.constants, "general": call.options.get("general", ())}, values)
    plan = Plan(kernel.arch, devices.requested_device(call.options.get("device")), False, {}, (step,), (), "")
    key, inputs = winners.kernel_key(module, name, schedule, kernel.constants), winners.inputs_of(module, name, call)
    return Subject(
        name=name,
        key=winners.call_key(key, kernel.arch, (), inputs),
        arrays=arrays,
        inputs=inputs,
        stream=call.stream,
        plan=partial(replace, plan),
        template=lambda _: template,
        step_key=lambda _: key,
    )
