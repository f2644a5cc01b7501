"""Random programs and schedules give the interpreter's results on every target."""

import pytest
from programs import Program
from streams import Stream

from support import AMD, needs_hopper

QUICK, ALL = range(5), range(300)


def compare(seed, arch):
    if not Program(seed).check(arch):
        pytest.skip(f"{arch} refuses this random schedule")


@pytest.mark.parametrize("seed", QUICK)
def test_a_few_across_the_amd_targets(seed):
    compare(seed, AMD[seed % len(AMD)])


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD)
@pytest.mark.parametrize("seed", ALL)
def test_all_on_each_amd_target(seed, arch):
    compare(seed, arch)


@needs_hopper
@pytest.mark.parametrize("seed", ALL)
def test_all_on_hopper(seed):
    compare(seed, "sm_90")


@needs_hopper
@pytest.mark.parametrize("seed", range(80))
def test_random_streams(seed):
    Stream(seed).check("sm_90", count=450)


@pytest.mark.parametrize("seed", range(4))
def test_random_streams_build_with_no_remark_from_ptxas(seed, caplog):
    assert Stream(seed).kernel.compile(arch="sm_90").binary
    assert not caplog.records


@pytest.mark.parametrize(("seed", "arch"), [(0, "cpu"), (1, "cpu"), (2, "cpu"), (3, "gfx942")])
def test_random_streams_elsewhere(seed, arch):
    Stream(seed).check(arch, count=12)
