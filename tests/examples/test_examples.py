"""The example kernels, with ragged sizes and odd tile widths."""

import math
import subprocess
import sys

import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, ROOT, assert_close, normal, on, poisoned, reference_attention, wide

everywhere = on("cpu", "gfx942", "sm_90")


def example(name):
    return ckdsl.load(ROOT / "examples" / f"{name}.ckd")[name]


@everywhere
@pytest.mark.parametrize(("schedule", "causal"), [(None, False), ("qr", True), ("qr_async", False)])
def test_attention(arch, schedule, causal):
    q, k, v = normal(0, F16, (2, 4, 150, 128), (2, 2, 203, 128), (2, 2, 203, 128))
    o = example("attention")(q, k, v, 0.09, o=poisoned(q.shape, F16), CAUSAL=causal, schedule=schedule, arch=arch)
    assert_close(o, reference_attention(q, k, v, 0.09, 0 if causal else None))


@everywhere
@pytest.mark.parametrize("width", [59, 576])
def test_rms_norm(arch, width):
    x, weight = normal(1, F16, (37, width), (width,))
    expected = wide(x) / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-6) * wide(weight)
    assert_close(example("rms_norm")(x, weight, y=poisoned(x.shape, F16), arch=arch), expected)


@everywhere
def test_softmax(arch):
    x = normal(2, F32, (11, 1003))
    expected = np.exp(wide(x)) / np.exp(wide(x)).sum(1, keepdims=True)
    assert_close(example("softmax")(x, y=poisoned(x.shape, F32), arch=arch), expected)


@everywhere
@pytest.mark.parametrize("shape", [(200, 136), (131, 77)])
def test_transpose(arch, shape):
    x = normal(3, F16, shape)
    np.testing.assert_array_equal(example("transpose")(x, y=poisoned(shape[::-1], F16), arch=arch), x.T)


@everywhere
def test_linear_gelu(arch):
    (x, weight, residual), bias = normal(4, BF16, (75, 104), (136, 104), (75, 136)), normal(5, F32, (136,))
    z = wide(x) @ wide(weight).T + bias
    expected = 0.5 * z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) + wide(residual)
    assert_close(example("linear_gelu")(x, weight, bias, residual, y=poisoned(z.shape, BF16), arch=arch), expected)


@everywhere
def test_rotary(arch):
    x, angles, start = normal(6, F16, (2, 31, 3, 80)), normal(7, F32, (50, 24)), np.array([0, 19], np.int32)
    expected = wide(x)
    turn = np.exp(1j * wide(angles))[start[:, None] + np.arange(31)][:, :, None]
    expected[..., :48] = (expected[..., :48].copy().view(np.complex128) * turn).view(np.float64)
    rotary = example("rotary")
    rotary(x, np.cos(angles), np.sin(angles), start, arch=arch)
    assert_close(x, expected)
    with pytest.raises(ckdsl.KernelError, match=r"rotary\.ckd:6.*too short"):
        rotary(x, np.cos(angles), np.sin(angles), start + 1, arch=arch, debug=True)


@everywhere
def test_linear_attention(arch):
    q, k, v = normal(8, F16, (2, 150, 40), (2, 150, 40), (2, 150, 24))
    expected = np.tril(wide(q) @ wide(k).swapaxes(1, 2)) @ wide(v)
    assert_close(example("linear_attention")(q, k, v, o=poisoned(v.shape, F32), arch=arch), expected, F16)


def test_the_readme_example_names_its_device_and_error():
    command = [sys.executable, ROOT / "examples" / "real_attention.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "gfx942" in output.split("device: ")[1].splitlines()[0]
    assert float(output.split("float64: ")[1].split()[0]) < 1e-3
