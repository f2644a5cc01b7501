"""Attention's features, alone and in pairs. AMD builds are slow, so there many features share each one."""

import pytest

from support import AMD, every, needs_hopper

from .features import FEATURES, combined, pairs

CHEAP = ["cpu", pytest.param("sm_90", marks=needs_hopper)]


@pytest.mark.parametrize("arch", [*CHEAP, *(pytest.param(arch, marks=pytest.mark.slow) for arch in AMD)])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature(arch, feature):
    combined(feature).check(arch)


@pytest.mark.parametrize("arch", CHEAP)
@pytest.mark.parametrize("pair", every(4, pairs()), ids=" + ".join)
def test_each_pair(arch, pair):
    combined(*pair).check(arch)
