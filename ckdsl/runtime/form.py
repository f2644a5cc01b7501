"""A program with the names that its calls pass: checks a call, and hands it to a device."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ckdsl.errors import ArgumentError
from ckdsl.runtime import autograd, cpu_launch, devices
from ckdsl.runtime.binding import Binder
from ckdsl.runtime.calls import Call, Declaration
from ckdsl.runtime.gpu_launch import GpuLauncher
from ckdsl.runtime.program import Program, SourceProgram

if TYPE_CHECKING:
    from ckdsl.backends.emulator import Report

P = TypeVar("P", bound=Program)


class Form(Generic[P]):
    def __init__(self, declaration: Declaration, program: P, present: Collection[str]) -> None:
        self.declaration, self.program = declaration, program
        keywords = {*declaration.constants, *declaration.parameters}
        self.binder = Binder(program.signature, present, keywords, program.span)
        self._devices: dict[tuple[str, int | None], devices.Device] = {}
        self._launchers: dict[devices.Device, GpuLauncher] = {}

    def run(self, call: Call, requested_device: str, debug: bool = False) -> tuple[Any, Report | None]:
        """Gives None, the one output or a tuple of them, and the emulator's counts if that ran it."""
        program, report = self.program, None
        self._refuse_absent_parameters(call)
        autograd.refuse_gradients(call.values)
        if (place := (requested_device, call.gpu)) not in self._devices:
            self._devices[place] = devices.choose_device(program.arch, *place)
        device = self._devices[place]
        bound = self.binder.bind(call)
        autograd.mark_written(call.values.get(name) for name in self.binder.written)
        if device == "interpreter":
            assert isinstance(program, SourceProgram)
            cpu_launch.interpret(program, bound)
        elif device == "emulator":
            report = cpu_launch.emulate(program, bound)
        else:
            if device not in self._launchers:
                self._launchers[device] = GpuLauncher(program, device)
            debug = bool(debug or call.options.get("debug") or os.environ.get("CKDSL_DEBUG", "0") not in ("", "0"))
            self._launchers[device].launch(bound, call.stream, debug)
        outputs = bound.outputs
        return (tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None), report

    def _refuse_absent_parameters(self, call: Call) -> None:
        declaration, signature = self.declaration, self.program.signature
        for name in call.values:
            if name in declaration.parameters and name not in signature.tensors and name not in signature.scalars:
                kind = "output" if name in declaration.outputs else "parameter"
                message = f"'{name}' is passed, but with these constants the kernel has no such {kind}"
                raise ArgumentError(message, declaration.parameters[name])
