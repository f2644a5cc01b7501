"""The table of operations: what each takes, what it means and what it touches.

An `access` is a run of trailing operands with the attribute `axes`; see `ckdsl.ir.access`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ckdsl.ir import numerics
from ckdsl.ir.host import Number
from ckdsl.ir.nodes import Op
from ckdsl.ir.types import BOOL, DTYPES, F32, DType

ANY = frozenset(DTYPES.values())
FLOAT = frozenset({F32})
INTEGER = frozenset(t for t in ANY if t.is_integer)
NUMBER = INTEGER | FLOAT
BITS = INTEGER | {BOOL}


@dataclass(frozen=True)
class Opcode:
    meaning: str
    # "none": a function of its operands. "reads": may be dropped, but not merged or moved. "writes": must stay.
    effect: Literal["none", "reads", "writes"] = "none"
    # Elementwise operations only. Their operands are scalars, or tiles of the result's shape.
    arity: int = 0
    accepts: frozenset[DType] = ANY
    numpy: Callable[..., Any] | None = None
    compares: bool = False

    @property
    def elementwise(self) -> bool:
        return self.arity > 0


def _unary(meaning: str, accepts: frozenset[DType], numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=1, accepts=accepts, numpy=numpy)


def _binary(meaning: str, accepts: frozenset[DType], numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=2, accepts=accepts, numpy=numpy)


def _comparison(meaning: str, numpy: Callable[..., Any]) -> Opcode:
    return Opcode(meaning, arity=2, accepts=NUMBER | {BOOL}, numpy=numpy, compares=True)


OPCODES: dict[str, Opcode] = {
    # Leaves.
    "const": Opcode("{value}: a scalar"),
    "param": Opcode("{name, size}: a scalar argument, or with `size` a run-time dimension"),
    "linear_id": Opcode("this program's place in the order in which programs start"),
    "program_id": Opcode(
        "(count, inner, number = linear_id){axis}: number / inner % count, a position along the grid's axis"
    ),
    "arange": Opcode("0, 1, 2, ... as an i32 tile of one axis"),
    # Elementwise.
    "add": _binary("a + b", NUMBER, np.add),
    "sub": _binary("a - b", NUMBER, np.subtract),
    "mul": _binary("a * b", NUMBER, np.multiply),
    "div": _binary("a / b", FLOAT, np.divide),
    "floordiv": _binary("a // b, rounding down", INTEGER, np.floor_divide),
    "mod": _binary("a % b, with the sign of b", INTEGER, np.mod),
    "maximum": _binary("the larger; a NaN loses to a number", NUMBER, np.fmax),
    "minimum": _binary("the smaller; a NaN loses to a number", NUMBER, np.fmin),
    "and": _binary("a & b", BITS, np.bitwise_and),
    "or": _binary("a | b", BITS, np.bitwise_or),
    "xor": _binary("a ^ b", BITS, np.bitwise_xor),
    "shl": _binary("a << (b modulo the width)", INTEGER, numerics.shift_left),
    "shr": _binary("a >> (b modulo the width)", INTEGER, numerics.shift_right),
    "lt": _comparison("a < b", np.less),
    "le": _comparison("a <= b", np.less_equal),
    "eq": _comparison("a == b", np.equal),
    "ne": _comparison("a != b", np.not_equal),
    "not": _unary("~a", BITS, np.invert),
    "neg": _unary("-a", NUMBER, np.negative),
    "abs": _unary("|a|", NUMBER, np.abs),
    "exp": _unary("e ** a", FLOAT, np.exp),
    "exp2": _unary("2 ** a", FLOAT, np.exp2),
    "log": _unary("the natural logarithm", FLOAT, np.log),
    "log2": _unary("the binary logarithm", FLOAT, np.log2),
    "tanh": _unary("the hyperbolic tangent", FLOAT, np.tanh),
    "erf": _unary("the error function", FLOAT, numerics.erf),
    "sin": _unary("the sine", FLOAT, np.sin),
    "cos": _unary("the cosine", FLOAT, np.cos),
    "sqrt": _unary("the square root", FLOAT, np.sqrt),
    "rsqrt": _unary("1 / sqrt(a)", FLOAT, numerics.rsqrt),
    "floor": _unary("a rounded down", FLOAT, np.floor),
    "ceil": _unary("a rounded up", FLOAT, np.ceil),
    "where": Opcode(
        "(condition, a, b){hidden}: if hidden, the C++ compiler is not to see into it", arity=3, numpy=np.where
    ),
    "scaled_exp": Opcode("(a, k, m){base}: base ** (a * k - m), for a scalar k > 0", arity=3, accepts=FLOAT),
    "cast": Opcode("a in the result's type; a narrow float converts only to and from f32", arity=1),
    "bitcast": Opcode("a's bits in the result's type, which has the same size", arity=1),
    # Rearranging.
    "broadcast": Opcode("(a){dims}: a's axis i becomes the result's axis dims[i]; None drops an axis of extent 1"),
    "reshape": Opcode("(a): the same elements in row-major order"),
    "concat": Opcode("(a, b, ...){axis}"),
    "extract": Opcode("(a, access): elements of a tile or a shared tile; zero outside", "reads"),
    "pad": Opcode("(a): a, extended with zeros to the result's shape; once laid out, with its own padding"),
    "reduce": Opcode("(a){axis, combine}: the axis folded away by the binary operation `combine`"),
    "dot": Opcode("(a, b, c): a @ b + c in f32; once scheduled, by {plan}, and a and b may be shared"),
    # Global memory.
    "load": Opcode("(fill, access){tensor}", "reads"),
    "store": Opcode("(a, access){tensor}", "writes"),
    "atomic_add": Opcode("(a, access){tensor}", "writes"),
    # Control. Conditions and trip counts are scalars, so a whole workgroup takes one path, except after `any_lane`.
    "for": Opcode(
        "(iterations, initial...){name, start}: its block takes (iteration, carried...) and yields the next carried"
    ),
    "if": Opcode("(condition): two blocks, which yield its results"),
    "return": Opcode("ends this program", "writes"),
    "assert": Opcode("(condition){message}: every element is true", "writes"),
    "print": Opcode("(a, ...){texts}: shows the texts, with an operand in place of each None", "writes"),
    # After layout inference.
    "permute": Opcode("(a, b, ...){sources}: register r is the register sources[r] = (operand, register)"),
    "join_lanes": Opcode("(a){combine, masks}: finishes a `reduce` that was {per_lane}, across those bits of the lane"),
    "any_lane": Opcode(
        "(a): whether any element that this wave holds is true; see ckdsl.transforms.conditional_updates"
    ),
    "join_halves": Opcode("(a): registers 2r and 2r + 1 are a's register r in the lower and the upper 16 lanes"),
    "view": Opcode("(slot){buffer, dims, origin, ahead}: a part of one stage of a buffer; see ckdsl.ir.views"),
    "read": Opcode("(view){transposing}: shared memory to registers", "reads"),
    "write": Opcode("(view, a): registers to shared memory", "writes"),
    "copy": Opcode("(view, when, access){tensor, engine}: starts a copy from global to shared memory", "writes"),
    # With {boxes}, it is (view, when, row, begin, end, access...): see ckdsl.schedule.gathers.
    "wait": Opcode("(view){engine, pending}: the copy into the view has landed", "writes"),
    "clip": Opcode("(view, offset, lo, hi): zeros the rows whose offset + row is not in [lo, hi)", "writes"),
    "tma_store": Opcode("(a, view, access){tensor, adds, columns}: a store or an atomic_add through TMA", "writes"),
    "barrier": Opcode("{tensors}: orders the waves' shared accesses, and with `tensors` their global ones", "writes"),
    # Ping-pong: see ckdsl.schedule.pingpong.
    "phase_shift": Opcode("{begins}: one half of the waves passes a barrier", "writes"),
    "pingpong": Opcode("(a){waits}: enters the critical section once a is made, or leaves it", "writes"),
    # Warp specialization.
    "warp_specialize": Opcode("two partitions that run side by side: the producer wave, and the consumers"),
    "persistent_loop": Opcode("(count): its block runs for one program after another, until none is left"),
    "next_stage": Opcode("{buffer}: advances this partition round the buffer's ring, and gives the stage", "writes"),
    "acquire": Opcode("(view): the producer waits until the stage is free", "writes"),
    "release": Opcode("(view, when): this wave is done with the stage", "writes"),
    # Asynchronous dots.
    "dot_wait": Opcode(
        "(sum, a, b){pending}: an {in_flight} dot's result; so many younger ones may still run", "writes"
    ),
    "dot_drain": Opcode("(sum): waits for the last dot that {accumulates_async}", "writes"),
}

TENSOR_WRITES = ("store", "atomic_add")


def is_elementwise(op: Op) -> bool:
    return OPCODES[op.code].elementwise


def must_stay(op: Op) -> bool:
    return any(OPCODES[inner.code].effect == "writes" for inner in op.walk())


def identity(combine: str, dtype: DType) -> Number:
    """The number that leaves a reduction unchanged."""
    if dtype.is_float:
        return -0.0 if combine == "add" else math.nan
    if combine in ("maximum", "minimum"):
        limits = np.iinfo(dtype.numpy)
        return int(limits.min if combine == "maximum" else limits.max)
    return int(combine == "and")


def compute(code: str, operands: list[Any], to: DType) -> Any:
    """An elementwise operation on numpy data."""
    if code == "cast":
        return numerics.cast(operands[0], to)
    if code == "bitcast":
        return np.asarray(operands[0]).view(to.numpy)
    function = OPCODES[code].numpy
    assert function is not None
    return function(*operands)
