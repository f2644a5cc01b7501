"""Prunes a candidate by running the passes alone, which is much cheaper than running the vendor's compiler."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from ckdsl import compiler
from ckdsl.analysis.liveness import peak_registers
from ckdsl.builds.cache import digest
from ckdsl.ir.printer import to_text
from ckdsl.ir.types import cdiv
from ckdsl.targets import SIMDS, TARGETS, Target


class Screening(NamedTuple):
    ir: str  # equal for schedules that come to the same thing
    waves: int  # without a producer's
    registers: int  # for tiles alone, so a lower bound
    most_registers: int


def screen(task: bytes) -> Screening:
    """Takes a packed kernel. Raises `CompileError` if the target cannot follow the schedule, or hold its buffers."""
    function, schedule, arch, variant = pickle.loads(task)
    lowered = compiler.lower(function, schedule, arch, variant)
    choices = [f"{name}={value}" for name, value in vars(lowered).items() if isinstance(value, int)]
    lowered.notes = []
    ir = digest(to_text(lowered), *choices)
    return Screening(ir, lowered.waves, peak_registers(lowered), _most(TARGETS[arch], lowered.waves))


def _most(target: Target, waves: int) -> int:
    """Each SIMD has 512 registers for each lane, to divide among its waves."""
    if target.vendor == "amd" and target.lanes == 32:
        return 256
    return min(512 // cdiv(waves, SIMDS), 255 if target.vendor == "nvidia" else 512)
