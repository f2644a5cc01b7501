"""The file of winners, and the calls that use it."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ckdsl
from ckdsl.runtime import autotune_cache
from ckdsl.tuning.workload import Workload

SOURCE = """
kernel double[tune BM = 64](x: f32[N]) -> (y: f32[N]):
    grid i in range(0, N, BM)
    y[i:i + BM] = 2.0 * x[i:i + BM]
"""
X = np.zeros(1000, np.float32)
WINNER = autotune_cache.BestConfig("double(x: f32[1000])", "sm_90", "a GPU", True, 1.5, {}, {})


def save(function, arguments, schedule, **fields):
    workload = Workload(function, arguments, {"arch": "sm_90"})
    step = workload.plan(**fields.get("options", {})).steps[0]
    autotune_cache.store(workload.key.call, replace(WINNER, schedules={workload.key.of_step(step): schedule}, **fields))


def tile(x=X, source=SOURCE, **keywords):
    constants = ckdsl.loads(source)["double"].specialize(x, **{"arch": "sm_90", **keywords}).schedule.constants
    return constants["BM"].value if constants else None


def test_which_calls_take_a_winner():
    save(ckdsl.loads(SOURCE)["double"], (X,), "default; BM = 256")
    assert tile() == tile(X[:513]) == tile(y=X.copy()) == 256
    assert tile(source="\ufeff# A remark.\r\n\r\n" + SOURCE.replace("\n", "\r\n").replace("    ", "\t")) == 256
    assert tile(X[:512]) is tile(arch="gfx942") is tile(BM=64) is tile(schedule="default;") is None
    assert tile(source=SOURCE.replace("2.0", "3.0")) is None


def test_a_winner_for_exact_shapes():
    save(ckdsl.loads(SOURCE)["double"], (X,), "default; BM = 256", shapes=[[1000]])
    assert tile() == 256 and tile(X[:999]) is None


def test_a_library_call_takes_its_options_and_schedules():
    a, b = np.zeros((100, 1000), "f2"), np.zeros((1000, 100), "f2")
    save(ckdsl.gemm, (a, b), "small; BK = 32", options={"split_k": 3})
    plan = ckdsl.gemm.plan(a[:90], b, arch="sm_90", out=np.empty((90, 100), "f2")).plan
    assert plan.steps[0].schedule == "small; BK = 32" and plan.buffers["parts"].shape[0] == 3
    for other in (ckdsl.gemm.plan(a, b, arch="sm_90", split_k=2), ckdsl.gemm.plan(a, b.T.copy().T, arch="sm_90")):
        assert "BK = 32" not in other.plan.steps[0].schedule


def test_a_winner_that_no_longer_builds_is_passed_over(caplog):
    a = np.zeros((64, 64), "f2")
    untuned = ckdsl.gemm.plan(a, a, arch="sm_90").plan.steps[0].schedule
    save(ckdsl.loads(SOURCE)["double"], (X,), "default; BM = 256; retired on")
    save(ckdsl.gemm, (a, a), "small; at in shared, async, stages 8; BK = 2048")
    assert tile() is None and ckdsl.gemm.plan(a, a, arch="sm_90").plan.steps[0].schedule == untuned
    assert caplog.text.count("runs untuned") == 2 and "no setting 'retired'" in caplog.text


def test_format_1_as_it_was_first_written(tuning_file):
    """Users keep these files, so neither the keys nor the fields may change without a new format."""
    entry = {"call": "double(x: f32[1000])", "arch": "sm_90", "device": "a GPU", "is_timed": True, "gain": 1.5}
    entry |= {"schedules": {"double db0357aca725290c": "default; BM = 256"}, "options": {}, "shapes": None}
    text = json.dumps({"format": 1, "winners": {"40cc4bea00b45b085ea393a193304f85": entry}}, indent=1)
    tuning_file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert tile() == 256


def test_a_winner_that_counts_chose_still_applies_and_claims_no_cycles():
    save(ckdsl.loads(SOURCE)["double"], (X,), "default; BM = 256", is_timed=False, device="the emulator, on the CPU")
    (winner,) = autotune_cache.current().values()
    assert tile() == 256 and str(winner).endswith("not timed, but ranked by the emulator, on the CPU")


def with_entry(**fields):
    return json.dumps({"format": 1, "winners": {"key": vars(WINNER) | fields}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "other": []}', "has format 2"),
        *((text, "not a file of tuning results") for text in ["", with_entry()[:-9], "[]", '{"format": "1"}', "\xff"]),
        (with_entry(schedules={"a": 1}), "not text"),
        (with_entry(options=None), "wrong type"),
    ],
)
def test_a_damaged_or_newer_file_is_left_alone(tuning_file, caplog, content, message):
    tuning_file.write_bytes(content.encode("latin-1"))
    assert tile() is None and tile() is None
    assert caplog.text.count(message) == 1
    with pytest.raises(ckdsl.ArgumentError, match=message):
        ckdsl.tune(ckdsl.loads(SOURCE)["double"], (X,), {"arch": "gfx942"})
    with pytest.raises(ckdsl.ArgumentError, match=message):
        autotune_cache.store("key", WINNER)
    assert tuning_file.read_bytes() == content.encode("latin-1")


def test_racing_writers_lose_nothing_and_readers_see_whole_files(tuning_file):
    def write(number):
        autotune_cache.store(str(number), WINNER)
        return str(number) in autotune_cache.read(tuning_file)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write, range(40)))
    assert len(autotune_cache.read(tuning_file)) == 40


def test_a_modelled_winner_never_replaces_a_timed_one(tuning_file):
    counted = replace(WINNER, is_timed=False)
    assert (
        autotune_cache.store("key", counted)
        and autotune_cache.store("key", WINNER)
        and not autotune_cache.store("key", counted)
    )
    assert autotune_cache.current()["key"] == WINNER


def test_a_library_winner_with_the_step_keys_of_release_0_1():
    """Those keys were digests of the library's text, which has changed since."""
    q, lse = np.zeros((1, 2, 64, 32), "f2"), np.zeros((1, 2, 64), "f4")
    arguments, options = (q, q, q, q, q, lse), {"arch": "sm_90", "deterministic": True}
    schedules = {"dq_dk_dv dc8a413d249a4905": "default; order plain", "dq_dk_dv 1ad50828ba21c4f6": "default; BN = 32"}
    autotune_cache.store(
        Workload(ckdsl.attention_backward, arguments, options).key.call, replace(WINNER, schedules=schedules)
    )
    steps = ckdsl.attention_backward.plan(*arguments, **options).plan.steps
    assert [step.schedule for step in steps] == [None, None, *schedules.values()]
