"""Launches without a GPU: in the interpreter, or an AMD binary in the emulator."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from ckdsl import interpreter
from ckdsl.builds.plan import CHECKING, STATUS, Build
from ckdsl.errors import Span
from ckdsl.runtime.arrays import as_numpy
from ckdsl.runtime.binding import Bound
from ckdsl.runtime.program import Program, SourceProgram, check_status

if TYPE_CHECKING:
    from ckdsl.backends.emulator import CodeObject, Report

EMULATED_PROCESSORS = 4  # few, so that resident workgroups take several cells even of a small grid


def interpret(program: SourceProgram, bound: Bound) -> None:
    arrays = {name: as_numpy(array) for name, array in bound.arrays.items()}
    interpreter.run(program.function, {**arrays, **bound.numbers})


def emulate(program: Program, bound: Bound) -> Report | None:
    from ckdsl.backends import emulator

    arrays = {STATUS: np.zeros(1, np.int32)}
    for name, tensor in program.signature.tensors.items():
        array = as_numpy(bound.arrays[name])
        if tensor.fill is not None:
            array[...] = tensor.fill
        arrays[name] = array if array.size else np.zeros(16, np.uint8)
        arrays[name].flags.writeable = tensor.writable and array.size > 0  # so that a stray store is a fault
    if not bound.geometry.cells:
        return None

    choice = program.choose(bound.arrays, bound.geometry.cells)
    build, numbers = choice.build, {**bound.numbers, CHECKING: 1}
    arguments: list[Any] = []
    for argument in build.plan.arguments:
        if argument.kind == "address":
            arguments.append(arrays[argument.name])
        elif argument.kind == "counter":
            arguments.append(np.zeros(1, np.uint32))
        elif argument.kind == "stride":
            arguments.append(np.int64(choice.strides[argument.name][argument.index]))
        else:
            arguments.append(program.dtype_of(argument.name).numpy.type(numbers[argument.name]))
    report = emulator.launch(
        _code_object(build.binary),
        build.plan.symbol,
        (build.plan.workgroups(bound.geometry.cells, EMULATED_PROCESSORS), 1, 1),
        (build.plan.threads, 1, 1),
        arguments,
        shared_bytes=build.plan.dynamic_shared_bytes,
        locate=functools.partial(_locate, build),
    )
    check_status(build.plan, int(arrays[STATUS][0]))
    return report


def _locate(build: Build, address: int) -> Span | None:
    from ckdsl import compiler  # only a fault needs it

    return compiler.locator(build)(address)


@functools.lru_cache(maxsize=32)
def _code_object(binary: bytes) -> CodeObject:
    """The emulator decodes each object once, so one is kept for each binary."""
    from ckdsl.backends.emulator import CodeObject

    return CodeObject(binary)
