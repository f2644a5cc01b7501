"""C++ expressions of `a`, `b` and `c`, each with what numpy says it should give."""

from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np

TYPES = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
TYPES |= {"f16": np.dtype("f2"), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
FLOATS = ("f16", "bf16", "f32", "f64")


@dataclass(frozen=True)
class Case:
    name: str
    source: str  # the type of a, b and c
    result: str
    code: str
    expected: object  # takes Python integers in object arrays, or float64
    ulps: float = 0  # the error allowed, in units of the result's epsilon
    specials: bool = True  # whether the data has infinities, NaN and extremes


def _each(function):
    return np.vectorize(function, otypes=[object])


def _integer_cases(t):
    bits, signed = 8 * TYPES[t].itemsize, t[0] == "i"
    u = f"u{max(bits, 32)}"  # wrapping arithmetic is done unsigned, where C++ defines it
    low, high = np.iinfo(TYPES[t]).min, np.iinfo(TYPES[t]).max
    mask = (1 << bits) - 1
    divisor = "(b == 0 || b == -1 ? 3 : b)" if signed else "(b == 0 ? 3 : b)"

    def safe(b):
        return np.where((b == 0) | (b == -1), 3, b)

    def truncated(a, b):
        return abs(a) // abs(b) * np.where((a < 0) == (b < 0), 1, -1).astype(object)

    n = f"(b & {bits - 1})"
    table = {
        "add": (f"{u}(a) + b - c", lambda a, b, c: a + b - c),
        "add3": (f"{u}(a) + b + c + 77777", lambda a, b, c: a + b + c + 77777),
        "mad": (f"{u}(a) * b + c", lambda a, b, c: a * b + c),
        "scale": (f"{u}(a) * 1000 + ({u}(b) << 3)", lambda a, b, c: a * 1000 + b * 8),
        "div": (f"a / {divisor}", lambda a, b, c: truncated(a, safe(b))),
        "mod": (f"a % {divisor}", lambda a, b, c: a - truncated(a, safe(b)) * safe(b)),
        "div7": ("a / 7 - (a % 7 < 0)", lambda a, b, c: a // 7),
        "logic": ("(a & b) | (~a & c)", lambda a, b, c: a & b | ~a & c),
        "parity": ("~(a ^ b) ^ (c | a)", lambda a, b, c: ~(a ^ b) ^ (c | a)),
        "shl": (f"{u}(a) << {n}", lambda a, b, c: a << (b & bits - 1)),
        "shr": (f"a >> {n}", lambda a, b, c: a >> (b & bits - 1)),
        "field": (f"{t}({u}(a) << 2) >> 5", lambda a, b, c: (((a << 2) - low & mask) + low) >> 5),
        "extremes": (
            "a < b ? (b < c ? c : b) : (a < c ? a : c)",
            _each(lambda a, b, c: max(b, c) if a < b else min(a, c)),
        ),
        "min3": ("lesser(lesser(a, b), c)", _each(min)),
        "max3": ("greater(greater(a, b), c)", _each(max)),
        "clamp": (f"lesser(greater(a, {t}(3)), {t}(99))", _each(lambda a, b, c: min(max(a, 3), 99))),
        "compare": (
            "(a < b) + 2 * (a <= c) + 4 * (b == c) + 8 * (a != c) + 16 * (b > c) + 32 * (a >= 50)",
            _each(lambda a, b, c: (a < b) + 2 * (a <= c) + 4 * (b == c) + 8 * (a != c) + 16 * (b > c) + 32 * (a >= 50)),
        ),
        "popcount": (f"__builtin_popcountg(u{bits}(a))", _each(lambda a, b, c: (a & mask).bit_count())),
        "clz": (f"__builtin_clzg(u{bits}(a), {bits})", _each(lambda a, b, c: bits - (a & mask).bit_length())),
        "ctz": (f"__builtin_ctzg(u{bits}(a), -1)", _each(lambda a, b, c: (a & -a).bit_length() - 1)),
        "reverse": (f"__builtin_bitreverse{bits}(a)", _each(lambda a, b, c: int(f"{a & mask:0{bits}b}"[::-1], 2))),
        "rotate": (
            f"__builtin_rotateright{bits}(a, b)",
            lambda a, b, c: ((a & mask) << bits | a & mask) >> (b & bits - 1),
        ),
    }
    if bits >= 16:
        swapped = _each(lambda a, b, c: int.from_bytes((a & mask).to_bytes(bits // 8, "big"), "little"))
        table["swap"] = (f"__builtin_bswap{bits}(a)", swapped)
        for name, sign in (("add", 1), ("sub", -1)):
            saturated = _each(lambda a, b, c, sign=sign: min(max(a + sign * b, low), high))
            table[f"{name}_sat"] = (f"__builtin_elementwise_{name}_sat(a, b)", saturated)
    if bits >= 32:
        double = {"i32": "i64", "u32": "u64", "i64": "__int128", "u64": "unsigned __int128"}[t]
        table["mul_hi"] = (f"({double})a * b >> {bits}", lambda a, b, c: a * b >> bits)
        table["mul24"] = (
            f"{u}(a >> {bits - 20}) * (b >> {bits - 20}) + c",
            lambda a, b, c: (a >> bits - 20) * (b >> bits - 20) + c,
        )
    if signed:
        table["abs"] = (f"a < 0 ? -{u}(a) : a", lambda a, b, c: abs(a))
    cases = [Case(f"{name}_{t}", t, t, *entry) for name, entry in table.items()]
    cases += [Case(f"{t}_to_{to}", t, to, "a", lambda a, b, c: a) for to in ("i64", "u8", "f32", "f64")]
    return [*cases, Case(f"{t}_to_f16", t, "f16", "a % 4099", lambda a, b, c: a - truncated(a, 4099) * 4099)]


def _float_cases(t):
    wide = "f64" if t == "f64" else "f32"

    def call(name, *arguments):
        return f"__builtin_elementwise_{name}({', '.join(f'{wide}({x})' if t == 'bf16' else x for x in arguments)})"

    exact = {
        "add": ("a + b", lambda a, b, c: a + b),
        "sub": (f"{t}(0.5) - a", lambda a, b, c: 0.5 - a),
        "mul": (f"-a * {t}({call('abs', 'b')})", lambda a, b, c: -a * abs(b)),
        "literal": (f"a * {t}(3.25)", lambda a, b, c: a * 3.25),
        "div": ("a / b", lambda a, b, c: a / b),
        "min": (call("min", "a", "b"), lambda a, b, c: np.fmin(a, b)),
        "max3": (call("max", call("max", "a", "b"), "c"), lambda a, b, c: np.fmax(np.fmax(a, b), c)),
        "maximum": (call("maximum", "a", "b"), lambda a, b, c: np.maximum(a, b)),
        "clamp": (call("min", call("max", "a", f"{t}(0)"), f"{t}(1)"), lambda a, b, c: np.fmin(np.fmax(a, 0), 1)),
        "floor": (call("floor", "a"), lambda a, b, c: np.floor(a)),
        "ceil": (call("ceil", "a"), lambda a, b, c: np.ceil(a)),
        "trunc": (call("trunc", "a"), lambda a, b, c: np.trunc(a)),
        "rint": (call("roundeven", "a"), lambda a, b, c: np.rint(a)),
        "select": ("a > b ? -c : a", lambda a, b, c: np.where(a > b, -c, a)),
        "copysign": (call("copysign", "a", "b"), lambda a, b, c: np.copysign(a, b)),
    }
    cases = [Case(f"{name}_{t}", t, t, *entry) for name, entry in exact.items()]
    cases.append(Case(f"sqrt_{t}", t, t, call("sqrt", "a"), lambda a, b, c: np.sqrt(a), ulps=1))
    cases.append(Case(f"fma_{t}", t, t, call("fma", "a", "b", "-c"), _fused, ulps=1, specials=False))
    tests = {
        "a < b": lambda a, b: a < b,
        "a <= b": lambda a, b: a <= b,
        "a == b": lambda a, b: a == b,
        "a != b": lambda a, b: a != b,
        "!(a > b)": lambda a, b: ~(a > b),
        "!(a >= b)": lambda a, b: ~(a >= b),
        "a < b || a > b": lambda a, b: (a < b) | (a > b),
        "a != a || b != b": lambda a, b: np.isnan(a) | np.isnan(b),
        "a == a && b == b": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
        "__builtin_isfinite(a)": lambda a, b: np.isfinite(a),
        "__builtin_isfpclass(a, 0x24)": lambda a, b: np.isneginf(a) | ((a == 0) & np.signbit(a)),
    }
    code = " + ".join(f"(({test}) << {bit})" for bit, test in enumerate(tests))
    cases.append(
        Case(
            f"compare_{t}",
            t,
            "i32",
            code,
            lambda a, b, c: sum(test(a, b) << bit for bit, test in enumerate(tests.values())),
        )
    )
    cases += [
        Case(f"{t}_to_{to}", t, to, "a", lambda a, b, c: a)
        for to in FLOATS
        if {t, to} not in ({t}, {"f64", "bf16"}, {"f64", "f16"}, {"f16", "bf16"})
    ]
    for to, factor in (("i32", -1024), ("i64", -(2**40)), ("u32", 1024), ("u64", 2**40), ("u8", 16)):
        code = f"__builtin_elementwise_abs({wide}(a)) * {factor}"
        expected = _each(lambda a, b, c, factor=factor: int(abs(a) * factor))
        cases.append(Case(f"{t}_to_{to}", t, to, code, expected, specials=False))
    return cases


def _fused(a, b, c):
    return _each(lambda a, b, c: float(Fraction(a) * Fraction(b) - Fraction(c)))(a, b, c)


def _library_cases():
    # The device libraries promise 1 to 3 ulps for these, on top of half an ulp for rounding the reference.
    functions = {"exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "tanh": np.tanh}
    functions["rsqrt"] = lambda a: 1 / np.sqrt(a)
    cases = []
    for name, function in functions.items():
        for t, suffix in (("f32", "f"), ("f64", "")):
            cases.append(Case(f"{name}_{t}", t, t, f"{name}{suffix}(a)", lambda a, b, c, f=function: f(a), ulps=3))
    for name in ("exp2", "log2"):
        function = functions[name]
        cases.append(
            Case(
                f"{name}_f16",
                "f16",
                "f16",
                f"__builtin_elementwise_{name}(a)",
                lambda a, b, c, f=function: f(a),
                ulps=1,
            )
        )
    return [
        *cases,
        Case("sin_f32", "f32", "f32", "sinf(a)", lambda a, b, c: np.sin(a), ulps=3),
        Case("rcp_f32", "f32", "f32", "__builtin_amdgcn_rcpf(a)", lambda a, b, c: 1 / a, ulps=1, specials=False),
        Case(
            "ldexp_f32",
            "f32",
            "f32",
            "ldexpf(a, i32(b * 9))",
            lambda a, b, c: a * 2.0 ** np.trunc(b * 9),
            specials=False,
        ),
        Case("mantissa_f32", "f32", "f32", "__builtin_amdgcn_frexp_mantf(a)", lambda a, b, c: np.frexp(a)[0]),
        Case("exponent_f32", "f32", "i32", "__builtin_amdgcn_frexp_expf(a)", lambda a, b, c: np.frexp(a)[1]),
        Case(
            "median_f32",
            "f32",
            "f32",
            "__builtin_amdgcn_fmed3f(a, b, c)",
            lambda *abc: np.median(abc, axis=0),
            specials=False,
        ),
        Case("mixed_f32", "f16", "f32", "fmaf(a, -b, fabsf(c))", lambda a, b, c: abs(c) - a * b),
        Case(
            "mixed_f16", "f16", "f16", "fmaf(a, 1.0009765625f * b, c)", lambda a, b, c: a * b * 1.0009765625 + c, ulps=1
        ),
        Case("toward_zero", "f32", "f32", "__builtin_amdgcn_cvt_pkrtz(b, a)[1]", _half_toward_zero, specials=False),
        Case(
            "dot2",
            "f16",
            "f32",
            "__builtin_amdgcn_fdot2({a, b}, {c, -a}, 2.0f, false)",
            lambda a, b, c: a * c - b * a + 2,
            ulps=1,
            specials=False,
        ),
        Case("permute", "u32", "u32", "__builtin_amdgcn_perm(a, b, c & 0x0f0f0f0f)", _each(_permuted)),
        Case("widening_mad", "i32", "i64", "i64(a) * b + c", lambda a, b, c: a * b + c),
    ]


def _half_toward_zero(a, b, c):
    step = 2.0 ** np.maximum(np.frexp(a)[1] - 11, -24)
    return np.trunc(a / step) * step


def _permuted(a, b, c):
    data = list((a << 32 | b).to_bytes(8, "little"))
    choices = data + [255 * (data[n] >> 7) for n in (1, 3, 5, 7)] + [0, 255, 255, 255]
    return int.from_bytes(bytes(choices[selector & 15] for selector in c.to_bytes(4, "little")), "little")


GROUPS = {
    "narrow integers": [case for t in ("i8", "u8", "i16", "u16") for case in _integer_cases(t)],
    "wide integers": [case for t in ("i32", "u32", "i64", "u64") for case in _integer_cases(t)],
    "floats": [case for t in FLOATS for case in _float_cases(t)] + _library_cases(),
}
