"""`sort` and `topk`, as bitonic networks over unsigned keys that order as the values do.

Each step takes `keys[i ^ distance]`. The layout passes see that this gather is constant, so it moves registers, or
shuffles lanes, and goes through shared memory only between waves.
"""

from __future__ import annotations

from ckdsl.frontend.builtins import axis_of, builtin
from ckdsl.frontend.objects import Object, describe
from ckdsl.frontend.views import ALL, Views
from ckdsl.ir.builder import Builder
from ckdsl.ir.nodes import Value
from ckdsl.ir.ops import Pad
from ckdsl.ir.types import F32, I32, U32, U64, DType, Type
from ckdsl.ir.views import cut


@builtin("sort")
def _sort(views: Views, x: Object, axis: Object = -1, descending: Object = False) -> Object:
    value, b = views.rules.value(x, "sort"), views.builder
    if not isinstance(descending, bool):
        raise views.error(f"descending must be true or false, not {describe(descending)}")
    along = axis_of(views, axis, len(value.shape))
    keys = _padded(b, _to_keys(b, value, descending), along)
    keys = _sorted_runs(views, keys, along, keys.shape[along], 0)
    return _from_keys(b, _first(b, keys, along, value.shape[along]), value.dtype, descending)


@builtin("topk")
def _topk(views: Views, x: Object, k: Object) -> Object:
    """Runs of k are sorted. Then, again and again, the better half of two runs is kept and sorted."""
    value, count, b = views.rules.value(x, "topk"), views.rules.integer(k, "topk's k"), views.builder
    along = axis_of(views, -1, len(value.shape))
    if not 1 <= count <= value.shape[along]:
        raise views.error(f"topk's k must be from 1 to the last axis of {value.type}, not {count}")
    if value.dtype.size > 4:
        raise views.error(f"topk takes types of up to 32 bits, not {value.dtype}")
    keys, run = _padded(b, _to_keys(b, value, True), along), _power_of_two(count)
    # A key's low bits hold its position, which also breaks ties.
    low = (keys.shape[along] - 1).bit_length()
    fits = low <= (F32.precision - value.dtype.precision if value.dtype.is_float else 32 - value.dtype.bits)
    keys = b.apply("shl", b.apply("shr", keys, low), low) if fits else b.apply("shl", b.cast(keys, U64), 32)
    keys = b.apply("or", keys, b.cast(_positions(b, keys, along), keys.dtype))
    keys = _sorted_runs(views, keys, along, run, keys.shape[along] // 2 * (keys.shape[along] > run))
    while (half := keys.shape[along] // 2) >= run:
        keys = b.reduce("minimum", b.reshape(keys, (*keys.shape[:-1], 2, half)), along)
        keys = _merged(views, keys, along, run, half // 2 * (half > run))
    keys = _first(b, keys, along, count)
    positions = b.cast(b.apply("and", keys, (1 << low) - 1), I32)
    return _from_keys(b, keys if fits else b.cast(b.apply("shr", keys, 32), U32), value.dtype, True), positions


# Keys.


def _to_keys(b: Builder, value: Value, descending: bool) -> Value:
    """The smallest key comes first, and a NaN's is the largest. A short type fills the high bits."""
    dtype, word = value.dtype, U64 if value.dtype.size == 8 else U32
    top = 1 << word.bits - 1
    if dtype.is_float:
        value = b.cast(value, F32)
        keys = b.apply("xor", b.bitcast(value, U32), _flips(b, b.bitcast(value, U32)))
    else:
        keys = b.apply(
            "xor", b.apply("shl", b.cast(value, word), word.bits - dtype.bits), top * (dtype.kind == "signed")
        )
    keys = b.apply("not", keys) if descending else keys
    return b.apply("where", b.apply("ne", value, value), 2 * top - 1, keys) if dtype.is_float else keys


def _from_keys(b: Builder, keys: Value, dtype: DType, descending: bool) -> Value:
    keys, word = b.apply("not", keys) if descending else keys, keys.dtype
    if not dtype.is_float:
        keys = b.apply("xor", keys, (dtype.kind == "signed") << word.bits - 1)
        return b.cast(b.apply("shr", keys, word.bits - dtype.bits), dtype)
    bits = b.apply("xor", keys, _flips(b, b.apply("not", keys)))
    spare = F32.precision - max(dtype.precision, 2)
    return b.cast(b.bitcast(b.apply("shl", b.apply("shr", bits, spare), spare), F32), dtype)


def _flips(b: Builder, bits: Value) -> Value:
    """A positive float's sign, or all of a negative one."""
    return b.apply("or", b.bitcast(b.apply("shr", b.bitcast(bits, I32), 31), U32), 1 << 31)


# The network.


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _positions(b: Builder, tile: Value, axis: int) -> Value:
    return b.broadcast(b.arange(tile.shape[axis]), tile.shape, (axis,))


def _padded(b: Builder, keys: Value, axis: int) -> Value:
    shape = (*keys.shape[:axis], _power_of_two(keys.shape[axis]), *keys.shape[axis + 1 :])
    if shape == keys.shape:
        return keys
    padded = b.value(Pad([keys]), Type(keys.dtype, shape))
    return b.apply(
        "where", b.apply("lt", _positions(b, padded, axis), keys.shape[axis]), padded, 2**keys.dtype.bits - 1
    )


def _first(b: Builder, keys: Value, axis: int, count: int) -> Value:
    return keys if count == keys.shape[axis] else cut(b, keys, axis, 0, count)


def _sorted_runs(views: Views, keys: Value, axis: int, run: int, falling: int) -> Value:
    """Each run rises, unless its positions have the bit `falling`."""
    for length in (2 << bit for bit in range(run.bit_length() - 1)):
        keys = _merged(views, keys, axis, length, length if length < run else falling)
    return keys


def _merged(views: Views, keys: Value, axis: int, run: int, falling: int) -> Value:
    """The same, for runs that are bitonic. Those that must fall are inverted meanwhile, so every step is alike."""
    b, positions = views.builder, _positions(views.builder, keys, axis)
    falls = b.apply("ne", b.apply("and", positions, falling), 0)
    flips = b.apply("where", falls, b.const(2**keys.dtype.bits - 1, keys.dtype), 0) if falling and run > 1 else 0
    keys = b.apply("xor", keys, flips)
    for distance in (run >> bit for bit in range(1, run.bit_length())):
        partners = b.apply("xor", b.arange(keys.shape[axis]), distance)
        others = views.load(views.subscript(keys, [*[ALL] * axis, partners]))
        is_first = b.apply("eq", b.apply("and", positions, distance), 0)
        if keys.dtype is U32:
            keys = b.apply("where", is_first, b.apply("minimum", keys, others), b.apply("maximum", keys, others))
        else:  # one comparison of 64 bits, where those would make two
            keys = b.apply("where", b.apply("eq", b.apply("lt", keys, others), is_first), keys, others)
    return b.apply("xor", keys, flips)
