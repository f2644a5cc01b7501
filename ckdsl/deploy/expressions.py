"""Host expressions in C, with the meaning that ir/host.py gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.ir.host import Expr, show

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", **_COMPARISONS}


class Code(NamedTuple):
    text: str
    kind: type  # bool, int or float


def translate(expr: Expr, names: Mapping[str, Code]) -> Code:
    """Integers are `ckdsl_int`. A division by zero sets the variable `fault`."""
    if isinstance(expr, str):
        return names[expr]
    if not isinstance(expr, tuple):
        return Code(_literal(expr), type(expr))
    code, operands = expr[0], [translate(operand, names) for operand in expr[1:]]
    kinds = {operand.kind for operand in operands[code == "where" :]}
    kind = float if float in kinds else int if int in kinds else bool
    a, b, c = [*(operand.text for operand in operands), "", ""][:3]
    if code == "where":
        return Code(f"({a} ? {b} : {c})", kind)
    if code == "div" or (kind is not float and code in ("mul", "floordiv", "mod")):
        return Code(f"ckdsl_{code}({a}, {b}, &fault)", float if code == "div" else int)
    if code in _INFIX:
        return Code(f"({a} {_INFIX[code]} {b})", bool if code in _COMPARISONS else kind)
    forms = {
        "neg": f"(-{a})",
        "not": f"(!{a})" if kind is bool else f"(~{a})",
        "abs": f"({a} < 0 ? -{a} : {a})",
        "minimum": f"({b} < {a} ? {b} : {a})",
        "maximum": f"({b} > {a} ? {b} : {a})",
        "shl": f"ckdsl_mul({a}, (ckdsl_int)1 << ({b} & 63), &fault)",
        "shr": f"({a} >> ({b} & 63))",
    }
    if code not in forms:
        raise ArgumentError(f"a header cannot compute {show(expr)}")
    return Code(forms[code], kind)


def _literal(number: bool | int | float) -> str:
    if isinstance(number, bool):
        return str(number).lower()
    if isinstance(number, int):
        return str(number) if 0 <= number < 2**16 else f"({'-' * (number < 0)}(ckdsl_int){abs(number)}ull)"
    if not math.isfinite(number):
        return '__builtin_nan("")' if math.isnan(number) else f"({'-' * (number < 0)}__builtin_inf())"
    return f"({float(np.float32(number))!r})"  # as a float argument of the same spelling is rounded
