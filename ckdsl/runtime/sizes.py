"""Host expressions at a launch: evaluating them, and solving them for a size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckdsl.ir.host import OPERATIONS, Expr, Number, names_in


def evaluate(expr: Expr, names: Mapping[str, Number]) -> Any:
    """Computes only the chosen side of a condition, so that `n == 0 or m % n == 0` divides nothing by zero."""
    if not isinstance(expr, tuple):
        return names[expr] if isinstance(expr, str) else expr
    if expr[0] == "where":
        return evaluate(expr[2 if evaluate(expr[1], names) else 3], names)
    operands = [evaluate(operand, names) for operand in expr[1:]]
    if expr[0] in ("shl", "shr"):
        operands[1] %= 64  # no count is larger on the device, and a huge one would exhaust the host's memory
    return OPERATIONS[expr[0]](*operands)


def solve(expr: Expr, target: int, known: Mapping[str, Number]) -> tuple[str, int] | None:
    """The one unknown name, and its value, if undoing sums and products finds it. The caller checks the result."""
    if isinstance(expr, str):
        return None if expr in known else (expr, target)
    if not isinstance(expr, tuple) or expr[0] not in ("add", "sub", "mul"):
        return None
    code, left, right = expr
    open_left, open_right = (not names_in(side) <= known.keys() for side in (left, right))
    if open_left == open_right:
        return None
    unknown, other = (left, evaluate(right, known)) if open_left else (right, evaluate(left, known))
    if code == "mul":
        return solve(unknown, target // other, known) if other else None
    if code == "add":
        return solve(unknown, target - other, known)
    return solve(unknown, target + other if open_left else other - target, known)
