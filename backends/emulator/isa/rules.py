"""The notation of the ALU tables.

A rule is a signature and a numpy function: `"u32 mask = u32 u32"` has two results and two sources, and each takes the
instruction's next operand. `type@place` is implicit instead: its place is a named register (`scc`, `vcc`, `exec`,
`mode`), the destination (`dst`), the lane's number (`lane`), the target's fp8 flavour (`fnuz`) or a modifier's value.

| type | the function sees |
|---|---|
| `u32 i32 f32 u64 i64 f64` | that numpy type |
| `u16 i16`, `f16 bf16` | half a register, widened to int32 or float32 |
| `f16x2 bf16x2` | a uint32 that holds two floats |
| `f32x2` | a result only: a tuple of two floats, for a pair of registers |
| `f16bits f32bits f64bits` | the bits of a float |
| `u8` | the byte that the instruction selects |
| `mask`, `bool` | booleans: a bit for each lane, or one for the wave |
| `nonzero` | a result that the function leaves out: SCC, set if the first result is not zero |

A function may return any wider type: results are truncated or rounded as they are written.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Slot(NamedTuple):
    type: str
    place: str = ""  # empty for an explicit operand


@dataclass(frozen=True)
class Rule:
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...]
    function: Function


def rule(signature: str, function: Function) -> Rule:
    if "nonzero" in signature:
        return rule(signature.replace("nonzero", "bool@scc"), lambda *given: (value := function(*given), value != 0))
    results, sources = (tuple(Slot(*word.split("@")) for word in side.split()) for side in signature.split("="))
    return Rule(results, sources, function)


def same(value: Any) -> Any:
    return value


INTEGER_COMPARISONS: dict[str, Function] = {
    "f": lambda a, b: (a < b) & False,
    "lt": operator.lt,
    "eq": operator.eq,
    "le": operator.le,
    "gt": operator.gt,
    "ne": operator.ne,
    "lg": operator.ne,
    "ge": operator.ge,
    "t": lambda a, b: (a < b) | True,
}

FLOAT_COMPARISONS: dict[str, Function] = INTEGER_COMPARISONS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "ngt": lambda a, b: ~(a > b),
    "nle": lambda a, b: ~(a <= b),
    "neq": operator.ne,
    "nlt": lambda a, b: ~(a < b),
    "tru": INTEGER_COMPARISONS["t"],
}
