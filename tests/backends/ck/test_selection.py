"""Which instructions plain kernels get."""

import re
from collections import Counter

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.backends.emulator import watch
from ckdsl.ir.ops import Atomic
from ckdsl.ir.types import DTYPES
from ckdsl.targets import TARGETS
from support import BF16, F16, F32, ROOT, assert_close, normal, on, poisoned, wide

MODULE = ckdsl.loads("""
fn quartic(t):
    return t * (0.5 + t * (0.25 + t * (0.125 + t * (0.0625 + t * 0.03125))))

kernel alone(x: f32[64, 64]) -> (y: f32[64, 64]):
    y[:] = quartic(x[:])

kernel after_a_dot[K = 16](x: f16[64, K]) -> (y: f32[64, 64]):
    y[:] = quartic(dot(x[:], x[:].T) / 16.0)

kernel squashed(x: f16[64, 16]) -> (y: f32[64, 64]):
    y[:] = tanh(dot(x[:], x[:].T))

kernel split_k[TRANSPOSED = false](a: f16[64, 32], b: f16[64, 32]) -> (y: f32[64, 64] = 0):
    product = dot(a[:], b[:].T)
    atomic_add(y[:], product.T if TRANSPOSED else product)

kernel summed_and_added(a: f16[64, 32], b: f16[32, 32]) -> (y: f32[64, 32] = 0, sums: f32[64]):
    product, total = zeros([64, 32]), zeros([64])
    for _ in range(8):
        product = dot(f16(dot(a[:], b[:].T) - total[:, None]), b[:])
        total = max(product, 1) / 64.0
    sums[:] = total
    atomic_add(y[:], product + sum(product, 0)[None, :])

kernel looked_up(pages: i32[N], scales: f32[_M]) -> (y: f32[N]):
    grid i in range(N)
    y[i] = f32(load(pages[i + 1], fill=-1)) + scales[i]

kernel gathered(x: f16[_M, _N]) -> (y: f16[16, 64]):
    y[:] = x[arange(16) * 3, 1:65]

kernel rows(x: f16[_M, 64], order: i32[128]) -> (y: f16[128, 64]):
    y[:] = x[order[:], 0:64]

kernel two_streams[WIDTH = 1024](x: f32[M, WIDTH], z: f32[M, WIDTH]) -> (y: f32[M, WIDTH]):
    for i in range(M):
        y[i] = x[i] * 2.0 + z[i]

kernel padded_maximum(x: f32[8, 200]) -> (y: f32[8]):
    y[:] = max(x[:], 1)

kernel unaligned(x: f16[64, 127]) -> (y: f16[64, 128]):
    y[:] = x[:, 0:128]
""")
GELU = ckdsl.load(ROOT / "examples/linear_gelu.ckd")["linear_gelu"]


def assembly(kernel, **options):
    return compiler.disassemble(compiler.build(*kernel.specialize(**options).compiler_inputs))


@pytest.mark.parametrize(
    ("name", "options", "is_packed"),
    [
        ("alone", {"arch": "gfx90a"}, True),
        ("alone", {"arch": "gfx950"}, False),
        ("after_a_dot", {"arch": "gfx90a"}, True),
        ("squashed", {"arch": "gfx90a"}, True),
        ("after_a_dot", {"arch": "gfx90a", "K": 128}, False),
    ],
)
def test_f32_is_packed_only_where_no_dot_would_hide_it(name, options, is_packed):
    assert ("v_pk_fma_f32" in assembly(MODULE[name], **options)) == is_packed


@on("gfx90a", "gfx942")
def test_packed_arithmetic_is_right(arch):
    x = normal(0, F16, (64, 16))
    expected = np.polyval([0.03125, 0.0625, 0.125, 0.25, 0.5, 0], wide(x) @ wide(x).T / 16)
    assert_close(MODULE["after_a_dot"](x, y=poisoned((64, 64), F32), arch=arch), expected)


