"""Matches and builds the two sides of a rewrite rule, which are written as Python expressions.

A lower-case name stands for any value, one that starts with S for a scalar, and one that starts with K for a constant.
`f(...)` is any elementwise operation. A pattern looks through broadcasts, and tries both orders of a commutative one.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from ckdsl.ir.builder import Builder
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Broadcast, Elementwise

# The operators whose opcode is not their name in `ast`.
_CODES = {"mult": "mul", "bitand": "and", "bitor": "or", "lte": "le", "noteq": "ne", "invert": "not", "usub": "neg"}
_COMMUTATIVE = ("add", "mul", "and", "or", "eq", "ne")

Pattern = str | Number | tuple[str, list["Pattern"]]  # a name, a number, or an operation and its operands


@cache
def parse(text: str) -> Pattern:
    def convert(node: ast.expr) -> Pattern:
        match node:
            case ast.Name(name):
                return name
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
                number: Number = ast.literal_eval(node)
                return number
            case ast.UnaryOp(operator, operand):
                return _code(operator), [convert(operand)]
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return _code(operator), [convert(left), convert(right)]
            case ast.Call(ast.Name(code), operands):
                return code, list(map(convert, operands))
        raise ValueError(f"a pattern cannot hold {ast.unparse(node)}")

    return convert(ast.parse(text, mode="eval").body)


@dataclass(frozen=True)
class Match:
    """What each name stands for. A tile comes with the broadcasts that lie between it and the root, innermost first."""

    root: Value
    found: dict[str, tuple[Value, tuple[Broadcast, ...]]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Value:
        return self.found[name][0]

    def extend(self, pattern: Pattern, value: Value, around: tuple[Broadcast, ...] = ()) -> Iterator[Match]:
        """Each way in which the value also fits the pattern."""
        op = value.op
        if isinstance(pattern, str):
            fits = value.constant is not None if pattern[0] == "K" else pattern[0] != "S" or not value.shape
            entry = value, around if value.shape else ()
            if fits and self.found.get(pattern, entry) == entry:
                yield Match(self.root, {**self.found, pattern: entry})
        elif not isinstance(pattern, tuple):
            # A whole number fits either zero, and a float only its own.
            if value.constant == pattern and (isinstance(pattern, int) or repr(value.constant) == repr(pattern)):
                yield self
        elif op.is_placed and value is not self.root:
            return
        elif isinstance(op, Broadcast):
            yield from self.extend(pattern, op.operands[0], (op, *around))
        elif isinstance(op, Elementwise) and pattern[0] in (op.code, "f") and len(pattern[1]) == len(op.operands):
            for operands in [op.operands, op.operands[::-1]][: 1 + (pattern[0] in _COMMUTATIVE)]:
                matches = [self]
                for part, operand in zip(pattern[1], operands, strict=True):
                    matches = [longer for match in matches for longer in match.extend(part, operand, around)]
                yield from matches

    def build(self, b: Builder, pattern: Pattern, finish: Callable[[Value], Value]) -> Value | Number:
        """`finish` is given each operation that is made, and may replace it."""
        if isinstance(pattern, str):
            value, around = self.found[pattern]
            for broadcast in around:
                value = b.broadcast(value, broadcast.result.shape, broadcast.dims)
            return value
        if not isinstance(pattern, tuple):
            return pattern
        code, operands = pattern[0], [self.build(b, operand, finish) for operand in pattern[1]]
        if code == "f":
            return finish(b.apply(self.root.op.code, *operands, to=self.root.dtype))
        if code == "where":  # a number takes the type of the root
            operands = [x if isinstance(x, Value) else b.const(x, self.root.dtype) for x in operands]
        return finish(b.apply(code, *operands))


def _code(operator: ast.AST) -> str:
    name = type(operator).__name__.lower()
    return _CODES.get(name, name)
