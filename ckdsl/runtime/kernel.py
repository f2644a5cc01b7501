"""A kernel with its constants, schedule and target chosen."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Collection, Mapping

from ckdsl.builds.build import Build, Resources
from ckdsl.errors import ArgumentError
from ckdsl.frontend import SourceModule, overrides
from ckdsl.frontend.elaborator import as_dtype
from ckdsl.ir.directives import Schedule
from ckdsl.ir.nodes import Function
from ckdsl.ir.printer import to_text
from ckdsl.ir.variants import Variant
from ckdsl.runtime import devices
from ckdsl.runtime.binding import example_arrays
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.entries import KernelEntry
from ckdsl.runtime.specialization import SourceSpecialization

log = logging.getLogger(__name__)


class Kernel(KernelEntry):
    """Call it with the kernel's arguments. Other strides, or other optional tensors, are built on first use."""

    def __init__(
        self,
        module: SourceModule,
        declaration: Declaration,
        constants: Mapping[str, object],
        schedule: str | None,
        arch: str,
        device: str,
        general: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(declaration)
        self.arch, self.constants = arch, constants
        self.schedule = overrides.resolve(module, self.name, schedule, arch, constants)
        self.module, self._requested_device = module, device
        self._general, self._schedule_text = general, schedule
        self._specializations: dict[frozenset[str], SourceSpecialization] = {}
        # What `compile` was given.
        self.present: frozenset[str] = frozenset()
        self._variant: Variant | None = None

    def __repr__(self) -> str:
        return f"<ckdsl kernel {self.name} for {self.arch}>"

    def place(self, call: Call) -> tuple[str, str]:
        for name, value in call.constants.items():
            fixed = self.constants.get(name)
            if name not in self.constants or (as_dtype(value) or value) != (as_dtype(fixed) or fixed):
                raise ArgumentError(f"the constant '{name}' was fixed when the kernel was compiled; compile it again")
        if fixed_options := call.options.keys() - {"debug", "stream"}:
            raise ArgumentError(f"'{min(fixed_options)}' was fixed when the kernel was compiled; pass it to compile()")
        return self.arch, self._requested_device

    def specialization_for(self, call: Call) -> SourceSpecialization:
        return self._specialized(call.present)

    @property
    def device(self) -> str:
        """What runs the kernel, given host arrays."""
        return devices.describe_device(devices.choose_device(self.arch, self._requested_device), self.arch)

    @property
    def specialization(self) -> SourceSpecialization:
        """The kernel with the optional arguments that `compile` was given."""
        return self._specialized(self.present)

    @property
    def function(self) -> Function:
        """The IR, as the front end made it."""
        return self.specialization.function

    @property
    def variant(self) -> Variant:
        """The dense axis of each tensor, or None, in the build that `source`, `binary` and `resources` describe."""
        return self._variant or self.specialization.variant({})

    @property
    def compiler_inputs(self) -> tuple[Function, Schedule, str, Variant]:
        return self.function, self.schedule, self.arch, self.variant

    @property
    def build(self) -> Build:
        if self.arch == "cpu":
            raise ArgumentError("arch='cpu' is the interpreter, which has no binary; compile for a GPU target")
        return self.specialization.build(self.variant)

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
        kernel.forget_calls()
        kernel.defaults = {name: value for name, value in call.values.items() if "." in name}
        kernel.always_debug = bool(call.options.get("debug"))
        kernel.present = call.present | frozenset(call.options.get("present", ()))
        specialization = kernel.specialization
        kernel._variant = specialization.variant(example_arrays(specialization.signature, call, kernel.present))
        return kernel

    def without(self, constants: Collection[str]) -> Kernel:
        """The same kernel with these constants at their defaults."""
        kept = {name: value for name, value in self.constants.items() if name not in constants}
        place = self.arch, self._requested_device, self._general
        kernel = Kernel(self.module, self.declaration, kept, self._schedule_text, *place)
        kernel.present = frozenset(name for name in self.present if name.partition(".")[0] not in constants)
        kernel._variant = {name: self.variant.get(name, axis) for name, axis in kernel.variant.items()}
        return kernel

    def _specialized(self, present: frozenset[str]) -> SourceSpecialization:
        if present not in self._specializations:
            start = time.perf_counter()
            function = self.module.specialize(self.name, self.constants, schedule=self.schedule, present=present)
            log.info("checked %s in %.3f s", self.name, time.perf_counter() - start)
            self._specializations[present] = SourceSpecialization(function, self.schedule, self.arch, self._general)
        return self._specializations[present]
