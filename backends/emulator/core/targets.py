"""The facts in which the emulated chips differ. A chip has those of its family."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckdsl import targets


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    generation: int  # 9 is CDNA; 11 and 12 are RDNA 3 and 4
    lanes: int
    lds_bytes: int
    fnuz: bool = False  # whether its 8-bit floats are the FNUZ formats, rather than OCP's
    buffer_scratch: bool = False  # whether private memory is reached through a buffer resource
    flushes_matrix_denormals: bool = False  # of f16 and bf16 operands


_FAMILIES = {
    target.name: target
    for target in (
        Target(
            "gfx90a", generation=9, lanes=64, lds_bytes=64 << 10, buffer_scratch=True, flushes_matrix_denormals=True
        ),
        Target("gfx942", generation=9, lanes=64, lds_bytes=64 << 10, fnuz=True),
        Target("gfx950", generation=9, lanes=64, lds_bytes=160 << 10),
        Target("gfx1100", generation=11, lanes=32, lds_bytes=64 << 10),
        Target("gfx1201", generation=12, lanes=32, lds_bytes=64 << 10),
    )
}
TARGETS = {
    name: replace(_FAMILIES[chip.family], name=name) for name, chip in targets.TARGETS.items() if chip.vendor == "amd"
}
