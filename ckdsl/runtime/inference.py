"""Infers a kernel's constants from the types and shapes of a call's arrays."""

from __future__ import annotations

from collections.abc import Mapping

from ckdsl.errors import ArgumentError
from ckdsl.frontend import syntax
from ckdsl.ir.host import Expr, names_in, solve
from ckdsl.ir.types import E2M1, FROM_NUMPY, U8
from ckdsl.runtime.arrays import Array
from ckdsl.runtime.symbols import concrete

_OPERATORS = {"+": "add", "-": "sub", "*": "mul"}


def infer_constants(
    kernel: syntax.Kernel, arrays: Mapping[str, Array], given: Mapping[str, object]
) -> dict[str, object]:
    """The given constants, and those that the arrays' types and shapes determine."""
    found: dict[str, tuple[object, str]] = {}

    def record(constant: str, value: object, parameter: syntax.Parameter) -> None:
        first, origin = found.setdefault(constant, (value, parameter.name))
        if first != value:
            raise ArgumentError(
                f"{constant} is {first} in '{origin}', but {value} in '{parameter.name}'", parameter.span
            )

    unknown = {constant.name for constant in kernel.constants} - set(given)
    for parameter in [*kernel.parameters, *kernel.outputs]:
        name = parameter.name
        if (array := arrays.get(name)) is None or parameter.dimensions is None:
            continue
        if len(array.shape) != len(parameter.dimensions):
            axes = ", ".join(node.text for node in parameter.dimensions)
            raise ArgumentError(f"'{name}' must have the axes [{axes}], but its shape is {array.shape}", parameter.span)
        shape = array.shape
        if array.dtype == U8.numpy and shape and _is_packed(kernel, parameter, given):
            shape = (*shape[:-1], 2 * shape[-1])
        elif isinstance(parameter.dtype, syntax.Name) and parameter.dtype.name in unknown:
            if array.dtype not in FROM_NUMPY:
                types = ", ".join(map(str, FROM_NUMPY))
                raise ArgumentError(f"'{name}' is {array.dtype}; a kernel takes {types}", parameter.span)
            record(parameter.dtype.name, FROM_NUMPY[array.dtype], parameter)
        for node, extent in zip(parameter.dimensions, shape, strict=True):
            expr = _simple_expression(node)
            if expr is not None and names_in(expr) <= unknown:
                values: dict[str, int] = {}
                for constant in solve([(expr, extent, None)], values):
                    record(constant, concrete(values[constant]), parameter)
    return {**{constant: value for constant, (value, _) in found.items()}, **given}


def _is_packed(kernel: syntax.Kernel, parameter: syntax.Parameter, given: Mapping[str, object]) -> bool:
    """Whether its type is e2m1, which its bytes do not show."""
    name = parameter.dtype.text if parameter.dtype else ""
    defaults = {constant.name: constant.default.text for constant in kernel.constants if constant.default}
    return str({**defaults, **given}.get(name, name)) == E2M1.name


def implying_tensors(kernel: syntax.Kernel, constant: str) -> list[str]:
    """Those from which `infer_constants` learns the constant."""

    def implies(node: syntax.Node | None) -> bool:
        return node is not None and (expr := _simple_expression(node)) is not None and names_in(expr) == {constant}

    tensors = [parameter for parameter in [*kernel.parameters, *kernel.outputs] if parameter.dimensions is not None]
    return [tensor.name for tensor in tensors if any(map(implies, [tensor.dtype, *(tensor.dimensions or [])]))]


def _simple_expression(node: syntax.Node) -> Expr | None:
    if isinstance(node, syntax.Name):
        return node.name
    if isinstance(node, syntax.Literal) and isinstance(node.value, int):
        return node.value
    if isinstance(node, syntax.Binary) and node.operator in _OPERATORS:
        left, right = _simple_expression(node.left), _simple_expression(node.right)
        return None if left is None or right is None else (_OPERATORS[node.operator], left, right)
    return None
