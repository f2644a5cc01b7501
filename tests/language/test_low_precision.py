"""i8, tf32, e2m1 and e8m0: their casts, their tensors and their dots; and 16-bit floats made two at a time."""

import re

import ml_dtypes
import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.ops import Dot, Paired
from ckdsl.ir.types import DTYPES
from support import AMD, BF16, F16, F32, assert_close, every, normal, on, poisoned, wide

E2M1, E8M0 = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e8m0fnu)
CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EVERYWHERE = on("cpu", "gfx942", "sm_90")


def load(source):
    return ckdsl.loads(source)["f"]


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def unpacked(packed):
    return CODES[np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)]


def lowered(kernel, arch, **constants):
    return compiler.lower(*kernel.specialize(arch=arch, **constants).compiler_inputs).body


@EVERYWHERE
def test_casts(arch):
    source = """
kernel f(x: f32[1024]) -> (y: f32[3, 1024], scales: f32[256]):
    y[0], y[1], y[2] = f32(tf32(x)), f32(e2m1(x)), f32(e8m0(x))
    scales[:] = f32(bitcast(u8(arange(256)), e8m0))
"""
    x = normal(0, F32, 1024) * 3
    x[:65], x[65:70] = np.arange(-32, 33) / 4, [1 + 2.0**-11, 1 + 3 * 2.0**-11, np.inf, np.nan, 2.0**-140]
    y, scales = load(source)(x, arch=arch)
    # f16 has tf32's ten bits.
    np.testing.assert_array_equal(y[0], x.astype(F16))
    np.testing.assert_array_equal(y[1], wide(np.nan_to_num(x).clip(-6, 6).astype(E2M1)))
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(y[2], np.exp2(np.floor(np.log2(np.abs(wide(x)) / 0.75)).clip(-127, 127)))
    np.testing.assert_array_equal(scales, [*np.exp2(np.arange(-127.0, 128)), np.nan])


@on("gfx90a", "gfx1100", "sm_90")
def test_every_fp8_widens_exactly(arch):
    formats = ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"]
    lines = [
        line
        for n, name in enumerate(formats)
        for line in (
            f"x{n} = bitcast(codes[:], {name})",
            f"y[{n}, 0], y[{n}, 1], y[{n}, 2] = f32(x{n}), f32(bf16(x{n})), f32(f16(x{n}))",
            f"short[{n}] = f16(bitcast(codes[0:1], {name}))",  # too few registers to make a word
            f"products[{n}] = dot(bitcast(codes[:, 0:16], {name}), {name}(arange(16)[:, None] == arange(16)[None, :]))",
        )
    ]
    results = "y: f32[4, 3, 16, 256], short: f16[4, 1, 256], products: f32[4, 16, 16]"
    kernel = load("\n    ".join([f"kernel f(codes: u8[16, 256]) -> ({results}):", *lines]) + "\n")
    codes = np.tile(np.arange(256, dtype=np.uint8), (16, 1))  # the dot takes the least, which are denormal
    y, short, products = kernel(codes, arch=arch)
    for n, name in enumerate(formats):
        exact = wide(codes.view(DTYPES[name].numpy))
        for got in (*y[n], short[n].repeat(16, 0)):
            np.testing.assert_array_equal(got, exact)
            assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all()
        np.testing.assert_array_equal(products[n], exact[:, :16])


@on("gfx90a", "gfx942", "gfx1201", "sm_90")
def test_every_fp8_rounds_ties_to_even_and_saturates(arch):
    formats = [DTYPES[name] for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")]
    lines = "".join(f"    y[{n}] = f32({dtype}(x[{n}]))\n" for n, dtype in enumerate(formats))
    kernel = load(f"kernel f(x: f32[4, 8, 128]) -> (y: f32[4, 8, 128]):\n{lines}")
    numbers = np.array([np.arange(128, dtype=np.uint8).view(dtype.numpy).astype(F32) for dtype in formats])
    ties = (numbers + np.roll(numbers, -1, 1)) / 2
    x = np.stack([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)], 1)
    x[:, 0, :4] = 1e-45, 1e6, 3e38, np.inf
    x = np.concatenate([x, -x], 1)
    for got, given, dtype in zip(kernel(x, arch=arch), x, formats, strict=True):
        exact = wide(given.clip(-dtype.largest, dtype.largest).astype(dtype.numpy))
        np.testing.assert_array_equal(got, exact)
        assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all()


