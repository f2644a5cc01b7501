"""What the emulator counts as it runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ckdsl.backends.emulator.core.arrays import Array
from ckdsl.backends.emulator.core.faults import Fault


@dataclass
class Tally:
    """Counts over the whole grid. An instruction counts once for each wave that runs it."""

    seconds: float = 0.0  # spent emulating on the CPU; it says nothing about a GPU
    waves: int = 0
    instructions: Counter[str] = field(default_factory=Counter)  # by class: "matrix", "vector", "lds", ...
    executed: Counter[int] = field(default_factory=Counter)  # by address
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    conflicts: Counter[int] = field(default_factory=Counter)  # extra LDS cycles, by address
    lds_phases: int = 0  # the LDS cycles that reads, writes and direct loads would take with no conflict
    warnings: list[Fault] = field(default_factory=list)  # hazards of the allowed kinds, one for each instruction
    # For the cycle model: each straight run of code in the running batch, as (waves, first address, the address after).
    runs: list[tuple[Array, int, int]] = field(default_factory=list)

    @property
    def lds_bank_conflicts(self) -> int:
        """The LDS cycles spent because lanes that are served together wanted different words of one bank."""
        return self.conflicts.total()
