"""The Python API, in the interpreter."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ckdsl
from ckdsl.frontend import SourceModule

TEXT = """\
fn lookup(i, *, table: f32[N], by: f32 = 1.0):
    return table[i] * by + N
fn doubled(i):
    return 2 * lookup(i)

kernel affine[T = f16, D = 4, SUMS = false, EXTRA = None, tune BM = 2](
    x: T[N, D], scale: f32 = 2.0, bias: T[D] = None,
) -> (y: T[N, D], sums: f32[N] if SUMS):
    require N % 7 != 0, "sevens are unlucky"
    grid i in range(0, N, BM)
    t = f32(x[i:i + BM]) * scale
    if bias is not None:
        t += f32(bias)
    if EXTRA is not None:
        t += EXTRA(i + arange(BM))[:, None]
    y[i:i + BM] = T(t)
    if SUMS:
        sums[i:i + BM] = sum(t, 1)

kernel sized[HALF = 1](starts: i32[B + 1], pairs: i32[2 * M, 2 * HALF], n: i32) -> (y: i32[cdiv(M, n), B, HALF] = 7):
    require n == 0 or M % n == 0

kernel swap(inout a: i32[N, M], inout b: i32[N, M]):
    grid i in range(N), j in range(M)
    a[i, j], b[i, j] = b[i, j], a[i, j]

kernel programs(n: i32, m: i32, by: f32[]) -> (y: f32[K] = 0):
    grid i in range(n), j in range(m)
    atomic_add(y[i % K], by)
"""
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def module():
    return ckdsl.loads(TEXT, "test.ckd")


@pytest.fixture
def specializations(monkeypatch):
    calls, original = [], SourceModule.specialize
    monkeypatch.setattr(SourceModule, "specialize", lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_a_call_infers_constants(module, dtype):
    y = module["affine"](X.T.astype(dtype), arch="cpu")
    assert (y.dtype, y.tolist()) == (dtype, (2 * X.T).tolist())


@pytest.mark.parametrize("spelling", ["f32", "float32", np.float32, np.dtype(np.float32)])
def test_compile_and_optional_arguments(module, spelling):
    kernel = module["affine"].compile(arch="cpu", T=spelling, SUMS=True)
    out = np.full((3, 8), np.nan, np.float32)
    half = out[::-1, ::2]
    y, sums = kernel(X, 3, X[0], y=half)
    assert y is half and np.isnan(out[:, 1::2]).all()
    assert (y.tolist(), sums.tolist()) == ((3 * X + X[0]).tolist(), (3 * X + X[0]).sum(1).tolist())
    assert kernel(x=X, bias=None)[0].tolist() == (2 * X).tolist()
    assert "interpreter" in kernel.device and kernel.source.startswith("kernel affine")


def test_conditional_parameters():
    scaled = ckdsl.loads("""
kernel scaled[EACH = false](x: f32[4], by: f32 if not EACH, factors: f32[4] if EACH) -> (y: f32[4]):
    y[:] = x * (factors if by is None else by)