@on("gfx90a", "sm_90")
@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_a_peeled_loop_of_any_length(arch, rows):
    x, z = normal(0, F32, (rows, 1024), (rows, 1024))
    assert_close(MODULE["two_streams"](x, z, y=poisoned(x.shape, F32), arch=arch), 2 * wide(x) + wide(z))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_atomic_instruction_adds_to_whole_sectors(arch, transposed):
    kernel = MODULE["split_k"].specialize(arch=arch, TRANSPOSED=transposed)
    (atomic,) = compiler.lower(*kernel.compiler_inputs).body.find(Atomic)
    assert atomic.tile.distribution.run_at_once(1, width=1) >= 16


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_reductions_of_the_same_shape_do_not_scatter_an_atomic(arch):
    kernel = MODULE["summed_and_added"].specialize(arch=arch, schedule="waves 2")
    (atomic,) = compiler.lower(*kernel.compiler_inputs).body.find(Atomic)
    assert atomic.tile.distribution.run_at_once(1, width=1) == 32


def test_an_element_that_is_outside_is_read_from_a_constant():
    text = assembly(MODULE["gathered"], arch="gfx1100")
    assert "s_getpc" in text and "s_cbranch" not in text


@on("gfx90a", "gfx1201")
def test_so_is_a_scalar_that_is_outside(arch):
    pages, scales = np.arange(5, dtype=np.int32), normal(0, F32, (4,))
    y = MODULE["looked_up"](pages, scales, y=poisoned((5,), F32), arch=arch)
    assert_close(y, np.append(pages[1:] + wide(scales), -1))


def test_two_scalar_loads_are_waited_for_together():
    after_arguments = assembly(MODULE["looked_up"], arch="gfx90a").partition("s_waitcnt")[2]
    assert re.findall(r"s_load_dword s\d+, s\S+ 0x0|s_waitcnt", after_arguments).index("s_waitcnt") == 2


def test_a_large_tile_with_an_erf_keeps_its_waves():
    x, bias = np.empty((256, 256), BF16), np.empty(256, F32)
    resources = GELU.compile(x, x, bias, BM=256, BN=128, BK=32, arch="gfx1100").resources
    assert (resources.waves, resources.spilled_bytes) == (8, 0)


def test_a_padded_tile_is_written_under_one_branch():
    x, bias = np.empty((96, 96), BF16), np.empty(96, F32)
    text = compiler.disassemble(compiler.build(*GELU.specialize(x, x, bias, arch="gfx90a").compiler_inputs))
    assert text.count("s_and_saveexec") == 1


REMAINDERS = ckdsl.loads("""
kernel remainders(x: i32[128], _z: f32[N]) -> (by_size: i32[128], by_seven: i32[128], narrow: i8[128], mark: bool[128]):
    by_size[:] = x[:] % N
    by_seven[:] = x[:] % 7
    narrow[:] = i8(x[:]) % 5
    mark[:] = x[:] % 3 == 0

kernel dilated(x: i32[128]) -> (y: bool[128]):
    y[:] = x[:] % 3 != 0
""")


