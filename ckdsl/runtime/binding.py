"""Checks a call's arguments against a signature, and works out its sizes, its grid and its outputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError, Span, did_you_mean
from ckdsl.frontend.rules import fits
from ckdsl.ir.host import Expr, Number, names_in, show
from ckdsl.ir.signature import Signature, Tensor
from ckdsl.ir.types import BOOL, F32, I32, DType, Shape
from ckdsl.runtime.arrays import Array, c_strides, describe
from ckdsl.runtime.calls import OPTIONS, Call
from ckdsl.runtime.overlap import byte_range, overlap, overlaps_itself
from ckdsl.runtime.queues import allocate, is_tracing
from ckdsl.runtime.sizes import evaluate, solve
from ckdsl.runtime.tracing import plain

I32_MAX = 2**31 - 1
LONGEST_AXIS = 2**31 - 2**21  # so that a tile that starts inside an axis ends within i32
LARGEST_F32 = float(np.finfo(np.float32).max)
REMEMBERED = 1024


@dataclass(slots=True)
class Geometry:
    """All that follows from the types, shapes and strides of a call."""

    sizes: dict[str, Number]
    cells: int
    missing: dict[str, Shape]  # the outputs to allocate


@dataclass(slots=True)
class Bound:
    geometry: Geometry
    arrays: dict[str, Array]
    numbers: dict[str, Number]  # sizes and scalars
    outputs: list[Any]
    words: dict[str, Number] = field(default_factory=dict)  # numbers given for GPU tensors, to be written there first


def remember(memo: dict[Any, Any], key: Hashable, value: Any) -> Any:
    """Stores a value in a memo that is emptied when it is full."""
    if len(memo) >= REMEMBERED:
        memo.clear()
    memo[key] = value
    return value


class Binder:
    def __init__(self, signature: Signature, extra: Collection[str], keywords: Collection[str], span: Span | None):
        """`extra` holds the names that the calls pass besides the kernel's required parameters.

        `keywords` holds all that the kernel declares, to suggest in place of a misspelt one.
        """
        self.signature, self.span = signature, span
        self._keywords, self._extra = keywords, extra
        self._keys = {name: self._key(name) for name in [*signature.tensors, *signature.scalars]}
        self.written = [name for name, tensor in signature.tensors.items() if tensor.writable]
        self._outputs = [name for name, tensor in signature.tensors.items() if tensor.role == "out"]
        self._given_sizes = [name for name in signature.sizes if name in extra]
        self._check_names()

    def _key(self, name: str) -> str:
        """The name under which a call passes an argument. A hidden one may come by keyword or from a binding."""
        short = name.rpartition(".")[2]
        is_the_kernels = short in self.signature.tensors or short in self.signature.scalars
        if short == name or (short in self._extra and not is_the_kernels):
            return short
        bound = sorted(key for key in self._extra if key.endswith(f".{short}"))
        return bound[0] if bound and name not in bound else name

    def _check_names(self) -> None:
        known = {*self._keys.values(), *self.signature.sizes}
        for name in sorted(self._extra):
            if name not in known and "." not in name:
                hint = did_you_mean(name, {*known, *self._keywords, *OPTIONS} - {name})
                raise ArgumentError(f"the kernel has no parameter or constant '{name}'{hint}", self.span)

    def given_arrays(self, call: Call) -> dict[str, Array]:
        return {name: call.arrays[key] for name, key in self._keys.items() if key in call.arrays}

    def example_arrays(self, call: Call) -> dict[str, Array]:
        """The call's arrays, and a contiguous stand-in for each other tensor whose shape follows from them."""
        arrays = self.given_arrays(call)
        numbers = {name: scalar.default for name, scalar in self.signature.scalars.items()} | dict(call.values)
        known = self._solve(arrays, {name: x for name, x in numbers.items() if isinstance(x, int)})[0]
        for name, tensor in self.signature.tensors.items():
            if name not in arrays and all(names_in(expr) <= known.keys() for expr in tensor.shape):
                shape = shape_of(tensor, known)
                arrays[name] = Array(tensor.dtype.numpy, shape, c_strides(shape), 0, None, True, None)
        return arrays

    def bind(self, call: Call) -> Bound:
        numbers = self._numbers(call)
        arrays, words = self._arrays(call)
        geometry = self._geometry(arrays, numbers)
        if not is_tracing():
            self._check_overlap(arrays)
        outputs = []
        for name in self._outputs:
            if name in geometry.missing:
                made, arrays[name] = self._allocate(self.signature.tensors[name], geometry.missing[name], call)
                outputs.append(made)
            else:
                outputs.append(call.values[name])
        return Bound(geometry, arrays, numbers | geometry.sizes, outputs, words)

    def _allocate(self, tensor: Tensor, shape: Shape, call: Call) -> tuple[Any, Array]:
        try:
            return allocate(
                np.empty(0) if call.example is None else call.example, shape, tensor.dtype.numpy, call.stream
            )
        except (MemoryError, ValueError):
            raise ArgumentError(f"there is no memory for '{tensor.name}', of shape {shape}", tensor.span) from None

    def _numbers(self, call: Call) -> dict[str, Number]:
        numbers = {}
        for name, scalar in self.signature.scalars.items():
            value = call.values.get(self._keys[name], scalar.default)
            if value is None:
                raise _missing(name, scalar.span)
            numbers[name] = _number(name, value, scalar.dtype, scalar.span)
        for name in self._given_sizes:
            numbers[name] = _number(name, call.values[name], I32, self.span)
        return numbers

    def _arrays(self, call: Call) -> tuple[dict[str, Array], dict[str, Number]]:
        arrays, words = {}, {}
        for name, tensor in self.signature.tensors.items():
            key = self._keys[name]
            if key in call.arrays:
                arrays[name] = call.arrays[key]
            elif key not in call.values:
                if tensor.role != "out":
                    raise _missing(name, tensor.span)
            elif tensor.shape or tensor.writable:
                raise ArgumentError(f"'{name}' must be an array, not {type(call.values[key]).__name__}", tensor.span)
            else:
                number = _number(name, call.values[key], tensor.dtype, tensor.span)
                if call.gpu is None:
                    arrays[name] = describe(np.array(number, tensor.dtype.numpy))
                else:  # an upload would make the host wait
                    arrays[name], words[name] = self._allocate(tensor, (), call)[1], plain(number)
        return arrays, words

    def _geometry(self, arrays: Mapping[str, Array], given: Mapping[str, Number]) -> Geometry:
        tensors = self.signature.tensors
        for name, array in arrays.items():
            _check_array(tensors[name], array)
        numbers, origins = self._solve(arrays, given)
        self._check_sizes(numbers, origins)
        for name, array in arrays.items():
            for axis, (expr, extent) in enumerate(zip(tensors[name].shape, array.shape, strict=True)):
                if (expected := _compute(expr, numbers, tensors[name].span)) != extent:
                    should = expected if isinstance(expr, int) else f"{show(expr)} = {expected}"
                    message = f"'{name}' has the shape {array.shape}, but its axis {axis} should be {should}"
                    error = ArgumentError(message, tensors[name].span)
                    error.notes += [f"{size} comes from '{origins[size]}'" for size in names_in(expr) & origins.keys()]
                    raise error
        self._check_requirements(numbers)
        missing = {name: shape_of(tensors[name], numbers) for name in self._outputs if name not in arrays}
        grid = [_compute(count, numbers, self.span) for count in self.signature.grid]
        if math.prod(grid) > I32_MAX:
            raise ArgumentError(
                f"a grid of {' x '.join(map(str, grid))} is over the limit of 2**31 - 1 cells", self.span
            )
        sizes = {name: numbers[name] for name in self.signature.sizes}
        return Geometry(sizes, math.prod(grid), missing)

    def _solve(
        self, arrays: Mapping[str, Array], given: Mapping[str, Number]
    ) -> tuple[dict[str, Number], dict[str, str]]:
        """The numbers that follow, and for each size that was solved the tensor that it came from."""
        tensors, numbers, origins = self.signature.tensors, dict(given), {}
        equations = [
            (tensors[name], expr, extent)
            for name, array in arrays.items()
            for expr, extent in zip(tensors[name].shape, array.shape, strict=True)
        ]
        equations.sort(key=lambda equation: not isinstance(equation[1], str))
        known = -1
        while known < len(numbers):
            known = len(numbers)
            for tensor, expr, extent in equations:
                try:
                    solution = solve(expr, extent, numbers)
                except ZeroDivisionError:
                    continue  # reported when the dimension is checked
                if solution:
                    numbers[solution[0]], origins[solution[0]] = solution[1], tensor.name
        return numbers, origins

    def _check_sizes(self, numbers: Mapping[str, Number], origins: Mapping[str, str]) -> None:
        tensors = self.signature.tensors
        for name in self.signature.sizes:
            if name not in numbers:
                raise ArgumentError(f"no argument determines the size {name}; pass it, as in {name}=64", self.span)
            if numbers[name] < 0:
                cause = f"the shape of '{origins[name]}' would make" if name in origins else "this call would make"
                span = tensors[origins[name]].span if name in origins else self.span
                raise ArgumentError(f"{cause} the size {name} negative ({numbers[name]})", span)

    def _check_requirements(self, numbers: Mapping[str, Number]) -> None:
        for requirement in self.signature.requirements:
            try:
                holds = evaluate(requirement.condition, numbers)
            except ZeroDivisionError:
                holds = False
            if not holds:
                values = _values(names_in(requirement.condition), numbers)
                raise ArgumentError(f"requirement not met: {requirement.message} ({values})", requirement.span)

    def _check_overlap(self, arrays: Mapping[str, Array]) -> None:
        written = [name for name in self.written if name in arrays]
        spans = {name: [x.address + end for end in byte_range(x)] for name, x in arrays.items()} if written else {}
        for name in written:
            start, end = spans[name]
            for other, (low, high) in spans.items():
                if other != name and start < high and low < end and overlap(arrays[name], arrays[other]):
                    raise ArgumentError(
                        f"'{name}' is written, and shares memory with '{other}'; pass a copy of one of them",
                        self.signature.tensors[name].span,
                    )


