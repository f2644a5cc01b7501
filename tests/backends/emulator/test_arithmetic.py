"""Whatever hipcc makes of ordinary C++ arithmetic gives numpy's answer."""

import ml_dtypes
import numpy as np
import pytest

from ckdsl.backends.emulator import launch
from support import every

from .building import arches, hip, poisoned
from .expressions import FLOATS, GROUPS, TYPES

COUNT = 256

# Each expression is built three ways, to reach the vector, the packed and sub-word, and the scalar instructions.
HEAD = """
template <class T> __device__ T lesser(T a, T b) { return a < b ? a : b; }
template <class T> __device__ T greater(T a, T b) { return a > b ? a : b; }
template <class T> struct alignas(4 * sizeof(T)) Four { T at[4]; };
template <class T, class R, R f(T, T, T)>
__device__ void apply(const T* __restrict__ x, R* __restrict__ lanes, R* __restrict__ fours, R* __restrict__ waves) {
    const u32 i = threadIdx.x, w = blockIdx.x;
    if (i == 0) waves[w] = f(x[w], x[256 + w], x[512 + w]);
    if (w < 4 && i < 64) lanes[64 * w + i] = f(x[64 * w + i], x[256 + 64 * w + i], x[512 + 64 * w + i]);
    if (w == 0) {
        const Four<T>* in = (const Four<T>*)x;
        Four<T> a = in[i], b = in[64 + i], c = in[128 + i];
        Four<R> out;
        for (int k = 0; k < 4; ++k) out.at[k] = f(a.at[k], b.at[k], c.at[k]);
        ((Four<R>*)fours)[i] = out;
    }
}
#define CASE(name, T, R, ...) \\
    __device__ inline R name##_of(T a, T b, T c) { return R(__VA_ARGS__); } \\
    KERNEL name(const T* __restrict__ x, R* p, R* q, R* r) { apply<T, R, name##_of>(x, p, q, r); }
"""


def source_of(cases):
    return HEAD + "".join(f"CASE({case.name}, {case.source}, {case.result}, {case.code})\n" for case in cases)


def data_for(case):
    rng = np.random.default_rng(7)
    dtype = TYPES[case.source]
    if case.source in FLOATS:
        info = ml_dtypes.finfo(dtype)
        values = rng.standard_normal((3, COUNT)).astype(dtype)
        edges = [0.0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, info.smallest_normal] if case.specials else [1, -2.5]
    else:
        info = np.iinfo(dtype)
        values = rng.integers(info.min, info.max, (3, COUNT), dtype, endpoint=True)
        values >>= rng.integers(0, info.bits, (3, COUNT), dtype) * (np.arange(COUNT) % 2).astype(dtype)
        edges = [0, 1, 2, 50, info.max, info.max - 1, info.min, info.min + 1 if info.min == 0 else -1]
    values[:, :96] = rng.choice(np.array(edges, dtype), (3, 96))
    return values


def mismatches(case, values, found):
    dtype = TYPES[case.result]
    with np.errstate(all="ignore"):
        exact = np.asarray(case.expected(*values.astype(np.float64 if case.source in FLOATS else object)))
        if case.result not in FLOATS:
            return found.astype(object) % 2 ** (8 * dtype.itemsize) != exact.astype(object) % 2 ** (8 * dtype.itemsize)
        # An integer is rounded once, by way of a type that holds all of its bits.
        wide = np.array([np.longdouble(str(x)) for x in exact]) if case.source not in FLOATS else exact.astype(float)
        expected = wide.astype(dtype).astype(np.float64)
        info = ml_dtypes.finfo(dtype)
        rtol, atol = case.ulps * float(info.eps), case.ulps * float(info.smallest_subnormal)
        return ~np.isclose(found.astype(np.float64), expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("group", every(2, GROUPS))
@pytest.mark.parametrize("arch", arches("gfx942"))
def test_expressions_agree_with_numpy(arch, group):
    code = hip(source_of(GROUPS[group]), arch)
    wrong = []
    for case in GROUPS[group]:
        values = data_for(case)
        outputs = poisoned((3, COUNT), TYPES[case.result])
        launch(code, case.name, (COUNT, 1, 1), (64, 1, 1), [values, *outputs], batch_lanes=64 * COUNT)
        for form, found in zip(("lanes", "fours", "waves"), outputs, strict=True):
            bad = mismatches(case, values, found)
            if bad.any():
                wrong.append(f"{case.name} by {form}: {values[:, bad.argmax()]} gave {found[bad.argmax()]}")
    assert not wrong, "\n".join(wrong)
