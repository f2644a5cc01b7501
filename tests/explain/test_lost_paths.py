"""`explain` names each fast path that was lost, with its cause, and keeps the vendor compiler's warnings."""

import dataclasses
import re

import pytest

import ckdsl
from ckdsl.backends.cuda import nvrtc
from ckdsl.explain import Explanation, to_summary

PRODUCT = """
kernel f(a: {T}[M, K], b: {T}[_E, 64, K], rows: i32[M], shift: i32) -> (c: f32[M, 64]):
    grid i in range(0, M, 64)
    acc = zeros([64, 64])
    for k in range(0, K, 64):
        at, bt = {a}, b[{e}, :, k:k + 64]
        acc += dot(at, bt.T)
        {last}
    c[i:i + 64] = acc
"""


def summary(arch="sm_90", **changes):
    parts = {"T": "f16", "a": "a[i:i + 64, k:k + 64]", "e": "0", "last": "pass", **changes}
    return to_summary(Explanation(ckdsl.loads(PRODUCT.format(**parts))["f"].specialize(arch=arch)))


def test_a_plain_product_loses_nothing():
    assert "  lost " not in summary() and "  warnings " not in summary()


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        ({"T": "f32"}, "line 7: the dot runs on the vector units: f32 has no matrix instruction; tf32"),
        ({"T": "e4m3fnuz"}, "line 7: the dot runs in bf16: sm_90 cannot multiply e4m3fnuz by e4m3fnuz"),
        ({"a": "a[rows[i:i + 64], k:k + 64]"}, "line 6: 'at' comes by cp.async, not TMA: it is a gather"),
        ({"a": "a[i:i + 64, k + shift:k + shift + 64]"}, "'a' is read 2 bytes at a time: .* multiples of 16 bytes"),
        ({"a": "load(a[i:i + 64, k:k + 64], fill=1)"}, "passes through registers .*: only a load .* fills with zeros"),
        ({"last": "if k == shift: return"}, "the workgroups are not persistent: a program may return from a loop"),
        ({"last": "if max(acc) > 9.0: break"}, "'at' is not fetched ahead: the loop on line 5 .* has a 'break'"),
        ({"last": "if max(acc) > 9.0: break"}, "there is no producer wave: its copies depend on line"),
    ],
)
def test_each_has_its_cause(changes, lost):
    assert re.search(lost, summary(**changes))


def test_weights_that_are_looked_up_may_be_shared():
    assert "no other program shares" not in summary(a="a[rows[i] * 64:rows[i] * 64 + 64, k:k + 64]", e="rows[i]")


def test_a_cached_build_keeps_its_warnings(monkeypatch, tmp_path):
    real = nvrtc.compile_cuda
    monkeypatch.setenv("CKDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda x: dataclasses.replace(real(x), remarks=["(C7510) serialized"]))
    assert "warnings     (C7510) serialized" in summary()
    monkeypatch.delattr(nvrtc, "compile_cuda")
    assert "warnings     (C7510) serialized" in summary()


def test_a_launch_is_made_up_for_extents_that_are_expressions():
    source = "kernel f(x: f16[2 * N]) -> (y: u8[N // 32]):\n    grid j in range(0, N, 512)\n"
    source += "    y[j // 32:j // 32 + 16] = u8(sum(reshape(x[N + j:N + j + 512], [16, 32]), 1))\n"
    assert "modelled cycles" in to_summary(Explanation(ckdsl.loads(source)["f"].specialize(arch="gfx942")))
