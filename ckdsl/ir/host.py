"""Expressions that the host evaluates at each launch: shapes, grids and `require` conditions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

Number: TypeAlias = bool | int | float
# A number, the name of a size or scalar argument, or (operation, *operands). Plain data, so that it saves as JSON.
Expr: TypeAlias = Number | str | tuple[Any, ...]
Tag = TypeVar("Tag")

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
    "shl": lambda x, count: x << count % 64,  # no count is larger on the device, and a huge one would exhaust memory
    "shr": lambda x, count: x >> count % 64,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "where": lambda condition, a, b: a if condition else b,
}


def evaluate(expr: Expr, names: Mapping[str, Number]) -> Any:
    """Computes only the chosen side of a condition, so that `n == 0 or m % n == 0` divides nothing by zero."""
    if not isinstance(expr, tuple):
        return names[expr] if isinstance(expr, str) else expr
    if expr[0] == "where":
        return evaluate(expr[2 if evaluate(expr[1], names) else 3], names)
    return OPERATIONS[expr[0]](*(evaluate(operand, names) for operand in expr[1:]))


def solve(
    equations: Iterable[tuple[Expr, Any, Tag]], known: dict[str, Any], compute: Callable[..., Any] = evaluate
) -> dict[str, Tag]:
    """Adds to `known` each name that some `(expression, value, tag)` determines, and gives that equation's tag.

    `B + 1 = 5` gives `B = compute(5 - 1, known)`. The caller checks that all the equations hold.
    """
    # A bare name goes first. A product goes last, since its other factor may be 0.
    pending = sorted(equations, key=lambda equation: (not isinstance(equation[0], str), "'mul'" in repr(equation[0])))
    tags: dict[str, Tag] = {}
    count = -1
    while count < len(tags):
        count = len(tags)
        for expr, value, tag in pending:
            if solution := _invert(expr, value, known):
                with contextlib.suppress(ZeroDivisionError):
                    known[solution[0]], tags[solution[0]] = compute(solution[1], known), tag
    return tags


def _invert(expr: Expr, value: Expr, known: Mapping[str, Any]) -> tuple[str, Expr] | None:
    """The one unknown name and an expression for it, if undoing sums and products finds it."""
    if isinstance(expr, str):
        return None if expr in known else (expr, value)
    if not isinstance(expr, tuple) or expr[0] not in ("add", "sub", "mul", "div"):
        return None
    code, left, right = expr
    open_left, open_right = (not names_in(side) <= known.keys() for side in (left, right))
    if open_left == open_right:
        return None
    unknown, other = (left, right) if open_left else (right, left)
    if code == "div":
        return _invert(unknown, ("mul", value, other), known) if open_left else None
    if code == "sub":
        return _invert(unknown, ("add", value, other) if open_left else ("sub", other, value), known)
    return _invert(unknown, ("floordiv" if code == "mul" else "sub", value, other), known)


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
