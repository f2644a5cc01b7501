"""Runs a function's programs one after another."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckdsl.errors import CompilerBug, KernelError
from ckdsl.interpreter import arithmetic, traps
from ckdsl.interpreter.memory import Memory
from ckdsl.interpreter.ordering import Ordering
from ckdsl.interpreter.selection import select
from ckdsl.ir import host, ops
from ckdsl.ir.nodes import Block, Const, Function, Op, Value
from ckdsl.ir.opcodes import reinterpret
from ckdsl.ir.types import Data
from ckdsl.ir.views import broadcast_array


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
        self.ordering, self.traps = Ordering(), traps.TRAPS.get()
        self.memories = {
            name: Memory(tensor, arguments[name], self.ordering, self._name_program)
            for name, tensor in signature.tensors.items()
        }
        self.values: dict[Value, Any] = {}
        self.program = 0

    def run_program(self, program: int) -> None:
        self.program = program
        self.ordering.start(program)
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
                if self.traps and self.traps.index and isinstance(op, ops.TensorAccess):
                    traps.check_index(op, operands)
                if op.blocks:
                    values.update(zip(op.results, self._control(op, operands), strict=True))
                elif op.results:
                    values[op.results[0]] = self._value(op, operands)
                    if self.traps and self.traps.nan:
                        traps.check_nan(op, operands, values[op.result])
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
        assert isinstance(op, ops.For)
        iterations, *carried = operands
        for iteration in range(iterations):
            if op.breaks and not carried[0]:
                break
            self.values.update(zip(op.body.args, [np.int32(iteration), *carried], strict=True))
            before = op.name == "while" and self._state(carried)
            carried = self._block(op.body)
            if before and before == self._state(carried):
                raise KernelError(
                    "this loop never ends, as its last iteration changed nothing; "
                    "programs run in no order, so none may wait for another to start"
                )
        return carried

    def _state(self, carried: list[Any]) -> list[object]:
        return [sum(memory.changes for memory in self.memories.values()), *(np.asarray(x).tobytes() for x in carried)]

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
                return broadcast_array(np.asarray(operands[0]), op.dims, shape)
            case ops.Reshape():
                return np.reshape(operands[0], shape)
            case ops.Concat():
                return np.concatenate(operands, op.axis)
            case ops.Pad():
                return np.pad(operands[0], [(0, n - m) for n, m in zip(shape, operands[0].shape, strict=True)])
            case ops.Reduce():
                return arithmetic.reduce(op.combine, operands[0], op.axis, dtype)
            case ops.Reinterpret():
                return reinterpret(operands[0], op.operands[0].dtype, dtype)
            case ops.Scan():
                return arithmetic.scan(op, operands)
            case ops.Histogram():
                return np.bincount(operands[0][(operands[0] >= 0) & (operands[0] < shape[0])], None, shape[0]).astype(
                    np.int32
                )
            case ops.Dot():
                return arithmetic.dot(*operands)
            case ops.Atomic():
                return self._atomic(op, operands)
            case ops.Load() | ops.Extract():
                selection = select(op.axes, operands[1:], shape)
                if selection is None:
                    return np.full(shape, operands[0] if isinstance(op, ops.Load) else dtype.cleared, dtype.numpy)
                if isinstance(op, ops.Extract):
                    return selection.gather(np.asarray(operands[0]), shape, dtype.cleared)
                return self.memories[op.tensor.name].load(selection, shape, operands[0])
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
            case ops.Atomic():
                self._atomic(op, operands)
            case ops.Store():
                if (selection := select(op.axes, operands[1:], op.operands[0].shape)) is not None:
                    self.memories[op.tensor.name].store(selection, operands[0])
            case _:
                raise CompilerBug(f"the interpreter cannot run {op}")

    def _atomic(self, op: ops.Atomic, operands: list[Any]) -> Data:
        count, tile = len(op.leading), op.operands[0]
        if (selection := select(op.axes, operands[count:], tile.shape)) is None:
            return np.zeros(tile.shape, tile.dtype.numpy)
        return self.memories[op.tensor.name].atomic(op, selection, operands[:count])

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
