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
from ckdsl.runtime import devices, winners
from ckdsl.runtime.binding import remember
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.helper import Helper
from ckdsl.runtime.inference import infer_constants
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.queues import is_tracing
from ckdsl.runtime.warm import WarmCalls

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


class KernelTemplate:
    """A kernel as it is written. A call or `compile` fixes its constants, schedule and target."""

    def __init__(self, source: SourceModule, name: str) -> None:
        self.name = name
        self.module = source
        self._syntax = source.kernel(name)[0]
        self.declaration = Declaration.of(self._syntax)
        self._kernels: dict[Hashable, Kernel] = {}
        self._recent: dict[Hashable, Kernel] = {}  # by the types and shapes of a call, which saves inferring again
        self._warm = WarmCalls(self.declaration.takes_stream)

    def __repr__(self) -> str:
        return f"<ckdsl kernel {self.name}>"

    @property
    def schedules(self) -> list[str]:
        """The names of its own schedules, and those of its helpers'."""
        return self.module.schedules().names(self.module.kernel(self.name)[1])

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        """Runs the kernel. The keywords may also hold constants, `arch`, `schedule`, `device` and `debug`."""
        return self._warm.call(self._cold, arguments, keywords)

    def writes(self, parameter: str) -> bool:
        inout = (each.name for each in self._syntax.parameters if each.inout)
        return parameter in self.declaration.outputs or parameter in inout

    def _cold(self, /, *arguments: object, **keywords: object) -> Any:
        call = self.declaration.sort(arguments, keywords)
        return self._kernel(call).run(call)

    def specialize(self, /, *arguments: object, **keywords: object) -> Kernel:
        """As `compile`, but checks the kernel without building it."""
        call = self.declaration.sort(arguments, keywords)
        return self._kernel(call).configured(call)

    def compile(self, /, *arguments: object, **keywords: object) -> Kernel:
        """Builds the kernel, which needs no GPU. Any arrays serve as examples, of constants and of strides."""
        kernel = self.specialize(*arguments, **keywords)
        if kernel.arch != "cpu":
            _ = kernel.build
        return kernel

    def forget_calls(self) -> None:
        """Makes each later call choose its schedule again."""
        self._recent.clear()
        self._warm.forget()

    def _kernel(self, call: Call) -> Kernel:
        options = call.options
        arch, schedule, device = options.get("arch"), options.get("schedule"), options.get("device")
        if not all(option is None or isinstance(option, str) for option in (arch, schedule, device)):
            raise ArgumentError("'arch', 'schedule' and 'device' are given by name, as strings")
        if arch == "cpu" and device in ("gpu", "emulator"):
            raise ArgumentError(f"arch='cpu' is the interpreter, so it cannot run on device='{device}'")
        device = devices.requested_device(device)
        general = self.declaration.tensors_named(options.get("general", ()))
        key = (
            (arch, schedule, device, general, call.gpu),
            *[(name, _identity(value)) for name, value in call.constants.items()],
            *[(name, array.dtype, array.shape) for name, array in call.arrays.items()],
        )
        # Hashing the shapes would tie a trace to them.
        if is_tracing() or (kernel := self._recent.get(key)) is None:
            arch = devices.choose_arch(arch, device, call.gpu)
            constants = infer_constants(self._syntax, call.arrays, call.constants)
            schedule = winners.schedule_for(self.module, self.name, schedule, arch, constants, call)
            choice = (arch, schedule, device, general, frozenset((name, _identity(x)) for name, x in constants.items()))
            if choice not in self._kernels:
                if len(self._kernels) >= MOST_KERNELS:  # each function constant of a new text makes another
                    self._kernels.clear()
                    self._recent.clear()
                self._kernels[choice] = Kernel(
                    self.module, self.name, self.declaration, constants, schedule, arch, device, general
                )
            kernel = self._kernels[choice]
            if not is_tracing():
                remember(self._recent, key, kernel)
        return kernel


def _identity(constant: object) -> Hashable:
    """Tells apart the constants that compare equal and compile differently, such as 1, 1.0 and True."""
    if isinstance(constant, tuple | list):
        return tuple(map(_identity, constant))
    if isinstance(constant, Closure | int):
        return isinstance(constant, bool), constant
    return repr(constant)
