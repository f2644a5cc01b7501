"""Data, references and targets that the tests of compiled kernels share."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ckdsl.runtime.driver import find_gpu
from ckdsl.targets import TARGETS

ROOT = Path(__file__).parent.parent
F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
# Relative RMS error. Rounding the result alone gives a third to a half of this.
BOUNDS = {F32: 1e-5, F16: 1e-3, BF16: 1e-2}
# One chip of each family, and then the others.
AMD = [name for name, target in TARGETS.items() if target.vendor == "amd" and not target.sibling_of]
SIBLINGS = [name for name, target in TARGETS.items() if target.sibling_of]

needs_hopper = pytest.mark.skipif(getattr(find_gpu(), "arch", None) != "sm_90", reason="needs a Hopper GPU")


def on(*archs):
    """Runs a test on these targets, and under `-m slow` on the other AMD ones."""
    others = [arch for arch in AMD + SIBLINGS if arch not in archs]
    marks = {"sm_90": [needs_hopper]} | {arch: [pytest.mark.slow] for arch in others}
    return pytest.mark.parametrize("arch", [pytest.param(a, marks=marks.get(a, [])) for a in [*archs, *others]])


def only_on(*archs):
    """For what is not true of other targets."""
    return pytest.mark.parametrize("arch", [pytest.param(a, marks=[needs_hopper] * (a == "sm_90")) for a in archs])


def slow(*values):
    """Parameters that add breadth, and so run only under `-m slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def every(step, values):
    """Parameters of which one in `step` runs by default, and the rest under `-m slow`."""
    return [slow(value)[0] if number % step else value for number, value in enumerate(values)]


def fenced(page):
    """The language and the text of each code block of a Markdown file."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text())


def examples(page, language="python"):
    found = [text for kind, text in fenced(f"docs/{page}") if kind == language]
    assert found
    return found


def run_examples(page):
    """Runs a page's Python blocks as one program, and gives its variables."""
    variables = {}
    exec("\n".join(examples(page)), variables)
    return variables


def normal(seed, dtype, *shapes):
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays if len(arrays) > 1 else arrays[0]


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype)


def wide(*arrays):
    widened = [np.asarray(array).astype(np.float64) for array in arrays]
    return widened if len(widened) > 1 else widened[0]


def assert_close(got, expected, dtype=None):
    """Bounds the relative RMS error, and each element's error, so that one wrong element cannot hide."""
    bound = BOUNDS[np.dtype(dtype or got.dtype)]
    assert got.shape == expected.shape
    if expected.size:
        error, scale = np.abs(wide(got) - expected), np.sqrt(np.mean(expected**2))
        assert np.sqrt(np.mean(error**2)) <= bound * scale
        assert (error <= 6 * bound * (np.abs(expected) + scale)).all()


def reference_attention(q, k, v, scale=None, offset=None):
    """With an offset, row i sees the keys up to i + offset."""
    q, k, v = wide(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if offset is not None:
        scores = np.where(np.tri(*scores.shape[-2:], offset, bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