def _check_array(tensor: Tensor, array: Array) -> None:
    problem = None
    if array.dtype != tensor.dtype.numpy:
        problem = f"must be {tensor.dtype} ({tensor.dtype.numpy}), not {array.dtype}"
    elif len(array.shape) != len(tensor.shape):
        problem = f"must have the axes [{', '.join(map(show, tensor.shape))}], but its shape is {array.shape}"
    elif any(extent > LONGEST_AXIS for extent in array.shape):
        problem = f"has the shape {array.shape}, and no axis may be longer than 2**31 - 2**21"
    elif tensor.writable and not array.writable:
        problem = "is written, but the array is read-only"
    elif tensor.writable and overlaps_itself(array):
        problem = f"is written, but its elements overlap each other (strides {array.strides})"
    if problem:
        raise ArgumentError(f"'{tensor.name}' {problem}", tensor.span)


def shape_of(tensor: Tensor, numbers: Mapping[str, Number]) -> Shape:
    shape = tuple(_compute(expr, numbers, tensor.span) + 0 for expr in tensor.shape)
    if not all(0 <= extent <= LONGEST_AXIS for extent in shape):
        raise ArgumentError(
            f"'{tensor.name}' would have the shape {shape}; axes run from 0 to 2**31 - 2**21", tensor.span
        )
    return shape