""")["scaled"]
    x = np.arange(4, dtype=np.float32)
    assert scaled(x, 3, arch="cpu").tolist() == [0, 3, 6, 9]
    assert scaled(x, factors=x, EACH=True, arch="cpu").tolist() == [0, 1, 4, 9]
    with pytest.raises(ckdsl.ArgumentError, match="'factors' is missing"):
        scaled(x, EACH=True, arch="cpu")
    with pytest.raises(ckdsl.ArgumentError, match=r"'factors' is passed.* no such parameter"):
        scaled(x, 3, x, arch="cpu")
    with pytest.raises(ckdsl.CompileError, match="only a kernel's parameter"):
        ckdsl.loads("fn f(x: f32 if true):\n    return x")


def test_a_kernel_is_specialised_once_for_all_sizes(specializations):
    kernel = ckdsl.loads(TEXT)["affine"]
    for rows in (1, 2, 3, 1):
        assert kernel(X[:rows], rows, arch="cpu").tolist() == (X[:rows] * rows).tolist()
    assert len(specializations) == 1


def test_binding_again_never_recompiles(specializations):
    module = ckdsl.loads(TEXT)
    for table in (X[0], X[1, :3]):
        y = module["affine"](X, EXTRA=module["lookup"].bind(table=table, by=3), arch="cpu")
        assert y.tolist() == (2 * X + table[:3, None] * 3 + len(table)).tolist()
    assert len(specializations) == 1


def test_hidden_arguments_by_keyword_and_through_another_helper(module):
    def expected(table):
        return (2 * X + 2 * (table[:3, None] + 4)).tolist()

    assert module["affine"](X, EXTRA=module["doubled"], table=X[0], arch="cpu").tolist() == expected(X[0])
    kernel = module["affine"].compile(X, EXTRA=module["doubled"].bind(table=X[1]), arch="cpu")
    assert kernel(X).tolist() == expected(X[1])
    assert kernel(X, table=X[2]).tolist() == expected(X[2])
    assert kernel(X, EXTRA=module["doubled"].bind(table=X[0])).tolist() == expected(X[0])


def test_constants_that_compare_equal_are_told_apart():
    kernel = ckdsl.loads("kernel k[C = 0]() -> (y: i32[]):\n y[] = i32((i32(1) + C).dtype == f32)")["k"]
    assert [int(kernel(C=c, arch="cpu")) for c in (1, 1.0, 1)] == [0, 1, 0]


def test_sizes_are_solved_and_outputs_filled(module):
    y = module["sized"](np.zeros(4, np.int32), np.zeros((12, 10), np.int32), 3, arch="cpu")
    assert y.shape == (2, 3, 5) and (y == 7).all()


def test_sizes_by_keyword_numbers_for_tensors_and_empty_grids(module):
    assert module["programs"](3, 2, 0.5, K=2, arch="cpu").tolist() == [2, 1]
    assert module["programs"](0, 5, 0.5, y=np.ones(2, np.float32), arch="cpu").tolist() == [0, 0]
    assert module["programs"](-3, -2, 0.5, K=0, arch="cpu").shape == (0,)


def test_interleaved_views_may_both_be_written(module):
    both = np.arange(24, dtype=np.int32).reshape(3, 4, 2)
    expected = both[..., ::-1].tolist()
    assert module["swap"](both[..., 0], both[..., 1], arch="cpu") is None
    assert both.tolist() == expected


def strided(shape, strides):
    return np.lib.stride_tricks.as_strided(np.zeros(64, np.int32), shape, [4 * stride for stride in strides])


def test_self_overlap_is_judged_exactly(module):
    for strides in np.ndindex(6, 6):
        places = np.add.outer(np.arange(3) * strides[0], np.arange(4) * strides[1])
        arguments = strided((3, 4), strides), np.ones((3, 4), np.int32)
        if len(np.unique(places)) == places.size:
            module["swap"](*arguments, arch="cpu")
            assert arguments[0].all()
        else:
            with pytest.raises(ckdsl.ArgumentError, match="overlap each other"):
                module["swap"](*arguments, arch="cpu")


INTS = np.zeros((4, 2), np.int32)
HUGE = np.broadcast_to(X[0], (2**31, 4))


@pytest.mark.parametrize(
    ("kernel", "arguments", "keywords", "message"),
    [
        ("affine", [], {}, "test.ckd:7:5: the argument 'x' is missing"),
        ("affine", [X, 1, None, X], {}, "takes 3 arguments by position, not 4"),
        ("affine", [X], {"x": X}, "'x' is given twice"),
        ("affine", [X], {"scal": 1}, "no parameter or constant 'scal'; did you mean 'scale'?"),
        ("affine", [X], {"SUM": True}, "did you mean 'SUMS'?"),
        ("affine", [X.tolist()], {}, "'x': expected a numpy array"),
        ("affine", [3], {}, "'x' must be an array, not int"),
        ("affine", [X.astype(float)], {}, "'x' is float64"),
        ("affine", [X], {"T": "f16"}, "'x' must be f16 (float16), not float32"),
        ("affine", [X], {"T": "f17"}, "must be a number, a bool, a type"),
        ("affine", [X[0]], {}, "'x' must have the axes [N, D], but its shape is (4,)"),
        ("affine", [X, 1, X[0].astype(np.float16)], {}, "T is f32 in 'x', but f16 in 'bias'"),
        ("affine", [X, 1, X[0, :3]], {}, "D is 4 in 'x', but 3 in 'bias'"),
        ("affine", [X], {"D": 5}, "its axis 1 should be 5"),
        ("affine", [X], {"y": X[:2].copy()}, "its axis 0 should be N = 3"),
        ("affine", [X, "2"], {}, "'scale' must be a number (f32), not str"),
        ("affine", [X, X], {}, "declare it f32[]"),
        ("affine", [X, 1e39], {}, "cannot hold 1e+39"),
        (
            "affine",
            [np.zeros((14, 4), np.float16)],
            {},
            "test.ckd:9:5: requirement not met: sevens are unlucky (N = 14)",
        ),
        ("affine", [X], {"sums": X[:, 0].copy()}, "no such output"),
        ("affine", [X], {"y": X}, "'y' is written, and shares memory with 'x'"),
        ("affine", [X], {"y": np.broadcast_to(X.copy(), X.shape)}, "read-only"),
        ("affine", [HUGE], {}, "no axis may be longer than 2**31 - 2**21"),
        ("affine", [X], {"EXTRA": print}, "or a ckdsl function"),
        ("affine", [X], {"schedule": "fast"}, "'affine' has no schedule 'fast'"),
        ("affine", [X], {"arch": "gfx943"}, "did you mean 'gfx942'?"),
        ("affine", [X], {"device": "cuda"}, "device must be one of auto, gpu, emulator"),
        ("affine", [X], {"device": "gpu"}, "arch='cpu' is the interpreter"),
        ("sized", [INTS[:0, 0], INTS, 1], {}, "would make the size B negative"),
        ("sized", [INTS[:, 0], INTS[:3], 1], {}, "axis 0 should be 2 * M = 2"),
        ("sized", [INTS[:, 0], INTS, 1.5], {}, "'n' must be i32, which cannot hold 1.5"),
        ("sized", [INTS[:, 0], INTS, 2**31], {}, "cannot hold 2147483648"),
        ("sized", [INTS[:, 0], INTS, 0], {}, "divides by zero (M = 2, n = 0)"),
        ("sized", [INTS[:, 0], INTS, -1], {}, "would have the shape (-2, 3, 1)"),
        ("swap", [INTS[:3], INTS[1:]], {}, "shares memory"),
        ("programs", [1, 1, 1], {}, "no argument determines the size K"),
        ("programs", [2**16, 2**15, 1], {"K": 1}, "over the limit of 2**31 - 1 programs"),
    ],
)
def test_mistaken_calls(module, kernel, arguments, keywords, message):
    with pytest.raises(ckdsl.ArgumentError) as caught:
        module[kernel](*arguments, **{"arch": "cpu", **keywords})
    assert message in str(caught.value)


def test_other_mistakes(module):
    kernel = module["affine"].compile(X, arch="cpu")
    for mistake, message in [
        (lambda: module["afine"], "did you mean 'affine'"),
        (lambda: module["lookup"](1), "only a kernel can call"),
        (lambda: module["lookup"].bind(tabel=X), "did you mean 'table'"),
        (lambda: module["affine"](X, EXTRA=module["lookup"], arch="cpu"), r"\.bind\(table=\.\.\.\)"),
        (lambda: kernel(X, SUMS=True), "fixed when the kernel was compiled"),
        (lambda: kernel(X, arch="gfx942"), "pass it to compile"),
        (lambda: kernel.binary, "has no binary"),
    ]:
        with pytest.raises(ckdsl.Error, match=message):
            mistake()


def test_the_interpreter_needs_no_compiler():
    script = f"""
import sys, numpy, ckdsl
ckdsl.loads({TEXT!r})["affine"](numpy.ones((3, 4), "f2"), arch="cpu")
print([name for name in sys.modules if name.startswith(("networkx", "click", "ckdsl.compiler", "ckdsl.backends"))])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_general_tensors_share_one_build():
    template = ckdsl.loads("kernel copy(x: f16[N, M]) -> (y: f16[N, M]):\n    y[:8, :8] = x[:8, :8]")["copy"]
    x = np.ones((8, 8), np.float16)
    assert template.specialize(x, arch="gfx942").variant == {"x": 1, "y": 1}
    assert template.specialize(x, arch="gfx942", general=["x"]).variant == {"x": None, "y": 1}
    with pytest.raises(ckdsl.ArgumentError, match="'general' lists some of x, y"):
        template(x, arch="cpu", general=["z"])
