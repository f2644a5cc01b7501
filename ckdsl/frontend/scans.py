"""The built-ins that scan or count along a tile. A scan's combiner is traced once, on scalars."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ckdsl.frontend import limits
from ckdsl.frontend.builtins import axis_of, builtin
from ckdsl.frontend.objects import Object, describe
from ckdsl.frontend.rules import common_shape
from ckdsl.frontend.views import Views
from ckdsl.ir.nodes import Block, Op, Value
from ckdsl.ir.ops import Elementwise, Histogram, Scan, Step
from ckdsl.ir.types import BOOL, F32, I32, Type


@builtin("scan", takes_function=2)
def _scan(
    views: Views, combine: Callable[..., Object], x: Object, axis: Object = -1, reverse: Object = False
) -> Object:
    rules, b = views.rules, views.builder
    tiles = [rules.value(views.used(item), "scan") for item in (x if isinstance(x, tuple) else (x,))]
    if not tiles or (shape := common_shape([tile.shape for tile in tiles])) is None:
        raise views.error(
            f"scan needs tiles that broadcast together, not {', '.join(str(t.type) for t in tiles) or 'none'}"
        )
    if not isinstance(reverse, bool):
        raise views.error(f"reverse must be true or false, not {describe(reverse)}")
    along, tiles = axis_of(views, axis, len(shape)), [b.broadcast(tile, shape) for tile in tiles]
    left, right = (tuple(Value(Type(tile.dtype), Op([])) for tile in tiles) for _ in range(2))
    with b.inside(Block()) as traced:
        given = combine(left, right) if isinstance(x, tuple) else (combine(*left, *right),)
        if not isinstance(given, tuple) or len(given) != len(tiles):
            raise views.error(f"scan's combine must give a tuple of {len(tiles)}, not {describe(given)}")
        pairs = zip(map(views.used, given), tiles, strict=True)
        traced.yields = [rules.exactly(thing, tile.dtype, "the result of scan's combine") for thing, tile in pairs]
    scalars, steps, outputs = _numbered(views, traced, [*left, *right])
    scans = (Scan([*tiles, *scalars], along, steps, outputs, index, reverse) for index in range(len(tiles)))
    results = tuple(b.value(scan, tile.type) for scan, tile in zip(scans, tiles, strict=True))
    return results if isinstance(x, tuple) else results[0]


def _numbered(
    views: Views, traced: Block, arguments: list[Value]
) -> tuple[list[Value], tuple[Step, ...], tuple[int, ...]]:
    """The combiner as a `Scan` has it. What does not depend on its arguments is computed once, before the scan."""
    varying, own = set(arguments), []
    for op in traced.ops:
        if varying.isdisjoint(op.inputs()) and op.effect != "writes":
            views.builder.block.ops.append(op)
        elif isinstance(op, Elementwise) and not op.result.shape:
            varying.add(op.result)
            own.append(op)
        else:
            with views.builder.located(op.span):
                raise views.error(_ONLY_ARITHMETIC)
    used = [*(operand for op in own for operand in op.operands), *traced.yields]
    scalars = [value for value in dict.fromkeys(used) if value not in varying]
    if any(value.shape for value in scalars):
        raise views.error(_ONLY_ARITHMETIC)
    numbers = {value: number for number, value in enumerate([*arguments, *scalars, *(op.result for op in own)])}
    steps = tuple(Step(op.code, op.result.dtype, tuple(numbers[x] for x in op.operands)) for op in own)
    return scalars, steps, tuple(numbers[value] for value in traced.yields)


_ONLY_ARITHMETIC = "scan's combine works on single elements, so it may hold only arithmetic and where() on scalars"


@builtin("cumsum", "cumprod", "cummax")
def _cumulative(name: str, views: Views, x: Object, axis: Object = -1, reverse: Object = False) -> Object:
    value, b = views.rules.value(x, name), views.builder
    wide = b.cast(value, F32 if value.dtype.is_float else I32 if value.dtype.size < 4 else value.dtype)
    code = {"cumsum": "add", "cumprod": "mul", "cummax": "maximum"}[name]
    result = _scan(views, partial(b.apply, code), wide, axis, reverse)
    return views.rules.cast(result, value.dtype) if value.dtype.is_float or name == "cummax" else result


@builtin("histogram")
def _histogram(views: Views, x: Object, bins: Object) -> Object:
    value, count = views.rules.value(x, "histogram"), views.rules.integer(bins, "the number of bins")
    if not 1 <= count <= limits.HISTOGRAM_BINS:
        raise views.error(f"a histogram has from 1 to {limits.HISTOGRAM_BINS} bins, not {count}")
    value = views.builder.cast(value, I32) if value.dtype is BOOL else value
    value = views.rules.index(value, "what histogram counts", outside=-1)
    return views.builder.value(Histogram([views.builder.broadcast(value, value.shape or (1,))]), Type(I32, (count,)))
