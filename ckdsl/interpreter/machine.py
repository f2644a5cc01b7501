"""Runs a function's programs one after another."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckdsl.errors import CompilerBug, KernelError
from ckdsl.interpreter import arithmetic
from ckdsl.interpreter.memory import Memory
from ckdsl.interpreter.selection import select
from ckdsl.ir import host, ops
from ckdsl.ir.nodes import Block, Const, Function, Op, Value
from ckdsl.ir.types import Data


def run(function: Function, arguments: Mapping[str, Any]) -> None:
    """Fills and writes the outputs in place. `arguments` holds every tensor, scalar and size by name."""
    machine = _Machine(function, arguments)
    with np.errstate(all="ignore"):
        for program in range(1, math.prod(machine.grid) + 1):
            machine.run_program(program)
    for memory in machine.memories.values():
        memory.check_complete()


class _ProgramEnded(Exception):
    pass


class _Machine:
    def __init__(self, function: Function, arguments: Mapping[str, Any]) -> None:
        signature = function.signature
        self.body = function.body
        defaults = {name: scalar.default for name, scalar in signature.scalars.items() if scalar.default is not None}
        self.numbers: dict[str, Any] = {**defaults, **arguments}
        self.grid = [int(host.evaluate(count, self.numbers)) for count in signature.grid]
        self.memories = {
            name: Memory(tensor, arguments[name], self._name_program) for name, tensor in signature.tensors.items()
        }
        self.values: dict[Value, Any] = {}
        self.program = 0

    def run_program(self, program: int) -> None:
        self.program = program
        try:
            self._block(self.body)
        except _ProgramEnded:
            pass
        except KernelError as error:
            if self.grid:
                error.notes.append(f"in {self._name_program(program)}, of a grid of {' x '.join(map(str, self.grid))}")
            raise

    def _position(self, program: int, axis: int) -> int:
        return (program - 1) // math.prod(self.grid[:axis]) % self.grid[axis]

    def _name_program(self, program: int) -> str:
        return f"program ({', '.join(str(self._position(program, axis)) for axis in range(len(self.grid)))})"

    def _block(self, block: Block) -> list[Any]:
        values = self.values
        for op in block.ops:
            operands = [values[operand] for operand in op.operands]
            try:
                if op.blocks:
                    values.update(zip(op.results, self._control(op, operands), strict=True))
                elif op.results:
                    values[op.results[0]] = self._value(op, operands)
                else:
                    self._effect(op, operands)
            except KernelError as error:
                if error.span is not None:
                    raise
                raise KernelError(error.message, op.span) from None
        return [values[value] for value in block.yields]

    def _control(self, op: Op, operands: list[Any]) -> list[Any]:
        if isinstance(op, ops.If):
            return self._block(op.blocks[0 if operands[0] else 1])
        (body,), (iterations, *carried) = op.blocks, operands
        for iteration in range(iterations):
            self.values.update(zip(body.args, [np.int32(iteration), *carried], strict=True))
            carried = self._block(body)
        return carried

    def _value(self, op: Op, operands: list[Any]) -> Any:
        dtype, shape = op.results[0].dtype, op.results[0].shape
        if isinstance(op, ops.Elementwise):
            result = arithmetic.elementwise(op.code, operands, dtype)
            return result if result.shape == shape else np.broadcast_to(result, shape)
        match op:
            case Const():
                return dtype.numpy.type(op.value)
            case ops.Param():
                return dtype.numpy.type(self.numbers[op.name])
            case ops.ProgramId():
                return np.int32(self._position(self.program, op.axis))
            case ops.Arange():
                return np.arange(shape[0], dtype=np.int32)
            case ops.Broadcast():
                return _broadcast(np.asarray(operands[0]), op.dims, shape)
            case ops.Reshape():
                return np.reshape(operands[0], shape)
            case ops.Concat():
                return np.concatenate(operands, op.axis)
            case ops.Pad():
                return np.pad(operands[0], [(0, n - m) for n, m in zip(shape, operands[0].shape, strict=True)])
            case ops.Reduce():
                return arithmetic.reduce(op.combine, operands[0], op.axis, dtype)
            case ops.Dot():
                # In f32, BLAS would round a row differently by its place in the tile.
                return (operands[0].astype(np.float64) @ operands[1].astype(np.float64)).astype(np.float32) + operands[
                    2
                ]
            case ops.Load() | ops.Extract():
                selection = select(op.axes, operands[1:], shape)
                if selection is None:
                    return np.full(shape, operands[0] if isinstance(op, ops.Load) else 0, dtype.numpy)
                if isinstance(op, ops.Extract):
                    return selection.gather(np.asarray(operands[0]), shape, 0)
                return self.memories[op.tensor.name].load(self.program, selection, shape, operands[0])
        raise CompilerBug(f"the interpreter cannot run {op}")

    def _effect(self, op: Op, operands: list[Any]) -> None:
        match op:
            case ops.Return():
                raise _ProgramEnded
            case ops.Assert():
                if not operands[0].all():
                    raise KernelError(f"assertion failed: {op.message}")
            case ops.Print():
                print(self._printed(op, operands))
            case ops.Store():
                if (selection := select(op.axes, operands[1:], op.operands[0].shape)) is not None:
                    memory = self.memories[op.tensor.name]
                    write = memory.store if op.code == "store" else memory.atomic_add
                    write(self.program, selection, operands[0])
            case _:
                raise CompilerBug(f"the interpreter cannot run {op}")

    def _printed(self, op: ops.Print, operands: list[Any]) -> str:
        shown = (_show(value, np.asarray(data)) for value, data in zip(op.operands, operands, strict=True))
        place = [f"{os.path.basename(op.span.path)}:{op.span.line}"] if op.span else []
        place += [self._name_program(self.program)] if self.grid else []
        parts = [next(shown) if text is None else text for text in op.texts]
        return " ".join([f"{', '.join(place)}:", *parts])


def _show(value: Value, data: Data) -> str:
    """As numpy's print options have it. A tile of several axes starts on a line of its own."""
    numbers = data.astype(np.float32) if value.dtype.is_narrow else data
    if not value.shape:
        return str(numbers[()]).lower()
    return f"{value.type}{' ' if data.ndim == 1 else chr(10)}{np.array2string(numbers)}"


def _broadcast(tile: Data, dims: tuple[int | None, ...], shape: tuple[int, ...]) -> Data:
    order = sorted(range(tile.ndim), key=lambda axis: dims[axis] or 0)
    aligned = [extent if dim in dims else 1 for dim, extent in enumerate(shape)]
    return np.broadcast_to(tile.transpose(order).reshape(aligned), shape)
