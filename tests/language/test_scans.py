"""`scan`, `sort`, `topk` and `histogram`, and how seldom they need shared memory."""

import ml_dtypes
import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Barrier
from ckdsl.ir.types import DTYPES
from support import F32, assert_close, every, normal, on, wide

EVERYWHERE = on("cpu", "gfx942", "sm_90")
SHAPES = every(3, [((5, 37), 1), ((2048,), 0), ((64, 24), 0), ((3, 50, 4), 1), ((1, 7), 0), ((1000,), 0)])


def run(arrays, results, body, arch, **options):
    """Of a kernel whose inputs are a, b and so on, and whose outputs y0, y1 and so on are like `results`."""

    def declared(name, array):
        dtype = next(t for t in DTYPES.values() if t.numpy == array.dtype)
        return f"{name}: {dtype}[{', '.join(map(str, array.shape))}]"

    inputs, outputs = map(declared, "abc", arrays), (declared(f"y{n}", x) for n, x in enumerate(results))
    source = f"kernel f({', '.join(inputs)}) -> ({', '.join(outputs)}):\n" + "".join(f"    {x}\n" for x in body)
    got = ckdsl.loads(source)["f"](*arrays, arch=arch, **options)
    return got if isinstance(got, tuple) else (got,)


def recurrence(a, b, axis):
    h = np.moveaxis(wide(b), axis, 0).copy()
    for t, factor in enumerate(np.moveaxis(wide(a), axis, 0)[1:], 1):
        h[t] += factor * h[t - 1]
    return np.moveaxis(h, 0, axis)


@on("cpu", "gfx942", "gfx1100", "sm_90")
@pytest.mark.parametrize("case", SHAPES)
def test_a_recurrence_in_both_directions(arch, case):
    """Its combiner does not commute, and has no identity that the compiler could know."""
    (shape, axis), step = case, "lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])"
    a, b = normal(0, F32, shape, shape)
    body = [f"y{n}[...] = scan({step}, (tanh(a), b), {axis}, reverse={n == 1})[1]" for n in (0, 1)]
    forward, backward = run([a, b], [a, a], body, arch)
    assert_close(forward, recurrence(np.tanh(a), b, axis))
    assert_close(backward, np.flip(recurrence(np.flip(np.tanh(a), axis), np.flip(b, axis), axis), axis))


@EVERYWHERE
def test_the_cumulative_built_ins(arch):
    a, b = normal(0, F32, (6, 45)), np.random.default_rng(0).integers(-100, 100, (6, 45)).astype(np.int8)
    a[2, :2] = np.nan
    body = [
        "y0[...] = cummax(a)",
        "y1[...] = cumprod(a, 0)",
        "y2[...] = cumsum(b, reverse=true)",
        "y3[...] = cummax(b)",
    ]
    body.append("y4[...] = scan(lambda l, r: where(r == b[0, 0], l, r), b)")
    peaks, products, sums, tops, filled = run([a, b], [a, a, b.astype(np.int32), b, b], body, arch)
    np.testing.assert_array_equal(peaks, np.fmax.accumulate(a, 1))
    np.testing.assert_allclose(products, np.cumprod(wide(a), 0), 1e-6)
    assert (sums == b[:, ::-1].cumsum(1)[:, ::-1]).all() and (tops == np.maximum.accumulate(b, 1)).all()
    last = np.maximum.accumulate(np.where(b == b[0, 0], 0, np.arange(45)), 1)
    assert (filled == np.take_along_axis(b, last, 1)).all()


@on("gfx942", "sm_90")
def test_a_dots_result_is_scanned_where_it_lies(arch):
    a, b = normal(0, np.float16, (96, 32), (32, 40))
    product = wide(a) @ wide(b)
    body = ["c = dot(a, b)", "y0[...] = cumsum(c, 0, reverse=true)", "y1[...] = cumsum(c, 1)", "y2[...] = sort(c, 1)"]
    down, along, ordered = run([a, b], [product.astype(F32)] * 3, body, arch)
    assert_close(down, product[::-1].cumsum(0)[::-1])
    assert_close(along, product.cumsum(1))
    assert_close(ordered, np.sort(product, 1))


def with_ties(shape, dtype):
    values = np.random.default_rng(0).standard_normal(shape) * 20
    values.flat[::3] = values.flat[::3].round(-1)
    if np.dtype(dtype).kind not in "iub":
        values.flat[[1, 4, 5]] = np.nan, np.inf, -np.inf
    return (values + 0.0).astype(dtype) if np.dtype(dtype).kind != "u" else np.abs(values).astype(dtype)


