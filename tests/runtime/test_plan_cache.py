"""A warm call asks of the GPU exactly what the same call would ask if it were the first."""

import logging
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl import compiler
from ckdsl.library.sources import library_file
from ckdsl.runtime import cache
from ckdsl.runtime.arrays import Array, c_strides
from ckdsl.runtime.device_pool import device_pool
from support import F16, F32

from .stand_in import Listener, with_counter

I32 = np.dtype(np.int32)
TEXT = """
fn by_row(rows, *, gains: f32[M], shift: f32 = 0.0):
    return gains[rows] + shift

kernel scale[GAIN = None](x: f32[M, N], by: f32, half: f16 = 1.0, every: i32 = 1) -> (y: f32[M, N] = 0.5):
    require M % every == 0, "a ragged end"
    grid i in range(0, M, 8), j in range(0, N, 32)
    assert every > 0
    t = x[i:i + 8, j:j + 32] * by * f32(half)
    if GAIN is not None:
        t *= GAIN(i + arange(8))[:, None]
    atomic_add(y[i:i + 8, j:j + 32], t)
"""


def at(place, shape, dtype=F16, strides=None, offset=0):
    return Array(dtype, tuple(shape), strides or c_strides(shape), ((place + 1) << 36) + offset, 0, True, None)


@pytest.fixture
def gpu(machine):
    """The library's kernels keep the device that they ran on, so these tests have kernels of their own."""

    def forget():
        library_file.cache_clear()
        for function in (ckdsl.attention, ckdsl.attention_backward, ckdsl.gemm):
            function.forget_calls()

    forget()
    yield machine("sm_90", Listener)
    forget()


@pytest.fixture
def compare(gpu, monkeypatch, caplog):
    """Makes a call as usual and then with no memory of any other. Counts in `planned` the plans that it took."""
    add = cache._Entry.add

    def counted(self, *arguments, **keywords):
        both.planned += 1
        return add(self, *arguments, **keywords)

    def observe(function, arguments, keywords):
        gpu.calls, gpu.made = [], 1 << 47
        try:
            results = function(*arguments, **keywords)
        except ckdsl.ArgumentError as error:
            return error.message
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        return gpu.calls, [(x.shape, x.dtype, x.address) for x in results]

    def both(function, *arguments, **keywords):
        usual = observe(function, arguments, keywords)
        with monkeypatch.context() as patch:
            patch.setattr(cache.PlanCache, "call", lambda *_: cache.MISS)
            assert usual == observe(function, arguments, keywords)
        return usual

    both.planned = 0
    monkeypatch.setattr(cache._Entry, "add", counted)
    with caplog.at_level(logging.INFO, cache.__name__):
        yield both
    assert not [record.message for record in caplog.get_records("call") if record.name == cache.__name__]


def test_random_calls_of_a_kernel(compare):
    module, rng, refused = ckdsl.loads(TEXT), random.Random(0), set()
    for _ in range(1500):
        rows, columns = rng.choice([0, 1, 8, 12, rng.randrange(2, 99)]), rng.choice([4, 32, 40, 4 * rng.randrange(9)])
        x = at(rng.choice([0, 1]), (rows, columns), F32, rng.choice([None, None, (256, 1), (256, 2)]))
        keywords = {}
        if rng.random() < 0.5:
            shape, offset = (rows + (rng.random() < 0.1), columns), rng.choice([0, 0, 4, 16, 512, 2**20])
            keywords["y"] = at(rng.choice([1, 2]), shape, F32, rng.choice([None, x.strides, (0, 1)]), offset)
        by = rng.choice([0.0, -0.0, 1, 1.0, True, rng.random(), rng.random(), rng.random(), 1e39, np.float32(3)])
        outcome = compare(module["scale"], x, by, 1.5, rng.choice([1, 1, 1, 4, 0]), **keywords)
        if isinstance(outcome, str):
            refused.add(outcome)
    for cause in ("a ragged end", "shares memory", "overlap each other", "should be", "cannot hold"):
        assert any(cause in message for message in refused)


def test_numbers_bindings_and_streams_change_without_a_new_plan(compare):
    module = ckdsl.loads(TEXT)
    for step in range(1, 60):
        gain = module["by_row"].bind(gains=at(step + 1, (8 * step,), F32), shift=step / 4)
        (calls, _) = compare(module["scale"], at(0, (8 * step, 64), F32), step / 8, GAIN=gain, stream=step)
        assert [call[-1] for call in calls] == [step, step]
    assert compare.planned <= 4


def test_a_compiled_kernel_keeps_its_own_bindings(compare):
    module, x = ckdsl.loads(TEXT), at(0, (8, 64), F32)
    kernels = [module["scale"].compile(GAIN=module["by_row"].bind(gains=at(n, (8,), F32))) for n in (1, 2)]
    first, second, again = (compare(kernel, x, 2.0) for kernel in [*kernels, kernels[0]])
    assert first == again != second and compare.planned == 2


