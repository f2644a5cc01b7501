import pytest

import ckdsl
from ckdsl.frontend import load_file
from ckdsl.ir.directives import Placement, Schedule

HELPER = """
fn walk(x, BN):
    for j in range(0, len(x), BN):
        a, b = x[j:j + BN], x[j:j + 1]
schedule plain for walk:
    a, b in shared
    waves 2
schedule deep for walk extends plain:
    a in shared, async, stages 3 over j, slices 2
    waves 4
    BN = 16
"""
KERNELS = """
from helper import walk as go
kernel k[D = 64, tune BN = 8](x: f32[N]) -> (y: f32[BN]):
    t = x[:BN]
    go(x, BN)
kernel other(x: f32[N]):
    pass
schedule plain for k:
    t in registers
schedule deep for k:
    matrix 16
    waves 8
schedule mine for k extends deep:
    on sm_90, gfx950:
        producer on
        t in shared
    BN = 64 if D > 128 else 128
    t in shared, stages 2
    producer off
schedule default for other:
    waves 1
"""


@pytest.fixture
def module(tmp_path):
    (tmp_path / "helper.ckd").write_text(HELPER)
    (tmp_path / "kernels.ckd").write_text(KERNELS)
    return load_file(tmp_path / "kernels.ckd")


def test_a_helpers_schedule_merges_with_the_kernels(module):
    schedule = module.schedule("k", "deep", "gfx942")
    assert schedule.placements == {
        ("walk", "a"): Placement("a", "shared", True, 3, "j", 2),
        ("walk", "b"): Placement("b", "shared"),
    }
    assert (schedule.name, schedule.waves.value, schedule.matrix.value) == ("deep", 8, 16)
    assert set(schedule.placements) <= set(module.specialize("k", schedule=schedule).bindings)
    assert set(module.schedule("k", "plain", "gfx942").placements) == {("walk", "a"), ("walk", "b"), ("k", "t")}


@pytest.mark.parametrize(("arch", "producer", "stages"), [("gfx942", False, 2), ("sm_90", True, 1)])
def test_sections_override_wherever_they_stand(module, arch, producer, stages):
    schedule = module.schedule("k", "mine", arch)
    assert (schedule.producer.value, schedule.placements["k", "t"].stages) == (producer, stages)
    assert schedule.placements["walk", "a"].stages == 3


@pytest.mark.parametrize(
    ("name", "constants", "width"),
    [(None, {}, 8), ("deep", {}, 16), ("mine", {}, 128), ("mine", {"D": 256}, 64), ("mine", {"BN": 5}, 5)],
)
def test_explicit_constants_beat_the_schedule_which_beats_defaults(module, name, constants, width):
    function = module.specialize("k", constants, schedule=module.schedule("k", name, "gfx942", constants))
    assert function.signature.tensors["y"].shape == (width,)


CONDITIONS = """
kernel k[T = f16, tune BN = 8](x: T[N]):
    t = x[:BN] * N
schedule default for k:
    t in registers
    on gfx1100:
        if T == f32:
            t in shared
    if BN == 8:
        BN = 16
        waves 2
        on gfx942:
            waves 4
    if BN == 8: waves 1
"""


@pytest.mark.parametrize(
    ("arch", "constants", "space", "waves"),
    [
        ("gfx1100", {"T": "f32"}, "shared", 2),
        ("gfx1100", {}, "registers", 2),
        ("gfx942", {"T": "f32"}, "registers", 4),
        ("gfx942", {"BN": 8}, "registers", 1),
    ],
)
def test_a_condition_is_decided_once_where_it_stands(tmp_path, arch, constants, space, waves):
    (tmp_path / "k.ckd").write_text(CONDITIONS)
    schedule = load_file(tmp_path / "k.ckd").schedule("k", None, arch, constants)
    assert (schedule.placements["k", "t"].space, schedule.waves.value) == (space, waves)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("T == f32", "N > 4", "'N'"), ("t in shared", "u in shared", "no variable 'u'"), ("gfx942", "gfx9", "no target")],
)
def test_mistakes_in_a_condition(old, new, message):
    with pytest.raises(ckdsl.CompileError, match=message):
        ckdsl.loads(CONDITIONS.replace(old, new))["k"].specialize(arch="gfx1100", T="f32")


def test_with_no_name(module):
    assert module.schedule("k", None, "gfx942") == Schedule()
    assert module.schedule("other", None, "gfx942").waves.value == 1


def test_a_helpers_schedule_serves_only_its_callers(module):
    with pytest.raises(ckdsl.ArgumentError, match="'other' has no schedule 'plain'; it has default"):
        module.schedule("other", "plain", "gfx942")


def test_a_sibling_takes_its_familys_sections_unless_it_is_named(tmp_path):
    (tmp_path / "k.ckd").write_text("""
kernel k(x: f32[N]):
    pass
schedule default for k:
    waves 1
    on gfx1102:
        waves 2
    on gfx1100:
        waves 4
        on gfx1150:
            waves 8
    on gfx1200:
        waves 16
""")
    expected = {"gfx1100": 4, "gfx1101": 4, "gfx1102": 2, "gfx1150": 8, "gfx1200": 16, "gfx1201": 1, "cpu": 1}
    module = load_file(tmp_path / "k.ckd")
    assert {arch: module.schedule("k", None, arch).waves.value for arch in expected} == expected
