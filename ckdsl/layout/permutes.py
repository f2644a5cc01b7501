"""Finds out whether a rearrangement leaves every element in its lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ckdsl.ir.nodes import Value
from ckdsl.ir.registers import Layout
from ckdsl.ir.types import Data, Shape

Sources = tuple[tuple[int, int], ...]
OUTSIDE = -1


def element_numbers(layout: Layout, shape: Shape, numbers: Data) -> Data:
    """numbers[coordinate] as [thread, register], with OUTSIDE for padding."""
    coordinates = layout.thread_coordinates()[:, None] + layout.register_coordinates()
    inside = (coordinates < shape).all(-1)
    clipped = np.minimum(coordinates, np.subtract(shape, 1))
    return np.where(inside, numbers[tuple(np.moveaxis(clipped, -1, 0))], OUTSIDE)


def register_sources(
    operands: Sequence[Value], rearrange: Callable[[list[Data]], Data], layout: Layout
) -> Sources | None:
    """For each register of the result, the (operand, register) that holds its element in every lane, if there is one.

    `rearrange` does to numpy arrays what the operation does to its operands.
    """
    ends = np.cumsum([operand.type.elements for operand in operands])
    numbers = [np.arange(end - x.type.elements, end).reshape(x.shape) for x, end in zip(operands, ends, strict=True)]
    result = rearrange(numbers)
    wanted = element_numbers(layout, result.shape, result)
    held = np.hstack([element_numbers(x.distribution, x.shape, n) for x, n in zip(operands, numbers, strict=True)])
    places = [(position, r) for position, operand in enumerate(operands) for r in range(operand.distribution.size)]
    sources = []
    for column in wanted.T:
        real = column != OUTSIDE
        thread = int(real.argmax())
        matches = np.flatnonzero(held[thread] == column[thread]) if real.any() else np.array([0])
        if not len(matches) or (held[real, matches[0]] != column[real]).any():
            return None
        sources.append(places[matches[0]])
    return tuple(sources)
