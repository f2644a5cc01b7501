import itertools

import numpy as np
import pytest

import ckdsl
from support import AMD, BF16, F16, F32, assert_close, needs_hopper, normal, on, poisoned, wide

from .reference import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ

TYPES = [F32, F16, BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ]
LAYOUTS = ["".join(letters) for letters in itertools.product("rc", repeat=3)]
# One for each schedule, and one that is split.
SHAPES = [(400, 528, 80), (80, 48, 208), (80, 7, 144), (80, 48, 3), (1, 1, 1), (3, 80, 1104)]
cheaply = on("cpu", "sm_90")


def stored(matrix, order):
    return matrix if order == "r" else matrix.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def check(arch, dtype, shape, layout="rcr", **options):
    m, n, k = shape
    a, b = normal(m + n + k, dtype, (m, k), (k, n))
    out = poisoned((m, n), F16 if dtype.itemsize == 1 else dtype)
    a, b, out = map(stored, (a, b, out), layout)
    assert ckdsl.gemm(a, b, arch=arch, out=out, **options) is out
    assert_close(out, wide(a) @ wide(b))


def spread(scales, shape):
    """A scale for each element of a matrix."""
    scales = np.atleast_2d(wide(scales))
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, shape[axis]):
            scales = np.repeat(scales, 128, axis).take(range(shape[axis]), axis)
    return scales


def check_scales(arch, shape, a_shape, b_shape, dtype=E4M3, **options):
    m, n, k = shape
    a, b = normal(0, dtype, (2, m, k), (k, n))
    a_scale, b_scale = normal(1, F32, a_shape, b_shape)
    out = poisoned((2, m, n), F16)
    ckdsl.gemm(a, stored(b, "c"), arch=arch, a_scale=a_scale, b_scale=b_scale, out=out, **options)
    assert_close(out, (wide(a) * spread(a_scale, a.shape)) @ (wide(b) * spread(b_scale, b.shape)))


@cheaply
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_and_tile(arch, dtype):
    for shape in SHAPES:
        check(arch, dtype, shape)


@cheaply
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(arch, dtype, layout):
    for shape in [(400, 528, 80), (67, 45, 131), (16, 80, 144)]:
        check(arch, dtype, shape, layout)


@pytest.mark.parametrize(
    ("arch", "dtype", "shape", "layout"),
    [
        ("gfx90a", F32, (67, 45, 131), "crc"),
        ("gfx942", E4M3FNUZ, (3, 80, 1104), "rcr"),
        pytest.param("gfx950", BF16, (400, 528, 80), "rrr", marks=pytest.mark.slow),
        pytest.param("gfx1100", E5M2, (80, 48, 3), "rcr", marks=pytest.mark.slow),
        ("gfx1201", E4M3, (80, 7, 144), "rcr"),
    ],
)
def test_a_tile_on_each_amd_target(arch, dtype, shape, layout):
    check(arch, dtype, shape, layout)


@cheaply
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), (3,)), ((2, 3), ()), ((), (2,)), ((2, 1), (3,)), ((0,), (1,))], ids=str
)
def test_batches_broadcast(arch, a_batch, b_batch):
    for m, split_k in [(40, 1), (5, 3)]:
        a, b = normal(0, F16, (*a_batch, m, 264), (*b_batch, 264, 24))
        assert_close(ckdsl.gemm(a, b, arch=arch, split_k=split_k), wide(a) @ wide(b))


@cheaply
@pytest.mark.parametrize(
    ("shape", "a_shape", "b_shape"),
    [
        ((150, 272, 304), (), (1,)),
        ((150, 272, 304), (150, 1), (1, 272)),
        ((150, 272, 304), (2, 150, 3), (3, 3)),
        ((400, 528, 304), (4, 3), (3, 528)),
        ((5, 272, 304), (2, 1, 1), (3, 3)),
        ((5, 272, 7), (5, 1), (1, 3)),
    ],
    ids=str,
)
def test_scales(arch, shape, a_shape, b_shape):
    check_scales(arch, shape, a_shape, b_shape)
    check_scales(arch, shape, a_shape, b_shape, split_k=2)


def test_numbers_as_scales():
    a, b = normal(0, E4M3, (20, 30), (30, 40))
    assert_close(ckdsl.gemm(a, b, F32, "cpu", a_scale=0.25, b_scale=np.float32(-3)), -0.75 * wide(a) @ wide(b))


@on("cpu", "gfx942", "sm_90")
def test_ragged_split_with_block_scales(arch):
    a, b, out = np.ones((1, 384), E4M3), np.ones((16, 384), E4M3).T, poisoned((1, 16), F16)
    ckdsl.gemm(a, b, arch=arch, a_scale=np.array([[1, 2, 4]], F32), split_k=2, out=out)
    assert (out == 896).all()


@cheaply
@pytest.mark.parametrize("split_k", [1, 2, 7, 128])
def test_splits_that_are_ragged_or_empty(arch, split_k):
    check(arch, F16, (33, 20, 328), split_k=split_k)


@cheaply
@pytest.mark.parametrize("shape", [(16, 16, 0), (200, 200, 0), (0, 16, 16), (40, 0, 40)], ids=str)
def test_empty_sums_are_zero(arch, shape):
    check(arch, F16, shape)
    check(arch, F16, shape, split_k=2)


