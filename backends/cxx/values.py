"""Names for values, and the choice of which are variables and which are written where they are used."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ckdsl.backends.cxx import expressions
from ckdsl.backends.cxx.expressions import (
    c_type,
    coordinate,
    fitted,
    linear,
    literal,
    nest,
    projected_register,
    register_coordinate,
    thread_coordinate,
    total,
)
from ckdsl.backends.cxx.text import Names, Writer, bare
from ckdsl.ir import affine
from ckdsl.ir.nodes import Const, Function, Op, Value, View, is_zero, look_through, parents, users
from ckdsl.ir.ops import Arange, Broadcast, Elementwise, Extract, JoinLanes, Load, Pad, Permute, Read, Reduce
from ckdsl.ir.registers import Layout
from ckdsl.ir.types import F32
from ckdsl.ir.views import buffer_of

DEEPEST_EXPRESSION = 6
MANY_REGISTERS = 8
BRANCHING = ("scaled_exp", "tanh", "broadcast_div")  # these test their whole first operand, then update it in place
_NAME_HINTS = {
    "dot": "product",
    "program_id": "program_id",
    "linear_id": "linear_id",
    "where": "chosen",
    "atomic": "old",
    "histogram": "counts",
    "shuffle": "shuffled",
    "floordiv": "ratio",
    "broadcast_div": "quotients",
    "any_lane": "in_any_lane",
}


def _is_expression(op: Op) -> bool:
    return isinstance(op, Elementwise) and op.code not in (*BRANCHING, "paired")


class Values:
    def __init__(self, function: Function, out: Writer, names: Names) -> None:
        self.out, self.names = out, names
        self.declarations: list[str] = []  # what stands between the prelude and the kernel
        self.variables: dict[Value, str] = {}
        self.users = users(function.body)
        self.inline: dict[Value, int] = {}  # with the depth of its expression
        self.enclosing = enclosing = parents(function.body)
        for op in function.body.walk():
            if isinstance(op, Const | Arange | Broadcast | View) or (
                isinstance(op, Permute) and self._closed_form(op, "r")
            ):
                self.inline[op.result] = self._depth(op)
            elif _is_expression(op) and op.result.name is None and len(used := self.users[op.result]) == 1:
                # A loop's trip count is read on every iteration, and a yield is read after other variables have
                # changed.
                folds = _is_expression(used[0]) and used[0].result.shape == op.result.shape
                if folds and enclosing[used[0]] == enclosing[op] and self._depth(op) < DEEPEST_EXPRESSION:
                    self.inline[op.result] = self._depth(op) + 1

    def _depth(self, op: Op) -> int:
        return max((self.inline.get(operand, 0) for operand in op.operands), default=0)

    @staticmethod
    def _closed_form(op: Permute, r: str) -> str | None:
        sources = op.sources
        return None if any(operand for operand, _ in sources) else fitted([register for _, register in sources], r)

    def element(self, value: Value, r: str = "0") -> str:
        """A scalar, or the element of a tile in register r."""
        if value in self.variables:
            return self.at(self.variables[value], value, r)
        return self.expression(value.op, r)

    def expression(self, op: Op, r: str) -> str:
        result = op.result
        if isinstance(op, Const):
            return literal(op.value, result.dtype)
        if isinstance(op, Arange):
            return coordinate(result.distribution, 0, r)
        if isinstance(op, Broadcast):
            source = projected_register(result.distribution, op.dims, r) if result.shape else "0"
            return self.element(op.operands[0], source)
        if isinstance(op, Permute):
            return self.element(op.operands[0], self._closed_form(op, r) or "0")
        if isinstance(op, Pad):
            return self.element(op.operands[0], r)
        if op.code in ("lt", "le") and result.shape and (comparison := self._against_register(op, r)):
            return comparison
        if op.code in ("eq", "ne") and (rest := self._tested_remainder(op, r)):
            return expressions.elementwise(op, [rest, "0"])
        if op.code == "add" and result.dtype is F32:
            for product, other in (op.operands, op.operands[::-1]):
                if product.op.code == "mul" and product in self.inline:
                    terms = ", ".join(bare(self.element(x, r)) for x in [*product.op.operands, other])
                    return f"{self.multiply_add(other)}({terms})"
        return expressions.elementwise(op, [self.element(operand, r) for operand in op.operands])

    def multiply_add(self, addend: Value) -> str:
        return "fmaf"

    def _tested_remainder(self, op: Op, r: str) -> str | None:
        """In `a % 3 == 0` the remainder's sign does not matter, and the compiler tests C's own with one product."""
        for rest, other in (op.operands, op.operands[::-1]):
            if rest.op.code == "mod" and rest.dtype.is_integer and rest in self.inline and is_zero(other):
                dividend, divisor = rest.op.operands
                if (look_through(divisor, "broadcast").constant or 0) > 0:
                    return f"({self.element(dividend, r)} % {self.element(divisor, r)})"
        return None

    def _against_register(self, op: Op, r: str) -> str | None:
        """Compares positions as a constant for each register against one number for the lane. Left as they are, the
        compiler would lift every register's position out of the loop, and hold them all."""
        (small, large), layout = map(affine.linear, op.operands), op.result.distribution
        if small is None or large is None or layout.size < MANY_REGISTERS:
            return None
        steps = (small - large).steps.items()
        by_register = linear(*((register_coordinate(layout, dim, r), step) for dim, step in steps))
        gap = int(op.code == "lt")
        if (run := _compared_alike(large - small - gap + 1, layout)) > 1:
            by_register = f"{by_register} & -{run}"
        return f"at_most({bare(by_register)}, {self.room(large, small, gap, layout)})"

    def room(self, large: affine.Linear, small: affine.Linear, gap: int, layout: Layout) -> str:
        """large - small - gap in this lane's first register, saturated."""
        room = large - small - gap
        terms = [(f"i64({bare(self.element(x))})", factor) for x, factor in room.scalars.items()]
        terms += [(thread_coordinate(layout, dim), step) for dim, step in room.steps.items()]
        return f"saturated({bare(total([linear(*terms), str(room.constant)]))})"

    def declare(self, value: Value, initial: Callable[[str], str] | None = None, *, changes: bool = False) -> str:
        """Makes the value a variable."""
        self.variables[value] = self.scratch(value, name_hint(value), initial, const=not (changes or value.op.blocks))
        return self.variables[value]

    def scratch(self, like: Value, hint: str, initial: Callable[[str], str] | None, *, const: bool = False) -> str:
        name = self.names.fresh(hint)
        if like.shape:
            self.out.line(f"{c_type(like.dtype)} {name}[{like.distribution.size}];")
            if initial is not None:
                self.assign(name, like, initial)
        elif initial is None:
            self.out.line(f"{c_type(like.dtype)} {name};")
        else:
            self.out.line(f"{'const ' * const}{c_type(like.dtype)} {name} = {bare(initial('0'))};")
        return name

    def assign(self, name: str, like: Value, element: Callable[[str], str]) -> None:
        size = like.distribution.size if like.shape else 1
        self.repeat(lambda r: f"{self.at(name, like, r)} = {bare(element(r))};", r=size)

    def repeat(self, statement: Callable[..., str], **counts: int) -> None:
        """Unrolled loops. `statement` takes their variables."""
        head, *variables = nest(**counts)
        self.out.line(head + statement(*variables))

    def each(self, count: int, statement: str, step: int = 1) -> None:
        """For each r in range(0, count, step)."""
        self.out.line(f"FOR(r, {count}) {f'if (r % {step} == 0) ' * (step > 1)}{statement}")

    @staticmethod
    def at(name: str, like: Value, r: str) -> str:
        return f"{name}[{bare(r)}]" if like.shape else name

    def source_variable(self, value: Value) -> Value | None:
        """The variable that holds the value register for register, if one does."""
        while value not in self.variables:
            op = value.op
            if (
                not isinstance(op, Broadcast | Pad)
                or not op.operands[0].shape
                or op.operands[0].distribution.size != value.distribution.size
            ):
                return None
            value = op.operands[0]
        return value

    def accumulator(self, result: Value, initial: Value) -> str:
        """Storage for a result that starts as `initial`: that one's own, if nothing else will read it."""
        held, value = self.source_variable(initial), initial
        while (
            held is not None and len(self.users[value]) == 1 and self.enclosing[value.op] == self.enclosing[result.op]
        ):
            if value is held and not held.op.blocks:
                self.variables[result] = self.variables[held]
                return self.variables[result]
            if value is held:
                break
            value = value.op.operands[0]
        return self.declare(result, partial(self.element, initial))

    def array(self, value: Value) -> str:
        """A variable that holds the tile."""
        if (held := self.source_variable(value)) is not None:
            return self.variables[held]
        return self.scratch(value, name_hint(value), partial(self.element, value))


def _compared_alike(form: affine.Linear, layout: Layout) -> int:
    """A power of 2 that divides a form in every lane's first register. Positions that round down to the same multiple
    of it are all on one side of that bound, and share a comparison."""
    scalars = (factor * affine.divisor(x, {}) for x, factor in form.scalars.items())
    threads = (d.stride * form.steps.get(d.dim, 0) for d in (*layout.waves, *layout.lanes) if d.dim is not None)
    return math.gcd(2**10, form.constant, *scalars, *threads)


def name_hint(value: Value) -> str:
    """The user's name for a value, or else one that says where it comes from."""
    op = value.op
    if value.name is not None:
        return value.name
    if isinstance(op, Read | Extract):
        return f"{buffer_of(op.operands[0]).name}_part"
    if isinstance(op, Permute | Broadcast | Pad):
        return name_hint(op.operands[0])
    if op.code == "cast":
        return f"{name_hint(op.operands[0])}_{value.dtype}"
    return (
        f"{op.tensor.name}_tile"
        if isinstance(op, Load)
        else op.combine
        if isinstance(op, Reduce | JoinLanes)
        else _NAME_HINTS.get(op.code, "t")
    )
