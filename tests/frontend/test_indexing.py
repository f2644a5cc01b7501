"""Random chains of indexing, against a model that follows each element's place."""

import numpy as np
import pytest

import ckdsl
from ckdsl.frontend import load_text
from ckdsl.ir.ops import Load

OUTSIDE = -1


def take(places, axis, positions):
    """Indexes one axis. A position outside it gives OUTSIDE, and never wraps."""
    positions, extent = np.asarray(positions, int), places.shape[axis]
    padded = np.insert(places, extent, OUTSIDE, axis)
    return padded.take(np.where((positions >= 0) & (positions < extent), positions, extent), axis)


def random_subscript(random, places, last):
    """One `[...]` as text, and the places that it selects. `z` is 0 at run time. The last has static extents."""
    keys, axis, may_gather = [], 0, last
    for extent in places.shape:
        shift = random.choice(["", "z + "])
        start, step = int(random.integers(-2, extent + 1)), int(random.choice([1, 1, 2, 3, -1, -2]))
        stop = start + step * int(random.integers(1, 6))
        kind = random.choice(["slice", "slice", "pick", "gather", "open"])
        if kind == "pick" and places.ndim > 1:
            keys.append(f"z + {start}" if start < 0 else f"{shift}{start}")
            places = take(places, axis, start)
            continue
        if kind == "gather" and may_gather:
            keys.append(f"(arange(5) * arange(5) + {start}) % 7 - 1")
            positions, may_gather = (np.arange(5) ** 2 + start) % 7 - 1, False
        elif kind == "open" and not last:
            keys.append(f"::{step}")
            positions = range(extent)[::step]
        else:
            keys.append(f"{shift}{start}:{shift if last else 'z + '}{stop}:{step}")
            positions = range(start, stop, step)
        places = take(places, axis, positions)
        axis += 1
        if last and random.random() < 0.2:
            keys.append("None")
            places = np.expand_dims(places, axis)
            axis += 1
    return f"[{', '.join(keys)}]", places


def random_view(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(3, 8, random.integers(1, 4)).tolist())
    text, places = "", np.arange(np.prod(shape)).reshape(shape)
    for remaining in reversed(range(random.integers(1, 4))):
        subscript, places = random_subscript(random, places, last=not remaining)
        text += subscript
        if remaining and random.random() < 0.3:
            text, places = text + ".T", places.T
    return shape, text, places


@pytest.mark.parametrize("seed", range(150))
def test_loads_and_stores(seed):
    shape, view, places = random_view(seed)
    sizes = ", ".join(f"N{axis}" for axis in range(len(shape)))
    whole = ", ".join(f":{extent}" for extent in shape)
    kernel = ckdsl.loads(f"""
kernel k(x: i32[{sizes}], inout w: i32[{sizes}], z: i32) -> (y: i32[4, {", ".join(map(str, places.shape))}]):
    tile = x[{whole}]
    y[0], y[1] = x{view}, load(x{view}, fill=-7)
    y[2], y[3] = tile{view}, load(tile{view}, fill=-7)
    w{view} = x{view}
""")["k"]
    x, w = np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape), np.zeros(shape, np.int32)
    y = kernel(x, w, 0, arch="cpu")
    np.testing.assert_array_equal(y, [places + 1, np.where(places == OUTSIDE, -7, places + 1)] * 2, view)
    np.testing.assert_array_equal(w, np.where(np.isin(x - 1, places), x, 0), view)


@pytest.mark.parametrize(
    "key",
    ["a, b", "a, :, b", ":, a, b", "a[:, None], b", ":, a[:, None], :, b", "..., a", "a, None, b", "a, a, a, a"],
)
def test_integer_tiles_are_ordered_as_in_numpy(key):
    x = np.random.default_rng(0).integers(0, 999, (4, 5, 6, 7), np.int32)
    a, b = np.array([3, 0, 2], np.int32), np.array([1, 1, 3], np.int32)
    expected = eval(f"x[{key}]", {"x": x, "a": a, "b": b})
    text = f"kernel k(x: i32[4, 5, 6, 7], a: i32[3], b: i32[3]) -> (y: i32{list(expected.shape)}):\n y[...] = x[{key}]"
    np.testing.assert_array_equal(ckdsl.loads(text)["k"](x, a, b, arch="cpu"), expected)


def test_scalar_indices_drop_their_axes_first():
    x = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    text = "kernel k(x: i32[2, 3, 4, 5]) -> (y: i32[3, 2]):\n y[...] = x[1, :, arange(2) * arange(2), 4]"
    np.testing.assert_array_equal(ckdsl.loads(text)["k"](x, arch="cpu"), x[1, :, :2, 4])


@pytest.mark.parametrize(("dtype", "far"), [("i64", 2**32 + 1), ("i64", 1 - 2**32), ("u32", 2**32 - 1), ("u64", 2**63)])
def test_wide_indices_outside_i32_are_outside(dtype, far):
    kernel = ckdsl.loads("""
kernel k[I](x: i32[_N], at: I[2]) -> (y: i32[3, 2]):
    y[0], y[1], y[2] = x[at], x[at[0]:at[0] + 2], x[at[1]:at[1] + 2]
""")["k"]
    at = np.array([1, far], {"i64": np.int64, "u32": np.uint32, "u64": np.uint64}[dtype])
    assert kernel(np.array([5, 6, 7], np.int32), at, arch="cpu").tolist() == [[6, 0], [6, 7], [0, 0]]


def test_plain_accesses_keep_the_tensors_own_bounds():
    text = "kernel k(x: f32[B + 1, N]):\n grid i in range(N)\n a = x[i, i:i + 8]\n b = x[i][i + arange(8)][:, None]"
    function = load_text(text).specialize("k")
    loads = [op.indices for op in function.body.find(Load)]
    assert len(loads) == 2
    for rows, columns in loads:
        assert (rows.lo.constant, rows.hi.op.code, columns.lo.constant, columns.hi.op.code) == (0, "add", 0, "param")
        assert (columns.gathers, columns.dim, columns.step) == (False, 0, 1)
    assert "extract" not in {op.code for op in function.body.walk()}
