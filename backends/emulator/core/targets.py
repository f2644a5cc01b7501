"""The facts in which the five emulated chips differ."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    generation: int  # 9 is CDNA; 11 and 12 are RDNA 3 and 4
    lanes: int
    lds_bytes: int
    fnuz: bool = False  # whether its 8-bit floats are the FNUZ formats, rather than OCP's
    buffer_scratch: bool = False  # whether private memory is reached through a buffer resource
    flushes_matrix_denormals: bool = False  # of f16 and bf16 operands


TARGETS = {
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
