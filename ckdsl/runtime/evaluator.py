"""Evaluates many host expressions at once, as straight-line code over a list of slots.

Shared subexpressions are computed once. The inputs come first, and are named n0, n1 and so on.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ckdsl.ir.host import OPERATIONS
from ckdsl.runtime.symbols import expression

Slots = list[Any]
Reader = Callable[[Slots], Sequence[Any]]


def picker(places: Sequence[int]) -> Reader:
    """`operator.itemgetter`, but it gives a sequence for any number of places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Evaluator:
    def __init__(self, inputs: int) -> None:
        self._initial: Slots = [None] * inputs
        self._code: list[tuple[int, Callable[[Any, Any], Any], int, int]] = []
        self._known: dict[object, int] = {f"n{slot}": slot for slot in range(inputs)}

    def __call__(self, inputs: Sequence[Any]) -> Slots:
        slots = self._initial.copy()
        slots[: len(inputs)] = inputs
        for result, operation, a, b in self._code:
            slots[result] = operation(slots[a], slots[b])
        return slots

    def reader(self, values: Iterable[Any]) -> Reader:
        """Picks these out of the slots. Each is a symbol, a host expression or a constant."""
        return picker([self.slot(value) for value in values])

    def slot(self, value: Any) -> int:
        expr = expression(value)
        if isinstance(expr, tuple):
            key: Any = OPERATIONS[expr[0]], self.slot(expr[1]), self.slot(expr[2])
        else:
            key = expr if isinstance(expr, str) else (repr(expr),)  # 1 and 1.0 are equal, and are packed differently
        if key not in self._known:
            self._known[key] = len(self._initial)
            if isinstance(expr, tuple):
                self._code.append((len(self._initial), key[0], key[1], key[2]))
            self._initial.append(expr)
        return self._known[key]
