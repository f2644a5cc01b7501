"""The Python view of a .ckd file."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from ckdsl.errors import ArgumentError, did_you_mean
from ckdsl.frontend import SourceModule, load_file, load_text
from ckdsl.frontend.lint import lint
from ckdsl.frontend.objects import Closure
from ckdsl.frontend.overrides import has_overrides
from ckdsl.runtime import devices
from ckdsl.runtime.autotune_cache import TuningKey, call_key, kernel_key
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.entries import KernelEntry
from ckdsl.runtime.execute import PlannedCall
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.inference import infer_constants
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.specialization import Specialization

log = logging.getLogger(__name__)

MOST_KERNELS = 128  # that a template keeps in memory


class SourceWarning(UserWarning):
    """Something in a .ckd file is legal, but probably not meant."""


def load(path: str | os.PathLike[str]) -> Module:
    """Parses a .ckd file and its imports. Nothing is compiled until a kernel is used."""
    start = time.perf_counter()
    source = load_file(path)
    log.info("parsed %s in %.3f s", path, time.perf_counter() - start)
    return Module(source)


def loads(text: str, path: str = "<string>") -> Module:
    """As `load`, from text. `path` names it in messages, and imports are looked for beside it."""
    return Module(load_text(text, path))


class Module:
    """The kernels and helpers of one file, by name."""

    def __init__(self, source: SourceModule) -> None:
        self.source = source
        self._members: dict[str, Any] = {
            name: KernelTemplate(source, name) if name in source.kernels else Helper.of(thing)
            for name, thing in source.variables.items()
            if isinstance(thing, Closure)
        }
        for finding in lint(source):
            warnings.warn(str(finding), SourceWarning, stacklevel=3)

    def __getitem__(self, name: str) -> Any:
        """A `KernelTemplate` for a kernel, and a `Helper` for a `fn`."""
        if name not in self._members:
            hint = did_you_mean(str(name), self._members) or f"; it has {', '.join(self._members) or 'none'}"
            raise ArgumentError(f"{self.source.path} has no kernel or fn '{name}'{hint}")
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __repr__(self) -> str:
        return f"<ckdsl module {self.source.path}: {', '.join(self._members)}>"


class KernelTemplate(KernelEntry):
    """A kernel as it is written. A call or `compile` fixes its constants, schedule and target.

    A call's keywords may hold constants, `arch`, `schedule`, `device` and `debug`.
    """

    def __init__(self, source: SourceModule, name: str) -> None:
        self.module, self._syntax = source, source.kernel(name)[0]
        self._kernels: dict[Hashable, Kernel] = {}
        super().__init__(Declaration.of(self._syntax))

    def __repr__(self) -> str:
        return f"<ckdsl kernel {self.name}>"

    @property
    def schedules(self) -> list[str]:
        """The names of its own schedules, and those of its helpers'."""
        return self.module.schedules().names(self.module.kernel(self.name)[1])

    def specialize(self, /, *arguments: object, **keywords: object) -> Kernel:
        """As `compile`, but checks the kernel without building it."""
        call = self.declaration.match(arguments, keywords)
        call.options["schedule"] = self.plan(*arguments, **keywords).plan.steps[0].schedule
        return self.kernel_for(call)

    def compile(self, /, *arguments: object, **keywords: object) -> Kernel:
        """Builds the kernel, which needs no GPU. Any arrays serve as examples, of constants and of strides."""
        kernel = self.specialize(*arguments, **keywords)
        if kernel.arch != "cpu":
            _ = kernel.build
        return kernel

    def kernel_for(self, call: Call) -> Kernel:
        return self._kernel(call).configured(call)

    def specialization_for(self, call: Call) -> Specialization:
        return self._kernel(call).specialization_for(call)

    def place(self, call: Call) -> tuple[str, str]:
        arch, schedule, device = (call.options.get(name) for name in ("arch", "schedule", "device"))
        if not all(option is None or isinstance(option, str) for option in (arch, schedule, device)):
            raise ArgumentError("'arch', 'schedule' and 'device' are given by name, as strings")
        if arch == "cpu" and device in ("gpu", "emulator"):
            raise ArgumentError(f"arch='cpu' is the interpreter, so it cannot run on device='{device}'")
        device = devices.requested_device(device)
        return devices.choose_arch(arch, device, call.gpu), device

    def tuning_key(self, call: PlannedCall) -> TuningKey | None:
        (step,) = call.plan.steps
        if has_overrides(step.schedule):
            return None
        constants = infer_constants(self._syntax, call.arrays, call.step_call(0).constants)
        name = kernel_key(self.module, self.name, step.schedule, constants)
        inputs = {key: array for key, array in call.arrays.items() if key not in self.declaration.outputs}
        return TuningKey(call_key(name, call.plan.arch, (), inputs), inputs, lambda _: name)

    def _kernel(self, call: Call) -> Kernel:
        constants = infer_constants(self._syntax, call.arrays, call.constants)
        general = self.declaration.tensors_named(call.options.get("general", ()))
        choices = call.options.get("schedule"), call.options.get("arch") or self.place(call)[0]
        device = devices.requested_device(call.options.get("device"))
        key = (*choices, device, general, frozenset((name, _identity(x)) for name, x in constants.items()))
        if key not in self._kernels:
            if len(self._kernels) >= MOST_KERNELS:  # each function constant of a new text makes another
                self._kernels.clear()
            self._kernels[key] = Kernel(self.module, self.declaration, constants, *choices, device, general)
        return self._kernels[key]


def _identity(constant: object) -> Hashable:
    """Tells apart the constants that compare equal and compile differently, such as 1, 1.0 and True."""
    if isinstance(constant, tuple | list):
        return tuple(map(_identity, constant))
    if isinstance(constant, Closure | int):
        return isinstance(constant, bool), constant
    return repr(constant)
