"""Deleting a wait or a barrier from a real pipelined kernel is noticed."""

import numpy as np
import pytest

from ckdsl.backends.emulator import Fault, Kind

from . import triton_kernels as kernels
from .building import arches

# Waits for stores and for the ALU guard nothing that is modelled.
GUARDS = ("vmcnt", "kmcnt", "loadcnt", "dscnt", "s_barrier")


@pytest.mark.parametrize("arch", arches("gfx942"))
def test_waits_and_barriers_of_attention(arch):
    q, k, v, o = np.random.default_rng(0).standard_normal((4, 1, 256, 128)).astype(np.float16)

    def noticed_without(*lines):
        try:
            kernels.run_attention(arch, q, k, v, o, skip={line.address for line in lines})
        except Fault as fault:
            return fault.kind in (Kind.MISSING_WAIT, Kind.LDS_RACE, Kind.UNFINISHED_READ, Kind.BARRIER)
        return False

    code, report = kernels.run_attention(arch, q, k, v, o)
    ran = [line for line in code.instructions() if report.executed[line.address]]
    guards = [line for line in ran if any(word in line.text for word in GUARDS)]
    assert len(guards) > 20
    missed = [place for place, guard in enumerate(guards) if not noticed_without(guard)]
    # Triton says one wait twice on CDNA. Deleting it may pass only if deleting its double as well does not.
    assert len(missed) <= 1
    for place in missed:
        doubles = [line for line in guards[max(place - 1, 0) : place + 2] if line.text == guards[place].text]
        assert noticed_without(*doubles), guards[place]