@EVERYWHERE
def test_bitcast_is_numpys_view(arch):
    source = """
kernel f(x: u32[5, 24]) -> (a: i8[5, 96], b: u64[5, 12], c: f32[5, 192], d: u16[5, 48], e: u32[24, 5]):
    a[:], b[:], c[:] = bitcast(x, i8), bitcast(x, u64), f32(bitcast(x, e2m1))
    d[:] = bitcast(e2m1(f32(bitcast(x, e2m1))), u16)
    e[:] = bitcast(bitcast(x.T, u8) ^ 1, u32)
"""
    x = random_bytes(5, 96)
    a, b, c, d, e = load(source)(x.view(np.uint32), arch=arch)
    assert all((got.view(np.uint8) == x).all() for got in (a, b, d)) and (c == unpacked(x)).all()
    assert (e == (x ^ 1).view(np.uint32).T).all()


@EVERYWHERE
def test_a_tensor_of_e2m1_is_bytes(arch):
    source = """
kernel f(w: e2m1[N, K], rows: i32[8]) -> (y: f32[4, 8, K], one: f32[], copy: e2m1[N, K], halves: e2m1[4] = 0.5):
    grid k in range(0, K, 32)
    y[0, :, k:k + 32], y[1, :, k:k + 32] = f32(w[0:8, k:k + 32]), f32(w[0:8, k - 1:k + 31])
    y[2, :, k:k + 32], y[3, :, k:k + 32] = f32(w[rows, k:k + 32]), f32(w.T[2 * k:2 * k + 64:2, 0:8].T)
    copy[0:8, k:k + 32] = e2m1(-f32(w[0:8, k:k + 32]))
    if k == 0:
        one[...] = f32(w[1, 3])
"""
    w, rows = random_bytes(8, 35), np.arange(8, dtype=np.int32) * 3 % 8
    y, one, copy, halves = load(source)(w, rows, arch=arch)
    values = unpacked(w)
    expected = [
        values,
        np.pad(values, [(0, 0), (1, 0)])[:, :-1],
        values[rows],
        np.pad(values[:, ::2], [(0, 0), (0, 35)]),
    ]
    assert (y == expected).all() and one == values[1, 3] and (copy == w ^ 0x88).all() and halves.tolist() == [17, 17]


def test_a_constant_is_learnt_from_the_bytes():
    kernel = load("kernel f[T = e2m1, D = 2](w: T[D]) -> (y: f32[D]):\n    y[:] = f32(w)\n")
    assert (kernel(w := random_bytes(5), arch="cpu") == unpacked(w)).all()


PRODUCT = """
kernel f[A = i8, B = A, C = f32, X = A, Y = B, BK = 64](a: A[M, K], b: B[N, K]) -> (c: C[M, N]):
    grid j in range(0, N, 64), i in range(0, M, 64)
    acc = zeros([64, 64], C)
    for k in range(0, K, BK):
        acc += dot(X(a[i:i + 64, k:k + BK]), Y(b[j:j + 64, k:k + BK]).T)
    c[i:i + 64, j:j + 64] = acc
"""


@on("cpu", *AMD, "sm_90")
def test_integer_dots_are_exact(arch):
    a, b = (random_bytes(n, 208, seed=n).view(np.int8) for n in (70, 100))
    assert (load(PRODUCT)(a, b, C="i32", arch=arch) == a.astype(np.int64) @ b.T).all()


def test_an_integer_dot_may_not_overflow():
    a = np.full((1, 2**17), -128, np.int8)
    with pytest.raises(ckdsl.KernelError, match="signed overflow"):
        load(PRODUCT)(a, a, C="i32", BK=4096, arch="cpu")


@on("cpu", "gfx942", "gfx950", "sm_90")
def test_tf32_dots(arch):
    a, b = normal(0, F32, (70, 100), (100, 100))
    c = load(PRODUCT)(a, b, X="tf32", Y="tf32", BK=32, c=poisoned((70, 100), F32), arch=arch)
    assert_close(c, wide(a.astype(F16)) @ wide(b.astype(F16)).T)


