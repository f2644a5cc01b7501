"""Checks one step's arguments against its kernel's signature, and works out its sizes, its grid and its outputs."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError, Span, did_you_mean
from ckdsl.frontend.rules import fits
from ckdsl.ir.host import Number, evaluate, names_in
from ckdsl.ir.signature import Signature, Tensor
from ckdsl.ir.types import BOOL, F32, I32, DType
from ckdsl.runtime.aliasing import overlaps_itself
from ckdsl.runtime.arrays import Array, c_strides
from ckdsl.runtime.calls import OPTIONS, Call, Declaration
from ckdsl.runtime.plan import Buffer, Step, View
from ckdsl.runtime.shapes import LONGEST_AXIS, Declared, Sizes
from ckdsl.runtime.specialization import Specialization
from ckdsl.runtime.symbols import concrete

I32_MAX = 2**31 - 1
LARGEST_F32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Launch:
    """A step that has passed its checks. Its arguments go by the signature's names."""

    specialization: Specialization
    views: dict[str, View]
    numbers: dict[str, Number]  # sizes and scalars
    programs: int


def bind(specialization: Specialization, step: Step, call: Call, buffers: dict[str, Buffer]) -> Launch:
    """Adds to `buffers` the outputs that the step leaves out, and a word for each tensor that it gives as a number."""
    signature, span = specialization.signature, specialization.span
    keys = _argument_keys(signature, call.declaration, call.present)
    for name in call.values.keys() & call.declaration.parameters.keys() - keys.keys():
        kind = "output" if name in call.declaration.outputs else "parameter"
        message = f"'{name}' is passed, but with these constants the kernel has no such {kind}"
        raise ArgumentError(message, call.declaration.parameters[name])
    sizes = Sizes(
        {name: _number(name, call.values[name], I32, span) for name in signature.sizes if name in call.values}
    )
    for name, scalar in signature.scalars.items():
        if (value := call.values.get(keys[name], scalar.default)) is None:
            raise _missing(name, scalar.span)
        sizes[name] = _number(name, value, scalar.dtype, scalar.span)

    views: dict[str, Any] = {}
    declared = []
    for name, tensor in signature.tensors.items():
        if (key := keys[name]) in call.arrays:
            _check_array(tensor, call.arrays[key])
            views[name] = step.arguments[key]
            declared.append(Declared.of(tensor, call.arrays[key].shape))
        elif key not in call.values:
            if tensor.role != "out":
                raise _missing(name, tensor.span)
        elif tensor.shape or tensor.writable:
            kind = type(concrete(call.values[key])).__name__
            raise ArgumentError(f"'{name}' must be an array, not {kind}", tensor.span)
        else:  # a fill, since an upload would make the host wait
            buffers[key] = Buffer(tensor.dtype, (), _number(name, call.values[key], tensor.dtype, tensor.span))
            views[name] = View.whole(key, tensor.dtype, ())
    _check_sizes(signature, sizes, declared, span)
    for name, tensor in signature.tensors.items():
        if name not in views:
            buffers[name] = Buffer(tensor.dtype, sizes.shape_of(tensor))
            views[name] = View.whole(name, tensor.dtype, buffers[name].shape)
    grid = [sizes.compute(count, span) for count in signature.grid]
    if math.prod(grid) > I32_MAX:
        raise ArgumentError(f"a grid of {' x '.join(map(str, grid))} is over the limit of 2**31 - 1 programs", span)
    return Launch(specialization, views, sizes, math.prod(grid))


def example_arrays(signature: Signature, call: Call, present: Collection[str]) -> dict[str, Array]:
    """The call's arrays, and a contiguous placeholder for each other tensor whose shape follows from them."""
    keys, tensors = _argument_keys(signature, call.declaration, present), signature.tensors
    arrays = {name: call.arrays[keys[name]] for name in tensors if keys[name] in call.arrays}
    numbers = {name: scalar.default for name, scalar in signature.scalars.items()} | call.values
    sizes = Sizes({name: value for name, value in numbers.items() if isinstance(value, Integral)})
    sizes.learn(Declared.of(tensors[name], x.shape) for name, x in arrays.items())
    for name, tensor in tensors.items():
        if name not in arrays and all(names_in(expr) <= sizes.keys() for expr in tensor.shape):
            shape = sizes.shape_of(tensor)
            arrays[name] = Array(tensor.dtype.numpy, shape, c_strides(shape), 0, None, True, None)
    return arrays


