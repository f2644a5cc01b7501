"""Matrix instructions, with operands laid out in C++ by the formulas of AMD's ISA manuals."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from ckdsl.backends.emulator import launch

from .building import ARCHES, hip, lanes_of, poisoned

CDNA = ("gfx90a", "gfx942", "gfx950")
RECENT = ("gfx942", "gfx950")


class Shape(NamedTuple):
    builtin: str
    arches: tuple
    m: int
    k: int
    blocks: int
    a: str
    b: str
    holder: str  # the builtin's type for A and B
    result: str = "f32"
    extra: str = ", 0, 0, 0"


PAIRS = [(a, b) for a in ("fp8", "bf8") for b in ("fp8", "bf8")]
SMALL = ((32, 8, 1), (16, 16, 1), (32, 4, 2), (16, 4, 4), (4, 4, 16))
SHAPES = [
    *(Shape(f"mfma_f32_{m}x{m}x{k}f16", CDNA, m, k, n, "f16", "f16", "vec<f16, 4>") for m, k, n in SMALL),
    *(Shape(f"mfma_f32_{m}x{m}x{k}bf16_1k", CDNA, m, k, n, "bf16", "bf16", "vec<i16, 4>") for m, k, n in SMALL),
    *(
        Shape(f"mfma_f32_{m}x{m}x{k}f32", CDNA, m, k, n, "f32", "f32", "f32")
        for m, k, n in ((32, 2, 1), (16, 4, 1), (32, 1, 2), (16, 1, 4), (4, 1, 16))
    ),
    Shape("mfma_f32_32x32x4bf16", ("gfx90a",), 32, 4, 1, "bf16", "bf16", "vec<i16, 2>"),
    Shape("mfma_i32_32x32x8i8", ("gfx90a",), 32, 8, 1, "i8", "i8", "i32", "i32"),
    Shape("mfma_i32_16x16x32_i8", RECENT, 16, 32, 1, "i8", "i8", "i64", "i32"),
    Shape("mfma_f32_16x16x8_xf32", ("gfx942",), 16, 8, 1, "xf32", "xf32", "vec<f32, 2>"),
    Shape("mfma_f64_16x16x4f64", CDNA, 16, 4, 1, "f64", "f64", "f64", "f64"),
    *(
        Shape(f"mfma_f32_{m}x{m}x{k}_{a}_{b}", RECENT, m, k, 1, a, b, "i64")
        for m, k in ((32, 16), (16, 32))
        for a, b in PAIRS
    ),
    *(
        Shape(f"mfma_f32_{m}x{m}x{k}_{t}", ("gfx950",), m, k, 1, t, t, f"vec<{t}, 8>")
        for m, k in ((32, 16), (16, 32))
        for t in ("f16", "bf16")
    ),
    # The first has no scales. The second halves A, by byte 1 of its scale, and doubles B.
    Shape(
        "mfma_scale_f32_32x32x64_f8f6f4",
        ("gfx950",),
        32,
        64,
        1,
        "fp8",
        "bf8",
        "vec<i32, 8>",
        extra=", 0, 1, 0, 0, 0, 0",
    ),
    Shape(
        "mfma_scale_f32_16x16x128_f8f6f4",
        ("gfx950",),
        16,
        128,
        1,
        "bf8",
        "fp8",
        "vec<i32, 8>",
        extra=", 1, 0, 1, 126 << 8, 0, 128",
    ),
    Shape("wmma_f32_16x16x16_f16_w32", ("gfx1100",), 16, 16, 1, "f16", "f16", "vec<f16, 16>", extra=""),
    Shape("wmma_f32_16x16x16_bf16_w32", ("gfx1100",), 16, 16, 1, "bf16", "bf16", "vec<i16, 16>", extra=""),
    Shape("wmma_f32_16x16x16_f16_w32_gfx12", ("gfx1201",), 16, 16, 1, "f16", "f16", "vec<f16, 8>", extra=""),
    Shape("wmma_f32_16x16x16_bf16_w32_gfx12", ("gfx1201",), 16, 16, 1, "bf16", "bf16", "vec<i16, 8>", extra=""),
    *(
        Shape(f"wmma_f32_16x16x16_{a}_{b}_w32_gfx12", ("gfx1201",), 16, 16, 1, a, b, "vec<i32, 2>", extra="")
        for a, b in PAIRS
    ),
]

# A is [block, i, k], B is [block, j, k] and D is [block, i, j].
KERNEL = """
KERNEL {builtin}(const {holder}* a, const {holder}* b, {result}* d) {{
    const int lane = threadIdx.x, j = lane % {m}, g = lane / {m};
    const int mine = {mine};
    vec<{result}, {registers}> c;
    for (int r = 0; r < {registers}; ++r) c[r] = d[({row}) * {m} + j];
    c = __builtin_amdgcn_{builtin}(a[mine], b[mine], c{extra});
    for (int r = 0; r < {registers}; ++r) d[({row}) * {m} + j] = c[r];
}}
"""


def source_of(shape, arch):
    groups = lanes_of(arch) // shape.m
    mine = "j" if arch == "gfx1100" else "lane" if shape.blocks > 1 else f"j * {groups} + g"
    row = {"gfx1100": "2 * r + g", "gfx1201": "8 * g + r"}.get(arch, f"r / 4 * {4 * groups} + 4 * g + r % 4")
    if shape.result == "f64":
        row = "4 * r + g"
    return KERNEL.format(**shape._asdict(), mine=mine, row=row, registers=shape.blocks * shape.m // groups)


def dtype_of(name, arch):
    suffix = {"fp8": "e4m3fnuz", "bf8": "e5m2fnuz"} if arch == "gfx942" else {"fp8": "e4m3fn", "bf8": "e5m2"}
    if name in suffix:
        return getattr(ml_dtypes, f"float8_{suffix[name]}")
    if name == "xf32":
        return np.float16  # which has the same mantissa
    return ml_dtypes.bfloat16 if name == "bf16" else np.dtype(f"{name[0]}{int(name[1:]) // 8}")


@pytest.mark.parametrize(
    ("arch", "shape"),
    [pytest.param(arch, shape, id=f"{arch}-{shape.builtin}") for shape in SHAPES for arch in shape.arches],
)
def test_product(arch, shape):
    code = hip("".join(source_of(other, arch) for other in SHAPES if arch in other.arches), arch)
    rng = np.random.default_rng(0)
    scale = 30 if shape.result == "i32" else 1
    a, b = (
        (scale * rng.standard_normal((shape.blocks, shape.m, shape.k))).astype(dtype_of(name, arch))
        for name in (shape.a, shape.b)
    )
    d = (scale * rng.standard_normal((shape.blocks, shape.m, shape.m))).astype(dtype_of(shape.result, arch))
    expected = d + a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2)
    if shape.a == "xf32":
        a, b = a.astype(np.float32), b.astype(np.float32)
    report = launch(code, shape.builtin, (1, 1, 1), (lanes_of(arch), 1, 1), [a, b, d])
    np.testing.assert_allclose(d, expected, rtol=0, atol=1e-13 if shape.result == "f64" else 1e-5)
    assert report.instructions["matrix"] == 1


BYTE_FLOATS = """
KERNEL narrow(const f32* x, i32* out, bool saturate) {
    if (saturate) __builtin_amdgcn_s_setreg(1 | 23 << 6, 1);
    const f32* mine = x + 4 * THREAD;
    const i32 low = __builtin_amdgcn_cvt_pk_fp8_f32(mine[0], mine[1], 0, false);
    out[THREAD] = __builtin_amdgcn_cvt_pk_bf8_f32(mine[2], mine[3], low, true);
}
KERNEL widen(const i32* in, vec<f32, 8>* out) {
    const i32 x = in[THREAD];
    const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(x, false), high = __builtin_amdgcn_cvt_pk_f32_bf8(x, true);
    out[THREAD] = {low[0], low[1], high[0], high[1],
                   __builtin_amdgcn_cvt_f32_fp8(x, 0), __builtin_amdgcn_cvt_f32_fp8(x, 1),
                   __builtin_amdgcn_cvt_f32_bf8(x, 2), __builtin_amdgcn_cvt_f32_bf8(x, 3)};
}
"""


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("arch", [arch for arch in ARCHES if arch not in ("gfx90a", "gfx1100")])
def test_byte_floats_round_trip(arch, saturate):
    code = hip(BYTE_FLOATS, arch)
    x = np.random.default_rng(0).standard_normal((64, 4)).astype(np.float32)
    x[:2] = [[1e6], [-1e6]]
    packed, widened = poisoned(64, np.int32), poisoned((64, 8), np.float32)
    launch(code, "narrow", (1, 1, 1), (64, 1, 1), [x, packed, np.bool_(saturate)])
    launch(code, "widen", (1, 1, 1), (64, 1, 1), [packed, widened])
    for column, name in enumerate(("fp8", "fp8", "bf8", "bf8")):
        dtype = dtype_of(name, arch)
        largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
        expected = x[:, column].clip(-largest, largest).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(widened[:, column], expected)
        np.testing.assert_array_equal(widened[:, 4 + column], expected)
