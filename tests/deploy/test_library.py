"""Libraries: built with no GPU, saved, and used with no compiler."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.deploy import archive, functions
from support import F16, F32, ROOT, assert_close, needs_hopper, normal, reference_attention, run_examples, wide

TEXT = """
fn by_row(rows, *, gains: f32[M]):
    return gains[rows]

kernel affine[T = f32, NEGATE = false, GAIN = None](x: T[M, N], by: f32 = 2.0, bias: T[N] = None) -> (y: T[M, N]):
    require M != 13, "an unlucky size"
    grid i in range(0, M, 8), j in range(0, N, 32)
    t = f32(x[i:i + 8, j:j + 32]) * by
    if bias is not None:
        t += f32(bias[j:j + 32])[None, :]
    if GAIN is not None:
        t *= GAIN(i + arange(8))[:, None]
    y[i:i + 8, j:j + 32] = T(-t if NEGATE else t)
"""
X = normal(0, F32, (12, 40))


@pytest.fixture(scope="module")
def module():
    return ckdsl.loads(TEXT)


@pytest.fixture
def reopen(tmp_path, monkeypatch):
    """Saves a library and opens it again. From then on, a build is a failure."""

    def save_and_open(library):
        library.save(tmp_path / "saved.ckdlib")
        monkeypatch.setattr(compiler, "build", lambda *job: pytest.fail("a library's call reached the compiler"))
        return ckdsl.Library.open(tmp_path / "saved.ckdlib")

    return save_and_open


def test_a_call_finds_its_kernel_and_its_variant(module, reopen):
    library, bias, gains = ckdsl.Library({"by": ["us", 1]}), *normal(1, F32, 40, 12)
    library.add(module["affine"].compile(X, arch="gfx942"))
    for options in ({"T": "f16"}, {"T": "f32", "present": ["bias"]}, {"T": "f32", "NEGATE": True}):
        library.add(module["affine"].compile(arch="gfx942", **options), general=False)
    library.add(module["affine"].compile(arch="gfx942", GAIN=module["by_row"]), "gained", general=False)
    library = reopen(library)
    assert ([*library], library.archs, library.metadata) == (["affine", "gained"], ["gfx942"], {"by": ["us", 1]})
    affine = library["affine"]
    assert_close(affine(X), wide(X) * 2)
    dense = affine.report.executed.total()
    assert_close(affine(X[::-1]), wide(X[::-1]) * 2)
    assert affine.report.executed.total() > dense
    assert_close(affine(X.astype(F16), 3), wide(X.astype(F16)) * 3)
    assert_close(affine(X, bias=bias), wide(X) * 2 + bias)
    assert_close(affine(X, NEGATE=True), wide(X) * -2)
    for keywords in ({"gains": gains}, {"GAIN": ckdsl.loads("\n" + TEXT)["by_row"].bind(gains=gains)}):
        assert_close(library["gained"](X, **keywords), wide(X) * 2 * gains[:, None])

    edited = ckdsl.loads(TEXT.replace("gains[rows]", "-gains[rows]"))["by_row"]
    for mistake, message in [
        (lambda: affine(np.zeros((13, 4), F32)), "an unlucky size"),
        (lambda: affine(X, y=X), "shares memory"),
        (lambda: affine(X, bais=bias), "did you mean 'bias'"),
        (lambda: affine(X[::-1], bias=bias), "no build for the strides or alignment of 'x'"),
        (lambda: affine(X.astype(F16), NEGATE=True), r"(?s)takes these arguments.*it has affine\[T=f16\]"),
        (lambda: affine(X, arch="gfx950"), "no 'affine' for gfx950"),
        (lambda: library["gained"](X, GAIN=edited.bind(gains=gains)), "takes these arguments"),
        (lambda: library["afine"], "did you mean 'affine'"),
    ]:
        with pytest.raises(ckdsl.ArgumentError, match=message):
            mistake()


def test_a_constant_that_is_left_out_means_its_default(module, reopen):
    library = ckdsl.Library()
    for name, constants in [(None, {"NEGATE": True}), ("negated", {"NEGATE": True}), ("plain", {"NEGATE": False})]:
        library.add(module["affine"].compile(arch="gfx942", T="f32", **constants), name, general=False)
    library.add(module["affine"].compile(arch="gfx942", T="f32", NEGATE=True), "plain", general=False)
    library.add(module["affine"].compile(arch="gfx942", T="f32"), "unset", general=False)
    library = reopen(library)
    with pytest.raises(ckdsl.MissingKernel, match="leaves out NEGATE, and so means its default"):
        library["affine"](X)
    for got, sign in [
        (library["affine"](X, NEGATE=True), -1),
        (library["negated"](X), -1),
        (library["plain"](X), 1),
        (library["unset"](X, NEGATE=False), 1),
    ]:
        assert_close(got, wide(X) * 2 * sign)


def test_a_library_that_still_has_its_source_adds_the_default(module, reopen):
    library = ckdsl.Library()
    library.add(module["affine"].compile(arch="gfx942", T="f32", NEGATE=True), general=False)
    assert_close(library["affine"](X), wide(X) * 2)
    assert_close(reopen(library)["affine"](X), wide(X) * 2)


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (("* by", "+ by"), {"T": "bf16"}),
        (("* by", "+ by"), {"present": ["bias"]}),
        (("= false", "= true"), {"T": "f16"}),
    ],
)
def test_one_name_holds_one_source(module, reopen, edit, options):
    library = ckdsl.Library()
    library.add(module["affine"].compile(arch="sm_90"), general=False)
    library.add(
        ckdsl.loads(f"# moved\n{TEXT}", "elsewhere.ckd")["affine"].compile(arch="sm_90", T="f16"), general=False
    )
    with pytest.raises(ckdsl.ArgumentError, match="another kernel called 'affine'"):
        library.add(ckdsl.loads(TEXT.replace(*edit))["affine"].specialize(**{"arch": "sm_90"} | options), general=False)
    assert len(reopen(library).kernels) == 2


def test_an_example_fits_its_build(module, reopen):
    library, odd = ckdsl.Library(), normal(0, F32, (5, 7))
    library.add(module["affine"].compile(odd, arch="gfx942"), general=False)
    assert_close(reopen(library)["affine"](odd), wide(odd) * 2)


def test_what_cannot_be_added(module):
    library = ckdsl.Library()
    for _ in range(2):
        library.add(module["affine"].compile(arch="sm_90"))
    assert [len(kernel.builds) for kernel in library.kernels] == [2]
    for item, message in [
        (module["affine"], "a library takes"),
        (module["affine"].compile(arch="cpu"), "the interpreter has none"),
        (ckdsl.loads(TEXT.replace("* by", "+ by"))["affine"].compile(arch="sm_90"), "another kernel called 'affine'"),
    ]:
        with pytest.raises(ckdsl.ArgumentError, match=message):
            library.add(item)


def decode(keys, queries=1):
    return normal(keys, F16, (1, 4, queries, 16), *[(1, 2, keys, 16)] * 2)


def test_split_attention_serves_other_lengths_and_options(reopen, monkeypatch):
    library = ckdsl.Library()
    library.add(ckdsl.attention.plan(*decode(1024), num_splits=4, arch="gfx942"), general=False)
    assert [kernel.declaration.name for kernel in library.kernels] == ["attention", "combine"]
    library = reopen(library)
    attention = library.function(ckdsl.attention)
    # Left to choose, the second would not be split, and the third would have another tile and no packed heads.
    for arrays in (decode(777), decode(5), decode(40, queries=33)):
        assert_close(attention(*arrays, scale=0.3), reference_attention(*arrays, 0.3))
    for options in ({"softcap": 3.0}, {"num_splits": 1}, {"arch": "gfx950"}):
        with pytest.raises(ckdsl.MissingKernel, match="add this call's plan"):
            attention(*decode(1024), **options)
    with pytest.raises(ckdsl.ArgumentError, match="'k' must have the axes"):
        attention(decode(5)[0], X.astype(F16), X)

    # A release whose plans mean something else can still make the very calls that were saved.
    monkeypatch.setattr(functions, "CONTRACT", 2)
    assert_close(attention(*decode(1024), num_splits=4), reference_attention(*decode(1024)))
    with pytest.raises(ckdsl.MissingKernel):
        attention(*decode(1000))


@pytest.mark.parametrize(
    ("saved", "way"), [(1, {"num_splits": 2}), (2, {"work_list": True})], ids=["split alike", "listed"]
)
def test_a_cache_serves_any_batch(reopen, saved, way):
    def arguments(batch):
        return *normal(0, F16, (batch, 4, 1, 16), *[(batch, 2, 700, 16)] * 2), np.arange(650, 0, -300)[:batch]

    library, (*arrays, lengths) = ckdsl.Library(), arguments(saved)
    library.add(ckdsl.attention.plan(*arrays, seqlens_k=lengths.astype(np.int32), arch="gfx942", **way), general=False)
    attention = reopen(library).function(ckdsl.attention)
    for q, k, v, lengths in map(arguments, (1, 3)):
        o = attention(q, k, v, seqlens_k=lengths.astype(np.int32))
        for b, length in enumerate(lengths):
            assert_close(o[b, None], reference_attention(q[b, None], k[b, None, :, :length], v[b, None, :, :length]))


def test_backward_and_split_gemm_give_what_they_give_without_a_library(reopen):
    do, q, k, v = normal(0, F16, *[(1, 1, 40, 16)] * 4)
    saved = (do, q, k, v, *ckdsl.attention(q, k, v, return_lse=True, arch="cpu"))
    a, b = normal(1, F16, (24, 2048), (2048, 32))
    library = ckdsl.Library()
    library.add(ckdsl.attention_backward.plan(*saved, arch="gfx942"), general=False)
    library.add(ckdsl.gemm.plan(a, b, arch="gfx942"), general=False)
    library = reopen(library)
    expected = ckdsl.attention_backward(*saved, arch="cpu")
    for got, gradient in zip(library.function(ckdsl.attention_backward)(*saved), expected, strict=True):
        assert_close(got, wide(gradient))
    assert_close(library.function(ckdsl.gemm)(a[:20, :1600], b[:1600]), wide(a[:20, :1600]) @ wide(b[:1600]))
    # The example was split unasked, which a larger product would not be.
    assert [kernel.declaration.name for kernel in library.kernels[-3:]] == ["gemm", "sum_parts", "gemm"]
    assert_close(library.function(ckdsl.gemm)(a, b, split_k=1), wide(a) @ wide(b))


WITHOUT_A_COMPILER = """
import sys
sys.modules.update(dict.fromkeys(["ckdsl.compiler", "cuda.bindings.nvrtc"]))
import numpy as np, ckdsl
q, k, v = np.load(sys.argv[2]).values()
np.save(sys.argv[3], ckdsl.Library.open(sys.argv[1]).function(ckdsl.attention)(q, k, v))
"""


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("sm_90", marks=needs_hopper)])
def test_another_process_needs_no_compiler(tmp_path, arch):
    library, arrays = ckdsl.Library(), decode(900)
    library.add(ckdsl.attention.plan(*decode(1024), arch=arch), general=False)
    paths = [tmp_path / name for name in ("a.ckdlib", "in.npz", "out.npy")]
    library.save(paths[0])
    np.savez(paths[1], *arrays)
    subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER, *paths], check=True)
    assert_close(np.load(paths[2]), reference_attention(*arrays))


def test_files_that_cannot_be_opened(module, tmp_path):
    library, path = ckdsl.Library(), tmp_path / "a.ckdlib"
    library.add(module["affine"].compile(arch="sm_90"))
    library.save(path)
    good = path.read_bytes()
    ckdsl.Library.open(path).save(path)
    assert path.read_bytes() == good

    library.metadata["bad"] = object()
    with pytest.raises(ckdsl.ArgumentError, match="must be JSON"):
        library.save(path)
    with pytest.raises(ckdsl.ArgumentError, match="cannot write"):
        ckdsl.Library().save(tmp_path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == good

    middle = len(good) // 2
    for data in (b"", b"text", good[:middle], good[:middle] + bytes(64) + good[middle + 64 :]):
        path.write_bytes(data)
        with pytest.raises(ckdsl.ArgumentError, match="is damaged, or is not a ckdsl library"):
            ckdsl.Library.open(path)
    with zipfile.ZipFile(path, "w") as newer:
        newer.writestr("manifest.json", json.dumps({"format": archive.FORMAT, "version": archive.VERSION + 1}))
    with pytest.raises(ckdsl.ArgumentError, match="upgrade ckdsl"):
        ckdsl.Library.open(path)
    with pytest.raises(ckdsl.ArgumentError, match="cannot read"):
        ckdsl.Library.open(tmp_path / "absent")


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKDSL_DEVICE", "emulator")
    run_examples("deploying.md")
    assert ckdsl.Library.open("tiny.ckdlib").metadata == {"model": "tiny"}


def test_a_library_of_version_1_still_runs():
    """Users keep such files, so this one is never made again."""
    library = ckdsl.Library.open(ROOT / "tests/deploy/version_1.ckdlib")
    for x in (X[0], X[:, 1]):
        assert_close(library["double"](x, device="emulator"), wide(x) * 2)
    with pytest.raises(ckdsl.ArgumentError, match="N != 13"):
        library["double"](X[0, :13], device="emulator")
    with pytest.raises(ckdsl.ArgumentError, match="an earlier ckdsl saved 'double'"):
        library.add(ckdsl.loads(TEXT)["affine"].compile(arch="sm_90"), "double")
    a, b = normal(0, F16, (8, 64), (64, 8))
    assert_close(library.function(ckdsl.gemm)(a, b, split_k=2, device="emulator"), wide(a) @ wide(b))