@on("cpu", "gfx942", "gfx950", "gfx1201", "sm_90")
@pytest.mark.parametrize(
    "names",
    every(
        2,
        [
            ("e5m2", "e4m3"),
            ("e4m3", "e5m2"),
        ],
    ),
)
def test_dots_of_two_kinds_of_fp8(arch, names):
    """Of small integers, which wgmma's short sum keeps too."""
    rng, dtypes = np.random.default_rng(0), [DTYPES[name + "fnuz" * (arch == "gfx942")].numpy for name in names]
    a, b = (rng.integers(-4, 5, (n, 208)).astype(dtype) for n, dtype in zip((70, 100), dtypes, strict=True))
    assert (load(PRODUCT)(a, b, arch=arch) == wide(a) @ wide(b).T).all()


SCALED = """
kernel f[A = e2m1, B = e2m1, BM = 64, BK = 128](
    a: A[M, K], b: B[N, K], b_scale: e8m0[N, K // 32], a_scale: e8m0[M, K // 32] = None,
) -> (c: f32[M, N]):
    grid j in range(0, N, 64), i in range(0, M, BM)
    acc = zeros([BM, 64])
    for k in range(0, K, BK):
        blocks = k // 32 + arange(BK // 32)
        at, bt = a[i:i + BM, k:k + BK], b[j:j + 64, k:k + BK]
        acc += dot_scaled(at, None if a_scale is None else a_scale[i:i + BM, blocks], bt.T, b_scale[j:j + 64, blocks].T)
    c[i:i + BM, j:j + 64] = acc
"""


@on("cpu", "gfx942", "gfx950", "sm_90")
@pytest.mark.parametrize(
    "case",
    [
        ("e2m1", "e2m1", True, {}),
        ("e4m3", "e2m1", True, {"BM": 16}),
        ("bf16", "e2m1", False, {"BM": 16}),
        *every(
            9,
            [
                ("e5m2", "e4m3", False, {"BK": 96}),
                ("e2m1", "e5m2", True, {"BK": 32}),
                ("f16", "e2m1", False, {"BK": 32}),
            ],
        ),
    ],
)
def test_dot_scaled(arch, case):
    (*names, has_a_scale, tile), rng, arguments, factors = case, np.random.default_rng(0), {}, []
    for name, dtype, lines in zip("ab", names, (40, 100), strict=True):
        data = random_bytes(lines, 160, seed=lines) if dtype == "e2m1" else normal(1, DTYPES[dtype].numpy, (lines, 320))
        factors.append(unpacked(data) if dtype == "e2m1" else wide(data))
        arguments[name] = data
        if name == "b" or has_a_scale:
            arguments[f"{name}_scale"] = scale = np.exp2(rng.integers(-3, 3, (lines, 10))).astype(E8M0)
            factors[-1] *= wide(scale).repeat(32, 1)
    c = load(SCALED)(**arguments, A=names[0], B=names[1], **tile, c=poisoned((40, 100), F32), arch=arch)
    assert_close(c, factors[0] @ factors[1].T)


@pytest.mark.parametrize(
    ("source", "arch", "constants", "instruction", "formats"),
    [
        *((PRODUCT, arch, {"C": "i32"}, "mfma|wmma|wgmma", "i8 i8") for arch in [*AMD, "sm_90"]),
        *(
            (PRODUCT, arch, {"A": "f32", "X": "tf32", "Y": "tf32"}, "mfma|wgmma", "tf32 tf32")
            for arch in ("gfx942", "sm_90")
        ),
        *((PRODUCT, arch, {"A": "e4m3", "B": "e5m2"}, "", "e4m3 e5m2") for arch in ("gfx950", "gfx1201", "sm_90")),
        (SCALED, "gfx950", {"A": "e4m3"}, "scaled mfma", "e2m1 e4m3"),
        (SCALED, "sm_90", {"A": "e4m3"}, "wgmma", "bf16 bf16"),
    ],
)
def test_the_native_instruction_is_used(source, arch, constants, instruction, formats):
    for dot in lowered(load(source), arch, **constants).find(Dot):
        unit = dot.planned.instruction
        assert re.match(instruction, str(unit)) and sorted(map(str, unit.dtypes)) == formats.split()
    assert load(source).compile(arch=arch, **constants).binary if arch == "sm_90" else dot