def check_sort(shape, axis, dtype, arch):
    a = with_ties(shape, dtype)
    body = [f"y0[...] = sort(a, {axis})", f"y1[...] = sort(a, {axis}, descending=true)"]
    rising, falling = run([a], [a, a], body, arch)
    np.testing.assert_array_equal(wide(rising), np.sort(wide(a), axis))
    np.testing.assert_array_equal(wide(falling), -np.sort(-wide(a), axis))


def check_topk(shape, k, dtype, arch):
    a = with_ties(shape, dtype)
    expected = np.argsort(-wide(a), -1, stable=True)[..., :k].astype(np.int32)
    values, positions = run([a], [a[..., :k], expected], [f"y0[...], y1[...] = topk(a, {k})"], arch)
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(wide(values), wide(np.take_along_axis(a, expected, -1)))


@EVERYWHERE
@pytest.mark.parametrize("case", SHAPES)
def test_sort(arch, case):
    check_sort(*case, F32, arch)


@EVERYWHERE
@pytest.mark.parametrize(
    "case", every(3, [((9, 60), 5, F32), ((1500,), 32, F32), ((8, 16), 16, F32), ((700,), 3, "e")])
)
def test_topk_takes_the_first_of_equals_and_nans_last(arch, case):
    check_topk(*case, arch)


@pytest.mark.parametrize("dtype", ["?", "b", "B", "h", "H", "i", "I", "q", "Q", "e", ml_dtypes.bfloat16])
def test_every_type_and_length(dtype):
    for length in (1, 2, 3, 8, 13):
        check_sort((6, length), -1, dtype, "cpu")
        for k in {1, length // 2 + 1, length} if np.dtype(dtype).itemsize < 8 else ():
            check_topk((6, length), k, dtype, "cpu")


@on("cpu", "gfx942", "gfx1100", "sm_90")
@pytest.mark.parametrize(("shape", "bins"), [((3, 7), 5), ((3000,), 200)])
def test_histogram_ignores_what_is_outside(arch, shape, bins):
    a = np.random.default_rng(0).integers(-3, bins + 70, shape).astype(np.int32)
    (counts,) = run([a], [np.empty(bins, np.int32)], [f"y0[...] = histogram(a, {bins})"], arch)
    assert counts.tolist() == np.bincount(a[(a >= 0) & (a < bins)], minlength=bins).tolist()


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("shape", "expression", "barriers"),
    [
        ("256", "cumsum(x)", 0),
        ("32, 64", "cumsum(x)", 0),
        ("4096", "cumsum(x)", 1),
        ("64, 128", "cumsum(x, 0)", 1),
        ("16, 128", "sort(x)", 0),
        ("16, 128", "x + sum(topk(x, 4)[0], 1, keepdims=true)", 0),
        ("256", "f32(histogram(i32(x), 256))", 0),
    ],
)
def test_shared_memory_is_only_between_waves(arch, shape, expression, barriers):
    kernel = ckdsl.loads(f"kernel f(x: f32[{shape}]) -> (y: f32[{shape}]):\n    y[:] = {expression}\n")["f"]
    lowered = compiler.lower(*kernel.specialize(arch=arch).compiler_inputs)
    assert len(lowered.body.find(Barrier)) <= barriers + ("histogram" in expression)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scan(exp, a)", "expected a function of two arguments"),
        ("scan(lambda l, r: l + sum(r + arange(2)), a)", "works on single elements"),
        ("scan(lambda l, r: l + a, a)", "works on single elements"),
        ("scan(lambda l, r: l + a[i32(r)], a)", "works on single elements"),
        ("scan(lambda l, r: l < r, a)", "the result of scan's combine must be f32"),
        ("scan(lambda l, r: l[0], (a, a))[0]", "must give a tuple of 2"),
        ("scan(lambda l, r: l, (a, a[:3]))[0]", "tiles that broadcast together"),
        ("sort(a, 1)", "there is no axis 1"),
        ("topk(a, 9)[0]", "from 1 to the last axis"),
        ("f32(topk(i64(a), 8)[0])", "up to 32 bits"),
        ("f32(histogram(a, 8))", "must be an integer"),
        ("f32(histogram(i32(a), 5000))", "from 1 to 1024 bins"),
    ],
)
def test_mistakes(expression, message):
    with pytest.raises(ckdsl.CompileError, match=message):
        run([a := np.zeros(8, F32)], [a], [f"y0[...] = {expression}"], "cpu")
