"""A division is correctly rounded, though its elements share a reciprocal."""

import numpy as np

import ckdsl
from support import F32, normal, on, poisoned

COLUMNS = 512
KERNELS = ckdsl.loads("""
kernel by_rows(x: f32[N, 512], d: f32[N]) -> (y: f32[N, 512]):
    grid i in range(0, N, 16)
    y[i:i + 16] = x[i:i + 16] / d[i:i + 16][:, None]

kernel by_scalars(x: f32[N, 512], d: f32) -> (y: f32[N, 512], z: f32[N, 512]):
    grid i in range(0, N, 16)
    t = x[i:i + 16]
    y[i:i + 16], z[i:i + 16] = t / d, t / 448.0 + t
""")
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-39, 3.4e38, 1, -3])


def assert_divides(x, d, arch):
    kernel = KERNELS["by_rows"].compile(x, d, arch=arch)
    assert "divide_all(" in kernel.source
    with np.errstate(all="ignore"):
        assert_same_bits(kernel(x, d, y=np.full_like(x, 7)), x / d[:, None])


def assert_same_bits(found, expected):
    found, expected = (np.where(np.isnan(x), np.float32(np.nan), x).view(np.uint32) for x in (found, expected))
    np.testing.assert_array_equal(found, expected)


@on("gfx942", "gfx1100", "sm_90")
def test_quotients_beside_a_tie(arch):
    """With a * 2^s - b * m = k, for an odd m of 25 bits and a small k, a / b is almost halfway between two floats."""
    random = np.random.default_rng(0)
    d = np.append(random.integers(2**23, 2**24, 1024 - 128) | 1, range(2**24 - 255, 2**24, 2))
    x = [[k * pow(2, -s, b) % b + add for s in (24, 25) for k in (-3, -1, 1, 3) for add in (0, b)] for b in d.tolist()]
    scales = np.exp2(random.integers(-40, 40, (len(d), COLUMNS))) * random.choice([-1, 1], COLUMNS)
    assert_divides(np.float32(np.tile(x, COLUMNS // 16) * scales), np.float32(d), arch)


@on("gfx942", "gfx1100", "sm_90")
def test_numbers_of_every_size(arch):
    """A workgroup's numbers are of one size, since a single extreme one makes its wave divide in full."""
    random = np.random.default_rng(1)
    sizes, divisors = [-149, -126, -110, -77, -76, 0, 75, 76, 90, 126], [-140, -60, -41, -40, 0, 39, 40, 60, 126]
    size, divisor = (x.repeat(16) for x in np.meshgrid(sizes, divisors))
    x = random.uniform(1, 2, (len(size), COLUMNS)) * np.exp2(size)[:, None] * random.choice([-1, 0.0, -0.0, 1], COLUMNS)
    assert_divides(np.float32(x), np.float32(random.uniform(1, 2, len(size)) * np.exp2(divisor)), arch)


@on("gfx942", "sm_90")
def test_zeros_infinities_and_nans(arch):
    dividend, divisor = (x.repeat(16) for x in np.meshgrid(SPECIAL, SPECIAL))
    x = normal(2, F32, (len(divisor), COLUMNS))
    x[:, 77] = dividend
    assert_divides(x, divisor, arch)


@on("gfx942", "sm_90")
def test_a_scalar_divisor_and_a_dividend_that_is_used_again(arch):
    x = normal(3, F32, (20, COLUMNS))
    for d in np.float32([3, -7, 1e-20]):
        y, z = KERNELS["by_scalars"](x, d, y=poisoned(x.shape, F32), z=poisoned(x.shape, F32), arch=arch)
        assert_same_bits(y, x / d)
        assert_same_bits(z, x / np.float32(448) + x)
