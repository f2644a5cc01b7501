"""Every operation and type, on every target."""

import numpy as np
import pytest
from click.testing import CliRunner

from ckdsl.cli import main, selftest
from ckdsl.library.sources import library_file
from support import on


@on("gfx942", "sm_90")
@pytest.mark.parametrize("name", selftest.CASES)
def test_agrees_with_the_interpreter(name, arch):
    assert selftest.failure(name, arch) is None


@pytest.mark.parametrize("name", selftest.CASES)
def test_builds_for_hopper_without_a_gpu(name):
    assert library_file("conformance")[name].compile(arch="sm_90").binary.startswith(b"\x7fELF")


@on("cpu", "gfx942", "sm_90")
def test_known_roundings(arch):
    x = np.zeros(1024, np.float32)
    x[:3], x[3:4] = [1.005859375, 1.00390625, 1.01171875], np.array([0x7F800001], np.uint32).view(np.float32)
    rounded, decoded = library_file("conformance")["casts"](x, arch=arch)
    np.testing.assert_array_equal(rounded[5, :4], [1.0078125, 1.0, 1.015625, np.nan])
    np.testing.assert_array_equal(decoded[:2, [0x38, 0x7E, 0x7F, 0x80]], [[1, 448, np.nan, 0], [0.5, 224, 240, np.nan]])


def test_the_report_names_its_device_and_a_failure(monkeypatch):
    nudged = selftest.Case(selftest.CASES["floats"].arguments, tolerance=1e-12)
    monkeypatch.setattr(selftest, "CASES", {"casts": selftest.CASES["casts"], "floats": nudged})
    result = CliRunner().invoke(main, ["doctor", "--selftest", "--arch", "gfx942"])
    assert result.exit_code == 1
    assert "Self-test on" in result.output and "gfx942" in result.output.split("Self-test on")[1].splitlines()[0]
    assert "FAILED" in result.output and "1 of 2 passed" in result.output
