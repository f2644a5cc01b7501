"""Makes up a launch that is quick to emulate, yet fills a compute unit and brings each loop to its steady state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ckdsl.errors import ArgumentError
from ckdsl.explain.work import is_innermost
from ckdsl.ir import opcodes
from ckdsl.ir.host import OPERATIONS, Expr, Number, evaluate, names_in
from ckdsl.ir.nodes import Function, Value
from ckdsl.ir.ops import For, Param, ProgramId, TensorAccess
from ckdsl.ir.rewrite import ties
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import Data, round_up
from ckdsl.ir.variants import VECTOR_BYTES, size_divisors
from ckdsl.runtime.kernel import Kernel
from ckdsl.runtime.shapes import Sizes
from ckdsl.targets import TARGETS

ITERATIONS, OUTER_ITERATIONS = 16, 2
# Along each of up to two axes. With fewer, too few programs share each operand, and memory looks like the limit.
TILES = 8
_MOST_DOUBLINGS = 12


class NeedsData(ArgumentError):
    """Only the user knows what an array should hold."""


def arguments_for(kernel: Kernel, given: Mapping[str, Number] = {}) -> dict[str, Any]:
    """Keywords for a call of the kernel. Unless the `given` sizes forbid it, the call takes this very build."""
    used = kernel.resources
    resident = TARGETS[kernel.arch].resident(used.registers, used.shared_bytes, used.waves)
    signature, variant, random = kernel.function.signature, kernel.variant, np.random.default_rng(0)
    numbers = Sizes(_Chooser(kernel, given).numbers(resident))
    arrays = {name: _array(x, numbers, variant[name], random) for name, x in signature.tensors.items()}
    # A helper's argument goes by its short name, unless it was bound.
    names = {name: name if name in {*kernel.present, *signature.sizes} else _short(name) for name in numbers | arrays}
    return {**{names[name]: value for name, value in (numbers | arrays).items()}, **given}


class _Chooser:
    """Each size starts at one tile, and grows only if the grid or a loop needs it to."""

    def __init__(self, kernel: Kernel, given: Mapping[str, Number]) -> None:
        self._function, signature = kernel.function, kernel.function.signature
        self._tiles, divisors = _tile_lengths(kernel.function), size_divisors(signature, kernel.variant)
        counts = [name for name, x in signature.scalars.items() if x.default is None and x.dtype.is_integer]
        self._grains = {
            name: math.lcm(self._tiles.get(name, 1), divisors.get(name, 1))
            for name in [*signature.sizes, *counts]
            if _short(name) not in given
        }
        self._numbers: dict[str, Any] = {
            name: x.dtype.numpy.type(1).item() if x.default is None else x.default
            for name, x in signature.scalars.items()
        } | self._grains
        for name in (name for name in [*signature.sizes, *signature.scalars] if _short(name) in given):
            self._numbers[name] = given[_short(name)]

    def numbers(self, resident: int) -> dict[str, Number]:
        signature = self._function.signature
        product: Expr = 1
        for count in signature.grid:
            product = ("mul", product, count)
        programs = max(TILES ** min(len(names_in(product) & self._tiles.keys()), 2), resident)
        goals = [(product, programs), *_loop_goals(self._function)]
        for expr, goal in goals:
            self._grow(expr, goal)
        # A size that bounds no loop, such as a bias's width, most likely has to cover those that do.
        longest = max((self._numbers[name] for name in self._tiles), default=1)
        idle = self._tiles.keys() - set().union(*(names_in(expr) for expr, _ in goals))
        self._numbers = self._raised(idle, longest)
        for condition in (x.condition for x in signature.requirements if not self.value(x.condition, self._numbers)):
            names = names_in(condition)
            self._numbers = self._raised(names, max((self._numbers[name] for name in names), default=1))
        return self._numbers

    def _grow(self, expr: Expr, goal: int) -> None:
        """Raises its sizes together, no further than brings it nearer to the goal. Those cut into tiles go first."""
        free = names_in(expr) & self._grains.keys()
        for names in filter(None, (free & self._tiles.keys(), free - self._tiles.keys())):
            least = min(self._grains[name] for name in names)
            tries = [self._raised(names, least << doublings) for doublings in range(_MOST_DOUBLINGS)]
            self._numbers = max(tries, key=lambda numbers: min(self.value(expr, numbers), goal))
            if self.value(expr, self._numbers) > 1:
                return

    def _raised(self, names: set[str], least: int) -> dict[str, Any]:
        free = names & self._grains.keys()
        return self._numbers | {name: round_up(max(self._numbers[name], least), self._grains[name]) for name in free}

    @staticmethod
    def value(expr: Expr, numbers: Mapping[str, Number]) -> Any:
        with contextlib.suppress(ZeroDivisionError):
            return evaluate(expr, numbers)
        return 0


def _tile_lengths(function: Function) -> dict[str, int]:
    """The longest tile along each size that is cut into tiles."""
    found: dict[str, int] = {}
    for op in function.body.find(TensorAccess):
        for extent, index in zip(op.tensor.shape, op.indices, strict=True):
            if len(names := names_in(extent)) == 1 and (index.dim is not None or index.gathers):
                length, (name,) = 1 if index.dim is None else op.tile.shape[index.dim] * abs(index.step), names
                # An extent such as N // 32 needs a larger N. One such as N + 1 is a list of bounds, and needs none.
                sizes = (length << doublings for doublings in range(_MOST_DOUBLINGS))
                fitting = (n for n in sizes if (x := _Chooser.value(extent, {name: n})) and x % length == 0)
                if size := next(fitting, None):
                    found[name] = max(found.get(name, 1), size)
    return found


def _loop_goals(function: Function) -> Sequence[tuple[Expr, int]]:
    """Each loop's iterations in a program from the middle of the grid, and how many it should have."""

    @cache
    def expression(value: Value) -> Expr:
        op = value.op
        if value.constant is not None:
            return value.constant  # type: ignore[no-any-return]
        if isinstance(op, Param):
            return op.name
        if isinstance(op, TensorAccess):
            message = f"no launch can be made up, as the length of a loop depends on the data in '{op.tensor.name}'"
            raise NeedsData(message, op.span)
        if isinstance(op, ProgramId) or (isinstance(op, For) and value is op.body.args[0]):
            return "floordiv", expression(op.operands[0]), 2
        if op.blocks:  # what a loop starts with, or a branch's last side gives
            return expression(ties(value)[2])
        operands = [expression(operand) for operand in op.operands]
        return (op.code, *operands) if op.code in OPERATIONS else operands[0] if operands else 0

    loops = function.body.find(For)
    return [(expression(x.operands[0]), ITERATIONS if is_innermost(x) else OUTER_ITERATIONS) for x in loops]


def _array(tensor: Tensor, sizes: Sizes, dense_axis: int | None, random: np.random.Generator) -> Data:
    """Laid out as the build assumes. Integers are zeros, which any index may be."""
    shape, dtype = list(sizes.shape_of(tensor)), tensor.dtype
    axis = len(shape) - 1 if dense_axis is None else dense_axis
    length = shape.pop(axis) if shape else 1
    skip = int(dense_axis is None)  # an array that is not aligned is general
    stored = (*shape, round_up(length + skip, VECTOR_BYTES // dtype.size))
    try:
        if dtype.is_float and tensor.role != "out":
            array = opcodes.cast(random.standard_normal(stored, np.float32), dtype)
        else:
            array = np.zeros(stored, dtype.numpy)
    except (MemoryError, ValueError):
        raise ArgumentError(f"there is no memory for '{tensor.name}'", tensor.span) from None
    rows = array[..., skip : skip + length]
    return np.moveaxis(rows, -1, axis) if tensor.shape else rows.reshape(())


def _short(name: str) -> str:
    return name.rpartition(".")[2]
