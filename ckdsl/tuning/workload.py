"""The call to be autotuned, whether it is of a library function or of one kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckdsl.errors import ArgumentError
from ckdsl.ir.types import FROM_NUMPY, Type
from ckdsl.library.function import LibraryFunction
from ckdsl.library.sources import library_file
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.module import KernelTemplate
from ckdsl.runtime.plan import Plan, Step, View

# The option by which a library function splits its work, and the buffer whose first axis counts the splits.
_SPLITS = {
    "attention": ("num_splits", "partials"),
    "attention_varlen": ("num_splits", "partials"),
    "attention_paged": ("num_splits", "partials"),
    "gemm": ("split_k", "parts"),
}


class Workload:
    def __init__(self, function: object, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        if not isinstance(function, LibraryFunction | KernelTemplate):
            takes = "a kernel, as ckdsl.load(path)[name] gives, or a function of the library"
            raise ArgumentError(f"tune takes {takes}, not {function!r:.60}")
        self.function, self.name, self.call = function, function.name, function.untuned_plan(*arguments, **keywords)
        if isinstance(function, LibraryFunction) and keywords.get("batch_invariant"):
            raise ArgumentError("a call with 'batch_invariant' cannot be tuned, as a schedule may change its bits")
        if (key := function.tuning_key(self.call)) is None:
            raise ArgumentError("tune starts from a schedule's name; put the lines in a schedule of the file")
        self.key = key
        splits = _SPLITS.get(self.name) if isinstance(function, LibraryFunction) else None
        # A work list splits each batch by its own lengths, which a count fixed for this one would not suit.
        is_open = splits and keywords.get(splits[0]) is None and "items" not in self.call.plan.buffers
        self.splits = splits if is_open else None
        # A plan for host arrays assumes one card, yet its winner also serves arrays on another.
        self.assumes_processors = isinstance(function, LibraryFunction) and self.call.gpu is None

    def __str__(self) -> str:
        inputs = (f"{name}: {Type(FROM_NUMPY[x.dtype], x.shape)}" for name, x in self.key.inputs.items())
        return f"{self.name}({', '.join(inputs)})"

    def plan(self, **options: object) -> Plan:
        """The untuned plan, given more options. A kernel's outputs that the call leaves out are among its buffers."""
        call = self.call.replanned(**options)
        plan = replace(call.plan, debug=False)
        if isinstance(self.function, LibraryFunction):
            return plan
        buffers = {name: x for name, x in call.check().buffers.items() if name in plan.results}
        views = {name: View.whole(name, x.dtype, x.shape) for name, x in buffers.items()}
        step = replace(plan.steps[0], arguments={**plan.steps[0].arguments, **views})
        return replace(plan, buffers=buffers, steps=(step,), results=tuple(buffers))

    def template(self, step: Step) -> KernelTemplate:
        return self.function if isinstance(self.function, KernelTemplate) else library_file(step.file)[step.kernel]

    def call_of(self, plan: Plan, arrays: Mapping[str, Array]) -> PlannedCall:
        """A call on these arrays, which include the plan's buffers."""
        lent = {name: replace(buffer, within=name) for name, buffer in plan.buffers.items()}
        return PlannedCall(replace(plan, buffers=lent), arrays, arrays, 0, [*map(self.template, plan.steps)])
