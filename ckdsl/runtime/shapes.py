"""Checks shapes against their declared axes, for kernels and for library functions alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckdsl.errors import ArgumentError, Span
from ckdsl.ir.host import Expr, evaluate, names_in, show, solve
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import Shape

LONGEST_AXIS = 2**31 - 2**21  # so that a tile that starts inside an axis ends within i32


class Declared(NamedTuple):
    name: str
    axes: Sequence[Expr]
    shape: Shape
    span: Span | None = None
    equations: Sequence[Expr] | None = None  # the axes in a form that can be solved, if theirs cannot

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape) -> Declared:
        return cls(tensor.name, tensor.shape, shape, tensor.span, tensor.equations)


class Sizes(dict[str, Any]):
    """The numbers that are known so far. `origins` names the array that each size was learnt from."""

    def __init__(self, known: Mapping[str, Any] | None = None) -> None:
        super().__init__(known or {})
        self.origins: dict[str, Declared] = {}

    def learn(self, arrays: Iterable[Declared]) -> None:
        equations = []
        for array in arrays:
            if len(array.shape) != len(array.axes):
                message = f"'{array.name}' must have the axes {_show(array.axes)}, but its shape is {array.shape}"
                raise ArgumentError(message, array.span)
            pairs = zip(array.equations or array.axes, array.shape, strict=True)
            equations += [(axis, extent, array) for axis, extent in pairs]
        self.origins |= solve(equations, self)

    def check(self, array: Declared) -> None:
        for axis, (expr, extent) in enumerate(zip(array.axes, array.shape, strict=True)):
            if (expected := self.compute(expr, array.span)) != extent:
                # Without a span, no line of source will show its axes.
                if array.span is None and isinstance(expr, str) and expr in self.origins:
                    raise ArgumentError(
                        f"'{array.name}' has the axes {_show(array.axes)} and the shape {array.shape}, "
                        f"but {expr} is {expected} from '{self.origins[expr].name}'"
                    )
                sizes = [size for size in sorted(names_in(expr)) if size in self.origins]
                should = expected if isinstance(expr, int) else f"{show(expr)} = {expected}"
                message = f"'{array.name}' has the shape {array.shape}, but its axis {axis} should be {should}"
                error = ArgumentError(message, array.span)
                error.notes += [f"{size} comes from '{self.origins[size].name}'" for size in sizes]
                raise error

    def compute(self, expr: Expr, span: Span | None) -> Any:
        try:
            return evaluate(expr, self)
        except ZeroDivisionError:
            raise ArgumentError(f"{show(expr)} divides by zero ({self.values_in(expr)})", span) from None

    def shape_of(self, tensor: Tensor) -> Shape:
        shape = tuple(self.compute(expr, tensor.span) + 0 for expr in tensor.shape)
        if not all(0 <= extent <= LONGEST_AXIS for extent in shape):
            message = f"'{tensor.name}' would have the shape {shape}; axes run from 0 to 2**31 - 2**21"
            raise ArgumentError(message, tensor.span)
        return shape

    def values_in(self, expr: Expr) -> str:
        return ", ".join(f"{name} = {self[name]}" for name in sorted(names_in(expr)))


def _show(axes: Sequence[Expr]) -> str:
    return f"[{', '.join(map(show, axes))}]"
