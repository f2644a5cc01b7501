"""Ragged batches, planned on the device."""

import random
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl.backends.emulator import watch
from ckdsl.backends.emulator.timing import model
from ckdsl.library.planner import Planner
from ckdsl.library.sources import library_file
from support import BF16, F16, every, normal, on

from .reference import E4M3
from .scenarios import Scenario, Trial, integers, prefix_sums

MIXED = {"queries": (1, 70, 3, 0, 1), "keys": (2500, 300, 40, 90, 0), "packed": True, "mask": "bottom_right"}


def listed(queries, keys, shares, slots, segment=None, arch="cpu"):
    """The work items and the rows to merge, for tiles of 16 rows and two rows for each token."""
    tiles = sum(-(-n // 8) for n in queries)
    items = np.full((1 + tiles + shares * (2 if segment else 1), 8), -7, np.int32)
    merges = np.full((1 + slots // 2, 4), -7, np.int32)
    sizes = {"batch": len(keys), "Nq": sum(queries), "Nk": 10**6, "rows_per_token": 2, "shares": shares, "slots": slots}
    lengths = {"starts_q": prefix_sums(queries), "lengths_k": integers(keys), "fewest_keys": 64, "keys_per_row": 8}
    library_file("attention")["list_work"](
        **sizes, **lengths, items=items, merges=merges, BM=16, SEGMENT=segment, arch=arch
    )
    assert 0 <= items[0, 0] < len(items) and 0 <= merges[0, 0] < len(merges)
    return items[1 : 1 + items[0, 0], :7], merges[1 : 1 + merges[0, 0]]


@pytest.mark.parametrize("seed", range(24))
def test_the_items_cover_each_row_once_and_fit_their_room(seed):
    rng, segment = random.Random(seed), 512 if seed % 2 else None
    queries = [rng.choice([0, 1, 1, 3, 20]) for _ in range(rng.choice([1, 5, 140]))]
    keys = [int(rng.lognormvariate(6, 2)) % 10**5 for _ in queries]
    shares = rng.choice([1, 9, 70])
    slots = rng.choice([0, 40, 16 * shares])
    items, merges = listed(queries, keys, shares, slots, segment)
    items, taken = items[items[:, 1] >= 0], np.zeros(slots, int)
    for b, count in enumerate(queries):
        own = items[items[:, 0] == b]
        assert set(own[:, 1]) == set(range(0, 2 * count, 16))
        for first in set(own[:, 1]):
            _, _, slot, pieces, piece, begin, end = own[own[:, 1] == first].T
            covered = np.concatenate([np.arange(*ends) for ends in zip(begin, end, strict=True)])
            if slot[0] < 0:
                assert len(slot) == 1 and (pieces, piece) == (1, 0)
            else:
                assert sorted(covered) == list(range(pieces[0])) and list(piece) == list(begin)
                assert not segment or pieces[0] == -(-keys[b] // segment)
        is_split = len(own) and own[0, 2] >= 0
        assert list(merges[merges[:, 0] == b, 1]) == list(range(2 * count if is_split else 0))
    for _, row, slot, pieces in merges:
        taken[np.arange(slot + row * pieces, slot + (row + 1) * pieces)] += 1
    assert taken.max(initial=0) <= 1


@on("cpu", "sm_90")
def test_long_sequences_are_split_and_start_first(arch):
    keys = np.array([500, 40000, 300, 9000, *[700] * 20])
    items, _ = listed([1] * len(keys), keys, shares=32, slots=512, arch=arch)
    sizes = keys[items[:, 0]] // items[:, 3]
    assert list(sizes) == sorted(sizes, reverse=True) and sizes[0] < 2 * keys.sum() / 32
    assert set(items[items[:, 2] >= 0, 0]) == {1, 3}


BATCHES = [
    Scenario(**MIXED, page=16, sink_logits=True),
    Scenario((1,) * 4, (3000, 5, 700, 0), heads=6, page=3, sglang=True, dtype=BF16, kv_dtype=E4M3, descales="head"),
    Scenario(**MIXED, window=(1500, 0), sink_tokens=5, softcap=3.0, kv_heads=4),
    Scenario((2, 2), (1400, 30), heads=16, kv_heads=1, size=576, value_size=512, latent=True, page=64, dtype=BF16),
    Scenario(**MIXED, page=128, dtype=E4M3, descales="token", out_dtype=BF16),
    Scenario(**MIXED | {"skip": 1, "keys": (2500, 2000, 40, 90, 0)}, dropout=0.2, alibi=0),
]


@on("cpu", "sm_90")
@pytest.mark.parametrize("scenario", BATCHES)
def test_ragged_batches(arch, scenario):
    kernels = scenario.kernels("cpu", work_list=True)
    assert [kernel.name for kernel in kernels] == ["list_work", "attention", "combine_listed"]
    scenario.check(arch, work_list=True)


@on("gfx942")
@pytest.mark.parametrize("scenario", every(len(BATCHES), BATCHES))
def test_ragged_batches_on_amd(arch, scenario):
    scenario.check(arch, work_list=True)


@pytest.mark.parametrize("arch", ["gfx90a", "sm_90"])
@pytest.mark.parametrize(
    ("batch", "keys", "first"), [(2, 2048, "attention"), (2, 65536, "list_work"), (64, 2048, "list_work")]
)
def test_a_batch_that_even_splits_cut_finely_needs_no_list(batch, keys, first, arch, monkeypatch):
    monkeypatch.setattr(Planner, "processors", 120)
    q, pool = np.empty((batch, 32, 1, 128), F16), np.empty((64, 16, 8, 128), F16)
    table, lengths = np.empty((batch, keys // 16), np.int32), np.empty(batch, np.int32)
    assert ckdsl.attention_paged.plan(q, pool, pool.copy(), table, lengths, arch=arch).plan.steps[0].kernel == first


def test_a_plan_does_not_depend_on_the_lengths():
    even, skewed = (Trial(Scenario((1,) * 3, keys, key_room=(900,) * 3)) for keys in [(800, 800, 801), (1, 900, 0)])
    first, second = (x.function.plan(*x.arguments, **x.options, arch="sm_90").plan for x in (even, skewed))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize(("units", "kv_heads"), [(16, 2), (304, 8)])
def test_a_mixed_batch_takes_little_more_than_its_parts(units, kv_heads, monkeypatch):
    """On a card that the batch fills several times, and on an MI300X. The plan and the model count the same units."""
    chip = replace(model.chip_of("gfx942"), units=units)
    monkeypatch.setattr(model, "chip_of", lambda arch: chip)
    monkeypatch.setattr(Planner, "processors", units)
    pool = normal(0, F16, (2300, 16, kv_heads, 128))

    def cycles(queries, keys):
        table = integers(np.arange(len(keys) * 128).reshape(-1, 128) % len(pool))
        options = {"cu_seqlens_q": prefix_sums(queries), "max_seqlen_q": max(queries), "mask": "b", "arch": "gfx942"}
        q = normal(1, F16, (sum(queries), 4 * kv_heads, 128))
        with watch(check=False, timing=True) as launches:
            ckdsl.attention_paged(q, pool, pool, table, integers(keys), **options)
        return sum(launch.report.timing.cycles for launch in launches)

    lengths = list(np.random.default_rng(0).integers(500, 2048, 16))
    mixed, parts = cycles([1] * 16 + [512], [*lengths, 1024]), (cycles([1] * 16, lengths), cycles([512], [1024]))
    print(mixed, parts)
    assert mixed <= 1.2 * sum(parts)


def test_the_list_can_be_asked_for_or_refused():
    def steps(scenario, **options):
        trial = Trial(scenario)
        return [step.kernel for step in trial.function.plan(*trial.arguments, **trial.options, **options).plan.steps]

    assert "list_work" in steps(Scenario(), work_list=True) and "list_work" not in steps(BATCHES[0], work_list=False)
    Scenario().check("cpu", work_list=True)
    with pytest.raises(ckdsl.ArgumentError, match="'work_list' does not go with 'num_splits'"):
        steps(Scenario(), work_list=True, num_splits=2)


@pytest.mark.slow
def test_tuning_keeps_the_list():
    trial = Trial(Scenario((1, 1), (600, 20), heads=1, kv_heads=1, size=16, page=16))
    options = trial.options | {"arch": "gfx942", "work_list": True}
    ckdsl.tune(trial.function, trial.arguments, options, limit=1)
    assert trial.function.plan(*trial.arguments, **options).plan.steps[0].kernel == "list_work"