def test_a_number_for_a_tensor_is_written_on_the_stream(compare, gpu):
    kernel = ckdsl.loads("kernel shift(x: f32[8], by: f32[]) -> (y: f32[8]):\n    y[:] = x[:] + by[...]")["shift"]
    gpu.captures[0] = 1
    for number in (1.0, 2.0, 3.0, 4.0, 1.0):
        ((address, *fill), launch), _ = compare(kernel, at(0, (8,), F32), number)
        assert fill == [struct.pack("<f", number), 1, 0] and struct.pack("<Q", address) in launch[2]


def test_debug_calls_are_never_replayed(compare, gpu, monkeypatch):
    kernel, x = ckdsl.loads(TEXT)["scale"], at(0, (8, 64), F32)
    for _ in range(2):
        assert "download" not in compare(kernel, x, 2.0)[0]
        assert "download" in compare(kernel, x, 2.0, debug=True)[0]
    monkeypatch.setenv("CKDSL_DEBUG", "1")
    kernel.forget_calls()
    assert "download" in compare(kernel, x, 2.0)[0]
    gpu.captures[0] = 5
    assert "cannot be captured" in compare(kernel, x, 2.0)
    assert "'x' is in host memory" in compare(kernel, np.ones((8, 64), F32), 2.0, y=x)


@pytest.mark.parametrize("room", [None, 8192], ids=["concatenated", "sliced"])
def test_a_decode_whose_keys_grow_is_planned_a_few_times(compare, room):
    for length in range(2, 5000, 7):
        k, v = (at(n, (1, 2, length, 64), strides=c_strides((1, 2, room or length, 64))) for n in (1, 2))
        calls, _ = compare(ckdsl.attention, at(0, (1, 8, 1, 64)), k, v, mask="bottom_right")
    assert len(calls) >= 2 and compare.planned <= 20


def test_random_attention(compare):
    rng, refused = random.Random(0), set()
    for _ in range(300):
        batch, queries, keys = (
            rng.choice([0, 1, 2, 70]),
            rng.choice([1, 1, 200, 999]),
            rng.randrange(3) * rng.randrange(3000),
        )
        q, k = at(0, (batch, 4, queries, 64)), at(1, (batch, rng.choice([2, 2, 2, 3]), keys, 64))
        v = replace(k, address=k.address + (1 << 35), shape=(*k.shape[:2], keys + (rng.random() < 0.05), 64))
        out = at(rng.choice([0, 1, 3, 3, 3, 3]), q.shape, offset=rng.choice([0, 1024]))
        outcome = compare(ckdsl.attention, q, k, v, out=out, return_lse=True, scale=rng.choice([0.5, 0.125]))
        refused.add(outcome if isinstance(outcome, str) else "")
    for cause in ("multiple of KV heads", "shares memory", "but Sk is"):
        assert any(cause in message for message in refused)


def test_values_that_are_the_keys_first_channels_are_told_apart(compare):
    q, k = at(0, (1, 1, 200, 128)), at(1, (1, 1, 200, 128))
    latent, apart = (at(place, (1, 1, 200, 64), strides=k.strides) for place in (1, 2))
    builds = [compare(ckdsl.attention, q, k, v)[0][0][0] for v in (latent, apart, latent)]
    assert builds[0] == builds[2] != builds[1]


@pytest.mark.slow
def test_random_products(compare):
    rng = random.Random(0)
    for _ in range(150):
        rows, columns, depth = (rng.choice([8, 8 * rng.randrange(3, 600), 8 * rng.randrange(3, 600)]) for _ in "mnk")
        compare(ckdsl.gemm, at(0, (rows, max(depth, 32))), at(1, (max(depth, 32), max(columns, 32))))


def test_backward_sees_an_overlap_between_its_launches_on_any_call(compare):
    inputs = [*(at(place, (1, 2, 128, 64)) for place in range(5)), at(5, (1, 2, 128), F32)]
    for place, offset, is_refused in [(6, 0, False), (4, 256, True), (4, 1 << 20, False)]:
        outcome = compare(ckdsl.attention_backward, *inputs, dq=at(place, (1, 2, 128, 64), offset=offset))
        assert ("shares memory" in outcome) == is_refused
    assert compare.planned == 1


def test_launches_that_may_overlap_have_counters_of_their_own(gpu, monkeypatch):
    def counter(stream):
        kernel(at(0, (8000, 64), F32), 1.0, stream=stream)
        _, shape, params, _ = gpu.calls[-1]
        assert shape[0] == 2 * 132
        return struct.unpack("<Q", params[-8:])[0]

    monkeypatch.setattr(compiler, "build", with_counter)
    kernel = ckdsl.loads(TEXT)["scale"]
    eager = [counter(stream) for stream in (0, 2, 0x70, 0x80)]
    assert [counter(stream) for stream in (0, 2, 0x70, 0x80)] == eager
    with ThreadPoolExecutor(1) as pool:
        *own, shared = pool.map(counter, (0, 2, 0x70))
    assert shared == eager[2]
    allocated, captured = gpu.kept, []
    for capture in range(5000):
        gpu.captures = {0x70: capture}
        captured.append(counter(0x70))
        assert counter(0x70) == captured[-1] and (gpu.kept == allocated or capture > 4000)
    everything = [*eager, *own, *captured]
    assert len(set(everything)) == len(everything) and device_pool(gpu).empty(False) not in everything
