import numpy as np
import pytest

import ckdsl
from support import BF16, F16, F32, assert_close, normal, on, wide

from . import reference
from .reference import E4M3
from .scenarios import integers, prefix_sums

CACHED, PAGE = integers([0, 29, 13]), 16
TABLE = integers(np.random.default_rng(0).permutation(12).reshape(3, 4))
ANGLES = normal(0, F32, (64, 16))


def pools(dtype, size=48, value_size=32):
    return normal(1, dtype, (12, PAGE, 2, size), (12, PAGE, 2, value_size))


def places(b, count):
    positions = CACHED[b] + np.arange(count)
    return TABLE[b, positions // PAGE], positions % PAGE


@on("cpu", "gfx942", "sm_90")
@pytest.mark.parametrize("mask", [None, "causal"])
def test_interleaved_rope_turns_new_keys_and_queries(arch, mask):
    check_rope(arch, "interleaved", mask, F16, 20)


@on("cpu", "sm_90")
@pytest.mark.parametrize(("rope", "dtype", "new"), [("half", BF16, 20), ("half_rotated", F32, 1), ("inter", F16, 0)])
def test_other_ropes(arch, rope, dtype, new):
    check_rope(arch, rope, "b", dtype, new)


def check_rope(arch, rope, mask, dtype, new):
    k_new, v_new, q = normal(2, dtype, (3, 2, new, 48), (3, 2, new, 32), (3, 4, 19, 48))
    (k_pool, v_pool), cos, sin = pools(dtype), np.cos(ANGLES).astype(dtype), np.sin(ANGLES).astype(dtype)
    keys, values, queries, written = *wide(k_pool, v_pool, q), np.zeros((12, PAGE), bool)
    for b, cached in enumerate(CACHED):
        turned = reference.rope(k_new[b], cos, sin, cached + np.arange(new), rope.startswith("inter"))
        keys[places(b, new)], values[places(b, new)] = turned.swapaxes(0, 1), v_new[b].swapaxes(0, 1)
        queries[b] = reference.rope(q[b], cos, sin, cached + np.arange(19) * bool(mask), rope.startswith("inter"))
        written[places(b, new)] = True
    options = {"rope": rope, "cos": cos, "sin": sin, "q": q, "mask": mask, "pipeline": "appendkv"}
    assert ckdsl.append_kv(k_new, v_new, k_pool, v_pool, TABLE, CACHED, **options, arch=arch) is None
    assert_close(k_pool[written], keys[written])
    assert_close(q, queries)
    np.testing.assert_array_equal(wide(k_pool[~written]), keys[~written])
    np.testing.assert_array_equal(wide(v_pool), values)


@on("cpu", "gfx1201", "sm_90")
def test_packed_tokens_into_a_vectorized_fp8_cache(arch):
    counts, descales = [17, 0, 3], np.exp2(np.arange(24, dtype=F32) % 5 - 4).reshape(12, 2)
    k_new, v_new = normal(3, BF16, (20, 2, 48), (20, 2, 32))
    keys, values = pools(E4M3)
    k_pool, v_pool = reference.vectorized(keys, values)
    page, slot = np.concatenate([places(b, count) for b, count in enumerate(counts)], 1)
    keys[page, slot], values[page, slot] = wide(k_new) / descales[page, :, None], wide(v_new) * 8
    options = {"cu_seqlens": prefix_sums(counts), "kv_indptr": prefix_sums([4, 4, 4])}
    ckdsl.append_kv(
        k_new, v_new, k_pool, v_pool, TABLE.ravel(), CACHED, **options, k_descale=descales, v_descale=1 / 8, arch=arch
    )
    for got, expected in zip((k_pool, v_pool), reference.vectorized(keys, values), strict=True):
        np.testing.assert_array_equal(wide(got), wide(expected))


@on("cpu", "sm_90")
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_a_slot_mapping_skips_its_negative_slots(arch, index):
    k_new, v_new, q = normal(4, F16, (5, 2, 48), (5, 2, 32), (5, 4, 48))
    slots, positions = np.array([191, -1, 0, 17, -40], index), np.array([7, 0, 63, 2, 1], index)
    (k_pool, v_pool), cos, sin = pools(F16), np.cos(ANGLES), np.sin(ANGLES)
    keys, values, live = wide(k_pool).reshape(-1, 2, 48), v_pool.reshape(-1, 2, 32).copy(), slots >= 0
    turned, queries = (reference.rope(x.swapaxes(0, 1), cos, sin, positions, False).swapaxes(0, 1) for x in (k_new, q))
    keys[slots[live]], values[slots[live]] = turned[live], v_new[live]
    options = {"rope": "half", "cos": cos, "sin": sin, "positions": positions, "q": q}
    ckdsl.append_kv(k_new, v_new, k_pool, v_pool, slot_mapping=slots, **options, arch=arch)
    assert_close(k_pool.reshape(keys.shape), keys)
    assert_close(q, queries)
    np.testing.assert_array_equal(v_pool.reshape(values.shape), values)


@on("cpu", "gfx942", "sm_90")
def test_tokens_past_a_slot_mapping_are_padding(arch):
    k_new, v_new = normal(4, F16, (40, 2, 48), (40, 2, 32))
    slots, descales, (k_pool, v_pool) = np.array([191, 5, 17]), np.array([0.5, 2.0], F32), pools(E4M3)
    expected = [pool.reshape(192, 2, -1).copy() for pool in (k_pool, v_pool)]
    for pool, new in zip(expected, (k_new, v_new), strict=True):
        pool[slots] = new[:3] / descales[:, None]
    ckdsl.append_kv(k_new, v_new, k_pool, v_pool, slot_mapping=slots, k_descale=descales, v_descale=descales, arch=arch)
    for pool, right in zip((k_pool, v_pool), expected, strict=True):
        np.testing.assert_array_equal(wide(pool).reshape(right.shape), wide(right))
    with pytest.raises(ckdsl.ArgumentError, match="3 slots, for 2 tokens"):
        ckdsl.append_kv(k_new[:2], v_new[:2], k_pool, v_pool, slot_mapping=slots, arch=arch)


@on("cpu", "sm_90")
def test_int64_tables_and_lengths(arch):
    k_new, v_new = normal(4, F16, (3, 2, 48), (3, 2, 32))
    k_pool, v_pool = pools(F16)
    ckdsl.append_kv(k_new, v_new, k_pool, v_pool, TABLE.astype(np.int64), CACHED.astype(np.int64), arch=arch)
    np.testing.assert_array_equal(np.concatenate([k_pool[places(b, 1)] for b in range(3)]), k_new)


@on("cpu", "sm_90")
@pytest.mark.parametrize("rows", [None, [4, 0, 2]])
def test_one_token_each_into_a_dense_cache_of_keys_alone(arch, rows):
    k_new, cache = normal(5, F16, (3, 2, 48), (5, 2, 30, 48))
    expected = cache.copy()
    expected[rows or [0, 1, 2], :, CACHED] = k_new
    ckdsl.append_kv(
        k_new, None, cache.swapaxes(1, 2), None, None, CACHED, cache_batch_idx=rows and integers(rows), arch=arch
    )
    np.testing.assert_array_equal(cache, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"seqlens_k": CACHED + 40}, ckdsl.KernelError, "no room"),
        ({"block_table": None}, ckdsl.KernelError, "no room"),
        ({"block_table": TABLE + 12}, ckdsl.KernelError, "past the end of the cache"),
        ({"rope": "half", "cos": ANGLES[:9], "sin": ANGLES[:9]}, ckdsl.KernelError, "tables are too short"),
        ({"rope": "half"}, ckdsl.ArgumentError, "needs the tables"),
        ({"rope": "halve"}, ckdsl.ArgumentError, "did you mean 'half'"),
        ({"cos": ANGLES}, ckdsl.ArgumentError, "need rope="),
        ({"rope": "half", "cos": np.tile(ANGLES, 2), "sin": ANGLES}, ckdsl.ArgumentError, "64 channels.* has 48"),
        ({"seqlens_k": None}, ckdsl.ArgumentError, "needs 'seqlens_k'"),
        ({"slot_mapping": TABLE}, ckdsl.ArgumentError, "takes no table"),
        ({"cache_batch_idx": CACHED}, ckdsl.ArgumentError, "takes no 'block_table'"),
        ({"k_descale": 2.0}, ckdsl.ArgumentError, "fp8 cache"),
        ({"v_pool": None}, ckdsl.ArgumentError, "go together"),
        ({"pipeline": "qr"}, ckdsl.ArgumentError, "there are appendkv"),
    ],
)
def test_mistakes(changes, error, message):
    k_pool, v_pool = pools(F16)
    arguments = {"k_pool": k_pool, "v_pool": v_pool, "block_table": TABLE, "seqlens_k": CACHED}
    with pytest.raises(error, match=message):
        ckdsl.append_kv(*normal(6, F16, (3, 2, 4, 48), (3, 2, 4, 32)), **arguments | changes, arch="cpu")
