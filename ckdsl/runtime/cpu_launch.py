"""Launches without a GPU: in the interpreter, or an AMD binary in the emulator."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ckdsl import interpreter
from ckdsl.builds.build import CHECKING, STATUS, Build
from ckdsl.errors import Span
from ckdsl.runtime.arrays import Array, as_numpy
from ckdsl.runtime.binding import Launch
from ckdsl.runtime.specialization import SourceSpecialization, check_status

if TYPE_CHECKING:
    from ckdsl.backends.emulator import CodeObject, Report

EMULATED_PROCESSORS = 4  # few, so that persistent workgroups take several programs even of a small grid


def run(launch: Launch, arrays: Mapping[str, Array]) -> Report | None:
    """Gives the emulator's counts, if it ran. Outputs that are declared with a fill already hold it."""
    specialization = launch.specialization
    given = {name: view.of(arrays[view.name]) for name, view in launch.views.items()}
    if specialization.arch != "cpu":
        return _emulate(launch, given) if launch.programs else None
    assert isinstance(specialization, SourceSpecialization)
    interpreter.run(specialization.function, {**{name: as_numpy(x) for name, x in given.items()}, **launch.numbers})
    return None


def _emulate(launch: Launch, given: Mapping[str, Array]) -> Report:
    from ckdsl.backends import emulator

    specialization, arrays = launch.specialization, {STATUS: np.zeros(1, np.int32)}
    for name, tensor in specialization.signature.tensors.items():
        array = as_numpy(given[name])
        arrays[name] = array if array.size else np.zeros(16, np.uint8)
        arrays[name].flags.writeable = tensor.writable and array.size > 0  # so that a stray store is a fault
    build, strides = specialization.choose(given, launch.programs)
    numbers = {**launch.numbers, CHECKING: 1}
    arguments: list[Any] = []
    for argument in build.config.arguments:
        if argument.kind == "address":
            arguments.append(arrays[argument.name])
        elif argument.kind == "counter":
            arguments.append(np.zeros(1, np.uint32))
        elif argument.kind == "stride":
            arguments.append(np.int64(strides[argument.name][argument.index]))
        else:
            arguments.append(specialization.dtype_of(argument.name).numpy.type(numbers[argument.name]))
    report = emulator.launch(
        _code_object(build.binary),
        build.config.symbol,
        (build.config.workgroups(launch.programs, EMULATED_PROCESSORS), 1, 1),
        (build.config.threads, 1, 1),
        arguments,
        shared_bytes=build.config.dynamic_shared_bytes,
        locate=functools.partial(_locate, build),
    )
    check_status(build.config, int(arrays[STATUS][0]))
    return report


def _locate(build: Build, address: int) -> Span | None:
    from ckdsl import compiler  # only a fault needs it

    return compiler.locator(build)(address)


@functools.lru_cache(maxsize=32)
def _code_object(binary: bytes) -> CodeObject:
    """The emulator decodes each object once, so one is kept for each binary."""
    from ckdsl.backends.emulator import CodeObject

    return CodeObject(binary)
