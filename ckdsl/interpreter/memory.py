"""Tensors, with a record of who has read, written and atomically updated each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ckdsl.errors import KernelError
from ckdsl.interpreter.ordering import NOBODY, Ordering
from ckdsl.interpreter.selection import Selection
from ckdsl.ir.ops import Atomic
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import Data, Shape

# An atomic's new value, from the old one and its operands.
_UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "maximum": np.fmax,
    "minimum": np.fmin,
    "exchange": lambda _, new: new,
    "cas": lambda old, new, expected: np.where(_bits(old) == _bits(expected), new, old),
}


class Memory:
    """Programs run in no order, so a result that depends on their order is an error, unless atomics settle it."""

    def __init__(self, tensor: Tensor, array: Data, ordering: Ordering, name_program: Callable[[int], str]) -> None:
        self.tensor, self.array, self._ordering, self._name_program = tensor, array, ordering, name_program
        self.changes = 0  # accesses that may have changed it
        self._starts_undefined = tensor.role == "out" and tensor.fill is None
        # These follow the shape and not the strides, and their pages cost nothing until they are touched.
        shape = array.shape if tensor.writable else ()
        self._records = {verb: np.zeros(shape, np.int32) for verb in ("writes", "updates", "reads")}
        self._used: set[str] = set()
        if tensor.fill is not None:
            array[...] = tensor.fill

    def load(self, selection: Selection, shape: Shape, fill: Any) -> Data:
        if self.tensor.writable:
            self._access(selection, "reads")
            self._refuse_undefined(selection, "is read before it is written")
        return selection.gather(self.array, shape, fill)

    def store(self, selection: Selection, tile: Data) -> None:
        self._access(selection, "writes")
        key, values = selection.in_source, selection.of_tile(tile)
        self.array[key] = values
        self.changes += 1
        if selection.may_repeat and (lost := _bits(self.array[key]) != _bits(values)).any():
            raise KernelError(f"this scatter writes different values to {self._element(selection, lost)}")

    def atomic(self, op: Atomic, selection: Selection, tiles: list[Any]) -> Data:
        """Gives the old values. Elements of one tile that meet are taken in row-major order."""
        self._refuse_undefined(selection, "is updated before it is written; give the output a fill, as in '= 0'")
        self._access(selection, "updates")
        places = np.ravel(selection.places(self.array.shape))
        operands, old = [np.ravel(selection.of_tile(tile)) for tile in tiles], np.empty(len(places), self.array.dtype)
        left = np.arange(len(places))
        while left.size:
            firsts = np.unique(places[left], return_index=True)[1] if selection.may_repeat else np.s_[:]
            now, left = left[firsts], np.delete(left, firsts)
            old[now] = self.array.flat[places[now]]
            self.array.flat[places[now]] = new = _UPDATES[op.combine](old[now], *(x[now] for x in operands))
            self.changes += bool((_bits(new) != _bits(old[now])).any())
        if op.is_ordered:
            self._ordering.synchronise((self.tensor.name, place) for place in set(places.tolist()))
        result = np.zeros(np.shape(tiles[0]), old.dtype)
        result.transpose(selection.order)[selection.in_tile] = old.reshape(selection.of_tile(result).shape)
        return result

    def check_complete(self) -> None:
        writers = self._records["writes"]
        if self._starts_undefined and (missing := writers.size - np.count_nonzero(writers)):
            first = np.unravel_index(np.argmin(writers != NOBODY), writers.shape)
            raise KernelError(
                f"{missing} of the {writers.size} elements of the output '{self.tensor.name}' were never "
                f"written, the first being {self.tensor.name}{[int(x) for x in first]}; "
                "write them all, or give the output a fill, as in '= 0'",
                self.tensor.span,
            )

    def _access(self, selection: Selection, verb: str) -> None:
        """Reads may meet reads, and atomics may meet atomics. All else must be ordered."""
        key = selection.in_source
        for other in (x for x in self._records if x in self._used and (x != verb or verb == "writes")):
            if race := self._ordering.unordered(self._records[other][key]):
                element, program = self._element(selection, race[0]), self._name_program(race[1])
                raise KernelError(f"this program {verb} {element}, which {program} {'also ' * (other == verb)}{other}")
        own = self._records[verb]
        own[key] = self._ordering.segment if verb == "writes" else self._ordering.joined(own[key])
        self._used.add(verb)

    def _refuse_undefined(self, selection: Selection, complaint: str) -> None:
        if self._starts_undefined and (unwritten := self._records["writes"][selection.in_source] == NOBODY).any():
            raise KernelError(f"the output element {self._element(selection, unwritten)} {complaint}")

    def _element(self, selection: Selection, marked: Data) -> str:
        return f"{self.tensor.name}{selection.coordinates(self.array.shape, marked)}"


def _bits(array: Any) -> Data:
    return np.asarray(array).view(f"u{array.itemsize}")
