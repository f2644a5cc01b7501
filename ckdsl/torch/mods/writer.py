"""Writes a .ckd function while torch runs a mod on tensors that have no data: a line for each ATen operation."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from ckdsl.torch.mods.elementwise import NAMES, elementwise
from ckdsl.torch.mods.terms import KEYS, ROWS, STORED, Index, Part, Term, UntranslatableError, constant, literal

_ALIASES = {
    **dict.fromkeys(("_to_copy", "convert_element_type"), "cast"),
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy"), "same"),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze", "expand"), "view"),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), "index_put"),
    **dict.fromkeys(("sum", "mean", "any", "all", "amax", "amin", "max", "min", "dot"), "reduce"),
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "sgn": "sign",
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
# The value of each element, or the position of the argument that gives it.
_FILLED = dict.fromkeys(("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"), 0)
_FILLED |= dict.fromkeys(("ones", "ones_like", "new_ones"), 1)
_FILLED_BY = {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1, "new_full": 2}
_COMBINED_BY = {"any": "maximum", "all": "minimum", "amax": "maximum", "amin": "minimum"}
_COMBINED_BY |= {"max": "maximum", "min": "minimum"}
_OWN_KERNEL = torch._C.DispatchKey.CompositeExplicitAutograd


class Writer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.terms = WeakTensorKeyDictionary()
        self.statements: list[tuple[str | None, str]] = []  # with the name that each defines
        self.reads_sizes = False  # whether the text holds for these shapes alone
        self._count = itertools.count()
        self._names: dict[str, str] = {}  # by their expressions

    def term(self, x: Any) -> Term:
        if not isinstance(x, Tensor):
            return constant(x)
        return self.terms[x] if x.is_meta else constant(x.item())

    def lines(self, last: str = "") -> list[str]:
        """The statements that the last line needs, or that have effects, with their values numbered in order."""
        kept, used = [last] * bool(last), set(re.findall(r"\w+", last))
        for name, text in reversed(self.statements):
            if name is None or name in used:
                kept.append(text)
                used.update(re.findall(r"\w+", text))
        numbers: dict[str, int] = {}
        text = re.sub(r"\bt\d+", lambda x: f"t{numbers.setdefault(x[0], len(numbers))}", "\n".join(reversed(kept)))
        return text.splitlines()

    def add_into(self, target: str, pattern: Sequence[str | None], varies: frozenset[str], term: Term) -> None:
        """Adds a gradient to a tensor. Scores that share an element are summed first."""
        if term.parts is not None:
            for part in term.parts:
                self.add_into(target, _filled(pattern, part.place), varies | part.varies, part.value)
        elif term.number != 0:
            index = self._counters(term)
            value = f"where(ds == 0.0, 0.0, {term.read(index, 'f32')})"  # a hidden score's slope may be anything
            if not {ROWS, KEYS} & varies:
                value = f"sum({value})"
            elif not {ROWS, KEYS} <= varies:
                value = f"sum({value}, {int(ROWS in varies)}, keepdims=true)"
            place = ", ".join(map(str, _filled(pattern, index))) or "..."
            self.statements.append((None, _nested(index, term.shape, f"atomic_add({target}[{place}], {value})")))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = {**(kwargs or {}), **({"device": "meta"} if "device" in (kwargs or {}) else {})}
        name = op.overloadpacket.__name__
        name = name.removesuffix("_") if op._schema.is_mutable else name
        rule = self._rule(name) if op.namespace in ("aten", "prims") else None
        if rule is None:
            return self._decomposed(op, args, kwargs)
        result = op(*tree_map_only(Tensor, _without_data, args), **kwargs)
        if not isinstance(result, Tensor) or (op._schema.is_mutable and result._is_view()):
            raise UntranslatableError(f"it calls {op}")
        term = replace(rule(result, *args, **kwargs), shape=tuple(result.shape))
        self.terms[result] = self._named(term)
        return result

    def _rule(self, name: str) -> Callable[..., Term] | None:
        alias = _ALIASES.get(name, name)
        if alias in NAMES or alias == "rsub":
            return lambda result, *args, **options: self._elementwise(alias, result, args, **options)
        if name in _FILLED or name in _FILLED_BY:
            return lambda result, *args, **_: self._filled(result, _FILLED.get(name, args[_FILLED_BY.get(name, 0)]))
        if alias == "reduce":
            return lambda result, *args, **_: self._reduce(name, result, args)
        return getattr(self, f"_on_{alias}", None)

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            if op in decomposition_table:
                return decomposition_table[op](*args, **kwargs)
            if op.namespace not in ("aten", "prims") and op.has_kernel_for_dispatch_key(_OWN_KERNEL):
                return op._op_dk(_OWN_KERNEL, *args, **kwargs)  # a custom operator that is written in torch
            if (result := op.decompose(*args, **kwargs)) is NotImplemented:
                reads_value = op is torch.ops.aten._local_scalar_dense.default
                raise UntranslatableError("it needs a tensor's value in Python" if reads_value else f"it calls {op}")
            return result

    def _named(self, term: Term) -> Term:
        if term.shape or term.number is not None or term.parts is not None or (text := term.read()).isidentifier():
            return term
        if text not in self._names:
            self._names[text] = f"t{next(self._count)}"
            self.statements.append((self._names[text], f"{self._names[text]} = {_bare(text)}"))
        return replace(term, at=lambda _: self._names[text])

    def _counters(self, term: Term) -> list[str]:
        self.reads_sizes |= bool(term.shape)
        return [f"k{axis}" for axis in range(len(term.shape))]

    def _apply(self, name: str, result: Tensor, *operands: Term) -> Term:
        self.reads_sizes |= bool(result.shape)  # which of them broadcast
        return self._named(elementwise(name, operands, result.dtype, tuple(result.shape)))

    def _elementwise(
        self, name: str, result: Tensor, args: Sequence[Any], alpha: float = 1, rounding_mode: str | None = None
    ) -> Term:
        if name in ("add", "sub", "rsub") and len(args) == 3:
            *args, alpha = args
        operands = [self.term(x) for x in args]
        if name == "rsub":
            name, operands = "sub", operands[::-1]
        elif name == "copy":
            operands = operands[1:2]
        elif name == "div" and (rounding_mode or not result.is_floating_point()):
            name = f"{rounding_mode or 'trunc'}_divide"
        elif name == "add" and any(x.parts is not None for x in operands):
            return _sparse([part for x in operands for part in _parts(x)])
        if alpha != 1:
            operands[1] = self._apply("mul", result, operands[1], constant(alpha))
        return self._apply(name, result, *operands)

    def _filled(self, result: Tensor, value: Any) -> Term:
        if isinstance(value, Tensor):
            return self._apply("copy", result, self.term(value))
        return constant(float(value) if result.is_floating_point() else torch.tensor(value).to(result.dtype).item())

    def _reduce(self, name: str, result: Tensor, args: Sequence[Any]) -> Term:
        """A loop over the elements, each of which is a tile."""
        x = self._apply("mul", args[0], *map(self.term, args)) if name == "dot" else self.term(args[0])
        if result.numel() != 1:
            raise UntranslatableError(f"its '{name}' gives more than one number")
        index, total, count = self._counters(x), f"t{next(self._count)}", math.prod(x.shape)
        combine = _COMBINED_BY.get(name, "add")
        bounds = (min(x.bounds[0], 0) * count, max(x.bounds[1], 0) * count) if combine == "add" else x.bounds
        element = Term(lambda _: x.read(index), x.type, (), x.bounds, x.varies)
        kind = elementwise(combine, [replace(element, bounds=bounds), element], result.dtype, ())
        so_far = replace(kind, at=lambda _: total, bounds=bounds)
        step = elementwise(combine, [so_far, element], result.dtype, ()).read()
        first = f"{kind.type}(0)" if combine == "add" else x.read(["0"] * len(index), kind.type)
        self.statements.append((total, f"{total} = {first}\n{_nested(index, x.shape, f'{total} = {_bare(step)}')}"))
        return self._apply("div", result, so_far, constant(count)) if name == "mean" else so_far

    def _position(self, index: Any, x: Term, axis: int) -> str:
        """A negative index counts from the end, as in torch."""
        if (given := self.term(index)).shape or given.type == "bool":
            raise UntranslatableError("it indexes by several positions at once")
        term = self._named(replace(given, type="i32", at=lambda _: given.read(to="i32")))  # no axis is longer
        text = term.read()
        if term.bounds[0] >= 0:
            return text
        self.reads_sizes |= x.sizes is None
        size = x.sizes[axis] if x.sizes else literal(x.shape[axis], "i32")
        return self._named(
            replace(term, number=None, at=lambda _: f"where({text} < 0, {text} + {size}, {text})")
        ).read()

    def _pattern(self, x: Term, indices: Sequence[Any]) -> tuple[list[str | None], frozenset[str]]:
        pattern = [None if index is None else self._position(index, x, axis) for axis, index in enumerate(indices)]
        varies = frozenset().union(*(self.term(index).varies for index in indices if index is not None))
        return pattern + [None] * (len(x.shape) - len(indices)), varies

    # Each `_on_` method is the rule for the operation of that name.

    def _on_same(self, result: Tensor, x: Tensor, **_: Any) -> Term:
        return self.term(x)

    def _on_cast(self, result: Tensor, x: Tensor, *_: Any, **__: Any) -> Term:
        if x.dtype == result.dtype:
            return self.term(x)
        term = self._apply("copy", result, self.term(x))
        if not result.is_floating_point() or result.itemsize >= 4:
            return term
        return replace(term, at=lambda index: f"f32({STORED[result.dtype]}({term.at(index)}))")

    def _on_clamp(self, result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Term:
        term = self.term(x) if min is None else self._apply("maximum", result, self.term(x), self.term(min))
        return term if max is None else self._apply("minimum", result, term, self.term(max))

    def _on_isnan(self, result: Tensor, x: Tensor) -> Term:
        return self._apply("ne", result, self.term(x), self.term(x))

    def _on_view(self, result: Tensor, x: Tensor, *_: Any, **__: Any) -> Term:
        if (term := self.term(x)).shape == result.shape:
            return term
        self.reads_sizes = True
        if [n for n in x.shape if n != 1] != [n for n in result.shape if n != 1]:
            if result.numel() == x.numel():
                raise UntranslatableError("it reshapes a value")
            return replace(term, at=term.read, sizes=None)

        def at(index: Index) -> str:
            long = (position for position, size in zip(index, result.shape, strict=True) if size != 1)
            return term.at(["0" if size == 1 else next(long) for size in term.shape])

        return replace(term, at=at, sizes=None)

    def _on_index(self, result: Tensor, x: Tensor, indices: Sequence[Any]) -> Term:
        term = self.term(x)
        pattern, varies = self._pattern(term, indices)
        sizes = term.sizes and [size for size, at in zip(term.sizes, pattern, strict=True) if at is None]
        at = lambda index: term.at(list(map(str, _filled(pattern, index))))  # noqa: E731
        return replace(term, at=at, varies=term.varies | varies, sizes=sizes)

    def _on_slice(
        self, result: Tensor, x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> Term:
        term, first = self.term(x), range(x.shape[axis])[start:end:step].start
        self.reads_sizes = True

        def at(index: Index) -> str:
            return term.at([f"({first} + {step} * {at})" if n == axis % x.ndim else at for n, at in enumerate(index)])

        return replace(term, at=at, sizes=None)

    def _on_select(self, result: Tensor, x: Tensor, axis: int, position: int) -> Term:
        return self._on_index(result, x, [None] * (axis % x.ndim) + [position])

    def _on_embedding(self, result: Tensor, table: Tensor, position: Tensor, *_: Any) -> Term:
        return self._on_index(result, table, [position])

    def _on_index_put(
        self, result: Tensor, x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False, *_: Any
    ) -> Term:
        if not accumulate:
            raise UntranslatableError("it writes part of a tensor")
        return _sparse([*_parts(self.term(x)), *self._placed(result, indices, self.term(value))])

    def _on_select_backward(self, result: Tensor, value: Tensor, shape: Any, axis: int, position: int) -> Term:
        return _sparse(self._placed(result, [None] * (axis % result.ndim) + [position], self.term(value)))

    def _on_embedding_dense_backward(
        self, result: Tensor, value: Tensor, position: Tensor, count: int, padding: int, by_frequency: bool
    ) -> Term:
        if padding >= 0 or by_frequency:
            raise UntranslatableError("it learns an embedding that has 'padding_idx' or 'scale_grad_by_freq'")
        return _sparse(self._placed(result, [position], self.term(value)))

    def _placed(self, result: Tensor, indices: Sequence[Any], value: Term) -> list[Part]:
        return [Part(*self._pattern(constant(0, tuple(result.shape)), indices), value)]


def _without_data(x: Tensor) -> Tensor:
    return x if x.is_meta else x.to("meta")


def _sparse(parts: Sequence[Part]) -> Term:
    def at(_: Index) -> str:
        raise UntranslatableError("it computes with a whole row of a tensor that needs a gradient, and then indexes it")

    return Term(at, "f32", parts=parts)


def _parts(term: Term) -> Iterator[Part]:
    if term.number != 0:
        yield from [Part([None] * len(term.shape), frozenset(), term)] if term.parts is None else term.parts


def _filled(pattern: Sequence[str | None], index: Sequence[str | None]) -> list[str | None]:
    rest = iter(index)
    return [next(rest) if position is None else position for position in pattern]


def _nested(counters: Index, shape: Sequence[int], statement: str) -> str:
    loops = [f"for {counter} in range({size}):" for counter, size in zip(counters, shape, strict=True)]
    return "\n".join("    " * depth + line for depth, line in enumerate([*loops, statement]))


def _bare(text: str) -> str:
    """Without the brackets round the whole of it."""
    depths = list(itertools.accumulate((letter == "(") - (letter == ")") for letter in text))
    return _bare(text[1:-1]) if len(text) > 2 and all(depths[:-1]) else text