def _argument_keys(signature: Signature, declaration: Declaration, present: Collection[str]) -> dict[str, str]:
    """The name under which a call passes each argument. A helper's may come as `doc`, or bound, as `MASK.doc`."""
    names = [*signature.tensors, *signature.scalars]

    def key(name: str) -> str:
        short = name.rpartition(".")[2]
        if short == name or (short in present and short not in names):
            return short
        bound = sorted(other for other in present if other.endswith(f".{short}"))
        return bound[0] if bound and name not in bound else name

    keys = {name: key(name) for name in names}
    known = {*keys.values(), *signature.sizes}
    for name in sorted(name for name in present if name not in known and "." not in name):
        hint = did_you_mean(name, {*known, *declaration.constants, *declaration.parameters, *OPTIONS} - {name})
        raise ArgumentError(f"the kernel has no parameter or constant '{name}'{hint}", declaration.span)
    return keys


def _check_sizes(signature: Signature, sizes: Sizes, arrays: list[Declared], span: Span | None) -> None:
    sizes.learn(arrays)
    for name in signature.sizes:
        if name not in sizes:
            raise ArgumentError(f"no argument determines the size {name}; pass it, as in {name}=64", span)
        if sizes[name] < 0:
            origin = sizes.origins.get(name)
            cause = f"the shape of '{origin.name}'" if origin else "this call"
            message = f"{cause} would make the size {name} negative ({sizes[name]})"
            raise ArgumentError(message, origin.span if origin else span)
    for array in arrays:
        sizes.check(array)
    for requirement in signature.requirements:
        try:
            holds = evaluate(requirement.condition, sizes)
        except ZeroDivisionError:
            holds = False
        if not holds:
            values = sizes.values_in(requirement.condition)
            raise ArgumentError(f"requirement not met: {requirement.message} ({values})", requirement.span)


def _check_array(tensor: Tensor, array: Array) -> None:
    problem = None
    if array.dtype != tensor.dtype.numpy:
        problem = f"must be {tensor.dtype} ({tensor.dtype.numpy}), not {array.dtype}"
        problem += "" if tensor.packed is None else "; each byte holds two e2m1, the low half first"
    elif any(extent > LONGEST_AXIS for extent in array.shape):
        problem = f"has the shape {array.shape}, and no axis may be longer than 2**31 - 2**21"
    elif tensor.writable and not array.writable:
        problem = "is written, but the array is read-only"
    elif tensor.writable and overlaps_itself(array):
        problem = f"is written, but its elements overlap each other (strides {array.strides})"
    if problem:
        raise ArgumentError(f"'{tensor.name}' {problem}", tensor.span)


def _missing(name: str, span: Span | None) -> ArgumentError:
    short = name.rpartition(".")[2]
    hint = "" if short == name else f"; bind it to the function with .bind({short}=...), or pass it by keyword"
    return ArgumentError(f"the argument '{short}' is missing{hint}", span)


def _number(name: str, value: Any, dtype: DType, span: Span | None) -> Any:
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if not isinstance(value, Real):
        hint = f"; to pass a tensor with no axes, declare it {dtype}[]" if hasattr(value, "__dlpack__") else ""
        raise ArgumentError(f"'{name}' must be a number ({dtype}), not {type(value).__name__}{hint}", span)
    number: Any = value
    if dtype is BOOL and number in (0, 1):
        return bool(number)
    if isinstance(value, Integral) and abs(number) >= 2**128:
        raise ArgumentError(f"'{name}' must be {dtype}, and this integer is far too large", span)
    # Arithmetic converts here, as int() and float() would pin a symbol to its value.
    if dtype is F32 and abs(number) <= LARGEST_F32:
        return number * 1.0
    if not fits(number if isinstance(value, Integral) else float(number), dtype):
        raise ArgumentError(f"'{name}' must be {dtype}, which cannot hold {number}", span)
    return float(number) if dtype.is_float else number + 0