@on("cpu", "gfx90a", "sm_90")
def test_views_are_used_in_place(arch):
    for a, weight in [(np.ones((2, 16, 32), F16), np.ones((16, 32), F16)), normal(0, F16, (2, 16, 32), (16, 32))]:
        buffer = np.full((2, 16, 32), -7, F16)
        ckdsl.gemm(a, weight.T, arch=arch, out=buffer[..., :16])
        assert_close(buffer[..., :16], wide(a) @ wide(weight.T))
        assert (buffer[..., 16:] == -7).all()


@cheaply
def test_any_strides_with_nan_between(arch):
    a, b = poisoned((140, 91), F16)[1::2, ::-2], poisoned((50, 64), F16)[:46, 3:40]
    a[...], b[...] = normal(0, F16, a.shape, b.shape)
    assert_close(ckdsl.gemm(a, b, arch=arch), wide(a) @ wide(b))


@cheaply
def test_short_loops_do_not_read_past_k(arch):
    for k in range(32, 7 * 64, 32):
        a, b = poisoned((64, 512), F16), poisoned((512, 64), F16)
        a[:, :k], b[:k] = 1, 1
        assert (ckdsl.gemm(a[:, :k], b[:k], arch=arch) == k).all()


@pytest.mark.parametrize("arch", [*AMD, "sm_90"])
@pytest.mark.parametrize("shape", [(1, 8192, 8192), (8192, 15, 8192), (8192, 8192, 2), (8192, 1, 16)], ids=str)
def test_a_skinny_side_gets_a_skinny_tile_and_no_copy(arch, shape):
    m, n, k = shape
    call = ckdsl.gemm.plan(np.empty((m, k), E4M3), np.empty((n, k), E4M3).T, arch=arch)
    tile = {name: setting.value for name, setting in call.kernels()[0].schedule.constants.items()}
    assert min(m, n) > 16 or tile["BN"] == 16
    assert k > 16 or tile["BK"] == 16
    assert sum(buffer.nbytes for buffer in call.plan.buffers.values()) == 2 * m * n


def test_a_small_result_with_a_long_sum_is_split():
    plan = ckdsl.gemm.plan(np.empty((4, 8192), F16), np.empty((8192, 64), F16), arch="gfx942").plan
    assert [step.kernel for step in plan.steps] == ["gemm", "sum_parts"]
    assert plan.buffers["parts"].shape[0] == 16


@needs_hopper
@pytest.mark.parametrize("depth", [64, 2048])
def test_a_captured_graph_replays(depth):
    torch = pytest.importorskip("torch")
    a, b = (torch.ones(shape, device="cuda", dtype=torch.float16) for shape in [(64, depth), (depth, 64)])
    assert (ckdsl.gemm(a, b) == depth).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = ckdsl.gemm(a, b)
    a.fill_(2)
    graph.replay()
    assert (c == 2 * depth).all()


def test_result_types():
    a = normal(0, E4M3, (8, 8))
    assert ckdsl.gemm(a, a, arch="cpu").dtype == F16
    assert ckdsl.gemm(a.astype(BF16), a.astype(BF16), arch="cpu").dtype == BF16
    assert ckdsl.gemm(a, a, np.float32, "cpu").dtype == F32
    assert (wide(ckdsl.gemm(a, np.eye(8).astype(E4M3), "e4m3", "cpu")) == wide(a)).all()


def ones(*shape, dtype=F16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": ones(4, 6, dtype=np.int32)}, "'a' must be .* not i32"),
        ({"a": ones(4, 6, dtype=E4M3), "b": ones(6, 5)}, "'b' must be .*e4m3.*, not f16"),
        ({"a": [[1.0]]}, "'a': expected a numpy array"),
        ({"a": ones(6)}, "'a' must be a matrix"),
        ({"b": ones(1, 1, 1, 6, 5)}, "at most 2 batch axes"),
        ({"b": ones(7, 5)}, "6 columns and 'b' has 7 rows"),
        ({"a": ones(2, 4, 6), "b": ones(3, 6, 5)}, "do not broadcast"),
        ({"out": ones(5, 4)}, r"'out' must have the shape \(4, 5\)"),
        ({"out": ones(4, 5), "out_dtype": "f32"}, "'out' must be f32"),
        ({"out_dtype": "i32"}, "'out_dtype' must be one of"),
        ({"a_scale": ones(4, dtype=F32)}, "keep both matrix axes"),
        ({"b_scale": ones(6, 5, dtype=F32)}, "one for each 128 along K"),
        ({"a_scale": ones(3, 4, 1, dtype=F32)}, "'a_scale' has the shape"),
        ({"a_scale": ones(4, 1)}, "'a_scale' must be f32"),
        ({"b_scale": float("nan")}, "'b_scale' must be a number"),
        ({"split_k": 0}, "'split_k' must be an integer from 1"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.gemm(**{"a": ones(4, 6), "b": ones(6, 5), "arch": "cpu"} | changes)


def test_the_result_must_not_overlap_an_operand():
    a = ones(8, 8)
    with pytest.raises(ckdsl.ArgumentError, match="shares memory"):
        ckdsl.gemm(a, a, out=a, arch="cpu")
