"""The derivative of an elementwise function, by forward accumulation over the IR that calling it made."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ckdsl.errors import CompileError
from ckdsl.frontend.checked import CheckedBuilder
from ckdsl.frontend.rules import common_shape
from ckdsl.ir.nodes import Block, Op, Value
from ckdsl.ir.ops import Broadcast, Elementwise, For
from ckdsl.ir.rewrite import ties
from ckdsl.ir.types import F32, Type

# The rules are formulas over the operands a and b, their tangents da and db, and the result y. A tangent is an f32
# scalar or tile, or None for a value that does not depend on the variable.
Formula: TypeAlias = "str | float | tuple[Formula, ...] | None"
_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)

RULES: dict[str, Formula] = {
    "add": ("add", "da", "db"),
    "sub": ("add", "da", ("neg", "db")),
    "mul": ("add", ("mul", "da", "b"), ("mul", "db", "a")),
    "div": ("div", ("add", "da", ("neg", ("mul", "db", "y"))), "b"),
    "maximum": ("where", ("eq", "y", "a"), "da", "db"),
    "minimum": ("where", ("eq", "y", "a"), "da", "db"),
    "where": ("where", "a", "db", "dc"),
    "cast": "da",
    "neg": ("neg", "da"),
    "abs": ("where", ("lt", "a", 0.0), ("neg", "da"), ("where", ("lt", 0.0, "a"), "da", None)),
    "exp": ("mul", "da", "y"),
    "exp2": ("mul", "da", ("mul", "y", _LN2)),
    "log": ("div", "da", "a"),
    "log2": ("div", "da", ("mul", "a", _LN2)),
    "log1p": ("div", "da", ("add", "a", 1.0)),
    "expm1": ("mul", "da", ("exp", "a")),
    "tanh": ("mul", "da", ("sub", 1.0, ("mul", "y", "y"))),
    "sigmoid": ("mul", "da", ("mul", "y", ("sigmoid", ("neg", "a")))),
    "erf": ("mul", "da", ("mul", ("exp", ("neg", ("mul", "a", "a"))), _ERF_SLOPE)),
    "sin": ("mul", "da", ("cos", "a")),
    "cos": ("mul", "da", ("neg", ("sin", "a"))),
    "sqrt": ("div", "da", ("mul", "y", 2.0)),
    "rsqrt": ("mul", "da", ("div", ("mul", "y", -0.5), "a")),
    "floor": None,
    "ceil": None,
    "trunc": None,
}
# These are infinitely steep at 0. Where their operand is flat, as in sqrt(maximum(x, 0)), so is their result.
_STEEP = ("log", "log2", "sqrt", "rsqrt")
_BY_BITS = ("bitcast", "reinterpret")


def differentiate(builder: CheckedBuilder, function: Callable[[Value], Value], x: Value) -> tuple[Value, Value]:
    """function(x), and its derivative in f32."""
    # The function gets a stand-in for x, so that whatever else it reads is a constant, even if that is x itself.
    variable = Value(x.type, Op([]))
    with builder.inside(Block()) as primal:
        y = function(variable)
    if x.shape and common_shape([x.shape, y.shape]) != x.shape:
        raise builder.error(f"differentiate needs an elementwise function, and this one makes {y.type} of {x.type}")
    shape = x.shape or y.shape
    tangents = _Tangents(builder, variable, primal)
    with builder.inside(Block()) as both:
        tangents.interleave(primal.ops)
        slope = tangents.distribution(y, shape)
    _substitute(both, variable, x)
    builder.block.ops += both.ops
    return builder.broadcast(x if y is variable else y, shape), slope


def _substitute(block: Block, old: Value, new: Value) -> None:
    for op in block.walk():
        for values in (op.operands, *(inner.yields for inner in op.blocks)):
            values[:] = [new if value is old else value for value in values]


def _varying(variable: Value, block: Block) -> set[Value]:
    """The floats that depend on the variable through floats. What passes through an integer or a bool is flat."""
    found, known = {variable}, 0
    while known < len(found):
        known = len(found)
        for op in block.walk():
            if op.blocks:
                for tied in map(ties, op.results):
                    found.update(tied if found.intersection(tied) else ())
            elif found.intersection(op.operands):
                found.update(value for value in op.results if value.dtype.is_float or op.code in _BY_BITS)
    return found


def _keeps_order(broadcast: Broadcast) -> bool:
    dims = [dim for dim in broadcast.dims if dim is not None]
    return dims == sorted(dims)


class _Tangents:
    def __init__(self, builder: CheckedBuilder, variable: Value, block: Block) -> None:
        self.builder, self.varying = builder, _varying(variable, block)
        self.of: dict[Value, Value | None] = {variable: builder.const(1.0, F32)}

    def interleave(self, ops: Sequence[Op]) -> None:
        """Appends each operation to the builder's block, with the operations that give its tangent."""
        for op in ops:
            varies = not self.varying.isdisjoint(op.results)
            with self.builder.located(op.span):
                if varies and op.blocks:
                    self._through_control(op)
                self.builder.block.ops.append(op)
                if varies and not op.blocks and any(map(self.of.get, op.operands)):
                    self.of[op.result] = self._of_operation(op)

    def distribution(self, value: Value, shape: tuple[int, ...]) -> Value:
        return self.builder.broadcast(self.of.get(value) or self.builder.const(0.0, F32), shape)

    def _of_operation(self, op: Op) -> Value | None:
        tangents = [self.of.get(operand) for operand in op.operands]
        if isinstance(op, Broadcast) and _keeps_order(op):
            (tangent,) = tangents
            if tangent is None or not tangent.shape:
                return tangent
            return self.builder.broadcast(tangent, op.result.shape, op.dims)
        if op.code not in RULES:
            what = {"broadcast": "a transpose", "reduce": "a reduction", "extract": "an index"}.get(op.code, op.code)
            reason = "has no derivative" if isinstance(op, Elementwise) else "is not elementwise"
            raise CompileError(f"differentiate cannot follow its variable through {what}, which {reason}", op.span)
        names = {"y": op.result, **dict(zip("abc", op.operands, strict=False))}
        formula = RULES[op.code]
        if op.code in _STEEP:
            formula = ("where", ("eq", "da", 0.0), None, formula)
        return self._evaluate(names | dict(zip(("da", "db", "dc"), tangents, strict=False)), formula)

    def _evaluate(self, names: dict[str, Value | None], formula: Formula) -> Value | None:
        if isinstance(formula, str):
            return names[formula]
        if not isinstance(formula, tuple):
            return self.builder.const(formula, F32) if isinstance(formula, float) else None
        code, parts = str(formula[0]), [self._evaluate(names, part) for part in formula[1:]]
        if code == "add" and None in parts:
            return parts[0] or parts[1]
        if code != "where" and None in parts:
            return None
        return self.builder.apply(code, *(part or self.builder.const(0.0, F32) for part in parts))

    def _through_control(self, op: Op) -> None:
        """Makes a loop or a branch carry a tangent beside each of its values that varies."""
        positions = [position for position, result in enumerate(op.results) if result in self.varying]
        if isinstance(op, For):
            self._enter_loop(op, positions)
        for block in op.blocks:
            ops, block.ops = block.ops, []
            with self.builder.inside(block):
                self.interleave(ops)
                block.yields += [self.distribution(block.yields[n], block.yields[n].shape) for n in positions]
        for result in [op.results[position] for position in positions]:
            op.results.append(Value(Type(F32, result.shape), op))
            self.of[result] = op.results[-1]

    def _enter_loop(self, loop: Op, positions: list[int]) -> None:
        for position in positions:
            initial, carried = loop.operands[position + 1], loop.blocks[0].args[position + 1]
            loop.operands.append(self.distribution(initial, initial.shape))
            loop.blocks[0].args.append(Value(Type(F32, carried.shape), loop))
            self.of[carried] = loop.blocks[0].args[-1]
