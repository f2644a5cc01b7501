"""Numbers that write down what is done with them, so that a long computation can be redone as a short function.

A `Traced` behaves as its value does. Arithmetic on it adds a line to its trace, and a comparison adds a guard. Any
other use, such as hashing or printing, guards its exact value. So for all inputs that pass the guards, the traced
code would have taken the same path, whatever that code is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
_UNARY = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}


class Trace:
    def __init__(self, numbers: Sequence[int | float], varying: Collection[int]) -> None:
        """`inputs` stands for the numbers. Those whose positions are not in `varying` must stay as they are."""
        self.is_open = True
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # the variable that holds an expression, or "" for a guard
        self._equal: dict[str, str] = {}  # an earlier variable that a guard has shown to be equal
        self._objects: dict[str, object] = {}
        self.inputs = [Traced(x, f"n{place}", self) if place in varying else x for place, x in enumerate(numbers)]
        fixed = [place for place in range(len(numbers)) if place not in varying]
        self._lines.append(f"{''.join(f'n{place}, ' for place in range(len(numbers)))}= numbers")
        self._lines += [f"if n{place} != {self.text(numbers[place])}: return None" for place in fixed]

    def close(self, result: object) -> Callable[[Sequence[int | float]], Any]:
        """A function from numbers to `result` as it would be for them, or to None if they fail a guard.

        The traced numbers in `result` lie within tuples, which may be named.
        """
        lines = [*self._lines, f"return {self._structure(result) or self._object(result)}"]
        self.is_open = False
        body = "".join(f"        {line}\n" for line in lines)
        namespace: dict[str, Any] = {"new": tuple.__new__, **self._objects}
        exec(f"def redo(numbers):\n    try:\n{body}    except (ArithmeticError, ValueError):\n        pass", namespace)
        redo: Callable[[Sequence[int | float]], Any] = namespace["redo"]
        return redo

    def text(self, number: Any) -> str:
        if type(number) is Traced and number.trace is self:
            name: str = number.name
            while name in self._equal:
                name = self._equal[name]
            return name
        return f"({number})" if type(number) is int else self._object(plain(number))

    def compute(self, expression: str, value: Any) -> Traced:
        if expression not in self._known:
            self._known[expression] = f"t{len(self._lines)}"
            self._lines.append(f"{self._known[expression]} = {expression}")
        return Traced(value, self._known[expression], self)

    def guard(self, condition: str, holds: bool) -> None:
        if self.is_open and condition not in self._known:
            self._known[condition] = ""
            self._lines.append(f"if {'not ' * holds}{condition}: return None")

    def merge(self, a: str, b: str) -> None:
        """Equal integers go by one name from here on, so that what is computed from both is computed once."""
        first, second = sorted((a, b), key=lambda name: (name[0], int(name[1:])))
        self._equal[second] = first

    def _object(self, thing: object) -> str:
        self._objects[name := f"c{len(self._objects)}"] = thing
        return name

    def _structure(self, thing: object) -> str | None:
        """None if it holds nothing that is traced."""
        if type(thing) is Traced:
            return self.text(thing)
        if not isinstance(thing, tuple) or not any(parts := [self._structure(item) for item in thing]):
            return None
        items = "".join(f"{part or self._object(item)}, " for part, item in zip(parts, thing, strict=True))
        return f"({items})" if type(thing) is tuple else f"new({self._object(type(thing))}, ({items}))"


class Traced:
    __slots__ = ("name", "trace", "value")

    def __init__(self, value: Any, name: str, trace: Trace) -> None:
        self.value, self.name, self.trace = value, name, trace

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.value)

    def __bool__(self) -> bool:
        self.trace.guard(self.trace.text(self), bool(self.value))
        return bool(self.value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        plain(self)
        return attribute

    def bit_length(self) -> Any:
        return _unary("{}.bit_length()", int.bit_length)(self)


def plain(number: Any) -> Any:
    """The value itself, which the trace then depends on."""
    if type(number) is not Traced:
        return number
    trace = number.trace
    if trace.is_open:
        trace.guard(f"{trace.text(number)} == {trace.text(number.value)}", True)
    return number.value


def _operand(number: Traced, other: Any) -> Any:
    """The value of `other`, if arithmetic between the two can be written down."""
    if not number.trace.is_open:
        return None
    if type(other) is Traced:
        return other.value if other.trace is number.trace else None
    return other if type(other) in (int, float, bool) else None


def _comparison(symbol: str, compare: Callable[[Any, Any], bool]) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        if other is None or isinstance(other, str | tuple):
            return NotImplemented
        if (value := _operand(self, other)) is None:
            return compare(plain(self), plain(other))
        trace, outcome = self.trace, compare(self.value, value)
        a, b, are_integers = trace.text(self), trace.text(other), type(self.value) is type(value) is int
        if a != b or not are_integers:
            trace.guard(f"{a} {symbol} {b}", outcome)
            if are_integers and type(other) is Traced and (symbol, outcome) in (("==", True), ("!=", False)):
                trace.merge(a, b)
        return outcome

    return method


def _arithmetic(symbol: str, operate: Callable[[Any, Any], Any], is_swapped: bool) -> Callable[[Traced, Any], Any]:
    order = -1 if is_swapped else 1

    def method(self: Traced, other: Any) -> Any:
        if (value := _operand(self, other)) is None:
            return operate(*(plain(self), plain(other))[::order])
        trace = self.trace
        if type(self.value) is type(other) is int:
            if other == _NEUTRAL.get(symbol) and (symbol in "+*" or not is_swapped):
                return self
            if (symbol, other) == ("*", 0):
                return 0
        try:
            result = operate(*(self.value, value)[::order])
        except ArithmeticError:  # the caller may catch it, and so take another path
            plain(self), plain(other)
            raise
        return trace.compute(f" {symbol} ".join((trace.text(self), trace.text(other))[::order]), result)

    return method


def _unary(pattern: str, operate: Callable[[Any], Any]) -> Callable[[Traced], Any]:
    def method(self: Traced) -> Any:
        result = operate(self.value)
        return self.trace.compute(pattern.format(self.trace.text(self)), result) if self.trace.is_open else result

    return method


def _conversion(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: convert(*map(plain, operands))


for _name, _symbol in _COMPARISONS.items():
    setattr(Traced, f"__{_name}__", _comparison(_symbol, getattr(operator, _name)))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Traced, f"__{_name}__", _arithmetic(_symbol, getattr(operator, f"__{_name}__"), False))
    setattr(Traced, f"__r{_name}__", _arithmetic(_symbol, getattr(operator, f"__{_name}__"), True))
for _name, _pattern in _UNARY.items():
    setattr(Traced, f"__{_name}__", _unary(_pattern, getattr(operator, _name)))
for _convert in (int, float, operator.index, hash, repr, str, format, round, divmod):
    setattr(Traced, f"__{_convert.__name__}__", _conversion(_convert))
