"""Expressions that the host evaluates at each launch: shapes, grids and `require` conditions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Number: TypeAlias = bool | int | float
# A number, the name of a size or scalar argument, or (operation, *operands). Plain data, so that it saves as JSON.
Expr: TypeAlias = Number | str | tuple[Any, ...]

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "where": lambda condition, a, b: a if condition else b,
}


def evaluate(expr: Expr, names: Mapping[str, Number]) -> Any:
    if isinstance(expr, str):
        return names[expr]
    if not isinstance(expr, tuple):
        return expr
    return OPERATIONS[expr[0]](*(evaluate(operand, names) for operand in expr[1:]))


def names_in(expr: Expr) -> set[str]:
    if isinstance(expr, tuple):
        return set().union(*map(names_in, expr[1:]))
    return {expr} if isinstance(expr, str) else set()


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "lt": "<", "le": "<=", "eq": "=="}


def show(expr: Expr, nested: bool = False) -> str:
    if not isinstance(expr, tuple):
        return str(expr)
    if expr[0] not in _SYMBOLS:
        return f"{expr[0]}({', '.join(map(show, expr[1:]))})"
    text = f"{show(expr[1], True)} {_SYMBOLS[expr[0]]} {show(expr[2], True)}"
    return f"({text})" if nested else text