PAIRS = [
    "T(q & 15)",
    "(T(q >> 4) - 8) * s",
    "T((f32(q & 15) - f32(q[:, :1] >> 4)) * f32(s))",
    "T(q)",
    "T(i8(q)) * s",
    "T(i32(q) - 100)",
    "T(f32(i16(q) - 128) + 3.0)",
    "T(bitcast(q, e2m1))[:, :32] * s",
    "T(bitcast(q, e4m3)) + s",
    "T(q & 7) * s - s * 1.5",
]


@on("gfx942", "sm_90")
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_pairs_give_the_bits_that_f32_does(arch, dtype):
    lines = "".join(f"    y[{row}] = {expression}\n" for row, expression in enumerate(PAIRS))
    head = f"kernel f[T = f16](bytes: u8[24, 32], scales: T[24, 1]) -> (y: T[{len(PAIRS)}, 24, 32]):\n"
    kernel = load(f"{head}    q, s = bytes[:], scales[:]\n{lines}")
    q, s = np.tile(np.arange(256, dtype=np.uint8), 3).reshape(24, 32), normal(0, dtype, (24, 1))
    s[:2, 0] = ml_dtypes.finfo(dtype).smallest_subnormal * 5, ml_dtypes.finfo(dtype).max / 3
    got, expected = (wide(kernel(q, s, arch=name)) for name in (arch, "cpu"))
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", "bf16"), ("sm_90", "f16"), ("gfx942", "f16")])
@pytest.mark.parametrize("expression", [x for x in PAIRS if "e4m3" not in x])
def test_unpacking_makes_no_tile_of_f32(arch, dtype, expression):
    source = f"kernel f[T = f16](q: u8[64, 32], s: T[64, 1]) -> (y: T[64, 32]):\n    y[:] = {expression}\n"
    body = lowered(load(source), arch, T=dtype)
    assert body.find(Paired)
    assert not [x for op in body.walk() for x in op.results if x.dtype.name == "f32" and x.type.elements > 64]


@pytest.mark.parametrize(
    ("parameters", "line", "message"),
    [
        ("x: tf32[4]", "pass", "pass an f32, and cast it with tf32"),
        ("x: e2m1", "pass", "pass an f32, and cast it with e2m1"),
        ("x: e2m1[3]", "pass", "its last axis must be even"),
        ("inout x: e2m1[8]", "x[1:3] = 1.0", "ends are known to be even"),
        ("x: u8[4, 4]", "dot(x, x)", "floats or two tiles of i8"),
        ("x: i8[4, 4]", "dot(x, x, zeros([4, 4]))", "the accumulator of dot must be i32"),
        ("x: f32[4, 4]", "dot(tf32(x), x)", r"cast one of them, as in tf32\(x\)"),
        ("x: f32[32, 32]", "dot_scaled(x, None, x, None)", "must be e2m1, an fp8, f16 or bf16"),
        ("x: e4m3[48, 48]", "dot_scaled(x, e8m0(1.0), x, None)", "does not divide the contraction, 48"),
        ("x: e4m3[64, 64], s: e8m0[64, 2]", "dot_scaled(x, s, x, s)", r"does not fit b_scale, of shape \[2, 64\]"),
        ("x: e4m3[64, 64], s: u8[64, 2]", "dot_scaled(x, s, x, None)", "a_scale must be e8m0"),
        ("x: u8[3]", "bitcast(x, u16)", "not a whole number of u16"),
        ("x: u8", "bitcast(x, e2m1)", "a scalar has none"),
    ],
)
def test_mistakes(parameters, line, message):
    with pytest.raises(ckdsl.CompileError, match=message):
        load(f"kernel f({parameters}):\n    {line}\n").compile(arch="cpu")


def test_an_odd_count_of_e2m1_is_refused_at_the_launch():
    with pytest.raises(ckdsl.ArgumentError, match=r"its last axis must be even \(K = 5\)"):
        load("kernel f(x: f32[K], w: e2m1[K]):\n    pass\n")(np.zeros(5, F32), random_bytes(2), arch="cpu")
