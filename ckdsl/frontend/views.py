"""Indexing: cutting views from tensors and tiles, and reading and writing through them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ckdsl.frontend import packed
from ckdsl.frontend.objects import Axis, Dim, Nothing, Object, View, describe
from ckdsl.frontend.rules import Rules, common_shape
from ckdsl.ir import affine
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Atomic, Index
from ckdsl.ir.signature import Tensor
from ckdsl.ir.types import BOOL, I32, Shape, cdiv

# Where a slice starts when its 64-bit start does not fit in i32: so far below zero that all of it is outside.
FAR_OUTSIDE = -(2**30)


@dataclass(frozen=True)
class Cut:
    """`start:stop:step`"""

    start: Object = None
    stop: Object = None
    step: Object = None


Key: TypeAlias = "Cut | Object"
ALL = Cut()


class Views:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.builder = rules.builder
        self.error = rules.error

    def of(self, source: Tensor | Value) -> View:
        zero = self.builder.const(0)
        packed = source.packed if isinstance(source, Tensor) else None
        extents = [self.builder.host(x) for x in (source.shape if packed is None else (*source.shape[:-1], packed))]
        axes = tuple(Axis(zero, zero, extent, extent, 1) for extent in extents)
        dims = tuple(Dim("slice", axis, extent.constant) for axis, extent in enumerate(extents))
        return View(source, axes, dims, whole=isinstance(source, Tensor))

    def shape(self, view: View) -> tuple[int | Value, ...]:
        return tuple(self._length(view.axes[dim.index]) if dim.extent is None else dim.extent for dim in view.dims)

    def _length(self, axis: Axis) -> Value:
        assert axis.stop is not None
        return self.rules.count(axis.start, axis.stop, self.builder.const(axis.step))

    # Cutting.

    def subscript(self, base: View | Value, keys: Sequence[Key]) -> View:
        view = base if isinstance(base, View) else self.of(base)
        axes, remaining = list(view.axes), iter(view.dims)
        dims: list[Dim | None] = []  # None marks the place of an integer tile
        gathered: list[int] = []
        expanded = self._expand(base, len(view.dims), keys)
        has_gather = any(dim.kind == "gather" for dim in view.dims)
        for key in expanded:
            dim = Dim("new", 0, 1) if key is None else next(remaining)
            if key is None or key == ALL:
                dims.append(dim)
            elif dim.kind != "slice" or (has_gather and isinstance(key, Value) and key.shape):
                return self.subscript(self.load(view), keys)
            elif isinstance(key, Cut):
                axes[dim.index] = self._slice(axes[dim.index], dim.extent, key)
                dims.append(Dim("slice", dim.index, _static_extent(axes[dim.index])))
            else:
                axes[dim.index] = self._pick(view, axes[dim.index], dim.extent, key)
                if axes[dim.index].start.shape:
                    gathered.append(dim.index)
                    dims.append(None)
        kept = [dim for dim in dims if dim is not None]
        if gathered:
            # As in numpy: the tiles' axes take their place if they stand together, and otherwise come first.
            places = [place for place, dim in enumerate(dims) if dim is None]
            place = places[0] if places[-1] - places[0] < len(places) else 0
            shape = self._gather_shape([axes[axis].start for axis in gathered])
            kept[place:place] = [Dim("gather", index, extent) for index, extent in enumerate(shape)]
            for axis in gathered:
                axes[axis] = replace(axes[axis], start=self.builder.broadcast(axes[axis].start, shape))
        return View(view.source, tuple(axes), tuple(kept))

    def _expand(self, base: Object, rank: int, keys: Sequence[Key]) -> list[Key]:
        """The keys with `...` and omitted axes written out."""
        ellipses = [place for place, key in enumerate(keys) if key is ...]
        given = sum(key is not None for key in keys) - len(ellipses)
        if len(ellipses) > 1:
            raise self.error("an index may hold only one '...'")
        if given > rank:
            axes = "1 axis" if rank == 1 else f"{rank} axes"
            raise self.error(f"too many indices: {describe(base)} has {axes}, not {given}")
        place = ellipses[0] if ellipses else len(keys)
        return [*keys[:place], *[ALL] * (rank - given), *keys[place + 1 :]]

    def _gather_shape(self, tiles: list[Value]) -> Shape:
        shape = common_shape([tile.shape for tile in tiles])
        if shape is None:
            shapes = " and ".join(str(list(tile.shape)) for tile in tiles)
            raise self.error(f"index tiles must broadcast together, and {shapes} do not; add axes, as in i[:, None]")
        return shape

    def _pick(self, view: View, axis: Axis, extent: int | None, key: Object) -> Axis:
        if isinstance(key, Value) and key.dtype is BOOL:
            raise self.error("a bool cannot be an index; choose with where(), or send unwanted elements to index -1")
        if isinstance(key, int) and key < 0 and isinstance(view.source, Value):
            raise self.error(f"negative indices do not wrap: {key} is outside the tile")
        position = self.rules.index(key, "an index", outside=-1)
        inside = extent is not None and position.constant is not None and 0 <= position.constant < extent
        lo, hi = (axis.lo, axis.hi) if inside else self._confine(axis)
        return Axis(self._coordinate(axis, position), lo, hi)

    def _slice(self, axis: Axis, extent: int | None, cut: Cut) -> Axis:
        builder = self.builder
        step = 1 if cut.step is None else self.rules.integer(cut.step, "a slice's step")
        if not 0 < abs(step * axis.step) < 2**31:
            raise self.error(f"a slice's step cannot be {step}")
        if step > 0 and cut.start is None and isinstance(cut.stop, int) and cut.stop < 0:
            raise self.error(f"negative indices do not wrap: the slice :{cut.stop} would be empty")
        first, last = self._bounds(cut)
        if step < 0:
            first = first or builder.apply("sub", self._length(axis), 1)
            last = last or builder.const(-1)
        start = axis.start if first is None else self._coordinate(axis, first)
        stop = axis.stop if last is None else self._coordinate(axis, last)
        low, high = (0 if first is None else first.constant), (extent if last is None else last.constant)
        if step < 0 and low is not None and high is not None:
            low, high = high + 1, low + 1
        inside = extent is not None and low is not None and high is not None and low >= 0 and high <= extent
        lo, hi = (axis.lo, axis.hi) if inside else self._confine(axis)
        return Axis(start, lo, hi, stop, axis.step * step)

    def _bounds(self, cut: Cut) -> tuple[Value | None, Value | None]:
        start, stop = cut.start, cut.stop
        if isinstance(start, Value) and isinstance(stop, Value) and start.dtype is not I32 and stop.op.code == "add":
            # Narrowing each bound by itself would hide that `start:start + 64` has a static extent.
            others = [operand.constant for operand in stop.op.operands if operand is not start]
            if len(others) == 1 and isinstance(others[0], int) and abs(others[0]) < -FAR_OUTSIDE:
                first = self.rules.scalar_index(start, "a slice's start", outside=FAR_OUTSIDE)
                return first, self.builder.apply("add", first, others[0])
        return (
            None if start is None else self.rules.scalar_index(start, "a slice's start"),
            None if stop is None else self.rules.scalar_index(stop, "a slice's stop"),
        )

    def _coordinate(self, axis: Axis, position: Value) -> Value:
        return self.builder.apply("add", axis.start, self.builder.apply("mul", position, axis.step))

    def _confine(self, axis: Axis) -> tuple[Value, Value]:
        """The bounds of whatever is cut from the axis."""
        apply = self.builder.apply
        assert axis.stop is not None
        low, high = (axis.start, axis.stop) if axis.step > 0 else (apply("add", x, 1) for x in (axis.stop, axis.start))
        return apply("maximum", axis.lo, low), apply("minimum", axis.hi, high)

    # Reading and writing.

    def bound(self, thing: Object) -> Object:
        """What a name holds once it is bound to the object: a static view becomes a tile."""
        is_kept = thing.whole if isinstance(thing, View) else isinstance(thing, Nothing) and thing.is_testable
        return thing if is_kept else self.used(thing)

    def used(self, thing: Object) -> Object:
        """The object as an operand, which loads a whole tensor too if its shape is static."""
        if isinstance(thing, Nothing):
            where = " on the path that this call takes" * thing.is_testable
            raise self.error(f"'{thing.function}' gives no value{where}, so its result cannot be used")
        return self.load(thing) if isinstance(thing, View) and thing.static_shape is not None else thing

    def load(self, view: View, fill: Object = None) -> Value:
        builder = self.builder
        shape, accessed, indices = self._access(view)
        filler = None if fill is None else self.rules.exactly(fill, view.dtype, "the fill")
        if isinstance(view.source, Tensor) and view.is_packed:
            tile = packed.load(builder, view.source, indices, accessed)
        elif isinstance(view.source, Tensor):
            scalar_fill = filler if filler is not None and not filler.shape else None
            tile = builder.load(view.source, indices, accessed, scalar_fill)
            filler = None if scalar_fill else filler
        elif _takes_all(view.source, indices, accessed):
            tile = builder.broadcast(view.source, accessed, tuple(index.dim for index in indices))
        else:
            tile = builder.extract(view.source, indices, accessed)
        tile = builder.reshape(tile, shape)
        if filler is None:
            return tile
        inside = builder.reshape(builder.is_inside(indices, accessed), shape)
        return builder.apply("where", inside, tile, self.rules.broadcast(filler, shape, "the view"))

    def store(self, view: Object, thing: Object) -> None:
        tensor, indices, (value,), _ = self._written(view, thing)
        if tensor.packed is None:
            self.builder.store(tensor, indices, value)
        else:
            packed.store(self.builder, tensor, indices, value)

    def atomic(self, combine: Any, view: Object, *things: Object) -> Value:
        """Gives the old values."""
        tensor, indices, values, shape = self._written(view, *things)
        old = self.builder.access(Atomic(values, tensor, combine), indices, [values[0].type]).result
        return self.builder.reshape(old, shape)

    def _written(self, view: Object, *things: Object) -> tuple[Tensor, list[Index], list[Value], Shape]:
        if not isinstance(view, View) or not isinstance(view.source, Tensor):
            raise self.error(
                "only a tensor can be written, and this is a tile; a view of static shape becomes a tile when it is "
                "given a name, so index the tensor on this line, or build a new tile with where() or concat()"
            )
        tensor, rules = view.source, self.rules
        if not tensor.writable:
            raise self.error(f"'{tensor.name}' is an input; to write it, declare it 'inout' or as an output")
        shape, accessed, indices = self._access(view)
        values = [rules.exactly(thing, view.dtype, f"what is written to '{tensor.name}'") for thing in things]
        values = [rules.broadcast(value, shape, f"this view of '{tensor.name}'") for value in values]
        return tensor, indices, [self.builder.reshape(value, accessed) for value in values], shape

    def _access(self, view: View) -> tuple[Shape, Shape, list[Index]]:
        """The view's shape, that shape without its new axes, and the indices over the latter."""
        shape = view.static_shape
        if shape is None:
            unknown = [dim.extent for dim in view.dims].index(None)
            raise self.error(
                f"axis {unknown} of {describe(view)} has an extent that is known only at run time, "
                "so it is not a tile; slice it to a static extent, as in [i:i + 64]"
            )
        real = [dim for dim in view.dims if dim.kind != "new"]
        accessed = tuple(extent for dim, extent in zip(view.dims, shape, strict=True) if dim.kind != "new")
        places = {(dim.kind, dim.index): place for place, dim in enumerate(real)}
        indices = []
        for number, axis in enumerate(view.axes):
            offset = axis.start
            if offset.shape:
                dims = tuple(places["gather", index] for index in range(len(offset.shape)))
                offset = self.builder.broadcast(offset, accessed, dims)
            indices.append(Index(offset, axis.lo, axis.hi, places.get(("slice", number)), axis.step))
        return shape, accessed, indices


def _static_extent(axis: Axis) -> int | None:
    assert axis.stop is not None
    distance = affine.scalar(axis.stop) - affine.scalar(axis.start)
    return max(0, cdiv(distance.constant, axis.step)) if distance.is_constant else None


def _takes_all(tile: Value, indices: list[Index], shape: Shape) -> bool:
    """Whether an access only transposes the tile, or drops its unit axes."""
    return all(
        (index.offset.constant, index.lo.constant, index.hi.constant) == (0, 0, extent)
        and (extent == 1 if index.dim is None else index.step == 1 and shape[index.dim] == extent)
        for index, extent in zip(indices, tile.shape, strict=True)
    )
