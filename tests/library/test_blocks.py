"""Block-sparse attention, and lists of keys."""

import functools

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.ir.nodes import parents
from ckdsl.ir.ops import If, Load
from support import BF16, F16, F32, assert_close, normal, on, wide

from . import reference
from .backward_scenarios import BackwardTrial, assert_gradient
from .features import combined
from .scenarios import Scenario, integers


@functools.cache
def functions():
    return ckdsl.loads("""
fn table(b, h, i, j, *, seen: bool[_B, _H, _N, _M]):
    return seen[b, h, i, j]

fn causal(b, h, i, j):
    return j <= i

fn nothing(b, h, i, j):
    return j < 0
""")


def random_mask(shape, block, seed=0):
    """Each block is empty, full or partial. Gives the mask and those kinds."""
    rng = np.random.default_rng(seed)
    kinds = rng.integers(3, size=(*shape[:2], -(-shape[2] // block[0]), -(-shape[3] // block[1])))
    spread = np.kron(kinds, np.ones(block, int))[..., : shape[2], : shape[3]]
    return (spread == 1) | ((spread == 2) & (rng.random(shape) < 0.5)), kinds


def kinds_in(lists):
    kinds = np.zeros((*lists.shape[:3], lists.shape[3] - 1), int)
    for place in np.ndindex(lists.shape[:3]):
        entries = lists[place][1 : 1 + lists[place][0]]
        assert list(entries) == sorted(entries)
        kinds[place][entries // 2] = 1 + entries % 2
    return kinds


def as_lists(is_listed):
    return is_listed.sum(-1), np.argsort(~is_listed, -1, stable=True)


def with_gradients(q, k, v, do, seen):
    q, k, v, do = wide(q, k, v, do)
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    k, v = (np.repeat(x, group, 1) for x in (k, v))
    p = np.stack([reference.softmax(x)[0] for x in np.where(seen, q @ k.mT * scale, -np.inf)])
    ds = p * (do @ v.mT - (do * (p @ v)).sum(-1, keepdims=True)) * scale
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ do))
    return p @ v, ds @ k, dk, dv


@on("cpu", "gfx942", "sm_90")
def test_a_function_and_its_lists_give_the_same_mask(arch):
    seen, kinds = random_mask((2, 2, 70, 2200), (32, 16))
    found = ckdsl.block_mask(functions()["table"].bind(seen=seen), 2, 2, 70, 2200, (32, 16), arch)
    (counts, indices), (full_counts, full_indices) = as_lists(kinds == 2), as_lists(kinds == 1)
    lists = {"counts": counts, "indices": indices, "full_counts": full_counts, "full_indices": full_indices}
    for mask in (found, ckdsl.block_mask(**lists, Sk=2200, block=(32, 16), arch="cpu" if arch != "sm_90" else arch)):
        np.testing.assert_array_equal(kinds_in(mask.by_rows), kinds)
        np.testing.assert_array_equal(kinds_in(mask.by_keys), kinds.mT)


@on("cpu", "sm_90")
@pytest.mark.parametrize(
    ("block", "deterministic"), [((128, 128), False), pytest.param((16, 48), True, marks=pytest.mark.slow)]
)
def test_each_head_has_its_own_blocks_forward_and_backward(arch, block, deterministic):
    do, q, k, v = normal(0, F16, *[(2, 4, 300, 64)] * 2, *[(2, 2, 410, 64)] * 2)
    seen, _ = random_mask((2, 4, 300, 410), block)
    mask_fn = functions()["table"].bind(seen=seen)
    options = {"mask_fn": mask_fn, "block_mask": ckdsl.block_mask(mask_fn, 2, 4, 300, 410, block, "cpu"), "arch": arch}
    o, lse = ckdsl.attention(q, k, v, return_lse=True, **options)
    gradients = ckdsl.attention_backward(do, q, k, v, o, lse, deterministic=deterministic, **options)
    expected, *expected_gradients = with_gradients(q, k, v, do, seen)
    assert_close(o, expected)
    for got, right in zip(gradients, expected_gradients, strict=True):
        assert_gradient(got, right, F16)


@on("cpu", "sm_90")
def test_full_blocks_skip_the_function_and_empty_ones_are_never_read(arch):
    """The function hides everything, so all that is seen is the full blocks."""
    do, q, k, v = normal(0, BF16, *[(1, 2, 256, 64)] * 2, *[(1, 1, 384, 64)] * 2)
    is_full = np.array([[[[1, 0, 0], [1, 0, 1]]]], bool)
    (counts, indices), (full_counts, full_indices) = as_lists(~is_full & [True, False, True]), as_lists(is_full)
    blocks = ckdsl.block_mask(
        counts=counts, indices=indices, full_counts=full_counts, full_indices=full_indices, arch=arch
    )
    expected = with_gradients(q, k, v, do, np.kron(is_full, np.ones((128, 128))) > 0)
    k[:, :, 128:256] = v[:, :, 128:256] = np.nan
    options = {"mask_fn": functions()["nothing"], "block_mask": blocks, "arch": arch}
    o, lse = ckdsl.attention(q, k, v, return_lse=True, **options)
    for got, right in zip((o, *ckdsl.attention_backward(do, q, k, v, o, lse, **options)), expected, strict=True):
        assert_gradient(got, right, BF16)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_a_functions_loads_are_skipped_with_it(arch):
    q, mask_fn = normal(0, F16, (1, 1, 256, 64)), functions()["table"].bind(seen=np.ones((1, 1, 256, 256), bool))
    blocks = ckdsl.block_mask(mask_fn, 1, 1, 256, 256, arch="cpu")
    (kernel,) = ckdsl.attention.plan(q, q, q, mask_fn=mask_fn, block_mask=blocks, arch=arch).kernels()
    body = compiler.lower(kernel.function, kernel.schedule, arch, kernel.variant).body
    loads = [load for load in body.find(Load) if load.tensor.name.endswith("seen")]
    assert loads and all(isinstance(parents(body)[load][-1], If) for load in loads)


SPARSE = [
    combined("block mask", "vllm", "varlen", "bottom right", "fp8 cache"),
    combined("block mask", "decode", "sglang", "splits"),
    Scenario((2, 1), (900, 40), heads=20, kv_heads=1, size=576, value_size=512, latent=True, page=64, listed_keys=200),
    combined("key indices", "varlen", "bottom right", "bf16", "sink logits"),
]


@pytest.mark.parametrize("scenario", SPARSE)
@on("cpu", "sm_90")
def test_sparse_caches(arch, scenario):
    scenario.check(arch)


@on("gfx950")
def test_a_list_of_keys_on_amd(arch):
    SPARSE[-1].check(arch)


@on("cpu", "sm_90")
def test_the_backward_of_packed_sequences(arch):
    BackwardTrial(combined("block mask", "gaps", "bias", "bottom right")).check(arch)


Q = np.zeros((2, 4, 100, 16), F32)


def causal(*shape, **options):
    return ckdsl.block_mask(functions()["causal"], *shape, arch="cpu", **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: causal(1, 1, 100, 100, block=24), "multiple of 16"),
        (lambda: causal(1, 1), "'Sq' must be an integer"),
        (lambda: ckdsl.block_mask(), "either from 'mask_fn', or from 'counts'"),
        (lambda: ckdsl.block_mask(lambda b, h, i, j: j <= i, 1, 1, 9, 9), "written in .ckd"),
        (lambda: ckdsl.block_mask(counts=integers([[[1]]])), "go together"),
        (lambda: ckdsl.block_mask(counts=integers([[[1]]]), indices=integers([[[[3]]]])), "names no block"),
        (lambda: ckdsl.attention(Q, Q, Q, block_mask=causal(1, 1, 64, 100, block=32)), "covers 64 queries"),
        (lambda: ckdsl.attention(Q, Q, Q, block_mask=causal(3, 1, 100, 100)), "for 3 sequences of 1 heads"),
        (lambda: ckdsl.attention(Q, Q, Q, block_mask=Q), "must come from ckdsl.block_mask"),
        (lambda: ckdsl.attention(Q, Q, Q, key_indices=integers([[1]])), r"axes \[B, Sq, listed_keys\]"),
    ],
)
def test_mistakes(mistake, message, monkeypatch):
    monkeypatch.setattr("ckdsl.runtime.devices.find_gpu", lambda *_: None)
    with pytest.raises(ckdsl.Error, match=message):
        mistake()