@on("gfx90a", "gfx1100", "sm_90")
def test_a_remainder_has_its_divisors_sign(arch):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 128).astype(np.int32)
    x[:24] = [-(2**31), 2**31 - 1, *range(-11, 11)]
    results = REMAINDERS["remainders"](x, np.zeros(11, F32), arch=arch)
    for got, expected in zip(results, [x % 11, x % 7, x.astype(np.int8) % 5, x % 3 == 0], strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_test_for_a_multiple_takes_no_quotient():
    assert "v_mul_hi" not in assembly(REMAINDERS["dilated"], arch="gfx90a")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_a_buffer_size_that_a_loop_does_not_change_is_found_before_it(arch):
    a, executed = normal(0, F16, (64, 512)), Counter()
    with watch(check=False) as launches:
        GELU(a, a, np.zeros(64, F32), T=F16, arch=arch)
    for line in launches[0].code.instructions():
        executed[line.mnemonic] = max(executed[line.mnemonic], launches[0].report.executed.get(line.address, 0))
    assert executed["v_readfirstlane_b32"] == launches[0].report.waves < executed["s_barrier"]


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_every_wmma_before_a_reduction_has_the_low_priority(arch):
    nearest = ckdsl.loads("""
kernel nearest(x: f16[128, 64], z: f16[N, 64]) -> (y: f32[128]):
    a, best = x[:], full([128], -inf, f32)
    for j in range(0, N, 64):
        best = maximum(best, max(dot(a, z[j:j + 64].T), 1))
    y[:] = best
""")["nearest"]
    order = "".join(x or "w" for x in re.findall(r"s_setprio (\d)|v_wmma", assembly(nearest, arch=arch)))
    assert re.fullmatch("10w+1", order)


PRODUCT = ckdsl.loads("""
kernel product[T = f16](a: T[64, K], b: T[64, K]) -> (y: f32[64, 64]):
    acc = zeros([64, 64])
    for k in range(0, K, 64):
        acc += dot(a[:, k:k + 64], b[:, k:k + 64].T)
    y[:] = acc
""")["product"]


def run_product(dtype, depth, arch):
    """Its launch. The result is checked."""
    a, b = (normal(seed, DTYPES[dtype].numpy, (64, depth)) for seed in (0, 1))
    with watch() as launches:
        y = PRODUCT(a, b, y=poisoned((64, 64), F32), T=dtype, arch=arch)
    assert_close(y, wide(a) @ wide(b).T)
    return launches[0]


@pytest.mark.parametrize(("arch", "dtype", "most"), [("gfx90a", "e4m3", 4.5), ("gfx1100", "e5m2", 1)])
def test_fp8_is_widened_a_word_at_a_time(arch, dtype, most):
    """Elements that are converted one by one take over 7 vector instructions each."""
    launch = run_product(dtype, 1024, arch)
    vector = [x for x in launch.code.instructions() if re.match("v_(?!mfma|wmma)", x.mnemonic)]
    in_lanes = sum(launch.report.executed.get(x.address, 0) for x in vector) * TARGETS[arch].lanes
    assert in_lanes / (2 * 64 * 1024) < most


@pytest.mark.parametrize(("depth", "dense_axis"), [(255, None), (256, 1)])
def test_a_loop_carries_words_only_if_it_loads_them(depth, dense_axis):
    *inputs, variant = PRODUCT.specialize(arch="gfx90a").compiler_inputs
    source = compiler.generate(*inputs, {**variant, "a": dense_axis})
    assert ("to_words(a_tile_words" in source) == (dense_axis is not None)
    run_product("f16", depth, "gfx90a")


def test_every_line_of_the_arguments_is_requested_before_the_first_wait():
    kernel = ckdsl.load(ROOT / "examples/attention.ckd")["attention"].compile(arch="gfx942", D=32)
    start = compiler.disassemble(compiler.build(*kernel.compiler_inputs)).partition("s_waitcnt")[0]
    lines = {int(offset, 16) // 64 for offset in re.findall(r"s_load_dword.* (0x\w+)", start)}
    assert lines == {0, 1, 2}


def test_a_padded_maximum_takes_three_operands_and_shares_its_comparisons():
    names = Counter(re.findall(r"\bv_(max3|max|cmp)_", assembly(MODULE["padded_maximum"], arch="gfx942")))
    assert names["max3"] > names["max"]
    assert names["cmp"] <= 16 // 4 + 1  # one for each vector, and one for the store


def test_a_gather_scales_each_position_by_one_wide_product():
    names = Counter(re.findall(r"v_mad_u64_u32|v_xad_u32|global_load", assembly(MODULE["rows"], arch="gfx90a")))
    assert 0 < names["global_load"] == names["v_xad_u32"] <= names["v_mad_u64_u32"] < 2 * names["global_load"]


@on("gfx90a", "gfx1201")
def test_a_gather_takes_the_upper_word_of_a_negative_stride(arch):
    x, order = normal(0, F16, (50, 64))[::-1], np.random.default_rng(0).integers(0, 50, 128, np.int32)
    assert np.array_equal(MODULE["rows"](x, order, y=poisoned((128, 64), F16), arch=arch), x[order])


def test_a_general_load_steps_its_address_by_scalars():
    text = assembly(MODULE["unaligned"], arch="gfx1100")
    assert text.count("global_load") >= 8 * text.count("v_mad_u64_u32") > 0