def _compute(expr: Expr, numbers: Mapping[str, Number], span: Span | None) -> Any:
    try:
        return evaluate(expr, numbers)
    except ZeroDivisionError:
        raise ArgumentError(f"{show(expr)} divides by zero ({_values(names_in(expr), numbers)})", span) from None


def _values(names: Iterable[str], numbers: Mapping[str, Number]) -> str:
    return ", ".join(f"{name} = {numbers[name]}" for name in sorted(names))


def _missing(name: str, span: Span | None) -> ArgumentError:
    short = name.rpartition(".")[2]
    hint = "" if short == name else f"; bind it to the function with .bind({short}=...), or pass it by keyword"
    return ArgumentError(f"the argument '{short}' is missing{hint}", span)


def _number(name: str, value: object, dtype: DType, span: Span | None) -> Number:
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if not isinstance(value, int | float):
        hint = f"; to pass a tensor with no axes, declare it {dtype}[]" if hasattr(value, "__dlpack__") else ""
        raise ArgumentError(f"'{name}' must be a number ({dtype}), not {type(value).__name__}{hint}", span)
    if dtype is BOOL and value in (0, 1):
        return bool(value)
    if isinstance(value, int) and value.bit_length() > 128:
        raise ArgumentError(f"'{name}' must be {dtype}, and this integer is far too large", span)
    # Arithmetic converts here, as int() and float() would tie a trace to this one value.
    if dtype is F32 and abs(value) <= LARGEST_F32:
        return value * 1.0
    if not fits(value, dtype):
        raise ArgumentError(f"'{name}' must be {dtype}, which cannot hold {value}", span)
    return float(value) if dtype.is_float else value + 0
