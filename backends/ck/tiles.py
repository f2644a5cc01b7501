"""Tiles in registers as CK's distributed tensors, and loops over them as CK's."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ckdsl.backends.ck.coalescing import Coalescer
from ckdsl.backends.ck.distribution import encoding
from ckdsl.backends.ck.ops import Division, PackedCast
from ckdsl.backends.cxx.expressions import c_type, linear, nest, thread_coordinate, total
from ckdsl.backends.cxx.text import Names, Writer, bare, identifier, wrapped
from ckdsl.backends.cxx.values import Values, name_hint
from ckdsl.ir import affine
from ckdsl.ir.nodes import Function, Op, Value, View, look_through
from ckdsl.ir.ops import Elementwise, For, Pad, Permute
from ckdsl.ir.registers import Layout
from ckdsl.ir.types import I32

REGISTERS = ".thread_buf_"  # `variables` has it after each tensor's name
Levels = list[tuple[str, int, int]]  # each loop's variable, its end and its step
_ELEMENT = re.compile(r"(\w+)\.thread_buf_\[([^]]*)]")


def tensor(registers: str) -> str:
    return registers.removesuffix(REGISTERS)


class Tiles(Values):
    def __init__(self, function: Function, out: Writer, names: Names) -> None:
        super().__init__(function, out, names)
        values = [x for op in function.body.walk() for x in op.results]
        self.inline = {x: self.inline.get(x, 0) for x in values if self._is_inline(x)}
        self.groups = Coalescer(function.body, self.inline).groups
        self.named = [x for op in function.body.find(For) for x in op.body.args] + values
        self.named = [x for x in self.named if x.name and x.layout]
        self.distributions: dict[str, str] = {}
        self.tensors: dict[str, Value] = {}  # by name, a tile that it holds
        self.gathered: list[tuple[Levels, str]] | None = None  # if set, it takes the loops, and none is printed

    def _is_inline(self, value: Value) -> bool:
        op, users = value.op, self.users[value]
        if isinstance(op, PackedCast):
            return False
        if isinstance(op, Elementwise) and (op.hidden or any(isinstance(x, Division) for x in [op, *users])):
            return False
        # A padded tile is the same registers. Positions that are only compared are never computed.
        is_position = value.shape and affine.linear(value) and all(x.code in ("lt", "le", "broadcast") for x in users)
        return value in self.inline or isinstance(op, Pad) or bool(is_position)

    def distribution(self, layout: Layout, hint: str, of_window: bool = False) -> str:
        text = f"LazyDistribution<{layout.size}, {encoding(layout)}>"
        text = f"decltype(make_static_tile_distribution({encoding(layout)}{{}}))" if of_window else text
        if text not in self.distributions:
            name = self.distributions[text] = self.names.fresh(identifier(hint).title().replace("_", ""))
            lines = f"// {layout}\nusing {name} = {text};".split("\n")
            self.declarations.append(
                "\n".join(x for line in lines for x in wrapped(line, "", "//" * (line[0] == "/") + "    "))
            )
        return self.distributions[text]

    def declare(self, value: Value, initial: Callable[[str], str] | None = None, *, changes: bool = False) -> str:
        group = self.groups.get(value, [value])
        if shared := next((self.variables[x] for x in group if x in self.variables), None):
            self.variables[value] = shared
            if initial:
                self.assign(shared, value, initial)
            return shared
        # A transpose is the same registers, so the user's tile gives the variable its name and its distribution.
        model = next((x for x in self.named if look_through(x, "broadcast") in group and self._fills(x, value)), value)
        hint = name_hint(model)
        for user in () if model.name else self.users[value]:
            hint = f"{user.buffer.name}_stage" if isinstance(user, View) else hint
            hint = "iterations" if isinstance(user, For) and user.operands[0] is value else hint
            hint = "exponents" if user.code == "exp2" and user.operands[0] is value else hint
        self.variables[value] = self.scratch(model, hint, initial, const=not (changes or value.op.blocks))
        return self.variables[value]

    @staticmethod
    def _fills(tile: Value, other: Value) -> bool:
        return bool(other.shape) and tile.distribution.size == other.distribution.size

    def expression(self, op: Op, r: str) -> str:
        # Of a maximum with a selected NaN that it can see, LLVM makes a chain of three instructions for each element.
        return "neutral()" if (text := super().expression(op, r)) == "not_a_number()" else text

    def multiply_add(self, addend: Value) -> str:
        return "fma_anywhere" if addend.shape and addend.op.code == "where" and addend in self.inline else "fmaf"

    def accumulator(self, result: Value, initial: Value) -> str:
        return self.declare(result, partial(self.element, initial))

    def scratch(self, like: Value, hint: str, initial: Callable[[str], str] | None, *, const: bool = False) -> str:
        if not like.shape:
            return super().scratch(like, hint, initial, const=const)
        name, layout, dtype = self.names.fresh(hint), like.distribution, c_type(like.dtype)
        self.tensors[name] = like
        body, inputs = self._on_elements(like, initial(nest(r=layout.size)[1]) if initial else "r")
        # LLVM returns a short tile of narrow elements through integers, or through scratch.
        if inputs and self.tensors[inputs[0]].layout == layout and inputs != [body] and like.dtype.size >= 4:
            head = f"auto {name} = tile_elementwise_in([&]({self._parameters(inputs)})"
            self.out.enclosed(head + f" -> {dtype}" * (dtype != "float"), f"return {body};", f", {', '.join(inputs)});")
        else:
            owner = next((x.name for x in self.named if x.layout == layout), hint)
            self.out.line(
                f"static_distributed_tensor<{dtype}, {self.distribution(layout, f'{owner}_distribution')}> {name};"
            )
            if initial:
                self.assign(name + REGISTERS, like, initial)
        return name + REGISTERS

    def assign(self, name: str, like: Value, element: Callable[[str], str]) -> None:
        if not like.shape:
            return super().assign(name, like, element)
        r, own = nest(r=like.distribution.size)[1], tensor(name)
        body, inputs = self._on_elements(like, f"{name}[{r}] = {bare(element(r))}")
        value = body.partition(" = ")[2]
        if bare(element(r)) == f"{name}[{r}]":
            return None
        if not inputs:
            self.loops(
                [(r, like.distribution.size, 1)] * (r == "r"), f"{name}[{r}] = {bare(element(r))};", like.dtype is I32
            )
        elif value in inputs:
            member = REGISTERS * (self.tensors[value].layout != self.tensors[own].layout)
            self.out.line(f"{own}{member} = {value}{member};")
        elif _ELEMENT.search(element(r)) is None:
            self.out.line(f"clear_tile({own});" if value == "0.0f" else f"set_tile({own}, {value});")
        else:
            parameters = self._parameters(inputs).replace(" ", "& ", 1)
            self.out.enclosed(f"tile_elementwise_inout([&]({parameters})", f"{body};", f", {', '.join(inputs)});")
        return None

    def _on_elements(self, like: Value, text: str) -> tuple[str, list[str]]:
        """The text in terms of whole tensors' elements, and those tensors. There are none if it needs r itself."""
        r, found = nest(r=like.distribution.size)[1], _ELEMENT.findall(text)
        whole = {x: None for x, index in found if index == r and self._fills(self.tensors[x], like)}
        body = _ELEMENT.sub(lambda x: x[1] if x[1] in whole and x[2] == r else x[0], bare(text))
        is_plain = not re.search(r"\br\b", body) and all(index == r for x, index in found if x in whole)
        return body, list(whole) if is_plain and self.gathered is None else []

    def _parameters(self, inputs: list[str]) -> str:
        return ", ".join(f"{c_type(self.tensors[x].dtype)} {x}" for x in inputs)

    def repeat(self, statement: Callable[..., str], **counts: int) -> None:
        self.loops([(name, count, 1) for name, count in counts.items() if count > 1], statement(*nest(**counts)[1:]))

    def each(self, count: int, statement: str, step: int = 1) -> None:
        self.loops([("r", count, step)], statement)

    def loops(self, levels: Levels, statements: str, plain: bool = False) -> None:
        """With `int` for CK's `auto`, a body is compiled just once.

        Bounds and positions need a plain loop: in a lambda LLVM misses what the registers have in common.
        """
        if self.gathered is not None:
            return self.gathered.append((levels, statements))
        if not levels:
            return self.out.each(statements.split("\n"))
        if plain:
            self.out.line("#pragma unroll")
            return self.out.enclosed("for (int {0} = 0; {0} < {1}; {0} += {2})".format(*levels[0]), statements, "")
        head = "static_for<0, {1}, {2}>{{}}([&](int {0})".format(*levels[0])
        if len(levels) == 1:
            return self.out.enclosed(head, statements, ");")
        with self.out.braces(head, ");"):
            return self.loops(levels[1:], statements)

    def run(self, tile: Value, length: int) -> Callable[[str], str]:
        """For a multiple of the length, gives the tensor and the register in which so many registers start."""
        source = tile
        while source not in self.variables and source.op.code in ("broadcast", "pad"):
            source = source.op.operands[0]
        if isinstance(source.op, Permute) and source in self.inline and self._fills(source, tile):
            order = [register for _, register in source.op.sources]
            is_whole = all(order[r] == order[r - 1] + 1 for r in range(len(order)) if r % length)
            if is_whole and self.source_variable(source.op.operands[0]):
                return lambda r: "{}, {}".format(*_ELEMENT.findall(self.element(tile, r))[0])
        if (held := self.source_variable(tile)) is None:
            function = f"[&](int r) -> {c_type(tile.dtype)} {{ return {bare(self.element(tile, 'r'))}; }}"
            return lambda r: f"registers_of<{length}>({function}, {bare(r)}), 0"
        return lambda r: f"{tensor(self.variables[held])}, {bare(r)}"

    def pair(self, value: Value) -> str:
        """The registers r and r + 1."""
        if value.shape and (held := self.source_variable(value)):
            return f"pair_at({tensor(self.variables[held])}, r)"
        low, high = (bare(self.element(value, r)) for r in ("r", "(r + 1)"))
        return f"Pair({low})" if low == high else f"Pair{{{low}, {high}}}"

    def room(self, large: affine.Linear, small: affine.Linear, gap: int, layout: Layout) -> str:
        """In 32 bits, with an instruction that saturates."""

        def at_first_register(form: affine.Linear) -> str:
            terms = [(f"u32({bare(self.element(x))})", factor) for x, factor in form.scalars.items()]
            terms += [(thread_coordinate(layout, dim), step) for dim, step in form.steps.items()]
            return bare(total([linear(*terms), str(form.constant)]))

        return f"room({at_first_register(large)}, {at_first_register(small)}, {gap})"
