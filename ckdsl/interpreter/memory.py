"""Tensors, with a record of which program has read and written each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ckdsl.errors import KernelError
from ckdsl.interpreter.selection import Selection
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import Data, Shape

# The records hold program numbers, which count from 1, or else one of these. An atomic writer is negated.
NOBODY = 0
SEVERAL = -(2**31)


class Memory:
    """Programs run in no order, so any result that depends on their order is an error."""

    def __init__(self, tensor: Tensor, array: Data, name_program: Callable[[int], str]) -> None:
        self.tensor, self.array, self._name_program = tensor, array, name_program
        self._starts_undefined = tensor.role == "out" and tensor.fill is None
        # These follow the shape and not the strides, and their pages cost nothing until they are touched.
        self._writers = np.zeros(array.shape if tensor.writable else (), np.int32)
        self._readers = np.zeros(self._writers.shape, np.int32)
        if tensor.fill is not None:
            array[...] = tensor.fill

    def load(self, program: int, selection: Selection, shape: Shape, fill: Any) -> Data:
        if self.tensor.writable:
            key = selection.in_source
            self._refuse_others(program, selection, self._writers, "reads {}, which {} writes")
            self._refuse_undefined(selection, "is read before it is written")
            self._readers[key] = np.where(
                (self._readers[key] == NOBODY) | (self._readers[key] == program), program, SEVERAL
            )
        return selection.gather(self.array, shape, fill)

    def store(self, program: int, selection: Selection, tile: Data) -> None:
        self._refuse_others(program, selection, self._writers, "writes {}, which {} also writes")
        self._refuse_others(program, selection, self._readers, "writes {}, which {} reads")
        key, values = selection.in_source, selection.of_tile(tile)
        self.array[key] = values
        self._writers[key] = program
        if selection.may_repeat:
            bits = f"u{values.itemsize}"
            if (lost := self.array[key].view(bits) != values.view(bits)).any():
                raise KernelError(f"this scatter writes different values to {self._element(selection, lost)}")

    def atomic_add(self, program: int, selection: Selection, tile: Data) -> None:
        self._refuse_undefined(selection, "is added to before it is written; give the output a fill, as in '= 0'")
        self._refuse_others(program, selection, self._readers, "adds to {}, which {} reads")
        key = selection.in_source
        writers = self._writers[key]
        if (stored := (writers > NOBODY) & (writers != program)).any():
            other = self._name_program(int(writers[stored].flat[0]))
            raise KernelError(f"this program adds to {self._element(selection, stored)}, which {other} writes")
        self._writers[key] = np.where(
            writers == NOBODY, -program, np.where(np.abs(writers) == program, writers, SEVERAL)
        )
        if selection.may_repeat:
            np.add.at(self.array, key, selection.of_tile(tile))
        else:
            self.array[key] += selection.of_tile(tile)

    def check_complete(self) -> None:
        if self._starts_undefined and (missing := self._writers.size - np.count_nonzero(self._writers)):
            first = np.unravel_index(np.argmin(self._writers != NOBODY), self._writers.shape)
            raise KernelError(
                f"{missing} of the {self._writers.size} elements of the output '{self.tensor.name}' were never "
                f"written, the first being {self.tensor.name}{[int(x) for x in first]}; "
                "write them all, or give the output a fill, as in '= 0'",
                self.tensor.span,
            )

    def _refuse_others(self, program: int, selection: Selection, record: Data, message: str) -> None:
        programs = record[selection.in_source]
        if programs.any() and (others := (programs != NOBODY) & (np.abs(programs) != program)).any():
            number = int(programs[others].flat[0])
            other = "another program" if number == SEVERAL else self._name_program(abs(number))
            raise KernelError("this program " + message.format(self._element(selection, others), other))

    def _refuse_undefined(self, selection: Selection, complaint: str) -> None:
        if self._starts_undefined and (unwritten := self._writers[selection.in_source] == NOBODY).any():
            raise KernelError(f"the output element {self._element(selection, unwritten)} {complaint}")

    def _element(self, selection: Selection, marked: Data) -> str:
        return f"{self.tensor.name}{selection.coordinates(self.array.shape, marked)}"
