"""The IR builder as the front end uses it: it holds a program to the limits, and reports where it is."""

from __future__ import annotations

from collections.abc import Sequence

from ckdsl.errors import CompileError
from ckdsl.frontend import limits
from ckdsl.ir import affine
from ckdsl.ir.builder import Builder
from ckdsl.ir.host import Expr
from ckdsl.ir.nodes import Kind, Value
from ckdsl.ir.ops import For, If, Index
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import Shape, Type


class CheckedBuilder(Builder):
    _emitted = _steps = 0

    def count_step(self, weight: int = 1) -> None:
        self._steps += weight
        if self._steps > limits.STEPS:
            raise self.error(f"with its helpers inlined, this kernel has more than {limits.STEPS} expressions")

    def error(self, message: str) -> CompileError:
        return CompileError(message, self.span)

    def emit(self, op: Kind, types: Sequence[Type] = ()) -> Kind:
        self._emitted += 1
        if self._emitted > limits.OPERATIONS:
            raise self.error(f"with its helpers inlined, this kernel has more than {limits.OPERATIONS} operations")
        for type_ in types:
            if max((type_.elements, *type_.shape)) > limits.TILE_ELEMENTS:
                raise self.error(f"the tile {type_} is too large: the limit is {limits.TILE_ELEMENTS} elements")
            if len(type_.shape) > limits.TILE_AXES:
                raise self.error(f"the tile {type_} has more than {limits.TILE_AXES} axes")
        super().emit(op, types)
        empty = [type_ for type_ in [*types, *(value.type for value in op.operands)] if not type_.elements]
        if empty and (isinstance(op, For | If) or not types or types[0].elements):
            raise self.error(f"the tile {empty[0]} is empty, and only concat takes an empty tile")
        if empty:
            self.block.ops.pop()  # concat drops an empty tile, so it never needs computing
        return op

    def load(self, tensor: Tensor, indices: Sequence[Index], shape: Shape, fill: Value | None = None) -> Value:
        """Reads each scalar of an input once, so that `x[start[b]:start[b] + 64]` has a static extent."""
        if shape or tensor.writable:
            return super().load(tensor, indices, shape, fill)
        key = ("load", tensor.name, tuple(indices), fill)
        if key not in self.shared:
            self.shared[key] = super().load(tensor, indices, shape, fill)
        return self.shared[key]

    def on_host(self, value: Value, what: str) -> Expr:
        """The scalar as an expression that the launcher can evaluate."""
        pending, visited = [value], 0
        while pending:
            pending += pending.pop().op.operands
            visited += 1
            if visited > limits.HOST_OPERATIONS:
                raise self.error(f"{what} takes more than {limits.HOST_OPERATIONS} operations to compute")
        expr = affine.host_expression(value)
        if expr is None:
            raise self.error(
                f"{what} is computed on the host, so it may use only arithmetic on constants, sizes and scalar "
                "arguments: no tensor's contents and no grid or loop variable"
            )
        return expr
