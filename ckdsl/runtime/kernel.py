"""A kernel with its constants, schedule and target chosen."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ckdsl.builds.plan import Build, Resources
from ckdsl.errors import ArgumentError
from ckdsl.frontend import SourceModule, amendments
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.ir.nodes import Function
from ckdsl.ir.printer import to_text
from ckdsl.ir.variants import Variant
from ckdsl.runtime import devices
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.form import Form
from ckdsl.runtime.program import SourceProgram
from ckdsl.runtime.warm import WarmCalls

if TYPE_CHECKING:
    from ckdsl.backends.emulator import Report

log = logging.getLogger(__name__)


class Kernel:
    """Call it with the kernel's arguments. Other strides, or other optional tensors, are built on first use."""

    def __init__(
        self,
        module: SourceModule,
        name: str,
        declaration: Declaration,
        constants: Mapping[str, object],
        schedule: str | None,
        arch: str,
        device: str,
        general: frozenset[str] = frozenset(),
    ) -> None:
        self.name, self.arch, self.constants = name, arch, constants
        self.schedule = amendments.resolve(module, name, schedule, arch, constants)
        self.report: Report | None = None  # the emulator's counts for the latest launch
        self.module, self.declaration, self._requested_device = module, declaration, device
        self._general, self._schedule_text = general, schedule
        self._forms: dict[frozenset[str], Form[SourceProgram]] = {}
        self._warm = WarmCalls(declaration.takes_stream)
        # What `compile` was given.
        self._bound: Mapping[str, object] = {}
        self._debug = False
        self.present: frozenset[str] = frozenset()
        self._variant: Variant | None = None

    def __repr__(self) -> str:
        return f"<ckdsl kernel {self.name} for {self.arch}>"

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._warm.call(self._cold, arguments, {**self._bound, **keywords} if self._bound else keywords)

    def _cold(self, /, *arguments: object, **keywords: object) -> Any:
        call = self.declaration.sort(arguments, keywords)
        for name, value in call.constants.items():
            fixed = self.constants.get(name)
            if name not in self.constants or (as_dtype(value) or value) != (as_dtype(fixed) or fixed):
                raise ArgumentError(f"the constant '{name}' was fixed when the kernel was compiled; compile it again")
        if fixed_options := call.options.keys() - {"debug", "stream"}:
            raise ArgumentError(f"'{min(fixed_options)}' was fixed when the kernel was compiled; pass it to compile()")
        return self.run(call)

    @property
    def device(self) -> str:
        """What runs the kernel, given host arrays."""
        return devices.describe_device(devices.choose_device(self.arch, self._requested_device), self.arch)

    @property
    def program(self) -> SourceProgram:
        """The kernel with the optional arguments that `compile` was given."""
        return self._form(self.present).program

    @property
    def function(self) -> Function:
        """The IR, as the front end made it."""
        return self.program.function

    @property
    def variant(self) -> Variant:
        """The dense axis of each tensor, or None, in the build that `source`, `binary` and `resources` describe."""
        return self._variant or self.program.variant({})

    @property
    def build(self) -> Build:
        if self.arch == "cpu":
            raise ArgumentError("arch='cpu' is the interpreter, which has no binary; compile for a GPU target")
        return self.program.build(self.variant)

    @property
    def source(self) -> str:
        """The generated C++, or for the interpreter the IR."""
        return to_text(self.function) if self.arch == "cpu" else self.build.source

    @property
    def binary(self) -> bytes:
        return self.build.binary

    @property
    def resources(self) -> Resources:
        return self.build.resources

    def configured(self, call: Call) -> Kernel:
        """A kernel that shares this one's builds, and keeps the bindings and examples of a call to `compile`."""
        kernel = copy.copy(self)
        kernel._warm = WarmCalls(self.declaration.takes_stream)
        kernel._bound = {name: value for name, value in call.values.items() if "." in name}
        kernel._debug = bool(call.options.get("debug"))
        kernel.present = self.declaration.present(call) | frozenset(call.options.get("present", ()))
        form = self._form(kernel.present)
        kernel._variant = form.program.variant(form.binder.example_arrays(call))
        return kernel

    def without(self, constants: Collection[str]) -> Kernel:
        """The same kernel with these constants at their defaults."""
        kept = {name: value for name, value in self.constants.items() if name not in constants}
        place = self.arch, self._requested_device, self._general
        kernel = Kernel(self.module, self.name, self.declaration, kept, self._schedule_text, *place)
        kernel.present = frozenset(name for name in self.present if name.partition(".")[0] not in constants)
        kernel._variant = {name: self.variant.get(name, axis) for name, axis in kernel.variant.items()}
        return kernel

    def run(self, call: Call) -> Any:
        form = self._form(self.declaration.present(call))
        results, report = form.run(call, self._requested_device, self._debug)
        self.report = report
        return results

    def _form(self, present: frozenset[str]) -> Form[SourceProgram]:
        if present not in self._forms:
            start = time.perf_counter()
            function = self.module.specialize(self.name, self.constants, schedule=self.schedule, present=present)
            log.info("checked %s in %.3f s", self.name, time.perf_counter() - start)
            program = SourceProgram(function, self.schedule, self.arch, self._general)
            self._forms[present] = Form(self.declaration, program, present)
        return self._forms[present]
