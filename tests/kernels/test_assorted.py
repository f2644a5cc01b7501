from pathlib import Path

import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from support import AMD, needs_hopper

FILE = Path(__file__).with_name("assorted.ckd")
SIZES = {
    "layer_norm_gradient": "N=20",
    "argmax": "M=3,N=1001",
    "histogram": "N=1300",
    "convolution": "H=3,W=37",
    "grouped_product": "M=45,G=2",
    "gated_layer": "M=70",
    "dequantised_product": "M=20,N=70,K=160",
    "running_sum": "N=6",
    "distances": "M=31,N=50",
    "matrix_vector": "N=50,K=328",
    "power_iteration": "B=2",
    "block_scaled": "M=13",
}


def targets():
    """Every other kernel on one AMD target, and under `-m slow` each on all of them."""
    for number, name in enumerate(SIZES):
        yield pytest.param(name, "sm_90", marks=needs_hopper)
        for arch in AMD:
            yield pytest.param(
                name, arch, marks=[] if arch == AMD[number % len(AMD)] and number % 2 else [pytest.mark.slow]
            )


@pytest.mark.parametrize(("name", "arch"), list(targets()))
def test_agrees_with_the_interpreter(name, arch):
    command = ["run", str(FILE), "--kernel", name, "--arch", arch, "--shape", SIZES[name], "--check"]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
