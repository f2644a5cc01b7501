"""The C functions for a call of several kernels, such as split attention or its backward.

The call is planned again with a symbol for every extent, stride and address. The plan's guards become the function's
checks, its scratch buffers come from the stream-ordered allocator, and each of its steps is a `CKernel`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckdsl.deploy.c_functions import CFunction, bits, scalar_type, type_of
from ckdsl.deploy.c_kernels import CKernel
from ckdsl.deploy.expressions import Code
from ckdsl.deploy.prebuilt import SavedKernel
from ckdsl.ir.host import Expr, show
from ckdsl.ir.signature import Requirement, Signature, Tensor
from ckdsl.ir.types import FROM_NUMPY
from ckdsl.runtime.arrays import Array, c_strides, describe, is_array
from ckdsl.runtime.binding import Launch
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.plan import View
from ckdsl.runtime.symbols import UNBOUNDED, Trace, expression


class CCall(CFunction):
    def __init__(self, prefix: str, example: PlannedCall, general: bool) -> None:
        kernels = [SavedKernel.of(kernel, general) for kernel in example.kernels()]
        self.steps = [CKernel(f"{prefix}_step{n}", kernel, is_step=True) for n, kernel in enumerate(kernels)]
        function, arguments, keywords = example.invocation
        given, trace = function.named(arguments, keywords) | {"arch": example.plan.arch}, Trace(is_final=True)
        call = function.plan(**{name: _symbolic(name, value, trace) for name, value in given.items()})
        # The steps repeat in C the checks that follow, so those add no guards.
        conditions = [x for expr, allowed in trace.guards.items() for x in _conditions(expr, allowed)]
        self.checked = checked = call.check()

        tensors = {
            name: Tensor(name, FROM_NUMPY[x.dtype], _expressions(x.shape), "inout" if name in checked.written else "in")
            for name, x in call.arrays.items()
        }
        sizes = [str(size) for tensor in tensors.values() for size in tensor.shape]
        for name, x in checked.buffers.items():
            if name in call.plan.results:
                tensors[name] = Tensor(name, x.dtype, _expressions(x.shape), "out", x.fill)
        signature = Signature(tensors, {}, sizes, [Requirement(x, show(x), None) for x in conditions])
        results = [name for name in call.plan.results if name in tensors]
        super().__init__(prefix, signature, [*(name for name in given if name not in results), *results], results)
        for name, array in self.tensors.items():
            fields = ["address", *(f"strides[{axis}]" for axis in range(len(tensors[name].shape)))]
            self.numbers |= {f"{name}.{field}": Code(f"(ckdsl_int){array}.{field}", int) for field in fields}

    def lines(self) -> Iterator[str]:
        prefix, steps = self.prefix, [step.prefix for step in self.steps]
        for step in self.steps:
            yield from step.lines()
        members = " ".join(f"{step}_kernel step{n};" for n, step in enumerate(steps))
        yield f"\ntypedef struct {{ {members} }} {prefix}_kernel;\n"
        yield f"static inline ckdsl_error {prefix}_run({self.parameter_list('ckdsl_scratch* scratch')}) {{"
        yield from (f"  {line}" for line in [*self.checks(), *self._body(), "return NULL;"])
        run = f"{prefix}_run({', '.join(['kernel, stream, &scratch', *(self.names[x] for x in self.parameters)])})"
        yield f"}}\n\nstatic inline ckdsl_error {prefix}_launch({self.parameter_list()}) {{"
        yield "  ckdsl_scratch scratch = {true, NULL, 0};"
        yield f"  CKDSL_TRY({run});\n  CKDSL_TRY(ckdsl_allocate(&scratch, stream));"
        yield f"  return ckdsl_release(&scratch, stream, {run});\n}}\n"
        yield f"static inline void {prefix}_unload({prefix}_kernel* kernel) {{"
        yield from (f"  {step}_unload(&kernel->step{n});" for n, step in enumerate(steps))
        yield f"}}\n\nstatic inline ckdsl_error {prefix}_load({prefix}_kernel* kernel) {{"
        yield "  ckdsl_error error = NULL;\n  memset(kernel, 0, sizeof *kernel);"
        yield from (f"  if (!error) error = {step}_load(&kernel->step{n});" for n, step in enumerate(steps))
        yield f"  if (error) {prefix}_unload(kernel);\n  return error;\n}}"

    def _body(self) -> Iterator[str]:
        addresses, loaded = {name: f"{array}.address" for name, array in self.tensors.items()}, "&kernel->step0.loaded"
        for number, (name, x) in enumerate(self.checked.buffers.items()):
            if x.within:
                addresses[name] = addresses[x.within]
            elif name not in addresses:
                nbytes, addresses[name] = self.text(expression(x.nbytes)), f"ckdsl_buffer{number}"
                yield f"const uintptr_t {addresses[name]} = ckdsl_carve(scratch, {nbytes}, &fault);"
                if x.fill is not None:
                    filled = f"{addresses[name]}, {nbytes}, {x.dtype.size}, {bits(x.fill, x.dtype)}"
                    yield f"if (!scratch->only_checks) CKDSL_TRY(ckdsl_fill_bytes({loaded}, {filled}, stream));"
        yield self.require("!fault", "its scratch memory would be too large")
        yield from (f"if (!scratch->only_checks) {line}" for line in self.fills(loaded))
        launches = [item for item in self.checked.work if isinstance(item, Launch)]
        for number, (step, launch) in enumerate(zip(self.steps, launches, strict=True)):
            yield f"{{  // {step.kernel.declaration.name}"
            arguments = [f"&kernel->step{number}", "stream", "scratch->only_checks"]
            for place, name in enumerate(step.parameters):
                if view := launch.views.get(name):
                    yield from self._view(f"ckdsl_view{place}", step.signature.tensors[name], view, addresses)
                arguments.append(f"ckdsl_view{place}" if view else self._scalar(name, launch))
            yield from [f"  CKDSL_TRY({step.prefix}_launch({', '.join(arguments)}));", "}"]

    def _view(self, variable: str, tensor: Tensor, view: View, addresses: dict[str, str]) -> Iterator[str]:
        def listed(numbers: Any) -> str:
            return f"{{{', '.join(f'(int64_t)({self.text(expression(x))})' for x in numbers)}}}"

        if view.name in self.tensors:
            given = self.signature.tensors[view.name]
            strides: Any = [f"{view.name}.strides[{axis}]" for axis in range(len(given.shape))]
            if (step := given.dtype.size // view.dtype.size) > 1:
                strides = [("mul", stride, step) for stride in strides]
        else:
            strides = c_strides(self.checked.buffers[view.name].shape)
        axes = f", {listed(view.shape)}, {variable}_strides" if view.shape else ""
        if view.shape:
            yield f"  const int64_t {variable}_strides[] = {listed(0 if x is None else strides[x] for x in view.axes)};"
        yield f"  const {type_of(tensor)} {variable} = {{(void*){addresses[view.name]}{axes}}};"

    def _scalar(self, name: str, launch: Launch) -> str:
        number, dtype = launch.numbers[name], launch.specialization.dtype_of(name)
        return bits(number, dtype) if dtype.is_narrow else f"({scalar_type(dtype)})({self.text(expression(number))})"


def _symbolic(name: str, value: Any, trace: Trace) -> Any:
    if isinstance(value, Helper):
        bound = {key: _symbolic(f"{name}.{key}", x, trace) for key, x in value.arguments.items()}
        return replace(value, arguments=bound)
    if not is_array(value):
        return value
    x = describe(value)
    shape, strides = (
        tuple(trace.symbol(f"{name}.{field}[{axis}]", number) for axis, number in enumerate(getattr(x, field)))
        for field in ("shape", "strides")
    )
    return Array(x.dtype, shape, strides, trace.symbol(f"{name}.address", x.address), x.gpu, x.writable, None)


def _expressions(shape: tuple[int, ...]) -> tuple[Expr, ...]:
    return tuple(map(expression, shape))


def _conditions(expr: Expr, allowed: range) -> Iterator[Expr]:
    """A guard as comparisons that read well: `a - b` in [0, 1) is `a == b`."""
    least, most = allowed.start, allowed.stop - 1
    if least == most:
        yield ("eq", *expr[1:]) if isinstance(expr, tuple) and (expr[0], least) == ("sub", 0) else ("eq", expr, least)
    else:
        yield from [("le", least, expr)] * (least != UNBOUNDED.start)
        yield from [("le", expr, most)] * (allowed.stop != UNBOUNDED.stop)
