"""Symbolic integers and floats, as in torch's `SymInt`. Ordinary Python that plans a call with them yields a plan for
many shapes, with guards that say which.

    trace = Trace()
    keys = trace.symbol("n0", 3000)
    splits = min(keys // 256, 8)        # 8, under the guard 8 <= n0 // 256
    padded = (keys + 15) // 16 * 16     # a symbol for that host expression

Arithmetic builds a host expression, and a comparison adds a guard. Any other use, such as hashing or printing, guards
the exact value. So all inputs that pass the guards would have taken the same path.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

from ckdsl.ir.host import OPERATIONS, Expr

UNBOUNDED = range(-(2**200), 2**200)
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


class Trace:
    def __init__(self, is_final: bool = False) -> None:
        """`is_final` says that no other plan can be made for the calls that fail this one's guards."""
        self.guards: dict[Expr, range] = {}  # the values that each expression may have; a condition's are 0 and 1
        self.is_open, self.is_final = True, is_final

    def symbol(self, expr: Expr, example: Any) -> Any:
        return (SymInt if isinstance(example, int) else SymFloat)(expr, example, self)

    def guard(self, expr: Expr, start: int = UNBOUNDED.start, stop: int = UNBOUNDED.stop) -> None:
        known = self.guards.get(expr, UNBOUNDED)
        self.guards[expr] = range(max(known.start, start), min(known.stop, stop))


class Symbol:
    __slots__ = ("example", "expr", "trace")

    def __init__(self, expr: Expr, example: Any, trace: Trace) -> None:
        self.expr, self.example, self.trace = expr, example, trace

    def __bool__(self) -> bool:
        return not _compare("eq", self, 0)

    def __neg__(self) -> Any:
        return _apply("mul", self, -1)

    def __abs__(self) -> Any:
        return -self if _compare("lt", self, 0) else self


class SymInt(Symbol):
    def bit_length(self) -> int:
        bits: int = self.example.bit_length()
        if self.trace.is_open:
            self.trace.guard(expression(abs(self)), 1 << bits >> 1, 1 << bits)
        return bits


class SymFloat(Symbol):
    pass


numbers.Integral.register(SymInt)
numbers.Real.register(SymFloat)


def expression(number: Any) -> Any:
    return number.expr if isinstance(number, Symbol) else number


def concrete(number: Any) -> Any:
    """The value itself, under a guard that it is exactly that."""
    if not isinstance(number, Symbol):
        return number
    _compare("eq", number, number.example)
    return number.example


def estimate(number: Any) -> Any:
    """For a choice that bears on speed alone. A final plan makes it for the example, and keeps it for any shape."""
    return number.example if isinstance(number, Symbol) and number.trace.is_final else number


def minimum(a: Any, b: Any) -> Any:
    """As `min`, with no guard on which is smaller."""
    return a if expression(a) == expression(b) else _apply("minimum", a, b)


def _examples(*operands: Any) -> tuple[Trace | None, list[Any]]:
    """The open trace that can record an operation on these, if there is one, and their values."""
    if not all(isinstance(x, Symbol) or type(x) in (int, float, bool) for x in operands):
        return None, [concrete(x) for x in operands]
    traces = [x.trace for x in operands if isinstance(x, Symbol) and x.trace.is_open]
    return (traces[0] if traces else None), [x.example if isinstance(x, Symbol) else x for x in operands]


def _apply(code: str, left: Any, right: Any) -> Any:
    trace, (a, b) = _examples(left, right)
    if trace is None or (code in ("div", "floordiv", "mod") and not right):
        return OPERATIONS[code](a, b)
    result = OPERATIONS[code](a, b)
    for symbol, other in [(left, right), *[(right, left)] * (code in ("add", "mul"))]:
        if type(other) is int and isinstance(symbol, SymInt) and other == _IDENTITIES.get(code):
            return symbol
        if type(other) is int and isinstance(symbol, SymInt) and (code, other) == ("mul", 0):
            return 0
    return trace.symbol((code, expression(left), expression(right)), result)


def _compare(code: str, left: Any, right: Any) -> bool:
    """`code` is lt, le or eq. An integer's guards become one range, so a hundred checks of a length cost one."""
    trace, (a, b) = _examples(left, right)
    holds, x, y = bool(OPERATIONS[code](a, b)), expression(left), expression(right)
    if trace is None:
        return holds
    if isinstance(a, float) or isinstance(b, float):
        trace.guard((code, x, y), holds, holds + 1)
    elif x != y:
        if not isinstance(left, Symbol):
            expr, value, pivot = y, b, a + (code == "lt")
        else:
            expr, value, pivot = (("sub", x, y), a - b, 0) if isinstance(right, Symbol) else (x, a, b)
            pivot += code == "le"
        # The outcome changes between pivot - 1 and pivot, and for eq also between pivot and pivot + 1.
        for edge in (pivot, pivot + 1)[: 1 + (code == "eq")]:
            trace.guard(expr, start=edge) if value >= edge else trace.guard(expr, stop=edge)
    return holds


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(concrete, operands))


_METHODS: dict[str, Callable[..., Any]] = {
    "lt": lambda a, b: _compare("lt", a, b),
    "le": lambda a, b: _compare("le", a, b),
    "gt": lambda a, b: _compare("lt", b, a),
    "ge": lambda a, b: _compare("le", b, a),
    "eq": lambda a, b: isinstance(b, numbers.Real) and _compare("eq", a, b),
    **{f.__name__: _on_values(f) for f in (int, float, operator.index, hash, repr, str, format, pow)},
}
for _code in ("add", "sub", "mul", "div", "floordiv", "mod"):
    _name = "truediv" if _code == "div" else _code
    _METHODS[_name] = lambda a, b, code=_code: _apply(code, a, b)
    _METHODS[f"r{_name}"] = lambda a, b, code=_code: _apply(code, b, a)
for _name, _method in _METHODS.items():
    setattr(Symbol, f"__{_name}__", _method)
