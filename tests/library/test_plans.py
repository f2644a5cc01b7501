"""What a call launches and builds, and how it behaves on a GPU's stream."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ckdsl
from ckdsl.targets import TARGETS
from support import F16, F32, assert_close, needs_hopper, normal, on, reference_attention

from .features import combined
from .scenarios import Scenario, Trial, integers


def builds(scenarios, **options):
    kernels = [kernel for scenario in scenarios for kernel in scenario.kernels("gfx942", **options)]
    return {(kernel.function, *kernel.variant.items()) for kernel in kernels}


def lengths(**fields):
    """Batches of 1 to 9 sequences, of 1 to 2000 tokens."""
    rng = np.random.default_rng(0)
    for batch in [1, 2, 3, 4, 7, 8, 9] * 3:
        queries, keys = (tuple(np.exp(rng.uniform(0, top, batch)).astype(int) + 1) for top in (5.5, 7.5))
        yield Scenario(queries, keys, size=16, packed=True, mask="bottom_right", **fields)


@pytest.mark.parametrize("fields", [{}, {"page": 16}, {"page": 16, "sglang": True}], ids=["varlen", "vllm", "sglang"])
def test_lengths_choose_among_a_few_builds(fields):
    assert len(builds(lengths(**fields), pipeline="qr_async")) == 1
    # Left to choose, there are three tiles, each whole, split or listed.
    attentions = [function for function, *_ in builds(lengths(**fields)) if function.name == "attention"]
    assert len(attentions) <= 6


def test_split_counts_share_their_builds():
    """One of attention, and one of `combine` for few splits and one for many."""
    assert len(set().union(*(builds([Scenario()], num_splits=count) for count in (2, 3, 4, 16, 17, 128)))) == 3


PREBUILD = """
import numpy as np, ckdsl
for rows in (1, 17, 128, 1000):
    q = np.zeros((1, 16, rows, 64), np.float16)
    for kernel in ckdsl.attention.plan(q, q, q, arch="sm_90").kernels():
        assert kernel.binary
