import pytest

import ckdsl
from ckdsl.frontend.overrides import override

SOURCE = """
fn product(a, b, i, K, BM, BK):
    acc = zeros([BM, 32])
    for k in range(0, K, BK):
        at, bt = a[i:i + BM, k:k + BK], b[k:k + BK, :32]
        acc += dot(at, bt)
    return acc

kernel thin[tune BM = 64, tune BK = 16](a: f16[M, K], b: f16[K, 32]) -> (c: f32[M, 32]):
    grid i in range(0, M, BM)
    c[i:i + BM] = product(a, b, i, K, BM, BK)

schedule deep for product:
    at, bt in shared, stages 2

schedule deep for thin:
    BM = 128
    BK = BM // 2
    waves 2
"""


def schedule(text, **constants):
    return ckdsl.loads(SOURCE)["thin"].specialize(arch="gfx942", schedule=text, **constants).schedule


def values(schedule):
    return {name: setting.value for name, setting in schedule.constants.items()}


def test_lines_are_laid_over_a_named_schedule():
    overridden = schedule("deep; waves 4; product.at in shared, async, stages 3")
    assert overridden.waves.value == 4 and values(overridden) == {"BM": 128, "BK": 64}
    assert [(key, x.stages) for key, x in overridden.placements.items()] == [
        (("product", "bt"), 2),
        (("product", "at"), 3),
    ]


def test_what_the_base_derives_follows_a_changed_constant():
    assert values(schedule("deep; BM = 32")) == {"BM": 32, "BK": 16}
    assert values(schedule("deep; BK = BK * 2")) == {"BM": 128, "BK": 128}


def test_lines_alone_override_the_default():
    assert values(schedule("BM = 32\r\n\twaves 1\r\n")) == {"BM": 32}
    assert schedule("default;") == schedule(None) and schedule("deep;") == schedule("deep")
    assert schedule(override("deep", "waves 1")) == schedule(override("other", "deep; waves 1"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deap; waves 2", "did you mean 'deep'"),
        ("wave 2", "did you mean 'waves'"),
        ("BX = 2", "no constant 'BX'"),
        ("at in shared", "it belongs to 'product'"),
        ("produkt.at in shared", "did you mean 'product'"),
        ("waves 2; kernel other(): pass", "<schedule>:3"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(ckdsl.Error, match=message):
        schedule(text)
