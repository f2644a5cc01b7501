"""A kernel with its constants, schedule and target chosen."""

from __future__ import annotations

import copy
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckdsl.errors import ArgumentError
from ckdsl.frontend import SourceModule, amendments
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.ir.nodes import Function
from ckdsl.ir.printer import to_text
from ckdsl.ir.variants import Variant
from ckdsl.runtime import cpu_launch, devices
from ckdsl.runtime.binding import Binder
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.gpu_launch import GpuLauncher
from ckdsl.runtime.plan import Build, Resources
from ckdsl.runtime.program import Program

if TYPE_CHECKING:
    from ckdsl.backends.emulator import Report

log = logging.getLogger(__name__)


@dataclass
class _Form:
    """The kernel for one set of optional arguments."""

    program: Program
    binder: Binder
    launchers: dict[devices.Device, GpuLauncher] = field(default_factory=dict)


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
        self._module, self._declaration, self._requested_device = module, declaration, device
        self._general = general
        self._forms: dict[frozenset[str], _Form] = {}
        self._devices: dict[int | None, devices.Device] = {}
        # What `compile` was given.
        self._bound: Mapping[str, object] = {}
        self._debug = False
        self._present: frozenset[str] = frozenset()
        self._variant: Variant | None = None

    def __repr__(self) -> str:
        return f"<ckdsl kernel {self.name} for {self.arch}>"

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        call = self._declaration.sort(arguments, keywords, self._bound)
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
        return devices.describe_device(self._device(None), self.arch)

    @property
    def function(self) -> Function:
        """The IR, as the front end made it."""
        return self._form(self._present).program.function

    @property
    def variant(self) -> Variant:
        """The dense axis of each tensor, or None, in the build that `source`, `binary` and `resources` describe."""
        return self._variant or self._form(self._present).program.variant({})

    @property
    def build(self) -> Build:
        if self.arch == "cpu":
            raise ArgumentError("arch='cpu' is the interpreter, which has no binary; compile for a GPU target")
        return self._form(self._present).program.build(self.variant)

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
        kernel._bound = {name: value for name, value in call.values.items() if "." in name}
        kernel._debug = bool(call.options.get("debug"))
        kernel._present = self._declaration.present(call) | frozenset(call.options.get("present", ()))
        form = self._form(kernel._present)
        kernel._variant = form.program.variant(form.binder.given_arrays(call))
        return kernel

    def run(self, call: Call) -> Any:
        form = self._form(self._declaration.present(call))
        signature = form.program.function.signature
        for name in self._declaration.conditional:
            if name in call.values and name not in signature.tensors and name not in signature.scalars:
                parameter = self._declaration.parameters[name]
                kind = "output" if parameter in self._declaration.kernel.outputs else "parameter"
                message = f"'{name}' is passed, but with these constants the kernel has no such {kind}"
                raise ArgumentError(message, parameter.span)
        device = self._device(call.gpu)
        bound = form.binder.bind(call)
        if device == "interpreter":
            cpu_launch.interpret(form.program, bound)
        elif device == "emulator":
            self.report = cpu_launch.emulate(form.program, bound)
        else:
            if device not in form.launchers:
                form.launchers[device] = GpuLauncher(form.program, device)
            debug = call.options.get("debug") or self._debug or os.environ.get("CKDSL_DEBUG", "0") not in ("", "0")
            form.launchers[device].launch(bound, call.stream, bool(debug))
        outputs = bound.outputs
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def _device(self, ordinal: int | None) -> devices.Device:
        if ordinal not in self._devices:
            self._devices[ordinal] = devices.choose_device(self.arch, self._requested_device, ordinal)
        return self._devices[ordinal]

    def _form(self, present: frozenset[str]) -> _Form:
        if present not in self._forms:
            start = time.perf_counter()
            function = self._module.specialize(self.name, self.constants, schedule=self.schedule, present=present)
            log.info("checked %s in %.3f s", self.name, time.perf_counter() - start)
            keywords = {*self._declaration.constants, *self._declaration.parameters}
            binder = Binder(function.signature, present, keywords, function.span)
            self._forms[present] = _Form(Program(function, self.schedule, self.arch, self._general), binder)
        return self._forms[present]