"""


def test_one_build_serves_every_length_and_the_next_process(tmp_path):
    def entries():
        subprocess.run([sys.executable, "-c", PREBUILD], env=os.environ | {"CKDSL_CACHE": str(tmp_path)}, check=True)
        return {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size}

    first = entries()
    assert len(first) == 1 and entries() == first


def test_decode_packs_heads_and_splits_long_keys():
    q, k = np.zeros((1, 8, 1, 16), F16), np.zeros((1, 2, 4096, 16), F16)
    plan = ckdsl.attention.plan(q, k, k, arch="gfx942").plan
    assert [step.kernel for step in plan.steps] == ["attention", "combine"] and plan.results == ("out",)
    assert plan.steps[0].constants["PACK"] and plan.buffers["partials"].shape == (16, 1, 8, 1, 20)
    assert len(ckdsl.attention.plan(q, k[:, :, :256], k[:, :, :256], arch="gfx942").plan.steps) == 1


@pytest.mark.parametrize(
    ("heads", "rows", "keys", "fastest"),
    [(32, 1, 32768, (16, 32, 64)), (8, 128, 2048, (8,)), (8, 1024, 32768, (2, 4)), (32, 1024, 2048, (1,))],
)
def test_keys_are_split_as_an_h100_does_best(heads, rows, keys, fastest, whole_card):
    """Those counts were measured within 5% of the best. In the third case, 3 leaves half of a second wave."""
    q, k = np.empty((1, heads, rows, 128), F16), np.empty((1, heads // 4, keys, 128), F16)
    partials = ckdsl.attention.plan(q, k, k, mask="bottom_right", arch="sm_90").plan.steps[0].arguments.get("partials")
    assert (partials.shape[0] if partials else 1) in fastest


def test_a_call_on_host_arrays_is_planned_for_the_usual_card(whole_card):
    def splits(arch):
        q, k = np.empty((2, 16, 1, 128), F16), np.empty((2, 2, 32768, 128), F16)
        partials = ckdsl.attention.plan(q, k, k, arch=arch).plan.buffers.get("partials")
        return partials.shape[0] if partials else 1

    assert splits("cpu") == 1
    for arch in ("gfx90a", "gfx942", "gfx1201", "sm_90"):
        assert 4 * splits(arch) >= 0.7 * TARGETS[arch].rates.processors


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize(("splits", "schedule"), [(5, "many_rows"), (17, None)])
def test_each_way_of_combining_splits(arch, splits, schedule):
    """Neither the heads nor the splits fill their last tile."""
    trial = Trial(scenario := combined("varlen", "sink logits", heads=6, kv_heads=2, size=32))
    assert trial.function.plan(*trial.arguments, **trial.options, num_splits=splits).plan.steps[1].schedule == schedule
    scenario.check(arch, num_splits=splits)


@pytest.mark.parametrize(("room", "splits"), [(0, None), (500, 3), (10**5, 16)])
def test_an_automatic_split_count_fits_the_workspace(room, splits):
    q, k, v = normal(0, F16, (1, 8, 1, 16), (1, 2, 4096, 16), (1, 2, 4096, 16))
    workspace = np.full(room, np.nan, F32)
    call = ckdsl.attention.plan(q, k, v, workspace=workspace, arch="cpu")
    assert_close(call.run(), reference_attention(q, k, v))
    assert np.isfinite(workspace).sum() == (splits or 0) * 8 * 18


def test_a_remembered_plan_takes_the_new_arrays():
    """The last call has the shapes and strides of the others, but its values are no longer a slice of its keys."""
    q, first, second = normal(0, F16, *[(1, 2, 30, 32)] * 3)
    for k, v in [(first, first), (second, second), (first, second)]:
        o = ckdsl.attention(q, k, v[..., :16], arch="cpu")
        assert_close(o, reference_attention(q, k, v[..., :16]))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def to_gpu(torch, array):
    """With the same type, which torch cannot take from numpy."""
    bits = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).cuda()
    return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)


@needs_hopper
@pytest.mark.parametrize(
    "features",
    [
        ("gaps", "bottom right", "dropout"),
        ("decode", "vllm", "fp8 cache", "splits"),
        ("varlen", "sglang", "alibi", "splits"),
        ("cache rows", "fp8"),
    ],
    ids=" + ".join,
)
def test_a_captured_graph_replays_with_other_lengths(torch, features):
    """Capture fails if anything waits for the GPU or copies from the host."""
    base = combined(*features, seed_in_memory=True)
    # The sequences change places, so that every shape stays as it was.
    swapped = {name: getattr(base, name) for name in ("queries", "keys", "query_room", "key_room")}
    swapped = {name: value and value[::-1] for name, value in swapped.items()}
    trials = [Trial(base), Trial(combined(*features, seed_in_memory=True, seed=77, **swapped))]

    def arrays(trial):
        everything = dict(enumerate(trial.arguments)) | trial.options
        return {name: x for name, x in everything.items() if isinstance(x, np.ndarray)}

    tensors = {name: to_gpu(torch, array) for name, array in arrays(trials[0]).items()}
    arguments = [tensors[place] for place in range(len(trials[0].arguments))]
    options = {name: tensors.get(name, value) for name, value in trials[0].options.items()}
    trials[0].function(*arguments, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        trials[0].function(*arguments, **options)
    for trial in reversed(trials):
        for name, array in arrays(trial).items():
            tensors[name].copy_(to_gpu(torch, array))
        graph.replay()
        for name in {"out", "lse", "store_randval"} & tensors.keys():
            array = trial.options[name]
            array[...] = tensors[name].view(torch.uint8).cpu().numpy().view(array.dtype)
        trial.verify()


@needs_hopper
def test_a_whole_decode_step_is_captured(torch):
    q, k_new, v_new, k_pool, v_pool = normal(0, F16, (2, 8, 64), (2, 2, 64), (2, 2, 64), *[(256, 16, 2, 64)] * 2)
    table = integers(np.random.default_rng(0).permutation(256).reshape(2, 128))
    arrays = [to_gpu(torch, x) for x in (q, k_new, v_new, k_pool, v_pool, table, integers([0, 0]))]

    def step(q, k_new, v_new, k_pool, v_pool, table, lengths):
        ckdsl.append_kv(k_new, v_new, k_pool, v_pool, table, lengths)
        return ckdsl.attention_paged(q, k_pool, v_pool, table, lengths + 1)

    step(*(x.clone() for x in arrays))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = step(*arrays)
    for cached in ([5, 2047], [1000, 0]):
        arrays[-1].copy_(torch.tensor(cached))
        graph.replay()
        for b, n in enumerate(cached):
            k_pool[table[b, n // 16], n % 16], v_pool[table[b, n // 16], n % 16] = k_new[b], v_new[b]
            k, v = (pool[table[b]].reshape(1, -1, 2, 64)[:, : n + 1].swapaxes(1, 2) for pool in (k_pool, v_pool))
            assert_close(o[b].cpu().numpy(), reference_attention(q[None, b, :, None], k, v)[0, :, 0])


@needs_hopper
@pytest.mark.parametrize("page", [1, 16, 128])
def test_a_gpu_pool_beyond_4_gib(torch, page):
    """Its pages lie 2**31 elements apart, so they also lie on both sides of a multiple of 4 GiB."""
    memory = torch.full((2**32 + 64 * page,), torch.nan, dtype=torch.float16, device="cuda")
    pool = memory.as_strided((3, page, 1, 64), (2**31, 64, 64, 1))
    pool[0], pool[2] = 1, 7
    table, length = to_gpu(torch, integers([[2, 0]])), to_gpu(torch, integers([2 * page]))
    assert (ckdsl.attention_paged(pool.new_zeros(1, 1, 64), pool, pool, table, length) == 4).all()
